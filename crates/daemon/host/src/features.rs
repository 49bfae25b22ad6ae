//! Probes whether the kernel can run nodegate's rules, and names the kernel options that it lacks.

use std::num::NonZeroU32;
use std::time::Duration;

use netfilter::nft::{
    Chain, ChainKind, CtState, Field, Hook, HookPoint, Operation, Side, Statement, Table, Transaction,
};
use netfilter::{Errno, Family};

use dataplane::layout::Claim;
use dataplane::sets::{self, ADDRESS, CLIENTS};

/// The only optional feature that changes how all Services behave.
pub(crate) const REJECT: &str = "CONFIG_NFT_REJECT (modules nft_reject_ipv4 and nft_reject_ipv6)";

const PROBE_TABLE: &str = "nodegate-probe";

/// Why the proxy cannot run on this kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused the probe itself, usually for lack of privilege.
    #[error("{0}{hint}", hint = .0.privilege_hint())]
    Refused(#[from] netfilter::Error),
    /// Each IP family lacks a kernel option.
    #[error("{0}; {1}; load the module, or use Linux 5.13 or later built with it")]
    Unsupported(Box<MissingOption>, Box<MissingOption>),
}

/// A kernel option without which one IP family cannot be proxied.
#[derive(Debug, thiserror::Error)]
#[error("{} Services need a kernel with {option}, and this one says: {refusal}", .family.label())]
pub struct MissingOption {
    family: Family,
    option: &'static str,
    refusal: netfilter::Error,
}

/// What the kernel can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Features {
    /// The IP families that the kernel can proxy: at least one.
    pub families: Vec<Family>,
    /// Whether the kernel has the `reject` statement.
    pub can_reject: bool,
    /// Whether the kernel has the `jhash` expression, which only the scheduler `source-hash` needs.
    pub can_hash: bool,
    /// Whether it has `counter`, with which connections are counted. Before Linux 5.17 that is optional.
    pub can_count: bool,
}

impl Features {
    /// Tries the expressions that the rules use. `check` says whether the kernel would accept a transaction.
    pub fn probe(mut check: impl FnMut(&Transaction) -> Result<(), netfilter::Error>) -> Result<Self, Error> {
        let mut features =
            Self { families: Family::ALL.into(), can_reject: true, can_hash: true, can_count: true };
        // Each dry run waits for an RCU grace period, so begin with one that covers everything.
        let mut everything = combined_dry_run(&Family::ALL);
        let optional = [hash_dry_run, count_dry_run];
        optional.iter().for_each(|dry_run| everything.append(dry_run(Family::Ipv4)));
        match check(&everything) {
            Ok(()) => return Ok(features),
            Err(error) if error.errno == Errno::PERM => return Err(error.into()),
            Err(_) => {}
        }
        let mut missing = Vec::new();
        for family in Family::ALL {
            match first_failure(family, &mut check) {
                None => {}
                Some(MissingOption { option: REJECT, .. }) => features.can_reject = false,
                Some(option) => {
                    features.families.retain(|usable| *usable != family);
                    missing.push(option);
                }
            }
        }
        match (missing.pop(), missing.pop()) {
            (Some(ipv6), Some(ipv4)) => return Err(Error::Unsupported(ipv4.into(), ipv6.into())),
            (Some(option), None) => tracing::warn!("Going on with one IP family only. {option}"),
            (None, _) => {}
        }
        [features.can_hash, features.can_count] =
            optional.map(|dry_run| features.families.iter().all(|family| check(&dry_run(*family)).is_ok()));
        if !features.can_count {
            tracing::warn!(
                "Connections are not counted, and endpoints that refuse them go unnoticed: the kernel lacks \
                 CONFIG_NFT_COUNTER (module nft_counter)"
            );
        }
        if !features.can_reject {
            tracing::warn!(
                "Connections that should be refused will time out instead: the kernel lacks {REJECT}"
            );
        }
        Ok(features)
    }
}

/// The first kernel option that this family lacks. A refusal for another reason, such as privilege, is an error.
pub(crate) fn missing_option(
    family: Family,
    mut check: impl FnMut(&Transaction) -> Result<(), netfilter::Error>,
) -> Result<Option<&'static str>, netfilter::Error> {
    match check(&combined_dry_run(&[family])) {
        Ok(()) => Ok(None),
        Err(error) if [Errno::PERM, Errno::ACCESS, Errno::NOMEM].contains(&error.errno) => Err(error),
        Err(error) => first_failure(family, check).map(|missing| Some(missing.option)).ok_or(error),
    }
}

fn first_failure(
    family: Family,
    mut check: impl FnMut(&Transaction) -> Result<(), netfilter::Error>,
) -> Option<MissingOption> {
    let mut runs = dry_runs(family).into_iter();
    runs.find_map(|(option, run)| Some(MissingOption { family, option, refusal: check(&run).err()? }))
}

fn combined_dry_run(families: &[Family]) -> Transaction {
    let mut combined = Transaction::default();
    families.iter().flat_map(|family| dry_runs(*family)).for_each(|(_, run)| combined.append(run));
    combined
}

pub(crate) fn hash_dry_run(family: Family) -> Transaction {
    let hash = Field::SourceHash { modulus: 2, seed: NonZeroU32::MIN, offset: 0 };
    optional_dry_run(family, "try-hash", Statement::Below(hash, 1))
}

fn count_dry_run(family: Family) -> Transaction {
    optional_dry_run(family, "try-count", Statement::Counter)
}

fn optional_dry_run(family: Family, name: &str, statement: Statement) -> Transaction {
    let chain = Chain { name: name.to_owned(), hook: None, rules: vec![[statement].into()] };
    Transaction::on(
        &Table::new(family, PROBE_TABLE),
        [Operation::AddTable(sets::FORMAT), Operation::WriteChain(chain)],
    )
}

