//! The table `kube-proxy`, which we keep in nftables mode.
//!
//! Calico chooses its own data plane by whether that table has chains. Ours also confirm our claims, in the chain
//! `services`, which kube-proxy overwrites when it syncs. In its other modes it deletes the table.

use netfilter::iptables::BackEnd;
use netfilter::nft::{
    Chain, ChainKind, Connection, Hook, HookPoint, ListedChain, Operation, Statement, Table, Transaction,
};
use netfilter::{Error, Family};

use dataplane::layout::{Claim, priority};

pub const NAME: &str = "kube-proxy";
const SERVICES: &str = "services";
/// Every release of kube-proxy has this chain, and we do not.
const KUBE_PROXYS_CHAIN: &str = "nat-prerouting";
const ENTRANCES: [(&str, HookPoint); 2] =
    [("nodegate-prerouting", HookPoint::Prerouting), ("nodegate-output", HookPoint::Output)];

fn table(family: Family) -> Table {
    Table::new(family, NAME)
}

fn entrances(priority: i32) -> [Chain; 2] {
    ENTRANCES.map(|(name, point)| Chain {
        name: name.to_owned(),
        hook: Some(Hook { kind: ChainKind::Nat, point, priority }),
        rules: vec![[Claim::Unconfirmed(BackEnd::Nft).test(), Statement::Jump(SERVICES.to_owned())].into()],
    })
}

fn chains() -> Vec<Chain> {
    let rules = vec![[Claim::Confirmed.set()].into()];
    entrances(priority::CONFIRM)
        .into_iter()
        .chain([Chain { name: SERVICES.to_owned(), hook: None, rules }])
        .collect()
}

pub fn is_kube_proxys(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    connection.has_chain(&table(family), KUBE_PROXYS_CHAIN)
}

/// Makes it hold our chains and nothing else. Returns whether that took a change.
pub fn ensure(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let (table, wanted) = (table(family), chains());
    let mut steps = vec![Operation::DeleteTable, Operation::AddTable("")];
    if is_kube_proxys(connection, family)? {
        // Its rules first get hooks ahead of ours, so that a packet which races the change meets the old or the new.
        let mut hooks = our_hooks(connection, family)?.into_iter().map(Operation::Unhook).collect::<Vec<_>>();
        hooks.extend(entrances(priority::BEFORE_CONFIRM).map(Operation::WriteChain));
        hooks.push(Operation::AddChain(SERVICES.to_owned(), None));
        connection.commit(&Transaction::on(&table, hooks))?;
    } else if let Some(found) = connection.snapshot(&table, &[])? {
        let all = |test: &dyn Fn(&ListedChain, &Chain) -> bool| {
            wanted.iter().all(|chain| found.chains.get(&chain.name).is_some_and(|listed| test(listed, chain)))
        };
        if !found.is_dormant()
            && found.chains.len() == wanted.len()
            && all(&|it, chain| it.has_hook(chain.hook))
        {
            if all(&|listed, chain| listed.equals(family, chain)) {
                return Ok(false);
            }
            steps.clear();
        }
    }
    steps.extend(wanted.into_iter().map(Operation::WriteChain));
    connection.commit(&Transaction::on(&table, steps))?;
    Ok(true)
}

/// Those of our hooked chains that exist.
fn our_hooks(connection: &mut Connection, family: Family) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for (name, _) in ENTRANCES {
        names.extend(connection.has_chain(&table(family), name)?.then(|| name.to_owned()));
    }
    Ok(names)
}

/// Returns whether there was one.
pub fn delete(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let exists = connection.has_table(&table(family))?;
    connection.commit(&Transaction::on(&table(family), exists.then_some(Operation::DeleteTable)))?;
    Ok(exists)
}

/// Removes what is ours: all of it, unless kube-proxy has taken it over.
pub fn withdraw(connection: &mut Connection, family: Family) -> Result<(), Error> {
    if !is_kube_proxys(connection, family)? {
        return delete(connection, family).map(drop);
    }
    let steps = our_hooks(connection, family)?.into_iter().map(Operation::DeleteChain);
    connection.commit(&Transaction::on(&table(family), steps))
}
