//! Plans for clusters that are written out as objects. No API server is involved.

use clap::Parser;
use model::roles::RoleUse;
use model::{Component, FileSet, ObjectRef, Query, Source, WorkloadKind};
use serde_json::{Value, json};

use super::{Change, ForwardCheck, Plan};
use crate::error::Result;
use crate::handover::{NodeState, Side};
use crate::record::Goal;
use crate::snapshot::Snapshot;
use crate::{InstallOptions, UninstallOptions};

#[derive(Parser)]
enum Command {
    Install(Box<InstallOptions>),
    Uninstall(Box<UninstallOptions>),
}

struct Cluster {
    version: &'static str,
    objects: Vec<Value>,
}

impl Cluster {
    /// Two nodes, in the pools `a` and `b`, and two API servers.
    fn new() -> Self {
        let node = |name: &str| {
            json!({
                "kind": "Node",
                "metadata": {"name": name, "labels": {"pool": name, "kubernetes.io/os": "linux"}},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            })
        };
        let kubernetes = json!({"name": "kubernetes", "namespace": "default"});
        let endpoints = json!([{"addresses": ["203.0.113.2"]}, {"addresses": ["203.0.113.3"]}]);
        let objects = vec![
            node("a"),
            node("b"),
            json!({"kind": "Service", "metadata": kubernetes, "spec": {"clusterIP": "198.18.0.1"}}),
            json!({"kind": "EndpointSlice", "metadata": kubernetes, "ports": [{"port": 6443}], "endpoints": endpoints}),
        ];
        Self { version: "v1.34.3", objects }
    }

    fn with(mut self, object: Value) -> Self {
        self.objects.push(object);
        self
    }

