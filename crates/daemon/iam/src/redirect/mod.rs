//! Keeps pods from the metadata service, and brings their requests to the daemon.
//!
//! | Part | Where it is | What it outlasts |
//! |---|---|---|
//! | `rules`: the redirect, and a guard behind it | nftables | The daemon |
//! | `lock`: a second guard | Routing rules | A flush of nftables too |
//! | `boot`: the lock, before anything else starts | A systemd unit | A reboot |
//! | `pins`: each bridged address tied to its port | nftables | Nothing: they are of use only while the daemon serves |

mod boot;
mod cilium;
mod coverage;
mod hand_back;
mod keeper;
mod lock;
mod pins;
mod rules;
mod tables;

pub use boot::{guard_boot, user_data};
pub use coverage::watch_coverage;
pub use hand_back::hand_back;
use iam_config::Redirect;
pub use keeper::Keeper;
use netfilter::nft::Connection;
use netfilter::route::Routing;
use netfilter::{Errno, Family};
pub use pins::Pins;

use crate::{Error, Settings};

/// `--init-only`: installs the redirect. Until the daemon runs, pods' requests are refused.
pub fn init_only(settings: &Settings) -> Result<(), Error> {
    install(&mut Connection::open()?, &mut Routing::open()?, &settings.redirect)
}

/// `--print-rules`: what would be installed.
pub fn rules_text(settings: &Settings) -> String {
    let redirect = &settings.redirect;
    let tables = Family::ALL.map(|family| rules::wanted(redirect, family).transaction().to_string());
    let lock = lock::rules(redirect, &[]).into_iter().map(|rule| format!("# {}\n", lock::command(&rule)));
    tables.into_iter().chain(lock).collect()
}

/// `--cleanup`: removes all that keeps pods from the metadata service. One failure does not stop the rest.
pub fn cleanup() -> Result<(), Error> {
    let mut connection = Connection::open()?;
    let names = Family::ALL.into_iter().flat_map(|family| [rules::table(family), pins::table(family)]);
    let mut outcomes = vec![boot::remove_unit()];
    for table in names {
        let removal = tables::Wanted::absent(table.clone()).reconcile(&mut connection);
        if matches!(removal, Ok(true)) {
            tracing::info!("Removed the table {table}");
        }
        outcomes.push(removal.map(drop).map_err(Into::into));
    }
    let removal = Routing::open().and_then(|mut routing| lock::remove(&mut routing));
    if matches!(removal, Ok(true)) {
        tracing::info!("Removed the lock's routing rules");
    }
    outcomes.push(removal.map(drop).map_err(Into::into));
    outcomes.into_iter().collect::<Result<(), _>>()?;
    tracing::info!(
        "Pods can reach the node's own role again, unless an agent still runs or other rules stop them"
    );
    Ok(())
}

/// What to add to the kernel's refusal.
pub fn hint(error: &netfilter::Error) -> &'static str {
    match error.errno {
        Errno::NOENT | Errno::OPNOTSUPP | Errno::AFNOSUPPORT => {
            "; the kernel needs CONFIG_IP_MULTIPLE_TABLES and the modules nf_tables, nft_nat, nft_chain_nat, \
             nft_fib_ipv4 and nft_reject_ipv4, and their IPv6 counterparts"
        }
        _ => error.privilege_hint(),
    }
}

fn install(connection: &mut Connection, routing: &mut Routing, redirect: &Redirect) -> Result<(), Error> {
    // A failure of one must not keep the other out.
    let (in_tables, in_routing) =
        (rules::reconcile(connection, redirect), lock::reconcile(routing, redirect));
    let verb = if in_tables? | in_routing? { "Installed" } else { "Found" };
    let addresses = Vec::from_iter(redirect.metadata.iter().map(ToString::to_string)).join(" and ");
    if !redirect.installs_dnat {
        tracing::info!(
            "{verb} the guard of {addresses}; without --iptables, the redirect is another program's"
        );
        return Ok(());
    }
    tracing::info!("{verb} the redirect of {addresses} to port {}", redirect.port);
    let local = client::local_addresses();
    for stranger in redirect.host_ips.iter().filter(|address| !local.contains(address)) {
        tracing::warn!(
            "--host-ip {stranger} is not an address of this machine; pods' requests go there anyway"
        );
    }
    Ok(())
}

fn kernel_has(family: Family) -> bool {
    family == Family::Ipv4 || std::path::Path::new("/proc/self/net/if_inet6").exists()
}

/// In seconds since 1970.
fn boot_time() -> i64 {
    jiff::Timestamp::now().as_second() - rustix::system::sysinfo().uptime
}
