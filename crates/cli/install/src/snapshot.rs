//! Reads everything that the plan for one component depends on.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Secret, Service, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use model::daemon::{Daemon, PerNodeFlags, Program, Resolved};
use model::placement::OS_LABEL;
use model::{
    Component, KUBE_SYSTEM, Object, ObjectRef, Query, Source, StringMap, WorkloadKind, control_plane,
};
use serde::Deserialize;

use crate::daemon_set::DaemonSet;
use crate::error::Result;
use crate::leftovers::Leftovers;
use crate::nodes::{self, Node};
use crate::record::{Objects, Record};
use crate::record_store::RecordStore;
use crate::{kiam, kubeadm, objects};

pub struct Snapshot {
    pub component: Component,
    /// The API server's version, such as `v1.34.1-eks-113cf36`.
    pub version: String,
    pub store: RecordStore,
    pub record: Option<Record>,
    /// The DaemonSets with the name that `install` gives this component's. Each namespace may have one.
    pub nodegate: Vec<DaemonSet>,
    /// The other DaemonSets that do its job. They include a kube-proxy or kube2iam whose image was swapped for ours.
    pub predecessors: Vec<DaemonSet>,
    /// The objects that the first predecessor cannot run without.
    pub predecessor_needs: Vec<ObjectRef>,
    /// If that is kiam's agent, the servers in its namespace.
    pub kiam_servers: Vec<Daemon>,
    /// The label selectors of the Services and PodMonitors that may select the predecessor's pods.
    pub selectors: Vec<StringMap>,
    pub nodes: Vec<Node>,
    /// One Node, whose labels and system show the distribution.
    pub sample_node: core::Node,
    /// Whether this is k3s with its built-in kube-proxy switched on.
    pub has_k3s_proxy: bool,
    /// The nodes on which a proxy runs as a static pod. They are only looked for before a first install.
    pub static_proxy_nodes: Vec<String>,
    /// Whether any of those is nodegate.
    has_static_nodegate: bool,
    /// The ConfigMaps of nodegate's revisions. Once nodegate is gone, they are those of any namespace.
    pub config_maps: Vec<ObjectRef>,
    /// The signs of rules that an earlier nodegate left. A failure to read them stops only `uninstall`.
    pub leftovers: Result<Vec<Leftovers>, model::Error>,
    /// The API servers' own addresses. A failure to read them stops only a plan that needs them.
    pub api_servers: Result<Vec<SocketAddr>, model::Error>,
    /// The ClusterIPs of the `kubernetes` Service. A failure stops only `install`.
    pub cluster_ips: Result<Vec<IpAddr>, model::Error>,
    /// The objects that the DaemonSets, the record or kubeadm refer to, as far as they exist.
    objects: BTreeMap<ObjectRef, Object>,
}

