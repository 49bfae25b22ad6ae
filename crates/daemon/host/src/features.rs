//! Finds out at start whether the kernel can run our rules, and names what it lacks.

use std::time::Duration;

use netfilter::nft::{
    Chain, ChainKind, Field, FlowState, Hook, HookPoint, Operation, Side, Statement, Table, Transaction,
};
use netfilter::{Errno, Family};

use dataplane::layout::Claim;
use dataplane::sets::{self, ADDRESS, CLIENTS};

pub const REJECT: &str = "CONFIG_NFT_REJECT (modules nft_reject_ipv4 and nft_reject_ipv6)";

/// Why the proxy cannot run on this kernel.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused to be asked.
    #[error("{0}{hint}", hint = .0.privilege_hint())]
    Refused(#[from] netfilter::Error),
    /// It lacks something for every IP family. The message names the kernel options.
    #[error("{0}")]
    Unsupported(String),
}

/// What the kernel can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Features {
    /// The families that it can proxy: at least one.
    pub families: Vec<Family>,
    /// Whether it can reject a connection.
    pub can_reject: bool,
}

impl Features {
    /// Tries the expressions that the rules use. `check` says whether the kernel would accept a transaction.
    pub fn probe(mut check: impl FnMut(&Transaction) -> Result<(), netfilter::Error>) -> Result<Self, Error> {
        let mut features = Self { families: Family::ALL.into(), can_reject: true };
        // Each dry run makes the kernel wait for all processors, so begin with one that covers everything.
        let mut everything = Transaction::default();
        for family in Family::ALL {
            trials(family).into_iter().for_each(|(_, trial)| everything.append(trial));
        }
        match check(&everything) {
            Ok(()) => return Ok(features),
            Err(error) if error.errno == Errno::PERM => return Err(error.into()),
            Err(_) => {}
        }
        let mut gaps = Vec::new();
        for family in Family::ALL {
            let mut failures =
                trials(family).into_iter().filter_map(|(option, trial)| Some((option, check(&trial).err()?)));
            match failures.next() {
                None => {}
                Some((REJECT, _)) => features.can_reject = false,
                Some((option, error)) => {
                    features.families.retain(|usable| *usable != family);
                    let version = family.choose("IPv4", "IPv6");
                    gaps.push(format!(
                        "{version} Services need a kernel with {option}, and this one says: {error}"
                    ));
                }
            }
        }
        if features.families.is_empty() {
            return Err(Error::Unsupported(format!(
                "{}; load the module, or use Linux 5.13 or later built with it",
                gaps.join("; ")
            )));
        }
        gaps.iter().for_each(|gap| tracing::warn!("Going on with one IP family only. {gap}"));
        if !features.can_reject {
            tracing::warn!(
                "Connections that should be refused will time out instead: the kernel lacks {REJECT}"
            );
        }
        Ok(features)
    }
}

/// The first kernel option that is lacking for this family. A refusal that says nothing of the kernel is an error.
pub fn first_gap(
    family: Family,
    mut check: impl FnMut(&Transaction) -> Result<(), netfilter::Error>,
) -> Result<Option<&'static str>, netfilter::Error> {
    let mut everything = Transaction::default();
    trials(family).into_iter().for_each(|(_, trial)| everything.append(trial));
    match check(&everything) {
        Ok(()) => Ok(None),
        Err(error) if [Errno::PERM, Errno::ACCESS, Errno::NOMEM].contains(&error.errno) => Err(error),
        Err(error) => {
            let failed = trials(family).into_iter().find(|(_, trial)| check(trial).is_err());
            failed.map(|(option, _)| Some(option)).ok_or(error)
        }
    }
}

/// A transaction for each kernel option. Each needs only the options before it, and the optional one is last.
fn trials(family: Family) -> Vec<(&'static str, Transaction)> {
    let trial = |name: &str, hook: Option<(ChainKind, HookPoint)>, statements: Vec<Statement>| {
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
        Transaction::on(&Table::new(family, "nodegate-probe"), steps.into_iter().chain(sets))
    };
    let translate = vec![
        Statement::Remember(CLIENTS[0].key.into(), &CLIENTS[0], Duration::from_secs(1)),
        Statement::TranslateBy([ADDRESS.frontend(), vec![Field::Random(1)]].concat(), &ADDRESS.any.shards[0]),
    ];
    vec![
        (
            family.choose(
                "CONFIG_NF_TABLES and CONFIG_NF_TABLES_IPV4 (module nf_tables)",
                "CONFIG_NF_TABLES_IPV6 (module nf_tables)",
            ),
            trial("filter", Some((ChainKind::Filter, HookPoint::Input)), vec![Statement::Marked(1)]),
        ),
        ("CONFIG_NFT_CT (module nft_ct)", trial("ct", None, vec![Statement::Flow(FlowState::New)])),
        ("CONFIG_NF_CONNTRACK_MARK", trial("claim", None, vec![Claim::CLEAR])),
        ("CONFIG_NFT_NUMGEN (module nft_numgen)", trial("numgen", None, vec![Statement::OneIn(2)])),
        (
            "CONFIG_NFT_NAT (modules nft_nat and nft_chain_nat)",
            trial("translate", Some((ChainKind::Nat, HookPoint::Output)), translate),
        ),
        ("CONFIG_NFT_MASQ (module nft_masq)", trial("masquerade", None, vec![Statement::Masquerade])),
        (
            family.choose(
                "CONFIG_NFT_FIB_IPV4 (module nft_fib_ipv4)",
                "CONFIG_NFT_FIB_IPV6 (module nft_fib_ipv6)",
            ),
            trial("fib", None, vec![Statement::IsLocal(Side::Destination)]),
        ),
        (REJECT, trial("reject", None, vec![Statement::Reject])),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Probes a kernel that refuses any transaction whose text holds `unknown`.
    fn probe_without(unknown: &str, errno: Errno) -> Result<Features, String> {
        let check = |transaction: &Transaction| match transaction
            .to_string()
            .lines()
            .find(|line| line.contains(unknown))
        {
            Some(line) => Err(netfilter::Error { action: line.to_owned(), errno }),
            None => Ok(()),
        };
        Features::probe(check).map_err(|error| error.to_string())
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
            let message = probe_without(expression, Errno::NOENT).unwrap_err();
            assert!(message.contains(option), "{message}");
        }
    }

    #[test]
    fn a_survey_tells_a_missing_option_from_a_refusal() {
        let gap = |errno| {
            let refuse_fib = |trial: &Transaction| match trial.to_string().contains("fib daddr") {
                true => Err(netfilter::Error { action: String::new(), errno }),
                false => Ok(()),
            };
            first_gap(Family::Ipv6, refuse_fib).ok()
        };
        assert_eq!(gap(Errno::NOENT), Some(Some("CONFIG_NFT_FIB_IPV6 (module nft_fib_ipv6)")));
        assert_eq!(gap(Errno::PERM), None);
    }

    #[test]
    fn the_proxy_goes_on_without_what_is_optional() {
        assert_eq!(
            probe_without("try-reject reject", Errno::NOENT),
            Ok(Features { families: Family::ALL.into(), can_reject: false })
        );
        assert_eq!(
            probe_without("ip6 ", Errno::OPNOTSUPP),
            Ok(Features { families: vec![Family::Ipv4], can_reject: true })
        );
    }

    #[test]
    fn a_missing_capability_is_not_taken_for_a_missing_feature() {
        let message = probe_without("add", Errno::PERM).unwrap_err();
        assert!(message.contains("CAP_NET_ADMIN") && !message.contains("CONFIG_"), "{message}");
    }
}
