//! The objects to audit, from a cluster or from files. What cannot be seen is an `Err` with the reason.

use std::collections::HashSet;
use std::sync::Arc;

use ops::json::{items, parse, text};
use ops::placement::Node;
use ops::{Api, ApiError, kubeadm, segment, with_query};
use serde_json::Value;

use crate::Error;
use crate::report::Label;

pub const SYSTEM: &str = "kube-system";
/// Leaves out the pods of Deployments, DaemonSets, StatefulSets and Jobs, which are nearly all.
const LOOSE_PODS: &str = "!pod-template-hash,!controller-revision-hash,!job-name";

/// A kind of object, and where the API has it.
#[derive(Clone, Copy, PartialEq)]
pub struct Kind {
    pub name: &'static str,
    root: &'static str,
}

const fn core(name: &'static str) -> Kind {
    Kind { name, root: "/api/v1" }
}

const fn apps(name: &'static str) -> Kind {
    Kind { name, root: "/apis/apps/v1" }
}

const fn rbac(name: &'static str) -> Kind {
    Kind { name, root: "/apis/rbac.authorization.k8s.io/v1" }
}

impl Kind {
    pub const CONFIG_MAP: Self = core("ConfigMap");
    pub const SECRET: Self = core("Secret");
    pub const SERVICE: Self = core("Service");
    pub const SERVICE_ACCOUNT: Self = core("ServiceAccount");
    pub const NAMESPACE: Self = core("Namespace");
    pub const POD: Self = core("Pod");
    pub const ENDPOINT_SLICE: Self = Self { name: "EndpointSlice", root: "/apis/discovery.k8s.io/v1" };
    pub const CLUSTER_ROLE: Self = rbac("ClusterRole");
    pub const CLUSTER_ROLE_BINDING: Self = rbac("ClusterRoleBinding");
    pub const ROLE_BINDING: Self = rbac("RoleBinding");
    const NODE: Self = core("Node");
    const DAEMON_SET: Self = apps("DaemonSet");
    const WORKLOADS: [Self; 6] = [
        Self::DAEMON_SET,
        Self::POD,
        apps("Deployment"),
        apps("StatefulSet"),
        Self { name: "CronJob", root: "/apis/batch/v1" },
        Self { name: "Job", root: "/apis/batch/v1" },
    ];

    pub fn path(self, namespace: &str) -> String {
        let scope =
            if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", segment(namespace)) };
        format!("{}{scope}/{}s", self.root, self.name.to_lowercase())
    }
}

pub struct Entry {
    pub value: Value,
    /// The file and line.
    pub source: Option<(String, usize)>,
}

impl Entry {
    pub fn kind(&self) -> &str {
        text(&self.value["kind"])
    }

    pub fn name(&self) -> &str {
        text(&self.value["metadata"]["name"])
    }

    pub fn namespace(&self) -> &str {
        text(&self.value["metadata"]["namespace"])
    }

    pub fn label(&self) -> Label {
        let place = self.source.as_ref().map(|(file, line)| format!("{file}:{line}"));
        Label { place, ..Label::new(self.kind(), self.namespace(), self.name()) }
    }
}

pub struct Machine {
    pub node: Node,
    /// Its addresses and host names.
    pub addresses: Vec<String>,
}

pub struct Inventory {
    pub api: Option<Arc<Api>>,
    /// Of a cluster, its workloads. Of files, everything.
    pub entries: Vec<Entry>,
    /// The kinds of workload that could not be listed in every namespace, and why.
    pub unlisted: Vec<(&'static str, String)>,
    pub machines: Result<Vec<Machine>, String>,
}

impl Inventory {
    pub fn from_files(objects: Vec<ops::files::Object>) -> Self {
        let entry =
            |it: ops::files::Object| Entry { source: Some((it.file.clone(), it.line())), value: it.value };
        // As when they are applied, the last one of a name counts.
        let mut seen = HashSet::new();
        let counts = |it: &Entry| {
            it.name().is_empty() || seen.insert([it.kind(), it.namespace(), it.name()].map(str::to_owned))
        };
        let mut entries: Vec<_> = objects.into_iter().rev().map(entry).filter(counts).collect();
        entries.reverse();
        let nodes = entries.iter().filter(|it| it.kind() == Kind::NODE.name);
        let machines: Vec<_> = nodes.map(|it| machine(&it.value)).collect();
        let machines = Some(machines).filter(|it| !it.is_empty()).ok_or("the files hold no Node".to_owned());
        Self { api: None, entries, unlisted: Vec::new(), machines }
    }

