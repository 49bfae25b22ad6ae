//! The nftables table `kube-proxy`, which nodegate keeps in nftables mode.
//!
//! The table has two purposes. Calico chooses its own data plane by whether it has chains. And its chain `services`
//! confirms nodegate's claims, until a kube-proxy overwrites that chain (in nftables mode) or deletes the table (in
//! its other modes).

use netfilter::iptables::BackEnd;
use netfilter::nft::{
    Chain, ChainKind, Connection, Hook, HookPoint, ListedChain, Operation, Statement, Table, Transaction,
};
use netfilter::{Error, Family};

use dataplane::layout::{Claim, priority};

/// The name of kube-proxy's table in nftables mode.
pub const NAME: &str = "kube-proxy";
const SERVICES: &str = "services";
/// Every release of kube-proxy creates this chain, and nodegate never does.
const KUBE_PROXY_CHAIN: &str = "nat-prerouting";
const BASE_CHAINS: [(&str, HookPoint); 2] =
    [("nodegate-prerouting", HookPoint::Prerouting), ("nodegate-output", HookPoint::Output)];

fn table(family: Family) -> Table {
    Table::new(family, NAME)
}

fn base_chains(priority: i32) -> [Chain; 2] {
    BASE_CHAINS.map(|(name, point)| Chain {
        name: name.to_owned(),
        hook: Some(Hook { kind: ChainKind::Nat, point, priority }),
        rules: vec![[Claim::Unconfirmed(BackEnd::Nft).test(), Statement::Jump(SERVICES.to_owned())].into()],
    })
}

fn chains() -> Vec<Chain> {
    let rules = vec![[Claim::Confirmed.set()].into()];
    base_chains(priority::CONFIRM)
        .into_iter()
        .chain([Chain { name: SERVICES.to_owned(), hook: None, rules }])
        .collect()
}

pub fn belongs_to_kube_proxy(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    connection.has_chain(&table(family), KUBE_PROXY_CHAIN)
}

/// Makes the table hold nodegate's chains and nothing else. Returns whether it had to change anything.
pub fn ensure(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let (table, wanted) = (table(family), chains());
    let mut steps = vec![Operation::DeleteTable, Operation::AddTable("")];
    if belongs_to_kube_proxy(connection, family)? {
        // First hook kube-proxy's `services` chain at an earlier priority, so that a packet that races with the
        // replacement meets either the old rules or the new ones.
        let mut hooks = own_base_chains(connection, family)?
            .into_iter()
            .map(Operation::DeleteBaseChain)
            .collect::<Vec<_>>();
        hooks.extend(base_chains(priority::BEFORE_CONFIRM).map(Operation::WriteChain));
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

/// The names of nodegate's base chains that exist in the table.
fn own_base_chains(connection: &mut Connection, family: Family) -> Result<Vec<String>, Error> {
    let mut names = Vec::new();
    for (name, _) in BASE_CHAINS {
        names.extend(connection.has_chain(&table(family), name)?.then(|| name.to_owned()));
    }
    Ok(names)
}

/// Deletes the table, and returns whether it existed.
pub fn delete(connection: &mut Connection, family: Family) -> Result<bool, Error> {
    let exists = connection.has_table(&table(family))?;
    connection.commit(&Transaction::on(&table(family), exists.then_some(Operation::DeleteTable)))?;
    Ok(exists)
}

/// Deletes the table or, if kube-proxy has taken it over, only nodegate's chains in it.
pub fn remove_own_rules(connection: &mut Connection, family: Family) -> Result<(), Error> {
    if !belongs_to_kube_proxy(connection, family)? {
        return delete(connection, family).map(drop);
    }
    let steps = own_base_chains(connection, family)?.into_iter().map(Operation::DeleteChain);
    connection.commit(&Transaction::on(&table(family), steps))
}
