//! `left-behind`: rules of a nodegate that no longer runs.

use install::Leftovers;

use crate::prelude::*;
use crate::shared::overlap::daemons_for;

pub fn check(cluster: &Cluster, out: &mut Findings) {
    for component in Component::ALL.into_iter().filter(|_| cluster.is_live()) {
        let daemons = daemons_for(cluster, component);
        if daemons.iter().any(|it| it.program.is_nodegate()) {
            continue;
        }
        out.about(&Target::new(component.object_name(), None));
        let others = Vec::from_iter(daemons.iter().map(|it| &it.workload).filter(|it| !it.is_pod()));
        let impact = match component {
            Component::Proxy => {
                "They follow no change. Unless kube-proxy has synced, connections go to pods that may be gone."
            }
            Component::Iam => "They keep pods from the metadata service, also after a reboot.",
        };
        for leftovers in out.require(Leftovers::find(&cluster.source, component, &others)).unwrap_or_default()
        {
            let uninstall =
                cluster.commands.in_cluster("uninstall").arg(format!("--component={}", component.name()));
            let uninstall = leftovers
                .namespace_to_confirm()
                .into_iter()
                .fold(uninstall, |it, name| it.arg(format!("--namespace={name}")));
            let found = format!("Nodes may still have nodegate's rules, because {}.", leftovers.history);
            let fix = Fix::new(
                format!("Remove them. This runs {} on the nodes.", leftovers.image.name),
                [uninstall],
            );
            out.add(Warning, found, impact, fix).affecting("Nodes", leftovers.nodes);
        }
    }
}