    pub fn from_cluster(api: Api) -> Result<Self, Error> {
        let (machines, listings) = std::thread::scope(|scope| {
            let listings =
                scope.spawn(|| ops::parallel(&Kind::WORKLOADS, |kind| list_workloads(&api, *kind)));
            let mut machines = Vec::new();
            let outcome = api.list_each(&Kind::NODE.path(""), |node| machines.push(machine(&node)));
            let listings = listings.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            (outcome.map(|()| machines).map_err(|error| error.to_string()), listings)
        });
        let (mut entries, mut unlisted) = (Vec::new(), Vec::new());
        for (kind, listing) in Kind::WORKLOADS.into_iter().zip(listings) {
            let (found, gap) = match listing {
                Err(error) if kind == Kind::DAEMON_SET => {
                    return Err(Error(format!(
                        "cannot list DaemonSets, even in {SYSTEM}: {error}. Use an identity that may, or \
                         audit manifests with -f"
                    )));
                }
                Err(error) => (Vec::new(), Some(error)),
                Ok(listing) => listing,
            };
            entries.extend(found);
            unlisted.extend(gap.map(|error| (kind.name, error.to_string())));
        }
        Ok(Self { api: Some(Arc::new(api)), entries, unlisted, machines })
    }

    /// None in a cluster.
    pub fn file_objects(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.source.is_some())
    }

    /// `Ok(None)` only if a cluster says that there is none: files need not be complete.
    pub fn get(&self, kind: Kind, namespace: &str, name: &str) -> Result<Option<Value>, String> {
        match &self.api {
            Some(_) if name.is_empty() => Ok(None),
            Some(api) => {
                api.get(&format!("{}/{}", kind.path(namespace), segment(name))).map_err(|it| it.to_string())
            }
            None => {
                let is_it = |it: &&Entry| {
                    (it.kind(), it.name()) == (kind.name, name) && same_namespace(it.namespace(), namespace)
                };
                let found = self.entries.iter().rfind(is_it).map(|entry| Some(entry.value.clone()));
                found.ok_or_else(|| {
                    format!("the files hold no {}", Label::new(kind.name, namespace, name).object)
                })
            }
        }
    }

    pub fn list(&self, kind: Kind) -> Result<Vec<Value>, String> {
        let Some(api) = &self.api else {
            let found = self.entries.iter().filter(|it| it.kind() == kind.name).map(|it| it.value.clone());
            let found = Some(Vec::from_iter(found)).filter(|found| !found.is_empty());
            return found.ok_or_else(|| format!("the files hold no {}", kind.name));
        };
        api.list(&kind.path("")).map_err(|error| error.to_string())
    }

    /// kubeadm's ClusterConfiguration, as text and as an object.
    pub fn kubeadm(&self) -> Result<Option<(String, Value)>, String> {
        let Some(map) = self.get(Kind::CONFIG_MAP, SYSTEM, kubeadm::CONFIG_MAP)? else { return Ok(None) };
        let content = text(&map["data"][kubeadm::KEY]);
        Ok(Some((content.to_owned(), parse(content.as_bytes(), "kubeadm's ClusterConfiguration")?)))
    }
}

/// A manifest that names no namespace can go into any.
pub fn same_namespace(one: &str, other: &str) -> bool {
    one == other || one.is_empty() || other.is_empty()
}

fn machine(node: &Value) -> Machine {
    let addresses = items(&node["status"]["addresses"]).iter().map(|it| text(&it["address"]).to_lowercase());
    Machine { node: Node::from_object(node), addresses: addresses.collect() }
}

/// Those of every namespace; or those of kube-system alone, and why.
fn list_workloads(api: &Api, kind: Kind) -> Result<(Vec<Entry>, Option<ApiError>), ApiError> {
    let list = |namespace| {
        let selector = if kind == Kind::POD { LOOSE_PODS } else { "" };
        let mut entries = Vec::new();
        api.list_each(&with_query(&kind.path(namespace), &[("labelSelector", selector)]), |mut value| {
            // These are most of an object's size.
            if let Some(metadata) = value["metadata"].as_object_mut() {
                metadata.remove("managedFields");
            }
            entries.push(Entry { value, source: None });
        })?;
        Ok(entries)
    };
    match list("") {
        Ok(entries) => Ok((entries, None)),
        Err::<_, ApiError>(error) if error.code() == Some(403) => Ok((list(SYSTEM)?, Some(error))),
        Err(error) => Err(error),
    }
}