    fn with_config_map(self, name: &str, data: Value) -> Self {
        let metadata = json!({"name": name, "namespace": "kube-system"});
        self.with(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}))
    }

    /// A DaemonSet that runs `program` with the ConfigMap of that name at `/etc/proxy`, and has a pod on each node.
    fn with_daemon(self, program: &str, change: impl FnOnce(&mut Value)) -> Self {
        let container = json!({
            "name": program,
            "image": format!("{program}:v1.34.3"),
            "command": [program],
            "volumeMounts": [{"name": "files", "mountPath": "/etc/proxy"}],
        });
        let mut pod = json!({"containers": [container], "volumes": [{"name": "files", "configMap": {"name": program}}]});
        change(&mut pod);
        self.with_running(json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": program, "namespace": "kube-system", "uid": "1"},
            "spec": {
                "selector": {"matchLabels": {"app": program}},
                "updateStrategy": {"type": "RollingUpdate"},
                "template": {"metadata": {"labels": {"app": program}}, "spec": pod},
            },
        }))
    }

    fn with_kube_proxy(self, container: Value) -> Self {
        self.with_daemon("kube-proxy", |pod| {
            pod["containers"][0].as_object_mut().unwrap().extend(container.as_object().unwrap().clone());
        })
    }

    fn with_running(mut self, daemon_set: Value) -> Self {
        let name = daemon_set["metadata"]["name"].as_str().unwrap();
        for node in ["a", "b"] {
            let metadata = json!({
                "name": format!("{name}-{node}"),
                "namespace": "kube-system",
                "labels": daemon_set["spec"]["selector"]["matchLabels"],
                "ownerReferences": [{"kind": "DaemonSet", "name": name}],
            });
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            self.objects.push(
                json!({"kind": "Pod", "metadata": metadata, "spec": {"nodeName": node}, "status": status}),
            );
        }
        self.with(daemon_set)
    }

    /// The cluster after `install` with these flags has finished.
    fn installed(mut self, flags: &str) -> Self {
        let Plan { mut record, goal, store, .. } = self.install(flags).unwrap();
        (record.incumbent, record.fallback, record.goal) = (None, None, None);
        self.objects.retain(|it| it["kind"] != "DaemonSet" && it["kind"] != "Pod");
        self.objects.extend(goal.supporting().iter().map(|it| it.json().clone()));
        self.with_running(json!(goal.daemon_set()))
            .with_config_map(store.reference.name(), json!({"record.json": record.to_json("run")}))
    }

    fn source(&self) -> Source {
        Source::Files(FileSet::new(
            files::parse(json!(self.objects).to_string().as_bytes(), "cluster").unwrap(),
            None,
        ))
    }

    fn plan(&self, command: &str) -> Result<Vec<Plan>> {
        let snapshots = Component::ALL.map(|it| Snapshot::read(&self.source(), self.version, it).unwrap());
        match Command::parse_from(["nodegate"].into_iter().chain(command.split_whitespace())) {
            Command::Install(options) => super::install(snapshots.into(), &options, None),
            Command::Uninstall(options) => super::uninstall(&snapshots, &options),
        }
    }

    fn install(&self, flags: &str) -> Result<Plan> {
        Ok(self.plan(&format!("install --image=nodegate:2 {flags}"))?.remove(0))
    }

    #[track_caller]
    fn assert_refuses(&self, flags: &str, cause: &str) {
        let error = self.install(flags).err().expect("the plan is refused").to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// The API servers of the daemon that the plan installs.
fn servers(plan: &Plan) -> Vec<String> {
    let daemon = plan.goal.daemon_set().unwrap().daemon.clone();
    let fetch = |it: &ObjectRef| crate::objects::find(plan.goal.supporting(), it);
    let resolved = model::daemon::Resolved::new(daemon, model::daemon::PerNodeFlags::Omit, &fetch);
    resolved.servers.known.iter().map(|server| server.url.authority()).collect()
}

fn deletions(plan: &Plan) -> Vec<String> {
    plan.changes
        .iter()
        .filter_map(|it| if let Change::Delete(it) = it { Some(it.to_string()) } else { None })
        .collect()
}

fn kubeconfig(clusters: &[&str]) -> String {
    let entry = |server: &&str| json!({"name": server, "cluster": {"server": format!("https://{server}")}});
    let contexts = json!([{"name": "it", "context": {"cluster": clusters.last()}}]);
    json!({"current-context": "it", "contexts": contexts, "clusters": Vec::from_iter(clusters.iter().map(entry))}).to_string()
}

fn with_kubeconfig(clusters: &[&str]) -> Cluster {
    let cluster = Cluster::new().with_kube_proxy(json!({"args": ["--kubeconfig=/etc/proxy/kubeconfig"]}));
    cluster.with_config_map("kube-proxy", json!({"kubeconfig": kubeconfig(clusters)}))
}

#[test]
fn an_empty_cluster_gets_the_proxy_with_every_api_server() {
    let plan = Cluster::new().install("").unwrap();
    assert_eq!((plan.component, plan.record.fallback.as_ref()), (Component::Proxy, Some(&Goal::Predecessor)));
    assert_eq!(servers(&plan), ["203.0.113.2:6443", "203.0.113.3:6443"]);
}

#[test]
fn a_server_that_cannot_be_read_must_be_given() {
    let cluster = Cluster::new().with_kube_proxy(json!({"args": ["--kubeconfig=/on/the/node"]}));
    cluster.assert_refuses("", "pass it as --api-server");
    assert_eq!(servers(&cluster.install("--api-server=https://lb:6443").unwrap()), ["lb:6443"]);
}

#[test]
fn the_load_balancer_of_the_kubeconfigs_current_cluster_is_kept() {
    assert_eq!(servers(&with_kubeconfig(&["old:6443", "lb:6443"]).install("").unwrap()), ["lb:6443"]);
}

#[test]
fn a_load_balancer_in_the_host_variable_alone_is_kept() {
    let cluster =
        Cluster::new().with_kube_proxy(json!({"env": [{"name": "KUBERNETES_SERVICE_HOST", "value": "lb"}]}));
    assert_eq!(servers(&cluster.install("").unwrap()), ["lb:443"]);
}

#[test]
fn a_load_balancer_in_a_secrets_kubeconfig_is_kept_and_the_secret_is_not_backed_up() {
    let metadata = json!({"name": "key", "namespace": "kube-system"});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"k": kubeconfig(&["lb:1"])}});
    let cluster = Cluster::new().with(secret).with_daemon("kube-proxy", |pod| {
        pod["containers"][0]["args"] = json!(["--kubeconfig=/etc/proxy/k"]);
        pod["volumes"] = json!([{"name": "files", "secret": {"secretName": "key"}}]);
    });
    let plan = cluster.install("").unwrap();
    assert_eq!(servers(&plan), ["lb:1"]);
    assert_eq!(plan.record.replaced.unwrap().companions, []);
}

