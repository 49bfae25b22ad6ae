//! `nodegate on-node hand-back`: returns a node to kube-proxy. Its pod is ready long before its rules are, so this
//! waits for a sync to show in its metrics.

use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::Connection;

use crate::Error;
use crate::one_shot::remove_our_rules;
use dataplane::sets;
use host::shared;

const LAST_SYNC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
const PAUSE: Duration = Duration::from_millis(500);

/// Waits until the kube-proxy with its metrics at `address` has synced each IP family that nodegate serves, and
/// then removes nodegate's rules.
pub fn hand_back(address: SocketAddr) -> Result<(), Error> {
    let mut connection = Connection::open()?;
    let mut families = Vec::new();
    for family in Family::ALL {
        if has_services(&mut connection, family)? {
            families.push(family);
        }
    }
    let mut last_reason = String::new();
    loop {
        let reason = match runtime::fetch(address, "/metrics") {
            Ok(page) if page.contains("\nnodegate_") => {
                tracing::info!("The proxy that runs here is nodegate too, so the tables stay");
                return Ok(());
            }
            Ok(page) => {
                let has_rules = |it: &Family| {
                    has_synced(&page, *it)
                        && shared::find_kube_proxy_rules(&mut connection, &[*it])
                            .is_ok_and(|it| !it.is_empty())
                };
                match families.iter().all(has_rules) {
                    true => return remove_our_rules(&mut connection, false),
                    false => "it has not finished its first sync".to_owned(),
                }
            }
            Err(error) => format!("its metrics at {address} cannot be read: {error}"),
        };
        if reason != last_reason {
            tracing::info!("Waiting for kube-proxy: {reason}");
            last_reason = reason;
        }
        std::thread::sleep(PAUSE);
    }
}

fn has_services(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let (table, mut has_any) = (sets::table(family), false);
    // A table that `--init-only` made has only the loopback guard, and no sets.
    if connection.has_chain(&table, dataplane::layout::SERVICES_CHAIN)? {
        connection.elements(&table, &sets::CLUSTER_IPS, |_| has_any = true)?;
    }
    Ok(has_any)
}

/// Whether kube-proxy's metrics show a sync of this family. Before 1.33, one gauge covers both families.
fn has_synced(page: &str, family: Family) -> bool {
    let labelled = format!("{{ip_family=\"{}\"}}", family.label());
    page.lines().filter_map(|line| line.strip_prefix(LAST_SYNC)).any(|rest| {
        rest.strip_prefix(&labelled).unwrap_or(rest).trim().parse().is_ok_and(|seconds: f64| seconds > 0.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sync_of_that_family_counts() {
        let synced =
            |rest: &str| Family::ALL.map(|family| has_synced(&format!("x 1\n{LAST_SYNC}{rest}\n"), family));
        assert_eq!(synced("{ip_family=\"IPv4\"} 1.7e+09"), [true, false]);
        assert_eq!(synced("{ip_family=\"IPv6\"} 0"), [false, false]);
        assert_eq!(synced(" 1.7e+09"), [true, true]);
        assert_eq!(synced(" 0"), [false, false]);
    }
}
