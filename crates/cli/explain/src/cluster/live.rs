//! An API server as a [`Cluster`].

use ops::json::items;
use ops::{Api, Execution, label_selector, segment, with_query};
use serde_json::Value;

use super::{Cluster, Kind, Query, drop_nulls};

impl Cluster for Api {
    fn each(&self, query: &Query<'_>, take: &mut dyn FnMut(Value)) -> Result<(), String> {
        let mut take = |mut object| {
            drop_nulls(&mut object);
            take(object);
        };
        let collection = collection(query);
        let outcome = if let Some(name) = query.name {
            self.get(&format!("{collection}/{}", segment(name))).map(|found| found.into_iter().for_each(take))
        } else if query.wants_only_one {
            let page = self.get(&with_query(&selecting(&collection, query), &[("limit", "1")]));
            page.map(|page| page.iter().flat_map(|it| items(&it["items"])).cloned().for_each(take))
        } else {
            self.list_each(&selecting(&collection, query), &mut take)
        };
        match outcome {
            // Servers before 1.33 have none.
            Err(error) if error.code() == Some(404) && query.kind == Kind::ServiceCidr => Ok(()),
            other => other.map_err(|error| error.to_string()),
        }
    }

    fn exec(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        command: &[&str],
    ) -> Result<Execution, String> {
        Api::exec(self, namespace, pod, container, command).map_err(|error| error.to_string())
    }

    fn namespace(&self) -> &str {
        Api::namespace(self)
    }

    fn is_live(&self) -> bool {
        true
    }
}

fn collection(query: &Query<'_>) -> String {
    let (group, plural) = match query.kind {
        Kind::Service => ("/api/v1", "services"),
        Kind::EndpointSlice => ("/apis/discovery.k8s.io/v1", "endpointslices"),
        Kind::ServiceCidr => ("/apis/networking.k8s.io/v1", "servicecidrs"),
        Kind::Node => ("/api/v1", "nodes"),
        Kind::Pod => ("/api/v1", "pods"),
        Kind::DaemonSet => ("/apis/apps/v1", "daemonsets"),
        Kind::ConfigMap => ("/api/v1", "configmaps"),
    };
    let within = query.namespace.map(|it| format!("/namespaces/{}", segment(it))).unwrap_or_default();
    format!("{group}{within}/{plural}")
}

fn selecting(collection: &str, query: &Query<'_>) -> String {
    let labels = label_selector(query.labels.iter().copied());
    let fields = query.node.map(|node| format!("spec.nodeName={node}")).unwrap_or_default();
    with_query(collection, &[("labelSelector", &labels), ("fieldSelector", &fields)])
}