#[test]
fn one_api_servers_own_address_is_joined_by_the_others() {
    let plan = with_kubeconfig(&["203.0.113.3:6443"]).install("").unwrap();
    assert_eq!(servers(&plan), ["203.0.113.3:6443", "203.0.113.2:6443"]);
}

#[test]
fn the_cluster_ip_is_not_carried_over() {
    assert_eq!(
        servers(&with_kubeconfig(&["198.18.0.1"]).install("").unwrap()),
        ["203.0.113.2:6443", "203.0.113.3:6443"]
    );
}

#[test]
fn a_load_balancer_that_is_named_kubernetes_is_kept() {
    assert_eq!(servers(&with_kubeconfig(&["kubernetes:6443"]).install("").unwrap()), ["kubernetes:6443"]);
}

#[test]
fn uninstall_goes_by_the_recorded_namespace_and_not_by_a_leftover() {
    let mut cluster = with_kubeconfig(&["lb:6443"]).installed("");
    let mut leftover = cluster.objects.iter().find(|it| it["kind"] == "DaemonSet").unwrap().clone();
    leftover["metadata"]["namespace"] = "default".into();
    cluster.objects.insert(0, leftover);
    let plan = cluster.plan("uninstall").unwrap().remove(0);
    assert_eq!((plan.record.incumbent, plan.nodes[0].label), (Some(Side::Nodegate), None));
}

#[test]
fn the_cluster_ip_is_refused_as_a_flag() {
    Cluster::new().assert_refuses("--api-server=https://198.18.0.1", "is the kubernetes Service");
}

#[test]
fn the_backup_keeps_unknown_fields_and_drops_the_servers_own() {
    let cluster =
        Cluster::new().with_kube_proxy(json!({"future": {"a": 1}})).with_config_map("kube-proxy", json!({}));
    let plan = cluster.install("").unwrap();
    assert_eq!(deletions(&plan), ["DaemonSet kube-system/kube-proxy"]);
    let backup = json!(plan.record.replaced);
    assert_eq!(backup["daemonSet"]["spec"]["template"]["spec"]["containers"][0]["future"], json!({"a": 1}));
    assert_eq!(backup["daemonSet"]["metadata"], json!({"name": "kube-proxy", "namespace": "kube-system"}));
    assert_eq!(backup["companions"][0]["kind"], "ConfigMap");
}

#[test]
fn a_variable_is_carried_over_with_its_unknown_fields() {
    let variable = json!({"name": "A", "valueFrom": {"futureRef": {"key": "a"}}});
    let plan = Cluster::new().with_kube_proxy(json!({"env": [variable]})).install("").unwrap();
    assert_eq!(
        json!(plan.goal.daemon_set())["spec"]["template"]["spec"]["containers"][0]["env"][2],
        variable
    );
}

#[test]
fn a_configuration_outside_any_config_map_must_be_passed() {
    Cluster::new()
        .with_kube_proxy(json!({"args": ["--config=/on/the/node"]}))
        .assert_refuses("", "pass it as --config");
}

#[test]
fn a_node_selector_makes_a_stage_that_keeps_the_predecessor() {
    let plan = Cluster::new().with_kube_proxy(json!({})).install("--node-selector=pool=b").unwrap();
    let targets = Vec::from_iter(plan.nodes.iter().map(|node| node.target(&plan.goal)));
    assert_eq!(targets, [Side::Predecessor, Side::Nodegate]);
    assert_eq!(deletions(&plan), [""; 0]);
}

#[test]
fn a_node_selector_that_matches_no_node_is_refused() {
    Cluster::new()
        .with_kube_proxy(json!({}))
        .assert_refuses("--node-selector=pool=c", "no node has the labels");
}