impl Snapshot {
    pub fn read(source: &Source, version: &str, component: Component) -> Result<Self> {
        let (store, record) = RecordStore::load(source, component)?;
        let (mut nodegate, predecessors): (Vec<_>, Vec<_>) = daemon_sets(source, component)?
            .into_iter()
            .partition(|it| it.reference().name() == component.object_name());
        // A leftover of the same name in another namespace must not be taken for the recorded DaemonSet.
        nodegate.sort_by_key(|it| {
            record.as_ref().is_some_and(|record| record.namespace != it.reference().namespace())
        });
        let predecessor = predecessors.first().or(record.as_ref().and_then(Record::predecessor));
        let namespace = record.as_ref().map(|it| &*it.namespace);
        let namespace =
            namespace.or(nodegate.first().map(|it| it.reference().namespace())).unwrap_or_default();
        let is_first_proxy = component == Component::Proxy && nodegate.is_empty();

        let kiam_agent = predecessors.first().filter(|it| it.daemon.program == Program::Kiam);
        let kiam_servers = kiam_agent.map(|it| kiam::find_servers(source, it.reference().namespace()));
        let kiam_servers = kiam_servers.transpose()?.unwrap_or_default();
        let mut predecessor_needs = Vec::new();
        for daemon in predecessors.iter().take(1).map(|it| &it.daemon).chain(&kiam_servers) {
            predecessor_needs.extend(needs(source, daemon)?);
        }
        predecessor_needs.extend(kiam_servers.iter().map(|it| it.workload.reference.clone()));
        let mut seen = BTreeSet::new();
        predecessor_needs.retain(|it| seen.insert(it.clone()));
        let mut wanted = predecessor_needs.clone();
        wanted.extend(record.iter().flat_map(|it| it.created.clone()));
        // Objects that were made from manifests are in no record, and a rollback must not delete them.
        wanted.extend(nodegate.iter().take(1).flat_map(|_| supporting_objects(component, namespace)));
        if component == Component::Proxy {
            wanted.extend([model::kubeadm::config_map(), kubeadm::proxy_config_map()]);
        }
        wanted.extend(nodegate.iter().chain(predecessor).flat_map(|it| files_of(source, &it.daemon)));
        let mut objects = BTreeMap::new();
        for reference in BTreeSet::from_iter(wanted) {
            match source.first::<Object>(&Query::new(reference.clone())) {
                // A Secret only shows which API server the daemon uses. The plan asks for it if that is unknown.
                Err(error) if error.code() == Some(403) && reference.is::<Secret>() => {}
                found => objects.extend(found?.map(|it| (reference, objects::without_server_fields(it)))),
            }
        }

        let static_proxies = if is_first_proxy { static_proxies(source)? } else { Vec::new() };
        let others = Vec::from_iter(predecessors.iter().map(DaemonSet::workload));

        Ok(Self {
            component,
            version: version.to_owned(),
            selectors: predecessor
                .map(|it| selectors(source, it.reference().namespace()))
                .unwrap_or_default(),
            nodes: nodes::list(source, component, namespace, predecessor.map(DaemonSet::workload))?,
            sample_node: source.first(&Query::all())?.unwrap_or_default(),
            has_k3s_proxy: is_first_proxy && version.contains("+k3s") && !is_disabled_in_k3s(source)?,
            has_static_nodegate: static_proxies.iter().any(|(_, program)| program.is_nodegate()),
            static_proxy_nodes: static_proxies.into_iter().map(|(node, _)| node).collect(),
            config_maps: objects::config_maps(source, component, namespace)?,
            leftovers: Leftovers::find(source, component, &others),
            api_servers: empty_if_absent(control_plane::servers(source)),
            cluster_ips: empty_if_absent(control_plane::cluster_ips(source)),
            store,
            record,
            nodegate,
            predecessors,
            predecessor_needs,
            kiam_servers,
            objects,
        })
    }

    /// An object that a DaemonSet, the record or kubeadm refers to, without the fields that the server sets.
    pub fn object(&self, reference: &ObjectRef) -> Option<&Object> {
        self.objects.get(reference)
    }

    /// Whether any daemon of this component runs nodegate, however it was set up.
    pub fn runs_nodegate(&self) -> bool {
        let is_swapped = self.predecessors.iter().any(|it| it.daemon.program.is_nodegate());
        !self.nodegate.is_empty() || is_swapped || self.has_static_nodegate
    }

    /// nodegate's objects as they are now, in a form that can be applied again.
    pub fn live_objects(&self, daemon_set: &DaemonSet) -> Objects {
        let namespace = daemon_set.reference().namespace();
        let maps = daemon_set
            .daemon
            .config_maps()
            .filter(|name| manifests::is_config_map_name(self.component, name));
        let wanted = supporting_objects(self.component, namespace).into_iter();
        let wanted = wanted.chain(maps.map(|name| ObjectRef::of::<ConfigMap>(namespace, name)));
        let mut supporting: Vec<_> = wanted.filter_map(|it| self.object(&it).cloned()).collect();
        // The servers write this data, and applying an old copy would hide them from the agents.
        for map in
            supporting.iter_mut().filter(|it| it.is::<ConfigMap>() && it.name() == iam_config::SERVER_NAME)
        {
            map.edit_as(|it: &mut ConfigMap| it.data = None);
        }
        Objects {
            supporting,
            daemon_set: daemon_set
                .as_authored(self.component, self.record.as_ref().and_then(Record::paused_strategy))
                .into(),
        }
    }

    /// Resolves a daemon against `preferred`, and then against the cluster's objects.
    pub fn resolve(&self, daemon: &Daemon, preferred: &[Object]) -> Resolved {
        Resolved::new(daemon.clone(), PerNodeFlags::Omit, &self.fetch(preferred))
    }

    pub fn fetch<'a>(
        &'a self,
        preferred: &'a [Object],
    ) -> impl Fn(&ObjectRef) -> Result<Object, model::Error> + 'a {
        |reference| objects::find(preferred.iter().chain(self.object(reference)), reference)
    }
}

fn daemon_sets(source: &Source, component: Component) -> Result<Vec<DaemonSet>> {
    Ok(source.filter_map(&Query::<apps::DaemonSet>::all().read_as(), |it: DaemonSet| {
        let system = it.workload().pod_spec.node_selector.as_ref().and_then(|labels| labels.get(OS_LABEL));
        let is_ignored = system.is_some_and(|name| name == "windows") || it.workload().is_terminating();
        (it.daemon.program.component() == Some(component) && !is_ignored).then_some(it)
    })?)
}

