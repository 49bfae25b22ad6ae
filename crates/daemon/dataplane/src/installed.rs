//! Reads back the routes that are installed in the kernel, for `nodegate on-node routes`. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::Range;

use ipnet::IpNet;
use netfilter::nft::{Chain, Connection, Element, ListedChain, Set, Snapshot, Statement, Value};
use netfilter::{Error, Family};
use routing::{Action, Exposure, Frontend, Route, Scheduler};
use serde::{Deserialize, Serialize};

use super::all_sets;
use super::frontend_chain::Kind;
use super::pick::TIERS;
use super::sets::{self, ALLOWED_SOURCES, CLUSTER_IPS, FORMAT, Pool, RESTRICTED};
use super::support::Support;
use super::{Layout, Sharing, round_robin};

/// A route as the kernel has it, in terms that do not depend on the tables' format.
///
/// One release reads the JSON that another writes, so fields may be added but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstalledRoute {
    /// `forward` or `reject`; empty if the kernel does not know the frontend.
    pub action: String,
    /// The Service named in the comment of the frontend's element.
    pub service: Option<String>,
    /// The `externalTrafficPolicy`, unless it is a ClusterIP.
    pub external_policy: Option<String>,
    /// Where connections go.
    pub endpoints: BTreeSet<SocketAddr>,
    /// Where connections from outside the cluster go under `externalTrafficPolicy: Local`.
    pub local_endpoints: BTreeSet<SocketAddr>,
    /// The only sources that may connect.
    pub allowed_sources: Option<BTreeSet<String>>,
    /// Whether session affinity is on.
    pub has_affinity: bool,
    /// `round-robin` or `source-hash`, if it chooses among several endpoints and there is no session affinity.
    pub scheduler: Option<String>,
    /// Inconsistencies among the frontend's elements, which would be wrong for any route.
    pub faults: Vec<String>,
}

impl InstalledRoute {
    /// What [`read`] should find for this route.
    pub fn intended(frontend: Frontend, route: Option<&Route>) -> Self {
        let Some(route) = route else { return Self::default() };
        let mut installed = Self {
            action: "reject".into(),
            service: matches!(frontend, Frontend::Port(..)).then(|| route.service.to_string()),
            allowed_sources: route
                .allowed_sources
                .as_ref()
                .map(|it| it.iter().map(IpNet::to_string).collect()),
            ..Self::default()
        };
        if let Action::Forward(forward) = &route.action {
            installed.action = "forward".into();
            installed.endpoints.extend(&forward.endpoints.targets);
            installed.has_affinity = forward.affinity.is_some() && !installed.endpoints.is_empty();
            let Support { round_robin, source_hash, .. } = Support::needed_by(route);
            let is_visible = (round_robin || source_hash) && installed.endpoints.len() > 1;
            installed.scheduler = is_visible.then(|| forward.schedule.scheduler().to_string());
            installed.external_policy = match &forward.exposure {
                Exposure::Internal => None,
                Exposure::External => Some("Cluster".into()),
                Exposure::ExternalLocal(local) => {
                    installed.local_endpoints.extend(&local.targets);
                    Some("Local".into())
                }
            };
        }
        installed
    }
}

/// Returns the installed route of each of `frontends`, and the faults that concern a whole table.
///
/// Sets are read as a stream, so memory does not grow with the elements of other frontends.
pub fn read(frontends: &[Frontend]) -> Result<(Vec<InstalledRoute>, Vec<String>), Error> {
    let mut connection = Connection::open()?;
    let (mut installed, mut faults) = (vec![InstalledRoute::default(); frontends.len()], Vec::new());
    for family in Family::ALL {
        let asked = frontends.iter().enumerate().filter(|(_, frontend)| sets::family(**frontend) == family);
        let mut found: Vec<_> = asked.map(|(index, it)| (index, sets::key(*it), Elements::new())).collect();
        if found.is_empty() {
            continue;
        }
        let table = sets::table(family);
        let Some(snapshot) = connection.snapshot(&table, &[])? else {
            faults.push(format!("there is no table {table}"));
            continue;
        };
        faults.extend(table_faults(family, &snapshot).iter().map(|fault| format!("table {table}: {fault}")));
        for set in Support::found_in(&snapshot).sets() {
            let is_in_set = |index: usize| all_sets::of_frontend(frontends[index]).contains(&set);
            let mut readers: Vec<_> = found.iter_mut().filter(|(index, ..)| is_in_set(*index)).collect();
            if readers.is_empty() {
                continue;
            }
            connection.elements(&table, set, |element| {
                for (.., elements) in readers.iter_mut().filter(|(_, key, _)| element.key.starts_with(key)) {
                    elements.entry(set.name).or_default().push(element.clone());
                }
            })?;
        }
        for (index, _, elements) in found {
            installed[index] = decode(frontends[index], &elements, &snapshot);
        }
    }
    Ok((installed, faults))
}

