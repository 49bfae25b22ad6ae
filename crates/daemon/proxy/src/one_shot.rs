//! `--init-only` and `--cleanup`, which change the node and exit.

use netfilter::Family;
use netfilter::nft::{Connection, Operation, Transaction};
use netfilter::route::Routing;
use proxy_config::Config;

use crate::Error;
use crate::web::Port;
use dataplane::{layout, sets};
use host::features::Features;
use host::{ipvs, shared, sysctls};

/// `--init-only`: sets the sysctls, which needs a privileged container, so that the proxy itself needs only
/// `CAP_NET_ADMIN`.
pub fn init_only(config: &Config) -> Result<(), Error> {
    let mut connection = Connection::open()?;
    // This also loads the modules whose sysctls are about to be set.
    let features = Features::probe(|trial| connection.check(trial))?;
    sysctls::apply_conntrack(config);
    if config.localhost_node_ports() && features.families.contains(&Family::Ipv4) {
        let guard = [Operation::AddTable(sets::FORMAT), Operation::WriteChain(layout::loopback_guard())];
        connection.commit(&Transaction::on(&sets::table(Family::Ipv4), guard))?;
        sysctls::set_route_localnet(true);
    }
    Ok(())
}

/// `--cleanup`: removes nodegate's rules, and those that a stopped kube-proxy left.
pub fn cleanup(config: &Config) -> Result<(), Error> {
    // If kube-proxy runs again, its rules are in use, and it would not notice soon that they were removed.
    let has_successor = [Port::Health, Port::Metrics].into_iter().any(|port| port.is_taken(config));
    if has_successor {
        tracing::info!(
            "A proxy seems to be running, since its port is taken, so only nodegate's rules are removed"
        );
    }
    remove_our_rules(&mut Connection::open()?, !has_successor)?;
    let mut routing = Routing::open()?;
    if !has_successor && ipvs::has_link(&mut routing)? {
        ipvs::remove_at_once(&mut routing, config.ipvs_excluded())?;
        tracing::info!("Removed what kube-proxy's IPVS mode had left");
    }
    Ok(())
}

/// Removes nodegate's rules in both families, even if one fails. Returns the first error.
pub(crate) fn remove_our_rules(connection: &mut Connection, including_kube_proxy: bool) -> Result<(), Error> {
    let had_guard = connection.has_chain(&sets::table(Family::Ipv4), layout::LOOPBACK_GUARD_CHAIN)?;
    if had_guard && !shared::loopback_is_guarded(connection) {
        sysctls::set_route_localnet(false);
    }
    // Delete nodegate's own tables first. Without the shared rules they would become active again, and serve stale
    // routes.
    let mut remove = |family| -> Result<(), Error> {
        let table = sets::table(family);
        if connection.has_table(&table)? {
            connection.commit(&Transaction::on(&table, [Operation::DeleteTable]))?;
            tracing::info!("Removed the table {table}");
        }
        Ok(shared::remove(connection, family, including_kube_proxy)?)
    };
    let [ipv4, ipv6] = Family::ALL.map(&mut remove);
    ipv4.and(ipv6).and(ipvs::remove_routes(&mut Routing::open()?).map_err(Error::from))
}