/// The ConfigMaps and Secrets that resolving the daemon asks for.
fn files_of(source: &Source, daemon: &Daemon) -> Vec<ObjectRef> {
    let asked = RefCell::new(Vec::new());
    let fetch = |reference: &ObjectRef| {
        asked.borrow_mut().push(reference.clone());
        source.require(reference)
    };
    Resolved::new(daemon.clone(), PerNodeFlags::Omit, &fetch);
    let _ = daemon.server_in_environment(&fetch);
    asked.into_inner()
}

/// What a daemon cannot run without. It is backed up in case someone deletes it after the takeover.
fn needs(source: &Source, daemon: &Daemon) -> Result<Vec<ObjectRef>> {
    let (namespace, account) = (daemon.workload.namespace(), daemon.workload.service_account());
    let maps = daemon.config_maps().filter(|name| *name != "kube-root-ca.crt");
    let mut found: Vec<_> = maps.map(|name| ObjectRef::of::<ConfigMap>(namespace, name)).collect();
    if account == "default" {
        return Ok(found);
    }
    found.push(ObjectRef::of::<ServiceAccount>(namespace, account));
    source.for_each(&Query::all(), |binding: ClusterRoleBinding| {
        let mut accounts = binding.subjects.iter().flatten().filter(|it| it.kind == "ServiceAccount");
        if accounts.any(|it| it.name == account && it.namespace.as_deref() == Some(namespace)) {
            // The API server restores its own roles.
            let role = Some(&binding.role_ref.name).filter(|name| !name.starts_with("system:"));
            found.extend(role.map(|name| ObjectRef::of::<ClusterRole>("", name)));
            found.push(ObjectRef::to(&binding));
        }
    })?;
    Ok(found)
}

/// Failures are ignored: most clusters have no PodMonitors, and the result only keeps monitoring working.
fn selectors(source: &Source, namespace: &str) -> Vec<StringMap> {
    #[derive(Deserialize)]
    struct PodMonitor {
        spec: PodMonitorSpec,
    }
    #[derive(Deserialize)]
    struct PodMonitorSpec {
        selector: LabelSelector,
    }
    let monitors = Query::new(ObjectRef::new("monitoring.coreos.com/v1", "PodMonitor", "", ""));
    let of_monitors = source.filter_map(&monitors, |it: PodMonitor| it.spec.selector.match_labels);
    let of_services = source.filter_map(&Query::within(namespace), |it: Service| it.spec?.selector);
    [of_services, of_monitors].into_iter().flatten().flatten().collect()
}

fn is_disabled_in_k3s(source: &Source) -> Result<bool> {
    let arguments = source
        .filter_map(&Query::all(), |it: core::Node| it.metadata.annotations?.remove("k3s.io/node-args"))?;
    Ok(arguments.iter().any(|it| it.contains("disable-kube-proxy")))
}

/// The node and the program of each proxy that is a static pod.
fn static_proxies(source: &Source) -> Result<Vec<(String, Program)>> {
    Ok(source.filter_map(&WorkloadKind::Pod.within(KUBE_SYSTEM), |pod| {
        let program =
            Daemon::recognise(&pod).filter(|it| pod.is_static_pod() && it.program.is_proxy())?.program;
        Some((pod.pod_spec.node_name?, program))
    })?)
}

/// The objects that nodegate's DaemonSet may need besides its ConfigMap, in the order to apply them.
fn supporting_objects(component: Component, namespace: &str) -> Vec<ObjectRef> {
    let name = component.object_name();
    let mut objects = vec![
        ObjectRef::of::<ServiceAccount>(namespace, name),
        ObjectRef::of::<ValidatingAdmissionPolicy>("", name),
        ObjectRef::of::<ValidatingAdmissionPolicyBinding>("", name),
        ObjectRef::of::<ClusterRole>("", name),
        ObjectRef::of::<ClusterRoleBinding>("", name),
    ];
    objects.extend(manifests::server_objects(namespace).into_iter().filter(|_| component == Component::Iam));
    objects
}

fn empty_if_absent<T>(outcome: Result<Vec<T>, model::Error>) -> Result<Vec<T>, model::Error> {
    match outcome {
        Err(model::Error::NotInCluster(_) | model::Error::NotInFiles(_)) => Ok(Vec::new()),
        other => other,
    }
}