/// One frontend's elements, by the name of their set.
type Elements = BTreeMap<&'static str, Vec<Element>>;

fn within<'a>(elements: &'a Elements, set: &Set) -> &'a [Element] {
    elements.get(set.name).map_or(&[], Vec::as_slice)
}

fn decode(frontend: Frontend, elements: &Elements, snapshot: &Snapshot) -> InstalledRoute {
    let (mut installed, has) = (InstalledRoute::default(), |set: &Set| elements.contains_key(set.name));
    let Frontend::Port(address, ..) = frontend else {
        installed.action.extend(has(&CLUSTER_IPS).then_some("reject"));
        return installed;
    };
    let sets = sets::for_address(address);
    // DNAT runs before the filter chains, so `served` wins if a frontend is in both sets.
    for (set, action) in [(&sets.refused, "reject"), (&sets.served, "forward")] {
        if let Some(element) = within(elements, set).first() {
            (installed.action, installed.service) = (action.into(), element.comment().map(str::to_owned));
        }
    }
    let policies = [(&sets.external_local, "Local"), (&sets.external, "Cluster")];
    installed.external_policy = policies.into_iter().find(|(set, _)| has(set)).map(|(_, name)| name.into());
    let ranges = within(elements, &ALLOWED_SOURCES).iter().filter_map(|it| range(sets::family(frontend), it));
    installed.allowed_sources = has(&RESTRICTED).then(|| ranges.collect());
    let kind = own_chain(elements, &sets.any).and_then(Kind::of_chain);
    installed.has_affinity = kind == Some(Kind::Affinity);
    let schedulers = [
        (has(&sets.any.hashed), Scheduler::SourceHash),
        (kind == Some(Kind::RoundRobin), Scheduler::RoundRobin),
    ];
    installed.scheduler = schedulers.into_iter().find(|(is_on, _)| *is_on).map(|(_, it)| it.to_string());
    [installed.endpoints, installed.local_endpoints] =
        [false, true].map(|is_local| pool(frontend, is_local, elements, snapshot, &mut installed.faults));
    for (set, tier) in sets.larger_than.iter().zip(TIERS) {
        if installed.endpoints.len().max(installed.local_endpoints.len()) > tier && !has(set) {
            installed
                .faults
                .push(format!("it is missing from {}, so some endpoints get no traffic", set.name));
        }
    }
    installed
}

/// The frontend's own chain for this pool.
fn own_chain<'a>(elements: &'a Elements, pool: &Pool) -> Option<&'a str> {
    if let Value::Jump(chain) = &within(elements, &pool.chains).first()?.value { Some(chain) } else { None }
}

/// The frontend's endpoints in a map, by their numbers. A dump may repeat an element.
fn numbered(elements: &Elements, map: &Set) -> BTreeMap<u32, SocketAddr> {
    let entry = |element: &Element| match element.value {
        Value::AddrPort(target) => Some((element.key.last_number()?, target)),
        _ => None,
    };
    within(elements, map).iter().filter_map(entry).collect()
}

