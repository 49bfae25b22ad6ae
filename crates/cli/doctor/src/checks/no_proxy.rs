//! `no-proxy`: a cluster in which nothing implements Services.

use crate::input::Input;
use crate::prelude::*;
use crate::shared::overlap::daemons_for;

/// The DaemonSets of the network plugins that can do a proxy's job.
const PLUGINS: [&str; 6] = ["cilium", "anetd", "kube-router", "antrea-agent", "ovnkube-node", "kube-ovn-cni"];

pub fn check(cluster: &Cluster, out: &mut Findings) {
    // Files may hold only a part of a cluster.
    let (Some(api), Ok(nodes)) = (cluster.source.api(), &cluster.nodes) else { return };
    let in_need = nodes.iter().filter(|node| node.is_linux() && !node.is_virtual() && !node.has_own_proxy());
    let names = Vec::from_iter(in_need.map(|node| &node.name));
    let has_unread_daemons = cluster.unread.iter().any(|it| it.inputs.contains(&Input::Daemons));
    if names.is_empty() || has_unread_daemons || !daemons_for(cluster, Component::Proxy).is_empty() {
        return;
    }
    out.about(&Target::new("Cluster", None));
    let mut daemon_sets =
        cluster.workloads.iter().map(|it| &it.reference).filter(|it| it.kind == "DaemonSet");
    let plugin = daemon_sets.find(|it| PLUGINS.contains(&it.name())).map(ObjectRef::name);
    let plugin = plugin.or_else(|| has_calico_ebpf(api).then_some("Calico's eBPF mode"));
    if let Some(other) = plugin.or(api.version().contains("+k3s").then_some("k3s")) {
        return out
            .skip(format!("no proxy was found, but {other} may do its job; `nodegate check` finds out"));
    }
    let fix = Fix::new("Install one.", [cluster.commands.install().arg("--image=IMAGE").arg("--dry-run")]);
    let impact =
        "No Service works on a new node, and the rules that other nodes may still have follow no change.";
    let finding = out.add(Critical, "No pod runs kube-proxy or nodegate's proxy.", impact, fix);
    finding
        .unless(Some("a proxy may run outside any pod; `nodegate check` finds out"))
        .affecting("Nodes", names);
}

fn has_calico_ebpf(api: &model::Api) -> bool {
    #[derive(Default, serde::Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Felix {
        spec: Option<Box<Felix>>,
        bpf_enabled: bool,
    }
    let felix =
        api.get::<Felix>(&ObjectRef::new("crd.projectcalico.org/v1", "FelixConfiguration", "", "default"));
    felix.ok().flatten().and_then(|it| it.spec).is_some_and(|spec| spec.bpf_enabled)
}
