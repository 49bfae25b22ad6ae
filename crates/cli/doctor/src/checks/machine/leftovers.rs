//! `proxy-leftovers`: rules that no running proxy keeps up.

use super::Audit;
use crate::mend::Mend;
use crate::report::{Id, Severity};
use crate::shell::Command;

/// kube-proxy's health and metrics ports, as `/proc/net/tcp` writes them.
const PROXY_PORTS: [&str; 2] = [":2810", ":2809"];

impl Audit<'_> {
    pub fn leftovers(&mut self) {
        let (id, mut has_ours) = (Id::ProxyLeftovers, false);
        let mut modes =
            [("nftables", false), ("iptables-nft", false), ("iptables-legacy", false), ("IPVS", false)];
        for (_, facts) in self.survey.families() {
            if let Some(tables) = self.known(id, &facts.tables) {
                modes[0].1 |= tables.kube_proxy_nftables;
                modes[1].1 |= tables.kube_proxy_iptables;
                has_ours |= tables.nodegate_proxy;
            }
            modes[2].1 |= self.known(id, &facts.kube_proxy_legacy) == Some(&true);
        }
        modes[3].1 = self.known(id, &self.survey.ipvs) == Some(&true);
        let [nftables, nft, legacy, ipvs] = modes.map(|(_, is_there)| is_there);
        // IPVS mode writes iptables rules too.
        let sets = usize::from(nftables) + usize::from(ipvs).max(usize::from(nft) + usize::from(legacy));
        let found =
            Vec::from_iter(modes.iter().filter(|(_, is_there)| *is_there).map(|(name, _)| *name)).join(", ");
        let is_running = a_proxy_listens();
        let situation = match (sets, has_ours, is_running) {
            (0, true, false) => {
                let mend = Mend::new(
                    "Start it again. If it is gone for good, remove them.",
                    [Command::new(self.program).then("proxy --cleanup")],
                );
                let evidence =
                    "nodegate's rules are here, but no proxy listens on port 10256 or 10249.".to_owned();
                return self.add(
                    id,
                    Severity::Warning,
                    evidence,
                    "They go on working, but follow no changes.",
                    mend,
                );
            }
            (0, ..) | (1, false, true) => return,
            (_, true, _) => "beside nodegate's",
            (_, _, false) => "but no proxy listens on port 10256 or 10249",
            _ => "though one proxy uses only one",
        };
        let cleanup = [Command::new(self.program).then("proxy --cleanup")];
        let mend = match (ipvs, is_running, has_ours) {
            (true, ..) => Mend::new(
                "Reboot; or stop kube-proxy, run this from its own image, and start the proxy that you want.",
                [Command::new("kube-proxy --cleanup")],
            ),
            // The command would take the rules of a nodegate that is at work.
            (_, true, true) => Mend::advice(
                "If kube-proxy is to stay, run `nodegate proxy --cleanup` once nodegate is stopped. If nodegate is \
                 to stay, make sure that it runs and then stop kube-proxy, whose rules it removes.",
            ),
            (_, true, false) => {
                Mend::new("Stop kube-proxy, run this, and start the proxy that you want.", cleanup)
            }
            (_, false, true) => Mend::new(
                "Start nodegate, which removes them. If no proxy is to run here, remove the rules of both.",
                cleanup,
            ),
            (_, false, false) => Mend::new("Remove them.", cleanup),
        };
        let evidence = format!("kube-proxy's rules are in {found}, {situation}.");
        self.add(
            id,
            Severity::Warning,
            evidence,
            "Stale rules can send connections to pods that are gone, or refuse them.",
            mend,
        );
    }
}

fn a_proxy_listens() -> bool {
    let sockets =
        ["tcp", "tcp6"].map(|name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    sockets.iter().flat_map(|table| table.lines()).any(|line| {
        let (mut fields, listening) = (line.split_whitespace(), Some("0A"));
        let (local, state) = (fields.nth(1).unwrap_or_default(), fields.nth(1));
        state == listening && PROXY_PORTS.iter().any(|port| local.ends_with(port))
    })
}