/// A transaction that tests each kernel option. Each needs only the options before it, and the optional one is
/// last.
fn dry_runs(family: Family) -> Vec<(&'static str, Transaction)> {
    let dry_run = |name: &str, hook: Option<(ChainKind, HookPoint)>, statements: Vec<Statement>| {
        let hook = hook.map(|(kind, point)| Hook { kind, point, priority: 0 });
        let rules = statements.into_iter().map(|statement| [statement].into()).collect();
        let sets = [&ADDRESS.any.shards[0], &CLIENTS[0]]
            .map(Operation::AddSet)
            .into_iter()
            .filter(|_| name == "translate");
        let steps = [
            Operation::AddTable(sets::FORMAT),
            Operation::WriteChain(Chain { name: format!("try-{name}"), hook, rules }),
        ];
        Transaction::on(&Table::new(family, PROBE_TABLE), steps.into_iter().chain(sets))
    };
    let translate = vec![
        Statement::UpdateSet(CLIENTS[0].key.into(), &CLIENTS[0], Duration::from_secs(1)),
        Statement::DnatMap([ADDRESS.frontend(), vec![Field::Numgen(1)]].concat(), &ADDRESS.any.shards[0]),
    ];
    vec![
        (
            family.choose(
                "CONFIG_NF_TABLES and CONFIG_NF_TABLES_IPV4 (module nf_tables)",
                "CONFIG_NF_TABLES_IPV6 (module nf_tables)",
            ),
            dry_run("filter", Some((ChainKind::Filter, HookPoint::Input)), vec![Statement::MetaMarkAny(1)]),
        ),
        ("CONFIG_NFT_CT (module nft_ct)", dry_run("ct", None, vec![Statement::Ct(CtState::New)])),
        ("CONFIG_NF_CONNTRACK_MARK", dry_run("claim", None, vec![Claim::CLEAR])),
        ("CONFIG_NFT_NUMGEN (module nft_numgen)", dry_run("numgen", None, vec![Statement::NumgenOneIn(2)])),
        (
            "CONFIG_NFT_NAT (modules nft_nat and nft_chain_nat)",
            dry_run("translate", Some((ChainKind::Nat, HookPoint::Output)), translate),
        ),
        ("CONFIG_NFT_MASQ (module nft_masq)", dry_run("masquerade", None, vec![Statement::Masquerade])),
        (
            family.choose(
                "CONFIG_NFT_FIB_IPV4 (module nft_fib_ipv4)",
                "CONFIG_NFT_FIB_IPV6 (module nft_fib_ipv6)",
            ),
            dry_run("fib", None, vec![Statement::FibTypeLocal(Side::Destination)]),
        ),
        (REJECT, dry_run("reject", None, vec![Statement::Reject])),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Probes a kernel that refuses any transaction whose text holds `unknown`.
    fn probe_without(unknown: &str, errno: Errno) -> Result<Features, Error> {
        let check = |transaction: &Transaction| match transaction
            .to_string()
            .lines()
            .find(|line| line.contains(unknown))
        {
            Some(line) => Err(netfilter::Error { action: line.to_owned(), errno }),
            None => Ok(()),
        };
        Features::probe(check)
    }

    #[test]
    fn a_missing_required_expression_is_named_with_its_kernel_option() {
        for (expression, option) in [
            ("fib daddr", "CONFIG_NFT_FIB_IPV4"),
            ("numgen random", "CONFIG_NFT_NUMGEN"),
            ("ct state", "CONFIG_NFT_CT"),
            ("ct mark", "CONFIG_NF_CONNTRACK_MARK"),
            ("type nat", "CONFIG_NFT_NAT"),
            ("fully-random", "CONFIG_NFT_MASQ"),
            ("add table", "CONFIG_NF_TABLES"),
        ] {
            let message = probe_without(expression, Errno::NOENT).unwrap_err().to_string();
            assert!(message.contains(option), "{message}");
        }
    }

    #[test]
    fn the_node_report_tells_a_missing_option_from_a_refusal() {
        let gap = |errno| {
            let refuse_fib = |dry_run: &Transaction| match dry_run.to_string().contains("fib daddr") {
                true => Err(netfilter::Error { action: String::new(), errno }),
                false => Ok(()),
            };
            missing_option(Family::Ipv6, refuse_fib).ok()
        };
        assert_eq!(gap(Errno::NOENT), Some(Some("CONFIG_NFT_FIB_IPV6 (module nft_fib_ipv6)")));
        assert_eq!(gap(Errno::PERM), None);
    }

    #[test]
    fn the_proxy_goes_on_without_what_is_optional() {
        assert_eq!(
            probe_without("try-reject reject", Errno::NOENT).unwrap(),
            Features { families: Family::ALL.into(), can_reject: false, can_hash: true, can_count: true }
        );
        assert_eq!(
            probe_without("jhash", Errno::NOENT).unwrap(),
            Features { families: Family::ALL.into(), can_reject: true, can_hash: false, can_count: true }
        );
        assert!(!probe_without("counter", Errno::NOENT).unwrap().can_count);
        assert_eq!(
            probe_without("ip6 ", Errno::OPNOTSUPP).unwrap(),
            Features { families: vec![Family::Ipv4], can_reject: true, can_hash: true, can_count: true }
        );
    }

    #[test]
    fn a_missing_capability_is_not_taken_for_a_missing_feature() {
        let message = probe_without("add", Errno::PERM).unwrap_err().to_string();
        assert!(message.contains("CAP_NET_ADMIN") && !message.contains("CONFIG_"), "{message}");
    }
}
