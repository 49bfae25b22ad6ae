//! `bridge-netfilter`: pods on a bridge whose traffic bypasses netfilter.

use crate::prelude::*;

const IMPACT: &str = "A Service's reply from a pod on the same bridge is not translated back, so it is lost.";
const ADVICE: &str = "Load the module and turn it on. Put it in /etc/sysctl.d too, to survive a reboot.";

pub fn check(host: &Host, out: &mut Findings) {
    let Some(Some(bridge)) = host.require(&host.report.pod_bridge, out) else { return };
    for (name, family) in host.families_in_use() {
        let is_unused = host.is_optional(name) && family.forwarding.get() == Ok(&false);
        if host.require(&family.bridge_netfilter, out) == Some(&false) && !is_unused {
            let tables = if name == "IPv4" { "iptables" } else { "ip6tables" };
            let sysctl = format!("net.bridge.bridge-nf-call-{tables}");
            let commands = ["modprobe br_netfilter", &format!("sysctl -w {sysctl}=1")].map(Command::new);
            let found = format!("Pods are on the bridge {bridge}, but {sysctl} is off or absent.");
            out.add(Critical, found, IMPACT, Fix::new(ADVICE, commands));
        }
    }
}

#[cfg(test)]
mod tests {
    use host::report::Fact::Known;

    use super::*;
    use crate::fixtures::{Outcome, check_host};

    fn check_bypassed(bridge: Option<&str>) -> Outcome {
        check_host("bridge-netfilter", |host| {
            host.report.ipv4.bridge_netfilter = Known(false);
            host.report.pod_bridge = Known(bridge.map(str::to_owned));
        })
    }

    #[test]
    fn a_pod_bridge_that_bypasses_netfilter_is_critical() {
        check_bypassed(Some("cni0")).assert_finds(Critical, "cni0");
    }

    #[test]
    fn a_machine_without_a_pod_bridge_passes() {
        check_bypassed(None).assert_passes();
    }
}
