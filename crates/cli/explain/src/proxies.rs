//! The cluster's proxies and their settings.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, Secret};
use kubeconfig::ServerUrl;
use model::daemon::{Daemon, PerNodeFlags, Program, Resolved};
use model::{Error, FileSet, KUBE_SYSTEM, ObjectRef, Query, Source, Workload, WorkloadKind};
use proxy_config::{Config, Invocation, Loaded};

use crate::report::Report;

/// The labels by which installers mark a kube-proxy that is a static pod.
const STATIC_POD_LABELS: [(&str, &str); 2] = [("k8s-app", "kube-proxy"), ("component", "kube-proxy")];
/// The flags that change where a connection goes, or its source address.
const ROUTING_FLAGS: &str = "bind-address cluster-cidr detect-local-mode feature-gates ipvs-scheduler masquerade-all \
    nodeport-addresses proxy-mode scheduler";
const DEFAULTS: &str =
    "iptables mode, no masqueradeAll, pods recognised as such, and NodePorts on every address";

#[derive(Clone)]
pub struct Proxy {
    /// `None` if no workload that runs a proxy was found.
    pub program: Option<Program>,
    pub object: Option<ObjectRef>,
    /// A DaemonSet's pod spec, which decides the nodes that it runs on. `None` stands for all nodes.
    pub pod_spec: Option<PodSpec>,
    /// A DaemonSet whose controller has acted on it, so that its pods show what runs.
    pub daemon_set: Option<Daemon>,
    pub config: Config,
    /// Whether its settings are unknown, so that `config` holds the defaults.
    pub is_assumed: bool,
    /// The API servers that nodegate is configured with. kube-proxy does not protect their addresses, and has none.
    pub api_servers: Vec<ServerUrl>,
    /// Whether it also uses the servers that `default/kubernetes` lists.
    pub discovers_api_servers: bool,
}

impl Proxy {
    pub fn is_kube_proxy(&self) -> bool {
        self.program == Some(Program::KubeProxy)
    }

    pub fn is_nodegate(&self) -> bool {
        self.program == Some(Program::NodegateProxy)
    }