#[test]
fn a_selector_in_an_upgrade_names_a_stage_and_takes_the_proxy_from_no_node() {
    let plan = Cluster::new().installed("").install("--node-selector=pool=a").unwrap();
    let updated = plan.nodes.iter().filter(|node| node.needs_update(&plan.goal, &plan.record, None));
    assert_eq!(Vec::from_iter(updated.map(|node| node.name())), ["a"]);
    assert!(plan.nodes.iter().all(|node| node.target(&plan.goal) == Side::Nodegate));
}

#[test]
fn installing_again_plans_the_same_objects() {
    let goal = with_kubeconfig(&["lb:6443"]).install("-- --v=3").unwrap().goal;
    let again = with_kubeconfig(&["lb:6443"]).installed("-- --v=3").install("").unwrap();
    assert_eq!((again.goal, again.record.incumbent), (goal, None));
}

#[test]
fn an_upgrade_falls_back_to_the_running_image() {
    let plan = Cluster::new().installed("").plan("install --image=nodegate:3").unwrap().remove(0);
    assert_eq!(plan.record.fallback.unwrap().daemon_set().unwrap().daemon.image(), "nodegate:2");
}

#[test]
fn the_namespace_cannot_be_moved() {
    Cluster::new().installed("").assert_refuses("--namespace=other", "cannot be moved");
}

#[test]
fn a_node_that_runs_both_daemons_has_to_be_moved() {
    let plan = Cluster::new().installed("").with_kube_proxy(json!({})).install("").unwrap();
    assert_eq!(plan.nodes[0].label, Some(NodeState::MovingTo(Side::Nodegate)));
}

#[test]
fn the_forward_chain_is_checked_only_for_nftables_mode() {
    let check = |cluster: Cluster, flags| cluster.install(flags).unwrap().forward_check;
    assert_eq!(check(Cluster::new(), ""), ForwardCheck::Nowhere);
    assert_eq!(check(Cluster::new(), "-- --proxy-mode=nftables"), ForwardCheck::OnTakeover);
    assert_eq!(check(Cluster::new().installed(""), "-- --proxy-mode=nftables"), ForwardCheck::Everywhere);
}

#[test]
fn kubeadm_is_told_to_leave_kube_proxy_out() {
    let config = json!({"ClusterConfiguration": "apiVersion: kubeadm.k8s.io/v1beta4\nproxy: {}\n"});
    let plan = Cluster::new().with_config_map("kubeadm-config", config).install("").unwrap();
    assert!(plan.changes.contains(&Change::DisableKubeadmProxy));
}

#[test]
fn an_old_kubeadm_loses_kube_proxys_config_map() {
    let config = json!({"ClusterConfiguration": "apiVersion: kubeadm.k8s.io/v1beta3\n"});
    let plan = with_kubeconfig(&["lb:6443"]).with_config_map("kubeadm-config", config).install("").unwrap();
    assert_eq!(deletions(&plan), ["ConfigMap kube-system/kube-proxy", "DaemonSet kube-system/kube-proxy"]);
}

#[test]
fn a_distribution_that_owns_kube_proxy_is_known_by_its_version() {
    for (version, owner) in [("v1.34.1-eks-113cf36", "belongs to EKS"), ("v1.34.1+k0s", "belongs to k0s")] {
        let cluster = Cluster { version, ..Cluster::new() };
        let cluster = cluster.with_kube_proxy(json!({}));
        cluster.assert_refuses("", owner);
        assert!(cluster.install("--owner-disabled").is_ok());
    }
}

#[test]
fn talos_is_known_by_its_nodes() {
    let mut cluster = Cluster::new().with_kube_proxy(json!({}));
    cluster.objects[0]["status"]["nodeInfo"] = json!({"osImage": "Talos (v1.9.1)"});
    cluster.assert_refuses("", "belongs to Talos");
}

