//! The redirect as nftables rules.
//!
//! | Hook | What it does |
//! |---|---|
//! | Prerouting, filter | Drops a pod's request whose source address is behind another interface |
//! | Prerouting, NAT | Sends pods' requests to the daemon |
//! | Forward | Refuses whatever is still bound for the metadata service |
//!
//! The last makes mistakes fail closed: no `--iptables`, a wrong interface, an IP family with no `--host-ip`, or a
//! connection that is older than the rules.

use std::net::{IpAddr, SocketAddr};

use netfilter::nft::Statement::{self, Drop, FailsReversePath, From, Goto, IsLocal, Reject, Return, ToPort};
use netfilter::nft::{Chain, ChainKind, Connection, Hook, HookPoint, Interface, Rule, Side, Table};
use netfilter::{Family, Protocol};

use super::tables::Wanted;
use super::{Interfaces, kernel_has};

pub const TABLE_NAME: &str = "nodegate-iam";
const FORMAT: &str = "nodegate iam, format 1";
/// Before connection tracking, so that a forged packet leaves no trace.
const VERIFY_PRIORITY: i32 = -300;
/// Before the rule that kube2iam may have left, and before any Service proxy.
const REDIRECT_PRIORITY: i32 = -110;
const GUARD_PRIORITY: i32 = -10;
/// Cilium routes pods through one interface and receives from others, and checks sources itself.
pub const CILIUM_POD_PREFIX: &str = "lxc";

pub const fn table(family: Family) -> Table {
    Table::new(family, TABLE_NAME)
}

/// What is redirected, and where to.
#[derive(Clone, Debug)]
pub struct Redirect {
    pub metadata: Vec<SocketAddr>,
    /// At most one of each family.
    pub host_ips: Vec<IpAddr>,
    pub port: u16,
    pub interfaces: Interfaces,
    pub verifies_source: bool,
    /// Whether we redirect requests ourselves, rather than only guard against their getting out.
    pub translates: bool,
}

impl Redirect {
    pub(super) fn table(&self, family: Family) -> Wanted {
        Wanted { table: table(family), comment: FORMAT, chains: self.chains(family) }
    }

    /// Makes the kernel hold exactly these tables, and says whether it had to change anything.
    pub(super) fn reconcile(&self, connection: &mut Connection) -> Result<bool, netfilter::Error> {
        // A failure in one family must not leave the other open.
        let [ipv4, ipv6] = Family::ALL
            .map(|it| if kernel_has(it) { self.table(it).reconcile(connection) } else { Ok(false) });
        Ok(ipv4? | ipv6?)
    }

    /// Where pods may send their requests: a metadata address, or the daemon's port at `--host-ip`.
    pub fn entrances(&self) -> impl Iterator<Item = SocketAddr> {
        self.metadata.iter().copied().chain(self.host_ips.iter().map(|ip| SocketAddr::new(*ip, self.port)))
    }

    fn chains(&self, family: Family) -> Vec<Chain> {
        let tcp = Statement::Protocol(Protocol::Tcp);
        let requests: Vec<_> = (self.metadata.iter().filter(|address| Family::of(address.ip()) == family))
            .map(|to| [Statement::Within(Side::Destination, to.ip().into()), tcp.clone(), ToPort(to.port())])
            .collect();
        if requests.is_empty() {
            return Vec::new();
        }
        let mut chains = Vec::new();
        // Each hook only picks out requests, so that other traffic meets as few rules as can be.
        let mut add = |name: &str,
                       (kind, point, priority),
                       selectors: &[[Statement; 3]],
                       rules: Vec<Rule>| {
            let inner = format!("{name}-by-interface");
            let enter = |selector: &[Statement; 3]| Rule([&selector[..], &[Goto(inner.clone())]].concat());
            let hook = Some(Hook { kind, point, priority });
            chains.push(Chain { name: name.to_owned(), hook, rules: selectors.iter().map(enter).collect() });
            let rules = self.interfaces.exempt.iter().map(pass).chain(rules).collect();
            chains.push(Chain { name: inner, hook: None, rules });
        };
        if self.verifies_source {
            // With no interface to go by, this would also drop scrapes that come by an asymmetric route.
            let direct = (!self.interfaces.are_all())
                .then(|| [tcp.clone(), ToPort(self.port), IsLocal(Side::Destination)]);
            let cilium = Interface::new(CILIUM_POD_PREFIX, true);
            let rules = cilium.iter().map(pass).chain(self.for_pods(&[FailsReversePath, Drop])).collect();
            let hook = (ChainKind::Filter, HookPoint::Prerouting, VERIFY_PRIORITY);
            add("verify", hook, &[&requests[..], direct.as_slice()].concat(), rules);
        }
        if let Some(host) =
            self.host_ips.iter().find(|address| self.translates && Family::of(**address) == family)
        {
            // `nft` loads a translation to a port only if the same rule names the protocol.
            let rules = self.for_pods(&[tcp, Statement::Translate(SocketAddr::new(*host, self.port))]);
            add("translate", (ChainKind::Nat, HookPoint::Prerouting, REDIRECT_PRIORITY), &requests, rules);
        }
        add(
            "guard",
            (ChainKind::Filter, HookPoint::Forward, GUARD_PRIORITY),
            &requests,
            vec![[Reject].into()],
        );
        chains
    }

    fn for_pods(&self, statements: &[Statement]) -> Vec<Rule> {
        match &self.interfaces.named[..] {
            [] => vec![Rule(statements.to_vec())],
            named => named.iter().map(|it| Rule([&[From(it.clone())], statements].concat())).collect(),
        }
    }
}

fn pass(interface: &Interface) -> Rule {
    [From(interface.clone()), Return].into()
}
