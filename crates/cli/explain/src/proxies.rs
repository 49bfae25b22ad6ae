//! The cluster's proxies and their settings.

use std::collections::BTreeSet;

use ops::daemons::{Daemon, Program, Source, is_unresolved};
use ops::json::text;
use proxy_config::{Config, Invocation};
use serde_json::Value;

use crate::api_servers::ApiServers;
use crate::cluster::{Cluster, Kind};
use crate::{Report, report};

const SYSTEM: &str = "kube-system";
/// The labels by which installers mark a kube-proxy that is a static pod.
const STATIC_POD_LABELS: [(&str, &str); 2] = [("k8s-app", "kube-proxy"), ("component", "kube-proxy")];
/// The flags that change where a connection goes, or its source.
const DECISIVE_FLAGS: [&str; 7] = [
    "bind-address",
    "cluster-cidr",
    "detect-local-mode",
    "feature-gates",
    "masquerade-all",
    "nodeport-addresses",
    "proxy-mode",
];
const DEFAULTS: &str =
    "iptables mode, no masqueradeAll, pods recognised as such, and NodePorts on every address";

pub struct Proxy {
    /// `None` if only a configuration was found, or nothing.
    pub program: Option<Program>,
    /// Its kind, namespace and name.
    pub object: Option<String>,
    pub namespace: String,
    /// What decides the nodes that it runs on; `None` for all.
    pub pod_spec: Option<Value>,
    /// For static pods beside a DaemonSet, the nodes that have one.
    pub only_on: Option<BTreeSet<String>>,
    pub config: Config,
    /// Whether its settings are unknown, so that `config` holds the defaults.
    pub is_assumed: bool,
    /// Empty for kube-proxy, which treats a Service on their address like any other.
    pub api_servers: ApiServers,
}

impl Proxy {
    pub fn is_kube_proxy(&self) -> bool {
        self.program == Some(Program::KubeProxy)
    }

    pub fn is_nodegate(&self) -> bool {
        self.program == Some(Program::NodegateProxy)
    }

    pub fn summary(&self) -> report::Proxy {
        let program = self.program.map(|_| if self.is_nodegate() { "nodegate" } else { "kube-proxy" });
        report::Proxy { program, mode: self.config.mode().name(), object: self.object.clone() }
    }

    fn unknown(config: Option<Config>) -> Self {
        let defaults = || load(&[], None).expect("the default settings are valid");
        Self {
            program: None,
            object: None,
            namespace: String::new(),
            pod_spec: None,
            only_on: None,
            api_servers: ApiServers::default(),
            is_assumed: config.is_none(),
            config: config.unwrap_or_else(defaults),
        }
    }
}

/// At least one proxy, with nodegate's first.
pub fn read(cluster: &dyn Cluster, report: &mut Report) -> Vec<Proxy> {
    let found = report.checking("Which proxy runs, and its settings", daemons(cluster));
    let mut proxies: Vec<_> = found
        .iter()
        .flatten()
        .filter_map(Daemon::recognise)
        .map(|it| of_daemon(cluster, &it, report))
        .collect();
    proxies.sort_by_key(|proxy| !proxy.is_nodegate());
    if proxies.is_empty() {
        let config = loose_config(cluster).and_then(|it| report.checking("The proxy's configuration", it));
        if config.is_none() {
            let cause = match (found.is_some(), cluster.is_live()) {
                (false, _) => "The proxy is unknown",
                (_, false) => "The files hold no proxy's DaemonSet or configuration",
                _ => {
                    "Neither nodegate nor kube-proxy was found, so another program may carry Services in its own way"
                }
            };
            report.assumed.push(format!("{cause}. Shown for nodegate with {DEFAULTS}."));
        }
        proxies.push(Proxy::unknown(config));
    }
    proxies
}

/// The DaemonSets that run a proxy, or else one static pod that does.
fn daemons(cluster: &dyn Cluster) -> Result<Vec<Value>, String> {
    let if_proxy = |object: Value| Daemon::recognise(&object)?.program.is_proxy().then_some(object);
    let everywhere = Kind::DaemonSet.all().filter(cluster, if_proxy);
    let mut found = everywhere.or_else(|_| Kind::DaemonSet.within(SYSTEM).filter(cluster, if_proxy))?;
    for label in STATIC_POD_LABELS {
        if found.is_empty() {
            found.extend(Kind::Pod.within(SYSTEM).labelled([label]).first(cluster)?.and_then(if_proxy));
        }
    }
    Ok(found)
}

