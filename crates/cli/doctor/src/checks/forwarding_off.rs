//! `forwarding-off`: a machine that does not forward packets.

use crate::prelude::*;

const IF_IPV6_IS_USED: &str =
    "If the cluster uses IPv6, turn it on. Router advertisements are then ignored unless accept_ra is 2.";

pub fn check(host: &Host, out: &mut Findings) {
    for (name, family) in host.families_in_use() {
        let Some(false) = host.require(&family.forwarding, out) else { continue };
        let sysctl = if name == "IPv4" { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
        let (severity, advice) =
            if host.is_optional(name) { (Note, IF_IPV6_IS_USED) } else { (Critical, "Turn it on.") };
        let advice = format!("{advice} Put it in /etc/sysctl.d too, to survive a reboot.");
        let fix = Fix::new(advice, [Command::new(&format!("sysctl -w {sysctl}=1"))]);
        let impact = format!("Pods cannot reach {name} Services, nor NodePorts their pods.");
        out.add(severity, format!("{sysctl} is off."), &impact, fix);
    }
}

#[cfg(test)]
mod tests {
    use host::report::Fact::Known;

    use super::*;
    use crate::fixtures::check_host;

    const ID: &str = "forwarding-off";

    #[test]
    fn forwarding_passes() {
        check_host(ID, |_| {}).assert_passes();
    }

    #[test]
    fn no_ipv4_forwarding_is_critical() {
        check_host(ID, |host| host.report.ipv4.forwarding = Known(false))
            .assert_finds(Critical, "ip_forward");
    }

    #[test]
    fn no_ipv6_forwarding_beside_ipv4_is_a_note() {
        check_host(ID, |host| host.report.ipv6.forwarding = Known(false)).assert_finds(Note, "ipv6");
    }
}
