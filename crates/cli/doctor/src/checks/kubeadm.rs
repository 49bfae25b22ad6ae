//! `will-be-reinstalled`: a kube-proxy that the next `kubeadm upgrade` brings back.

use ops::daemons::Program;
use ops::json::items;
use ops::kubeadm::{CONFIG_MAP, disables_proxy, lacks_proxy_switch};
use ops::terminal::short_list;

use crate::inventory::{Kind, SYSTEM};
use crate::mend::Mend;
use crate::report::{Id, Label, Severity};
use crate::subject::Subject;
use crate::{Report, Scene};

pub fn check(scene: &Scene<'_>, report: &mut Report) {
    let (inventory, mender, id) = (scene.inventory, &scene.mender, Id::WillBeReinstalled);
    let is_stock =
        |it: &&Subject<'_>| it.daemon.program == Program::KubeProxy && it.daemon.name() == "kube-proxy";
    let proxies = scene.subjects.iter().filter(|it| it.daemon.program.is_proxy());
    let (stock, successors): (Vec<_>, Vec<_>) = proxies.partition(is_stock);
    // With no proxy that we know, a cluster has some other one; but files may just be incomplete.
    let has_ours = successors.iter().any(|it| it.daemon.program.is_nodegate());
    if !has_ours && (!stock.is_empty() || inventory.api.is_none()) {
        return;
    }
    let label = Label::new("ConfigMap", SYSTEM, CONFIG_MAP);
    let Some(Some((content, config))) = report.need(&[id], &label, inventory.kubeadm()) else { return };
    let (evidence, mend) = if lacks_proxy_switch(&config) {
        let map = inventory.get(Kind::CONFIG_MAP, SYSTEM, "kube-proxy");
        let Some(Some(_)) = report.need(&[id], &label, map) else { return };
        let mounts_it = |it: &&Subject<'_>| {
            items(&it.daemon.pod_spec["volumes"]).iter().any(|it| it["configMap"]["name"] == "kube-proxy")
        };
        let mend = match successors.iter().chain(&stock).copied().find(mounts_it) {
            Some(user) => {
                mender.edit(user, "Copy that ConfigMap to another name, mount the copy, and then delete it.")
            }
            None => {
                Mend::new("Delete that ConfigMap.", [mender.on("delete", "configmap", SYSTEM, "kube-proxy")])
            }
        };
        ("The ConfigMap kube-proxy exists, which tells this kubeadm that the addon is wanted.", mend)
    } else if !disables_proxy(&config) {
        let kind = "\nkind: ClusterConfiguration\n";
        let edit = match config["proxy"].is_null() && !content.contains("\nproxy:") {
            true => content.contains(kind).then(|| (kind, format!("{kind}proxy: {{disabled: true}}\n"))),
            false => ["\nproxy: {}", "\nproxy:\n  disabled: false"]
                .into_iter()
                .find(|old| content.contains(old))
                .map(|old| (old, "\nproxy: {disabled: true}".to_owned())),
        };
        let command = match edit {
            Some((old, new)) => mender.replace_text(SYSTEM, CONFIG_MAP, old, &new),
            None => mender.on("edit", "configmap", SYSTEM, CONFIG_MAP),
        };
        (
            "Its ClusterConfiguration does not say proxy.disabled: true.",
            Mend::new("Turn the addon off.", [command]),
        )
    } else {
        return;
    };
    let present = match &successors[..] {
        [] => "whatever carries Services now".to_owned(),
        _ => format!("the {}", short_list(successors.iter().map(|it| &it.label.object))),
    };
    let consequence =
        format!("The next `kubeadm upgrade` installs the stock kube-proxy, beside or over {present}.");
    report.add(label.finding(id, Severity::Warning, evidence).so(consequence, mend));
}
