//! Installs, prints or removes the redirect, once.

use iam_config::{Redirect, Settings};
use netfilter::Family;
use netfilter::nft::Connection;
use netfilter::route::Routing;

use super::tables::DesiredTable;
use super::{boot, pins, policy_routing, rules};
use crate::Error;

/// `--init-only`: installs the redirect. Until the agent runs, pods' requests are refused.
pub fn init_only(settings: &Settings) -> Result<(), Error> {
    install(&mut Connection::open()?, &mut Routing::open()?, &settings.redirect)
}

/// `--print-rules`: the tables as `nft -f` reads them, and the routing rules as comments.
pub fn rules_text(Settings { redirect, .. }: &Settings) -> String {
    let tables = Family::ALL.map(|family| rules::desired(redirect, family).transaction().to_string());
    let commands = policy_routing::rules(redirect, &[]).into_iter().map(|it| policy_routing::command(&it));
    tables.into_iter().chain(commands.map(|command| format!("# {command}\n"))).collect()
}

/// `--cleanup`: removes everything that keeps pods from the metadata service. It goes on after a failure, and returns
/// the first.
pub fn cleanup() -> Result<(), Error> {
    let mut connection = Connection::open()?;
    let mut results = vec![boot::remove_unit()];
    let mut record = |what: &str, was_removed: Result<bool, netfilter::Error>| {
        if matches!(was_removed, Ok(true)) {
            tracing::info!("Removed the {what}");
        }
        results.push(was_removed.map(drop).map_err(Into::into));
    };
    for table in Family::ALL.into_iter().flat_map(|family| [rules::table(family), pins::table(family)]) {
        record(&format!("table {table}"), DesiredTable::absent(table).reconcile(&mut connection));
    }
    record("routing rules", Routing::open().and_then(|mut routing| policy_routing::remove(&mut routing)));
    results.into_iter().collect::<Result<(), _>>()?;
    tracing::info!(
        "Pods can reach the node's own role again, unless an agent still runs or other rules stop them"
    );
    Ok(())
}

/// Installs the nftables rules and the routing rules, and logs the result.
pub fn install(connection: &mut Connection, routing: &mut Routing, redirect: &Redirect) -> Result<(), Error> {
    // Both are attempted before either error is returned, so that one failure does not leave pods unguarded.
    let changed_tables = rules::reconcile(connection, redirect);
    let changed_routing = policy_routing::reconcile(routing, redirect);
    let verb = if changed_tables? | changed_routing? { "Installed" } else { "Found" };
    let targets = Vec::from_iter(redirect.metadata.iter().map(ToString::to_string)).join(" and ");
    if !redirect.installs_dnat {
        tracing::info!("{verb} the guard of {targets}; without --iptables, another program must redirect");
        return Ok(());
    }
    tracing::info!("{verb} the redirect of {targets} to port {}", redirect.port);
    let local = client::local_addresses();
    for ip in redirect.host_ips.iter().filter(|ip| !local.contains(ip)) {
        tracing::warn!("--host-ip {ip} is not an address of this machine; pods' requests go there anyway");
    }
    Ok(())
}
