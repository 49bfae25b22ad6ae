//! The pods that Services select. Among manifests, a workload's pod template stands for its pods.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use anyhow::Result;
use k8s_openapi::api::core::v1::{self as core, ContainerPort};
use model::{FileSet, Query, Source, StringMap, Workload, WorkloadKind, status};
use routing::ServiceName;
use service_model::{container_ports, read_templates};
use terminal::short_list;

use crate::report::Report;
use crate::scope::Scope;

/// The pods of each Service that has a selector. A Service is absent if its pods could not be read.
pub type SelectedPods = HashMap<ServiceName, Vec<Pod>>;

/// Answers as [`list`] does, for a namespace and labels.
pub type ListPods<'a> = dyn Fn(&str, &StringMap) -> Result<Vec<Pod>> + 'a;

/// The few fields of a pod that are needed, since a namespace may have 50,000 pods.
#[derive(Clone)]
pub struct Pod {
    /// The pod's name, or for a template the workload's kind and name.
    pub name: String,
    pub namespace: String,
    pub labels: StringMap,
    pub node: String,
    pub ips: Vec<IpAddr>,
    pub ports: Vec<ContainerPort>,
    pub is_template: bool,
    /// False for a manifest that was never applied.
    pub has_status: bool,
    /// Whether its condition `Ready` is true. A terminating pod may still be serving.
    pub is_serving: bool,
    pub is_terminating: bool,
    pub has_finished: bool,
    /// Why it is not ready, if it is not.
    pub unready_cause: String,
}

impl Pod {
    fn new(workload: Workload) -> Self {
        let (name, status) = (workload.name(), &workload.status);
        let ips = status.pod_ips.iter().flatten().map(|it| &it.ip).chain(&status.pod_ip);
        Self {
            name: if workload.is_pod() {
                name.to_owned()
            } else {
                format!("{} {name}", workload.reference.kind)
            },
            namespace: workload.namespace().to_owned(),
            node: workload.pod_spec.node_name.clone().unwrap_or_default(),
            ips: ips.filter_map(|text| api::parse_address(text)).collect(),
            ports: container_ports(&workload.pod_spec),
            is_template: !workload.is_pod(),
            has_status: status.phase.is_some(),
            is_serving: status::is_ready(status),
            is_terminating: workload.is_terminating(),
            has_finished: workload.has_finished,
            unready_cause: unready_cause(&workload),
            labels: workload.pod_labels,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_serving && !self.is_terminating && !self.has_finished
    }
}

fn unready_cause(pod: &Workload) -> String {
    let in_phase = || format!("in the phase {}", pod.status.phase.as_deref().unwrap_or_default());
    let waiting = status::containers(&pod.status)
        .find_map(|it| Some((&it.name, status::waiting(it)?.reason.as_ref()?)));
    let mut containers = pod.status.container_statuses.iter().flatten();
    let failing =
        containers.find(|it| !it.ready && it.state.as_ref().is_some_and(|state| state.running.is_some()));
    match (waiting, failing) {
        _ if pod.is_terminating() => "being deleted".to_owned(),
        _ if pod.has_finished => in_phase(),
        _ if pod.pod_spec.node_name.as_deref().is_none_or(str::is_empty) => "not scheduled".to_owned(),
        (Some((container, reason)), _) => format!("container {container}: {reason}"),
        (_, Some(container)) => format!("container {} runs, but has not passed its probes", container.name),
        _ => status::ready_condition(&pod.status).and_then(|it| it.reason.clone()).unwrap_or_else(in_phase),
    }
}

/// Makes one query for each namespace.
pub fn selected(source: &Source, list: &ListPods<'_>, scope: &Scope, report: &mut Report) -> SelectedPods {
    // With files, the endpoints of any Service may have to be derived from its pods.
    let services = if source.files().is_some() { &scope.services } else { scope.asked() };
    let mut by_namespace = BTreeMap::<_, Vec<_>>::new();
    for service in
        services.iter().filter(|it| !it.selector.is_empty() && it.object.spec.r#type != "ExternalName")
    {
        by_namespace.entry(service.namespace()).or_default().push(service);
    }
    let mut selected = SelectedPods::new();
    for (namespace, services) in by_namespace {
        let selector = if let [only] = services[..] { &only.selector } else { &StringMap::new() };
        let what = format!("The pods of {}", short_list(services.iter().map(|it| &it.name)));
        let Some(pods) = report.check(&what, list(namespace, selector)) else { continue };
        for service in services {
            let own = pods.iter().filter(|pod| service.selects(&pod.labels));
            selected.insert(service.name.clone(), own.cloned().collect());
        }
    }
    selected
}

/// The pods and templates that have all these labels. An empty `namespace` stands for all.
pub fn list(source: &Source, namespace: &str, labels: &StringMap) -> Result<Vec<Pod>> {
    let query = WorkloadKind::Pod.within(namespace).labelled(labels);
    let mut pods = source.filter_map(&query, |pod| Some(Pod::new(pod)))?;
    let Some(files) = source.files() else { return Ok(pods) };
    // If the files hold a namespace's running pods, its templates would only repeat them.
    let mut has_pods = HashMap::new();
    for (within, template) in read_templates(files).filter(|(within, _)| ["", within].contains(&namespace)) {
        if !*has_pods.entry(within).or_insert_with(|| has_running_pods(files, within)) {
            let pod = Pod { namespace: within.to_owned(), ..Pod::new(template?) };
            pods.extend(labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value)).then_some(pod));
        }
    }
    Ok(pods)
}

/// Whether the files hold pods of this namespace that were read from a cluster, and so have a status.
pub fn has_running_pods(files: &FileSet, namespace: &str) -> bool {
    let query = Query::<core::Pod>::within(namespace).read_as::<api::Pod>();
    files.select(&query).any(|(_, pod)| pod.is_ok_and(|pod| !pod.status.phase.is_empty()))
}