#[test]
fn a_distribution_owns_neither_kube2iam_nor_nodegate() {
    let on_eks = |cluster| Cluster { version: "v1.34.1-eks-113cf36", ..cluster };
    assert!(on_eks(Cluster::new().with_daemon("kube2iam", |_| {})).install("").is_ok());
    let mut unrecorded = Cluster::new().installed("");
    unrecorded.objects.pop();
    assert!(on_eks(unrecorded).install("").is_ok());
}

#[test]
fn the_proxy_within_k3s_must_be_switched_off_first() {
    Cluster { version: "v1.34.1+k3s1", ..Cluster::new() }.assert_refuses("", "--disable-kube-proxy");
}

#[test]
fn a_namespace_is_annotated_with_the_roles_in_use() {
    let metadata =
        json!({"name": "web", "namespace": "shop", "annotations": {"iam.amazonaws.com/role": "web"}});
    let cluster = Cluster::new()
        .with_daemon("kube2iam", |_| {})
        .with(json!({"kind": "Namespace", "metadata": {"name": "shop"}}))
        .with(json!({"kind": "Pod", "metadata": metadata, "spec": {"nodeName": "a"}}));
    let (mut plan, source) = (cluster.install("").unwrap(), cluster.source());
    let change = plan.role_change.take().unwrap();
    let uses =
        source.filter_map(&WorkloadKind::Pod.within(""), |it| RoleUse::of(&it, &change.after)).unwrap();
    plan.keep_roles(&change, &source.list(&Query::all()).unwrap(), &uses);
    let annotations =
        Vec::from_iter(plan.namespace_annotations().map(|it| (it.namespace.name(), &*it.value)));
    assert_eq!(annotations, [("shop", r#"["web"]"#)]);
    assert!(plan.blocker.is_none());
}

#[test]
fn uninstall_restores_the_backup_and_deletes_what_install_made() {
    let plan = with_kubeconfig(&["lb:6443"]).installed("").plan("uninstall").unwrap().remove(0);
    let created = plan
        .changes
        .iter()
        .filter_map(|it| if let Change::CreateIfAbsent(it) = it { Some(&it.kind) } else { None });
    assert_eq!(Vec::from_iter(created), ["ConfigMap", "DaemonSet"]);
    assert_eq!(deletions(&plan).len(), 5);
    assert_eq!(plan.warnings, [""; 0]);
}

#[test]
fn uninstall_warns_of_nodes_that_are_left_without_a_proxy() {
    let plan = Cluster::new().installed("").plan("uninstall").unwrap().remove(0);
    assert_eq!(plan.warnings, ["nothing takes over on 2 nodes, so no Service will work there: a and b"]);
}

#[test]
fn uninstall_warns_when_kube_proxy_comes_back_in_another_mode() {
    let cluster = Cluster::new().with_kube_proxy(json!({})).installed("-- --proxy-mode=nftables");
    assert!(cluster.plan("uninstall").unwrap()[0].warnings.is_empty(), "kube-proxy gets the flag");
    let warnings = &cluster.plan("uninstall --original-settings").unwrap()[0].warnings;
    assert!(warnings.iter().any(|it| it.contains("comes back in iptables mode")), "{warnings:?}");
}

#[test]
fn an_ipvs_scheduler_is_carried_over_or_stops_the_install() {
    let with = |scheduler: &str| {
        let arguments =
            ["--master=https://lb:6443", "--proxy-mode=ipvs", &format!("--ipvs-scheduler={scheduler}")];
        Cluster::new().with_kube_proxy(json!({"args": arguments}))
    };
    let says = |plan: Plan, text: &str| plan.notes.iter().any(|note| note.contains(text));
    assert!(says(with("mh").install("").unwrap(), "mh becomes source-hash"));
    with("lblc").assert_refuses("", "ipvs.scheduler is 'lblc', which is none of the IPVS schedulers");
    assert!(says(with("lblc").install("--set ipvs.scheduler=lc").unwrap(), "lc becomes least-connections"));
    assert!(says(with("lblc").install("--set ipvs.scheduler=").unwrap(), "will be chosen at random"));
    with("rr").assert_refuses(
        "-- --scheduler=source-hash",
        "--scheduler is ignored because ipvs.scheduler is 'rr'",
    );
}
