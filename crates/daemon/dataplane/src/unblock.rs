//! Stops the tables of an earlier process from blocking the way to the API servers.
//!
//! This runs at start-up when no API server answers, and so before there are routes to replace the old ones with.
//! The first reconciliation undoes it.

use std::net::SocketAddr;

use netfilter::nft::{Connection, Operation, Statement, Transaction};
use netfilter::{Error, Family};

use super::layout::{API_SERVERS_CHAIN, SERVICES_CHAIN, UNALLOCATED_CHAIN, api_server_bypass};
use super::sets::table;

/// Stops dropping unallocated addresses, and adds the [bypass](api_server_bypass) for these servers.
pub fn unblock(connection: &mut Connection, family: Family, servers: &[SocketAddr]) -> Result<(), Error> {
    let table = table(family);
    let services = connection.rules(&table, SERVICES_CHAIN)?;
    let Some(first) = services.first() else { return Ok(()) };
    let mut steps = vec![
        Operation::FlushChain(UNALLOCATED_CHAIN.to_owned()),
        Operation::WriteChain(api_server_bypass(family, servers)),
    ];
    if first.verdict.chain() != Some(API_SERVERS_CHAIN) {
        let rule = [Statement::Jump(API_SERVERS_CHAIN.to_owned())].into();
        steps.push(Operation::InsertRule {
            chain: SERVICES_CHAIN.to_owned(),
            before: Some(first.handle),
            rule,
        });
    }
    connection.commit(&Transaction::on(&table, steps))
}
