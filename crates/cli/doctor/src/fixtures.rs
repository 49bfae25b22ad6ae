//! Builds the input of a check from a few lines of YAML, for unit tests.

use host::report::NodeReport;
use serde_json::{Value, json};

use crate::commands::Commands;
use crate::finding::{Finding, Findings, Severity};
use crate::input::{Cluster, DaemonPod, Host};
use crate::{Options, checks};

fn commands() -> Commands {
    Commands::new(&model::Access::default(), "nodegate")
}

/// A cluster of these objects, each written as YAML.
pub fn cluster(objects: &[&str]) -> Cluster {
    let files = files::parse(objects.join("\n---\n").as_bytes(), "input").unwrap();
    let options = Options { max_data_age: std::time::Duration::from_secs(30), ..Options::default() };
    Cluster::read(model::Source::Files(model::FileSet::new(files, None)), &options, commands()).unwrap()
}

/// A DaemonSet in kube-system, with a ServiceAccount of its own name. `container` and `pod_spec` are YAML fields.
pub fn daemon_set(name: &str, container: &str, pod_spec: &str) -> String {
    let spec = format!("{{serviceAccount: {name}, containers: [{{name: main, {container}}}], {pod_spec}}}");
    format!(
        "{{kind: DaemonSet, metadata: {{name: {name}, namespace: kube-system}}, spec: {{template: {{spec: {spec}}}}}}}"
    )
}

/// A pod that the DaemonSet `owner` created.
pub fn pod_of(owner: &str, container: &str, pod_spec: &str) -> String {
    let owners = format!("[{{kind: DaemonSet, name: {owner}}}]");
    let metadata = format!("{{name: {owner}-a, namespace: kube-system, ownerReferences: {owners}}}");
    format!(
        "{{kind: Pod, metadata: {metadata}, spec: {{containers: [{{name: main, {container}}}], {pod_spec}}}}}"
    )
}

/// A Deployment in the namespace `shop`. `template` holds the fields of its pod template.
pub fn deployment(name: &str, template: &str) -> String {
    format!(
        "{{kind: Deployment, metadata: {{name: {name}, namespace: shop}}, spec: {{template: {{{template}}}}}}}"
    )
}

/// A live cluster's view of one pod of nodegate's DaemonSet. `state` is its answer to `GET /state`.
pub fn with_pod(daemon_set: &str, pod: &str, state: Option<Value>) -> Cluster {
    let mut pod = DaemonPod::new(
        &model::Typed::from_json(yaml::documents(pod.as_bytes(), "pod").unwrap().remove(0)).unwrap(),
    );
    pod.state = state.map_or(pod.state, |state| Ok(serde_json::from_value(state).unwrap()));
    let mut cluster = cluster(&[daemon_set]);
    cluster.daemons[0].pods = Some(Ok(vec![pod]));
    cluster
}

/// What the check `id` makes of a proxy's pod that reports fresh data and the fields of `state`.
pub fn check_state(id: &str, mut state: Value) -> Outcome {
    state["dataAgeSeconds"] = 0.into();
    check_cluster(
        id,
        &with_pod(&daemon_set("proxy", "command: [nodegate, proxy]", ""), "{kind: Pod}", Some(state)),
    )
}

/// A dual-stack machine on which nothing is wrong.
pub fn healthy_host() -> Host {
    let tables = json!({
        "kubeProxyNftables": false, "kubeProxyIptables": false, "nodegateProxy": false, "nodegateIam": false,
    });
    let family = json!({
        "inUse": true, "support": {"lacks": null, "canReject": true}, "forwarding": true,
        "bridgeNetfilter": true, "tables": tables, "kubeProxyLegacy": false,
        "forwardIptablesNft": null, "forwardIptablesLegacy": null, "forwardNftables": null,
    });
    let report = json!({
        "version": 1, "kernel": "5.13.0-9", "conntrack": {"count": 74, "max": 100}, "podBridge": null,
        "ipvs": false, "ipv4": family, "ipv6": family,
    });
    let report = NodeReport::from_json(&report.to_string()).unwrap();
    Host { name: "node".into(), report, is_proxy_listening: false, has_net_admin: true, commands: commands() }
}

/// What the check `id` makes of these objects.
pub fn check(id: &str, objects: &[&str]) -> Outcome {
    check_cluster(id, &cluster(objects))
}

pub fn check_cluster(id: &str, cluster: &Cluster) -> Outcome {
    Outcome::of(id, checks::run_on_cluster(cluster))
}

/// What the check `id` makes of a healthy machine, after `change`.
pub fn check_host(id: &str, change: impl FnOnce(&mut Host)) -> Outcome {
    let mut host = healthy_host();
    change(&mut host);
    Outcome::of(id, checks::run_on_host(&host))
}

/// The results of one check.
#[derive(Debug)]
pub struct Outcome(Findings);

impl Outcome {
    fn of(id: &str, mut results: Findings) -> Self {
        assert!(checks::CHECKS.iter().any(|check| check.id == id), "there is no check {id}");
        results.all.retain(|it| it.id == id);
        results.not_checked.retain(|it| it.id == id);
        Self(results)
    }

    /// There is exactly one finding. It has this severity, and its evidence holds `text`.
    #[track_caller]
    pub fn assert_finds(&self, severity: Severity, text: &str) -> &Finding {
        let is_match = |it: &Finding| it.severity == severity && it.found.contains(text);
        assert!(matches!(&self.0.all[..], [only] if is_match(only)), "{:#?}", self.0);
        &self.0.all[0]
    }

    #[track_caller]
    pub fn assert_no_finding(&self) -> &Self {
        assert!(self.0.all.is_empty(), "{:#?}", self.0);
        self
    }

    /// The check was made in full, and found nothing.
    #[track_caller]
    pub fn assert_passes(&self) {
        assert!(self.0.all.is_empty() && self.0.not_checked.is_empty(), "{:#?}", self.0);
    }

    #[track_caller]
    pub fn assert_skips(&self, reason: &str) -> &Self {
        assert!(self.0.not_checked.iter().any(|it| it.reason.contains(reason)), "{:#?}", self.0);
        self
    }
}
