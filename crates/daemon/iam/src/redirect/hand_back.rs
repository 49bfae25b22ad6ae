//! Gives the node back to kube2iam, with no moment in which pods reach the metadata service.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use netfilter::Family;
use netfilter::nft::Connection;
use netfilter::route::Routing;

use super::{cleanup, lock, rules};
use crate::Error;
use crate::sandbox::Sandboxes;

const RETRY_SPACING: Duration = Duration::from_secs(1);

/// Removes our rules once kube2iam serves at `address`, and a rule of its own brings every pod there.
pub fn hand_back(address: SocketAddr) -> Result<(), Error> {
    let (mut connection, mut last) = (Connection::open()?, String::new());
    loop {
        let obstacle = match runtime::fetch(address, "/readyz") {
            Ok(page) if page.contains("\"ready\"") => {
                tracing::info!("It is nodegate too, so the redirect stays");
                return Ok(());
            }
            Ok(_) => match missing_rule(&mut connection, address.port())? {
                Some(obstacle) => obstacle,
                None => return cleanup(),
            },
            Err(_) => format!("kube2iam does not serve at {address}"),
        };
        if obstacle != last {
            tracing::warn!("The redirect stays while {obstacle}");
            last = obstacle;
        }
        std::thread::sleep(RETRY_SPACING);
    }
}

/// kube2iam knows only IPv4.
fn missing_rule(connection: &mut Connection, port: u16) -> Result<Option<String>, Error> {
    let locked = lock::addresses(&mut Routing::open()?)?;
    let mut found = netfilter::redirect::find(connection, Family::Ipv4, rules::TABLE_NAME)?;
    // After a reboot that no daemon of ours has followed, the address is not known.
    found.retain(|it| it.port == port && (locked.is_empty() || locked.contains(&it.destination)));
    if found.is_empty() {
        return Ok(Some(format!("no other rule redirects pods to port {port}; give kube2iam --iptables")));
    }
    let is_dockers = |name: &str| name == "docker0" || name.starts_with("br-") && name.len() == 15;
    let interfaces = Sandboxes::open()?.all(Family::Ipv4)?.into_iter().map(|sandbox| sandbox.interface);
    let missed = BTreeSet::from_iter(
        interfaces.filter(|name| !is_dockers(name) && !found.iter().any(|it| it.covers(name))),
    );
    Ok(missed
        .first()
        .map(|name| format!("kube2iam's rule misses the pods behind {name}; correct its --host-interface")))
}