/// Reads the endpoints of one pool, and adds any inconsistency to `faults`.
fn pool(
    frontend: Frontend,
    is_local: bool,
    elements: &Elements,
    snapshot: &Snapshot,
    faults: &mut Vec<String>,
) -> BTreeSet<SocketAddr> {
    let Frontend::Port(address, ..) = frontend else { return BTreeSet::new() };
    let sets = sets::for_address(address);
    let pool = if is_local { &sets.local } else { &sets.any };
    let slots = numbered(elements, pool.endpoints(address));
    let endpoints: BTreeSet<_> = slots.values().copied().collect();
    // `least-connections` gives an endpoint several slots, so a repeat is no fault.
    if !slots.keys().copied().eq(0..slots.len() as u32) {
        faults.push(format!("its slots in {} have a gap", pool.endpoints(address).name));
    }
    let mut check_map = |map: &Set, numbers: Range<u32>| {
        if BTreeSet::from_iter(numbered(elements, map).range(numbers).map(|(_, it)| *it)) != endpoints {
            faults.push(format!("it has other endpoints in {}", map.name));
        }
    };
    if !within(elements, &pool.hashed).is_empty() {
        check_map(pool.positions(address), 0..u32::MAX);
    }
    if let Some(chain) = own_chain(elements, pool) {
        let (count, wanted) = if Kind::of_chain(chain) == Some(Kind::RoundRobin) {
            let first = round_robin::offset(is_local);
            check_map(round_robin::map(frontend), first..first + endpoints.len() as u32);
            (1, "its one rule")
        } else {
            (2 * endpoints.len(), "two rules for each endpoint")
        };
        if snapshot.chains.get(chain).is_none_or(|listed| listed.rules.len() != count) {
            faults.push(format!("chain {chain} does not have {wanted}"));
        }
    }
    endpoints
}

fn range(family: Family, element: &Element) -> Option<String> {
    let mut fields = element.key.read();
    let _frontend = (fields.address(family)?, fields.protocol()?, fields.port()?);
    let (first, last) = (fields.address(family)?, fields.address(family)?);
    let mut networks = (0..=128).map_while(|length| IpNet::new(first, length).ok());
    let network = networks.find(|it| (it.network(), it.broadcast()) == (first, last));
    Some(network.map_or_else(|| format!("{first}-{last}"), |it| it.to_string()))
}

/// Checks a table's flags, comment and chains. The node's settings are unknown here, so the chains are compared
/// with those of each mode, and the mode with the fewest faults is reported.
fn table_faults(family: Family, snapshot: &Snapshot) -> Vec<String> {
    let mut faults = Vec::new();
    if snapshot.is_dormant() {
        faults.push("it is dormant, so no packet enters it".to_owned());
    }
    if let Some(other) = snapshot.comment().filter(|comment| *comment != FORMAT) {
        faults.push(format!("it says {other:?}, not {FORMAT:?}"));
    }
    let in_each_mode =
        [Sharing::Iptables { keeps_claims: false, is_written: true }, Sharing::Nftables, Sharing::Nothing]
            .map(|sharing| chain_faults(family, snapshot, sharing));
    faults.extend(in_each_mode.into_iter().min_by_key(Vec::len).unwrap_or_default());
    faults
}

fn chain_faults(family: Family, snapshot: &Snapshot, sharing: Sharing) -> Vec<String> {
    let least = Layout {
        node_port_networks: Vec::new(),
        sharing,
        refuses_other_ports: false,
        can_reject: false,
        ..Layout::default()
    };
    let mut faults = Vec::new();
    for chain in Support::found_in(snapshot).chains(&least, family) {
        let is_fixed = chain.name.contains("-pick") || chain.name == "source-ranges";
        match snapshot.chains.get(&chain.name) {
            None => faults.push(format!("chain {} is missing", chain.name)),
            Some(listed) if is_fixed && listed.equals(family, &chain) => {}
            Some(listed) if !is_fixed && has_structure_of(listed, &chain) => {}
            Some(_) => faults.push(format!("chain {} is not as the proxy writes it", chain.name)),
        }
    }
    faults
}

/// Whether `listed` has at least the hook, rule count and jumps of `least`, the chain under the smallest layout.
/// Chains that depend on the node's settings cannot be checked more closely.
fn has_structure_of(listed: &ListedChain, least: &Chain) -> bool {
    let has_same_jump = |statement: &Statement| match statement {
        Statement::Jump(next) | Statement::Goto(next) => {
            listed.rules.iter().any(|rule| rule.verdict.chain() == Some(next))
        }
        _ => true,
    };
    listed.is_base_chain() == least.hook.is_some()
        && !listed.drops_by_default
        && listed.rules.len() >= least.rules.len()
        && least.rules.iter().flat_map(|rule| &rule.0).all(has_same_jump)
}
