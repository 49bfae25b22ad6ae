//! `conntrack-headroom`: a conntrack table that is nearly full.

use crate::prelude::*;

pub fn check(host: &Host, out: &mut Findings) {
    let Some(table) = host.require(&host.report.conntrack, out) else { return };
    // A maximum of 0 means no limit.
    let severity = match (table.count * 100).checked_div(table.max) {
        Some(95..) => Critical,
        Some(75..) => Warning,
        _ => return,
    };
    let found = format!("{} of at most {} connections are tracked.", table.count, table.max);
    let raise = Command::new("sysctl -w").arg(format!("net.netfilter.nf_conntrack_max={}", table.max * 2));
    let advice = "Raise the limit, also in the proxy's conntrack.min, since the proxy sets it as it starts.";
    out.add(severity, found, "At the limit, new connections are dropped.", Fix::new(advice, [raise]));
}

#[cfg(test)]
mod tests {
    use host::report::{Conntrack, Fact};

    use super::*;
    use crate::fixtures::{Outcome, check_host};

    fn check_table(count: u64, max: u64) -> Outcome {
        check_host("conntrack-headroom", |host| host.report.conntrack = Fact::Known(Conntrack { count, max }))
    }

    #[test]
    fn under_three_quarters_passes() {
        check_table(74, 100).assert_passes();
    }

    #[test]
    fn three_quarters_is_a_warning() {
        check_table(75, 100).assert_finds(Warning, "75 of at most 100");
    }

    #[test]
    fn a_nearly_full_table_is_critical() {
        check_table(95, 100).assert_finds(Critical, "95 of at most 100");
    }

    #[test]
    fn a_table_without_a_limit_passes() {
        check_table(95, 0).assert_passes();
    }
}
