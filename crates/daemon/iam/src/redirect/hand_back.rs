//! Gives the node back to kube2iam, with no moment in which pods reach the metadata service.

use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::Connection;
use netfilter::route::Routing;

use super::{commands, policy_routing, rules};
use crate::Error;
use crate::sandbox::Sandboxes;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The body of the agent's `/readyz`. kube2iam has no such page.
#[derive(serde::Deserialize)]
struct ReadinessPage {
    #[serde(rename = "ready")]
    _ready: bool,
}

/// Waits until kube2iam serves at `address` and its own rule redirects every pod, and then removes the agent's rules.
pub fn hand_back(address: SocketAddr) -> Result<(), Error> {
    let (mut connection, mut last) = (Connection::open()?, String::new());
    loop {
        let reason = match runtime::fetch(address, "/readyz") {
            Ok(page) if serde_json::from_str::<ReadinessPage>(&page).is_ok() => {
                tracing::info!("The agent that runs here is nodegate too, so the redirect stays");
                return Ok(());
            }
            Ok(_) => match missing_rule(&mut connection, address.port())? {
                Some(reason) => reason,
                None => return commands::cleanup(),
            },
            Err(_) => format!("kube2iam does not serve at {address}"),
        };
        if reason != last {
            tracing::warn!("The redirect stays while {reason}");
            last = reason;
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// Why kube2iam's rule cannot take over yet, if it cannot. Only IPv4 is checked, because kube2iam supports no more.
fn missing_rule(connection: &mut Connection, port: u16) -> Result<Option<String>, Error> {
    let prohibited = policy_routing::prohibited_addresses(&mut Routing::open()?)?;
    let mut found = netfilter::redirect::find(connection, Family::Ipv4, rules::TABLE_NAME)?;
    // The metadata address is known only from the routing rules, which are missing if no agent has run since a reboot.
    found.retain(|it| it.port == port && (prohibited.is_empty() || prohibited.contains(&it.destination)));
    if found.is_empty() {
        return Ok(Some(format!("no other rule redirects pods to port {port}; give kube2iam --iptables")));
    }
    // Plain Docker containers are not pods, so kube2iam's rule need not cover Docker's bridges.
    let is_dockers = |name: &str| name == "docker0" || name.starts_with("br-") && name.len() == 15;
    let interfaces = Sandboxes::open()?.all(Family::Ipv4)?.into_iter().map(|sandbox| sandbox.interface);
    let missed = interfaces.filter(|name| !is_dockers(name) && !found.iter().any(|it| it.covers(name))).min();
    Ok(missed.map(|it| format!("kube2iam's rule misses the pods behind {it}; correct its --host-interface")))
}
