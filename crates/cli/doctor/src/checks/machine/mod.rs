//! The checks of `--local`: what a survey says of this machine.

mod firewall;
mod leftovers;

use host::report::{FamilyReport, NodeReport};

use crate::Report;
use crate::mend::Mend;
use crate::report::{Id, Label, Severity};
use crate::shell::Command;

const OLDEST_KERNEL: [u32; 2] = [5, 13];
const PERSIST: &str = "Put it in /etc/sysctl.d too, to outlast a reboot.";

struct Audit<'a> {
    survey: &'a NodeReport,
    label: Label,
    report: Report,
    program: &'a str,
}

pub fn audit(survey: &NodeReport, program: &str) -> Report {
    let name = client::host_name();
    let report = Report { is_local: true, ..Report::new(format!("Machine {name}, Linux {}", survey.kernel)) };
    let mut audit = Audit { survey, label: Label::new("Machine", "", &name), report, program };
    audit.release();
    audit.conntrack();
    let is_used = |facts: &FamilyReport| facts.in_use.get() != Ok(&false);
    for (family, facts) in survey.families() {
        // A machine with no address yet will most likely have IPv4.
        if is_used(facts) || family == "IPv4" && !is_used(&survey.ipv6) {
            audit.features(family, facts);
            audit.sysctls(family, facts);
            audit.firewall(family, facts);
        }
    }
    audit.leftovers();
    audit.report.sort();
    audit.report
}

impl<'a> Audit<'a> {
    fn known<T>(&mut self, id: Id, fact: &'a host::report::Fact<T>) -> Option<&'a T> {
        let hint = |reason: &str| match reason.contains("not permitted") || reason.contains("denied") {
            true => "the kernel tells only root, with CAP_NET_ADMIN".to_owned(),
            false => reason.to_owned(),
        };
        self.report.need(&[id], &self.label, fact.get().map_err(hint))
    }

    fn add(&mut self, id: Id, severity: Severity, evidence: String, consequence: &str, mend: Mend) {
        self.report.add(self.label.finding(id, severity, evidence).so(consequence, mend));
    }

    fn release(&mut self) {
        let numbers = self.survey.kernel.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
        if numbers.lt(OLDEST_KERNEL) {
            let evidence = format!("Linux {} is older than 5.13.", self.survey.kernel);
            let consequence =
                "Unless its vendor has added them, it lacks parts of nftables that the proxy uses.";
            self.add(
                Id::KernelFeature,
                Severity::Warning,
                evidence,
                consequence,
                Mend::advice("Upgrade the kernel."),
            );
        }
    }

    fn features(&mut self, family: &str, facts: &'a FamilyReport) {
        let Some(support) = self.known(Id::KernelFeature, &facts.support) else { return };
        let (severity, option, consequence) = match &support.lacks {
            Some(option) => {
                (Severity::Critical, option.as_str(), "The proxy cannot carry that family's Services here.")
            }
            None if support.can_reject => return,
            None => {
                (Severity::Note, "CONFIG_NFT_REJECT", "Connections that should be refused time out instead.")
            }
        };
        let modules = option.split([' ', '(', ')']).filter(|word| word.starts_with("nf"));
        let fallback = Some("nft_reject_ipv4 nft_reject_ipv6").filter(|_| support.lacks.is_none());
        let command =
            modules.fold(Command::new("modprobe -a").then(fallback.unwrap_or_default()), Command::word);
        let mend = Mend::new("Load the module, or use a kernel that has it.", [command]);
        self.add(
            Id::KernelFeature,
            severity,
            format!("For {family}, the kernel lacks {option}."),
            consequence,
            mend,
        );
    }

    fn sysctls(&mut self, family: &str, facts: &'a FamilyReport) {
        let (forwarding, bridging) = match family {
            "IPv4" => ("net.ipv4.ip_forward", "net.bridge.bridge-nf-call-iptables"),
            _ => ("net.ipv6.conf.all.forwarding", "net.bridge.bridge-nf-call-ip6tables"),
        };
        let turn_on = |name| Command::new("sysctl -w").word(format!("{name}=1"));
        let forwards = self.known(Id::ForwardingOff, &facts.forwarding);
        // Many machines have an IPv6 address in a cluster that has no IPv6 Services.
        let is_optional = family == "IPv6" && self.survey.ipv4.in_use.get() == Ok(&true);
        if forwards == Some(&false) {
            let consequence = format!("Pods cannot reach {family} Services, nor NodePorts their pods.");
            let (severity, advice) = match is_optional {
                true => (
                    Severity::Note,
                    "If the cluster uses IPv6, turn it on. It stops router advertisements being heard \
                     unless accept_ra is 2.",
                ),
                false => (Severity::Critical, "Turn it on."),
            };
            let mend = Mend::new(format!("{advice} {PERSIST}"), [turn_on(forwarding)]);
            self.add(Id::ForwardingOff, severity, format!("{forwarding} is off."), &consequence, mend);
        }
        if let Some(Some(bridge)) = self.known(Id::BridgeNetfilter, &self.survey.pod_bridge)
            && self.known(Id::BridgeNetfilter, &facts.bridge_netfilter) == Some(&false)
            && !(is_optional && forwards == Some(&false))
        {
            let evidence = format!("Pods are on the bridge {bridge}, but {bridging} is off or absent.");
            let consequence =
                "A Service's reply from a pod on the same bridge is not translated back, so it is lost.";
            let commands = [Command::new("modprobe br_netfilter"), turn_on(bridging)];
            let mend = Mend::new(format!("Load the module and turn it on. {PERSIST}"), commands);
            self.add(Id::BridgeNetfilter, Severity::Critical, evidence, consequence, mend);
        }
    }

    fn conntrack(&mut self) {
        let Some(table) = self.known(Id::ConntrackHeadroom, &self.survey.conntrack) else { return };
        // A limit of 0 is none.
        let severity = match (table.count * 100).checked_div(table.max) {
            Some(95..) => Severity::Critical,
            Some(75..) => Severity::Warning,
            _ => return,
        };
        let evidence = format!("{} of at most {} connections are tracked.", table.count, table.max);
        let raise =
            Command::new("sysctl -w").word(format!("net.netfilter.nf_conntrack_max={}", table.max * 2));
        let mend = Mend::new(
            "Raise the limit, also in the proxy's conntrack.min, since it sets it as it starts.",
            [raise],
        );
        self.add(
            Id::ConntrackHeadroom,
            severity,
            evidence,
            "At the limit, new connections are dropped.",
            mend,
        );
    }
}

#[cfg(test)]
mod tests {
    use host::report::{Conntrack, Fact};
    use serde_json::json;