    /// Its kind and name, or an empty string.
    pub fn title(&self) -> String {
        self.object.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    fn with_config(config: Option<Config>) -> Self {
        let defaults =
            || Invocation::parse([""]).and_then(|it| it.load()).expect("the defaults are valid").config;
        Self {
            program: None,
            object: None,
            pod_spec: None,
            daemon_set: None,
            is_assumed: config.is_none(),
            config: config.unwrap_or_else(defaults),
            api_servers: Vec::new(),
            discovers_api_servers: true,
        }
    }

    pub fn of(source: &Source, daemon: Daemon, report: &mut Report) -> Self {
        // explain never reads a Secret, so it acts as if that were forbidden.
        let fetch = |object: &ObjectRef| match object.is::<Secret>() {
            true => Err(Error::Status { code: 403, message: format!("explain does not read the {object}") }),
            false => source.require(object),
        };
        let Resolved { daemon, arguments, config_file, usage_error, loaded, servers, .. } =
            Resolved::new(daemon, PerNodeFlags::Omit, &fetch);
        let object = &daemon.workload.reference;
        for word in arguments.unknown.iter().filter(|word| may_affect_routing(word)) {
            report
                .assumed
                .push(format!("{word} of {object} is set on each node, and was taken to be absent."));
        }
        let what = format!("The settings of {object}");
        let config = match (config_file, usage_error.map(Err).or(loaded)) {
            (Some(Err(unresolved)), _) => report.check(&what, Err(unresolved)),
            (_, loaded) => loaded.and_then(|it| report.check(&what, it)).map(|it| it.config),
        };
        if config.is_none() {
            report.assumed.push(format!("{object} has {DEFAULTS}."));
        } else if daemon.workload.is_pod() {
            report.assumed.push(format!("Every proxy that is a static pod has the settings of {object}."));
        }
        Self {
            program: Some(daemon.program),
            api_servers: servers
                .known
                .into_iter()
                .filter(|_| daemon.program.is_nodegate())
                .map(|it| it.url)
                .collect(),
            discovers_api_servers: !daemon.is_on("no-api-discovery"),
            daemon_set: daemon.workload.daemon_set_status.observed_generation.map(|_| daemon.clone()),
            pod_spec: (!daemon.workload.is_pod()).then_some(daemon.workload.pod_spec),
            object: Some(daemon.workload.reference),
            ..Self::with_config(config)
        }
    }
}

/// At least one proxy. Those that run nodegate come first.
pub fn read(source: &Source, report: &mut Report) -> Vec<Proxy> {
    let daemons = daemons(source, report);
    let daemons = report.check("Which proxy runs, and its settings", daemons);
    let cause = match (&daemons, source) {
        (None, _) => "The proxy is unknown",
        (_, Source::Files(_)) => "The files hold no proxy's DaemonSet or configuration",
        _ => {
            "Neither nodegate nor kube-proxy was found, so another program may proxy Services in its own way"
        }
    };
    let mut proxies: Vec<_> = daemons.into_iter().flatten().map(|it| Proxy::of(source, it, report)).collect();
    proxies.sort_by_key(|proxy| !proxy.is_nodegate());
    if proxies.is_empty() {
        let loaded = source.files().and_then(standalone_config);
        let loaded = loaded.and_then(|it| report.check("The proxy's configuration", it));
        report
            .assumed
            .extend(loaded.is_none().then(|| format!("{cause}. Shown for nodegate with {DEFAULTS}.")));
        proxies.push(Proxy::with_config(loaded.map(|it| it.config)));
    }
    proxies
}

/// The static pods' proxy, and which of `nodes` run one. On GKE, such pods serve the nodes that a DaemonSet leaves out.
pub fn static_pods(
    source: &Source,
    nodes: &BTreeSet<&str>,
    report: &mut Report,
) -> Option<(Proxy, BTreeSet<String>)> {
    let only_node = nodes.first().filter(|_| nodes.len() == 1);
    let (mut first, mut served) = (None, BTreeSet::new());
    for query in static_pod_queries().filter(|_| !nodes.is_empty()) {
        let query = if let Some(node) = only_node { query.on_node(node) } else { query };
        let outcome = source.for_each(&query, |pod| {
            let node = pod.pod_spec.node_name.clone().unwrap_or_default();
            if let Some(daemon) = if_proxy(&pod).filter(|_| pod.is_static_pod() && nodes.contains(&*node)) {
                served.insert(node);
                first.get_or_insert(daemon);
            }
        });
        report.check("Whether static pods serve the nodes that no DaemonSet covers", outcome)?;
    }
    Some((Proxy::of(source, first?, report), served))
}

/// The DaemonSets that run a proxy, or else one static pod that does.
fn daemons(source: &Source, report: &mut Report) -> Result<Vec<Daemon>, Error> {
    let within = |namespace| source.list(&WorkloadKind::DaemonSet.within(namespace));
    let all = match source.files() {
        Some(files) => files
            .select(&WorkloadKind::DaemonSet.within(""))
            .filter_map(|(_, parsed)| report.check("Whether a DaemonSet runs a proxy", parsed))
            .collect(),
        None => within("").or_else(|_| within(KUBE_SYSTEM))?,
    };
    let mut found: Vec<_> = all.iter().filter_map(if_proxy).collect();
    for query in static_pod_queries() {
        if found.is_empty() {
            found.extend(source.first(&query)?.as_ref().and_then(if_proxy));
        }
    }
    Ok(found)
}

fn static_pod_queries() -> impl Iterator<Item = Query<Workload>> {
    STATIC_POD_LABELS.into_iter().map(|label| WorkloadKind::Pod.within(KUBE_SYSTEM).labelled([label]))
}

fn if_proxy(workload: &Workload) -> Option<Daemon> {
    Daemon::recognise(workload).filter(|daemon| daemon.program.is_proxy())
}

/// A word that is not a flag, such as `$(EXTRA_ARGS)`, may expand to any flag.
fn may_affect_routing(word: &str) -> bool {
    proxy_config::flag_name(word).is_none_or(|name| ROUTING_FLAGS.split(' ').any(|flag| flag == name))
}

/// A KubeProxyConfiguration, bare or in a ConfigMap, among files that hold no proxy's workload.
fn standalone_config(files: &FileSet) -> Option<Result<Loaded, proxy_config::Error>> {
    const KIND: &str = "KubeProxyConfiguration";
    let query = Query::<ConfigMap>::all().read_as::<api::ConfigMap>();
    let in_map = files.select(&query).flat_map(|(_, map)| map.unwrap_or_default().data.into_values());
    let bare = files.objects().filter(|object| object.kind == KIND).map(|object| object.json().to_owned());
    let text = in_map.chain(bare).find(|text| text.contains(KIND))?;
    Some(proxy_config::check_bytes(text.as_bytes(), "its configuration"))
}