/// The static pods that serve any of these nodes, as on GKE, where a DaemonSet stands idle beside them.
pub fn static_pods(cluster: &dyn Cluster, nodes: &BTreeSet<&str>, report: &mut Report) -> Option<Proxy> {
    let (mut sample, mut served) = (None, BTreeSet::new());
    for label in STATIC_POD_LABELS {
        let query = Kind::Pod.within(SYSTEM).labelled([label]);
        let query = match nodes.first() {
            Some(node) if nodes.len() == 1 => query.on_node(node),
            _ => query,
        };
        let outcome = cluster.each(&query, &mut |pod| {
            let node = text(&pod["spec"]["nodeName"]);
            if nodes.contains(node)
                && Daemon::recognise(&pod).is_some_and(|it| it.is_static() && it.program.is_proxy())
            {
                served.insert(node.to_owned());
                sample.get_or_insert(pod);
            }
        });
        report.checking("Whether static pods serve the nodes that no DaemonSet covers", outcome)?;
    }
    Some(Proxy { only_on: Some(served), ..of_daemon(cluster, &Daemon::recognise(&sample?)?, report) })
}

fn of_daemon(cluster: &dyn Cluster, daemon: &Daemon<'_>, report: &mut Report) -> Proxy {
    let kind = if daemon.is_pod() { "Pod" } else { "DaemonSet" };
    let object = format!("{kind} {}/{}", daemon.namespace(), daemon.name());
    let (arguments, unknown) = literal_arguments(&daemon.arguments);
    for word in unknown.into_iter().filter(|word| may_be_decisive(word)) {
        report.assumed.push(format!("{word} of {object} is set on each node, and was taken to be absent."));
    }
    let file =
        daemon.flag("config").filter(|path| !path.is_empty()).map(|path| config_file(cluster, daemon, path));
    let loaded = file.transpose().and_then(|file| load(&arguments, file.as_deref()));
    let config = report.checking(&format!("The settings of {object}"), loaded);
    if config.is_none() {
        report.assumed.push(format!("{object} has {DEFAULTS}."));
    } else if daemon.is_pod() {
        report.assumed.push(format!("Every proxy that is a static pod has the settings of {object}."));
    }
    let api_servers = (daemon.program == Program::NodegateProxy).then(|| {
        let path = config.as_ref().and_then(|config| config.kubeconfig()?.to_str());
        ApiServers::of(daemon, path.and_then(|path| config_file(cluster, daemon, path).ok()).as_deref())
    });
    Proxy {
        api_servers: api_servers.unwrap_or_default(),
        program: Some(daemon.program),
        object: Some(object),
        namespace: daemon.namespace().to_owned(),
        pod_spec: (!daemon.is_pod()).then(|| daemon.pod_spec.clone()),
        ..Proxy::unknown(config)
    }
}

/// The arguments as they stand, and the flags or whole words whose value only the node knows.
fn literal_arguments(arguments: &[String]) -> (Vec<&str>, Vec<&str>) {
    let (mut kept, mut unknown) = (Vec::<&str>::new(), Vec::new());
    for word in arguments {
        if !is_unresolved(word) {
            kept.push(word);
        } else if word.starts_with('-') {
            unknown.extend(word.split('=').next());
        } else {
            let awaits_value = |flag: &mut &str| flag.starts_with('-') && Invocation::parse([*flag]).is_err();
            unknown.push(kept.pop_if(awaits_value).unwrap_or(word));
        }
    }
    (kept, unknown)
}

fn may_be_decisive(word: &str) -> bool {
    word.strip_prefix("--").is_none_or(|name| DECISIVE_FLAGS.contains(&name.replace('_', "-").as_str()))
}

fn config_file(cluster: &dyn Cluster, daemon: &Daemon<'_>, path: &str) -> Result<String, String> {
    let Some(Source::ConfigMap { name, key }) = daemon.source(path) else {
        return Err(format!("its configuration, {path}, does not come from a ConfigMap"));
    };
    let found = Kind::ConfigMap.within(daemon.namespace()).named(&name).first(cluster)?;
    let content = found.and_then(|it| it["data"][&key].as_str().map(str::to_owned));
    content.ok_or_else(|| format!("found no ConfigMap {}/{name} with the key {key}", daemon.namespace()))
}

/// A KubeProxyConfiguration among files that have no DaemonSet to say that it is in use.
fn loose_config(cluster: &dyn Cluster) -> Option<Result<Config, String>> {
    const KIND: &str = "KubeProxyConfiguration";
    let content = |object: Value| match object["data"].as_object() {
        _ if object["kind"] == KIND => Some(object.to_string()),
        data => data?.values().map(text).find(|it| it.contains(KIND)).map(str::to_owned),
    };
    let found = (!cluster.is_live()).then(|| Kind::ConfigMap.all().filter(cluster, content))?;
    Some(load(&[], Some(found.ok()?.first()?)))
}

fn load(arguments: &[&str], file: Option<&str>) -> Result<Config, String> {
    let loaded = Invocation::parse(arguments).and_then(|mut invocation| match file {
        Some(content) => invocation.load_bytes(content.as_bytes(), "its configuration"),
        None => {
            // A path in a container means nothing on this machine.
            invocation.config_file = None;
            invocation.load()
        }
    });
    let in_one_line = |error: String| error.split_whitespace().collect::<Vec<_>>().join(" ");
    loaded.map(|loaded| loaded.config).map_err(|error| in_one_line(error.to_string()))
}
