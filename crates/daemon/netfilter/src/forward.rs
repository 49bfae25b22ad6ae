//! What a host's firewall does to forwarded connections whose destination was translated.
//!
//! Rules are understood only as far as connection states and interface names. Any other condition counts as
//! one that some connections meet and others do not.

use std::collections::{HashMap, HashSet};

/// The bits by which iptables' `conntrack` and `state` matches, and `ct state`, name a packet's state.
const ESTABLISHED: u32 = 1 << 1;
const NEW: u32 = 1 << 3;
pub(crate) const TRANSLATED: u32 = 1 << 7;
/// The kernel allows 16 in nftables; iptables-legacy has no limit.
const DEEPEST_JUMP: usize = 64;

/// A chain on the forward hook, with the chains that it can lead to.
#[derive(Clone, Debug)]
pub struct Filter {
    /// Its family, table and name.
    pub name: String,
    /// Whether its policy is to drop.
    pub drops_by_default: bool,
    pub(crate) entry: String,
    pub(crate) chains: HashMap<String, Vec<Rule>>,
}

/// What becomes of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fate {
    /// Whether it is dropped or rejected if it meets none of the conditions that are not understood.
    pub is_dropped: bool,
    /// Whether meeting one can give it the other fate.
    pub has_exceptions: bool,
}

/// What to leave out of account.
pub struct Disregard {
    /// Whether a rule that leads to this chain is to be taken for absent.
    pub chain: fn(&str) -> bool,
    /// Whether no connection of interest uses this interface.
    pub interface: fn(&str) -> bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Rule {
    /// The packet must use each of these.
    pub interfaces: Vec<String>,
    /// The packet must have a bit of each of these.
    pub states: Vec<u32>,
    pub has_other_conditions: bool,
    pub action: Action,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Action {
    #[default]
    Continue,
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    /// A verdict map or a queue decides.
    Varies,
}

impl Rule {
    /// Notes one of iptables' matches, which have the same form on both back ends.
    pub fn add_match(&mut self, name: &str, settings: &[u8]) {
        let short = |at: usize| Some(u16::from_ne_bytes(*settings.get(at..)?.first_chunk()?));
        let (flags, inversions, states) = (146, 148, 150);
        // iptables writes `-m state` as `conntrack`, with a flag that says how it was spelled.
        let by_state = [Some(1), Some(1 | 1 << 13)];
        let mask = match name {
            "comment" => return,
            "state" => settings.first_chunk().map(|mask| u32::from_ne_bytes(*mask)),
            "conntrack" if by_state.contains(&short(flags)) && short(inversions) == Some(0) => {
                short(states).map(u32::from)
            }
            _ => None,
        };
        self.has_other_conditions |= mask.is_none();
        self.states.extend(mask);
    }
}

impl Action {
    /// Of one of iptables' targets.
    pub fn of_target(name: &str) -> Self {
        match name {
            "REJECT" => Self::Drop,
            "NFQUEUE" => Self::Varies,
            _ => Self::Continue,
        }
    }
}

impl Filter {
    /// Whether the chain on the hook has a rule that leads to this one.
    pub fn leads_to(&self, chain: &str) -> bool {
        let leads = |rule: &Rule| matches!(&rule.action, Action::Jump(to) | Action::Goto(to) if to == chain);
        self.chains.get(&self.entry).is_some_and(|rules| rules.iter().any(leads))
    }

    /// The worse of the fates of a connection's first packet and of its later ones.
    pub fn fate(&self, disregard: &Disregard) -> Fate {
        let fates = [NEW, ESTABLISHED].map(|state| {
            let mut walk =
                Walk { filter: self, disregard, state: state | TRANSLATED, known: HashMap::new(), depth: 0 };
            let ends = walk.chain(&self.entry);
            let drops = |end: End| end == End::Drop || end == End::Return && self.drops_by_default;
            let is_dropped = drops(ends.usual);
            Fate { is_dropped, has_exceptions: ends.others.iter().any(|end| drops(*end) != is_dropped) }
        });
        let harm = |fate: Fate| (fate.is_dropped, fate.is_dropped != fate.has_exceptions);
        fates[usize::from(harm(fates[1]) > harm(fates[0]))]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum End {
    Accept,
    Drop,
    Return,
}

#[derive(Clone)]
struct Ends {
    usual: End,
    others: HashSet<End>,
}

struct Walk<'a> {
    filter: &'a Filter,
    disregard: &'a Disregard,
    state: u32,
    /// Each chain is walked once, however many rules lead to it.
    known: HashMap<&'a str, Ends>,
    depth: usize,
}

impl<'a> Walk<'a> {
    fn chain(&mut self, name: &'a str) -> Ends {
        if let Some(ends) = self.known.get(name) {
            return ends.clone();
        }
        if self.depth == DEEPEST_JUMP {
            return Ends { usual: End::Drop, others: [End::Accept].into() };
        }
        self.depth += 1;
        let ends = self.rules(self.filter.chains.get(name).map_or(&[], Vec::as_slice));
        self.depth -= 1;
        self.known.insert(name, ends.clone());
        ends
    }

    fn rules(&mut self, rules: &'a [Rule]) -> Ends {
        let mut others = HashSet::new();
        for rule in rules {
            if rule.states.iter().any(|mask| mask & self.state == 0)
                || rule.interfaces.iter().any(|name| (self.disregard.interface)(name))
            {
                continue;
            }
            let end = match &rule.action {
                Action::Continue => None,
                Action::Accept => Some(End::Accept),
                Action::Drop => Some(End::Drop),
                Action::Return => Some(End::Return),
                Action::Jump(name) | Action::Goto(name) if (self.disregard.chain)(name) => None,
                Action::Jump(name) | Action::Goto(name) => {
                    let ends = self.chain(name);
                    let is_final = |end: &End| *end != End::Return || matches!(rule.action, Action::Goto(_));
                    if !is_final(&End::Return)
                        && ends.usual != End::Return
                        && ends.others.contains(&End::Return)
                    {
                        // Some connections come back, to rules that the usual one never sees.
                        others.extend([End::Accept, End::Drop]);
                    }
                    others.extend(ends.others.iter().copied().filter(is_final));
                    Some(ends.usual).filter(is_final)
                }
                Action::Varies => {
                    others.extend([End::Accept, End::Drop]);
                    None
                }
            };
            match end {
                Some(usual) if !rule.has_other_conditions && rule.interfaces.is_empty() => {
                    return Ends { usual, others };
                }
                _ => others.extend(end),
            }
        }
        Ends { usual: End::Return, others }
    }
}

/// The text before the first NUL.
pub(crate) fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