    use super::*;

    /// The limit on connections is the whole machine's, and a module cannot be taken from a running kernel.
    #[test]
    fn a_full_table_a_missing_module_and_an_old_kernel_are_reported() {
        let family = |lacks: Option<&str>| {
            json!({
                "inUse": true, "support": {"lacks": lacks, "canReject": true}, "forwarding": true,
                "bridgeNetfilter": true, "tables": {"unknown": "hidden"}, "kubeProxyLegacy": false,
                "forwardIptablesNft": null, "forwardIptablesLegacy": null, "forwardNftables": null,
            })
        };
        let survey = json!({
            "version": 1, "kernel": "5.13.0-9", "conntrack": {"count": 74, "max": 100}, "podBridge": null,
            "ipvs": false, "ipv4": family(None), "ipv6": family(None),
        });
        let mut survey = NodeReport::from_json(&survey.to_string()).unwrap();
        assert!(audit(&survey, "nodegate").findings.is_empty());

        survey.kernel = "5.4.0".into();
        survey.conntrack = Fact::Known(Conntrack { count: 75, max: 100 });
        survey.ipv6 =
            serde_json::from_value(family(Some("CONFIG_NFT_NAT (modules nft_nat and nft_chain_nat)")))
                .unwrap();
        let report = audit(&survey, "nodegate");
        let found = Vec::from_iter(report.findings.iter().map(|it| (it.id, it.severity)));
        let warning = Severity::Warning;
        assert_eq!(
            found,
            [
                (Id::KernelFeature, Severity::Critical),
                (Id::KernelFeature, warning),
                (Id::ConntrackHeadroom, warning)
            ]
        );
        assert_eq!(report.findings[0].mend.commands[0].to_string(), "modprobe -a nft_nat nft_chain_nat");
    }
}
