//! Walks a firewall's rules to predict what they do to a forwarded connection.

use std::collections::{HashMap, HashSet};

use crate::verdict::Verdict;

/// The state bits of `ct state`, and of iptables' `conntrack` and `state` matches.
const ESTABLISHED: u32 = 1 << 1;
const NEW: u32 = 1 << 3;
pub(crate) const DNAT: u32 = 1 << 7;
/// How many nested jumps are followed. nftables allows 16, but iptables-legacy has no limit.
const MAX_JUMP_DEPTH: usize = 64;

/// A base chain on the forward hook, with the other chains of its table.
#[derive(Clone, Debug)]
pub struct Filter {
    /// Its family, table and name.
    pub name: String,
    /// Whether its policy is to drop.
    pub drops_by_default: bool,
    pub(crate) entry: String,
    pub(crate) chains: HashMap<String, Vec<Rule>>,
}

/// What a [`Filter`] does to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prediction {
    /// Whether the connection is dropped or rejected, assuming that it meets none of the conditions that are not
    /// understood.
    pub is_dropped: bool,
    /// Whether meeting such a condition can reverse that result.
    pub has_exceptions: bool,
}

/// Which rules the prediction ignores.
pub struct Ignore {
    /// Rules that jump to a chain for which this is true are ignored.
    pub chain: fn(&str) -> bool,
    /// Rules that match an interface for which this is true are ignored.
    pub interface: fn(&str) -> bool,
}

/// A rule, reduced to what the prediction understands.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// The names that the packet's input or output interface must have.
    pub interfaces: Vec<String>,
    /// Masks of conntrack states. The packet must have a state from each mask.
    pub states: Vec<u32>,
    pub has_other_conditions: bool,
    pub verdict: Verdict,
}

impl Rule {
    /// Adds an iptables match extension, which has the same form on both back ends.
    pub fn add_match(&mut self, (name, settings): (&str, &[u8])) {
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

impl Filter {
    /// Whether the base chain has a rule that jumps or goes to `chain`.
    pub fn jumps_to(&self, chain: &str) -> bool {
        let mut rules = self.chains.get(&self.entry).into_iter().flatten();
        rules.any(|rule| rule.verdict.chain() == Some(chain))
    }

    /// Predicts the result for a DNATed connection: the worse of those for its first packet and for later ones.
    pub fn predict(&self, ignore: &Ignore) -> Prediction {
        let predictions = [NEW, ESTABLISHED].map(|state| {
            let mut walk =
                Walk { filter: self, ignore, state: state | DNAT, known: HashMap::new(), depth: 0 };
            let outcomes = walk.chain(&self.entry);
            let drops = |outcome: Outcome| {
                outcome == Outcome::Drop || outcome == Outcome::Return && self.drops_by_default
            };
            let is_dropped = drops(outcomes.usual);
            Prediction {
                is_dropped,
                has_exceptions: outcomes.others.iter().any(|outcome| drops(*outcome) != is_dropped),
            }
        });
        let severity = |prediction: Prediction| {
            (prediction.is_dropped, prediction.is_dropped != prediction.has_exceptions)
        };
        predictions[usize::from(severity(predictions[1]) > severity(predictions[0]))]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Outcome {
    Accept,
    Drop,
    Return,
}

/// How a chain can end: `usual` if no unknown condition matches, and any of `others` if one does.
#[derive(Clone)]
struct Outcomes {
    usual: Outcome,
    others: HashSet<Outcome>,
}

struct Walk<'a> {
    filter: &'a Filter,
    ignore: &'a Ignore,
    state: u32,
    /// The chains that were walked already, so that each is walked once however many rules jump to it.
    known: HashMap<&'a str, Outcomes>,
    depth: usize,
}

impl<'a> Walk<'a> {
    fn chain(&mut self, name: &'a str) -> Outcomes {
        if let Some(outcomes) = self.known.get(name) {
            return outcomes.clone();
        }
        if self.depth == MAX_JUMP_DEPTH {
            return Outcomes { usual: Outcome::Drop, others: [Outcome::Accept].into() };
        }
        self.depth += 1;
        let outcomes = self.rules(self.filter.chains.get(name).map_or(&[], Vec::as_slice));
        self.depth -= 1;
        self.known.insert(name, outcomes.clone());
        outcomes
    }

    fn rules(&mut self, rules: &'a [Rule]) -> Outcomes {
        let mut others = HashSet::new();
        for rule in rules {
            if rule.states.iter().any(|mask| mask & self.state == 0)
                || rule.interfaces.iter().any(|name| (self.ignore.interface)(name))
            {
                continue;
            }
            let outcome = match &rule.verdict {
                Verdict::Other => None,
                Verdict::Accept => Some(Outcome::Accept),
                Verdict::Discard => Some(Outcome::Drop),
                Verdict::Return => Some(Outcome::Return),
                Verdict::Jump(name) | Verdict::Goto(name) if (self.ignore.chain)(name) => None,
                Verdict::Jump(name) | Verdict::Goto(name) => {
                    let outcomes = self.chain(name);
                    let is_final = |outcome: &Outcome| {
                        *outcome != Outcome::Return || matches!(rule.verdict, Verdict::Goto(_))
                    };
                    if !is_final(&Outcome::Return)
                        && outcomes.usual != Outcome::Return
                        && outcomes.others.contains(&Outcome::Return)
                    {
                        // Some connections return from the chain and meet the later rules, which this walk does not
                        // reach. Assume that those can go either way.
                        others.extend([Outcome::Accept, Outcome::Drop]);
                    }
                    others.extend(outcomes.others.iter().copied().filter(is_final));
                    Some(outcomes.usual).filter(is_final)
                }
                Verdict::Varies => {
                    others.extend([Outcome::Accept, Outcome::Drop]);
                    None
                }
            };
            match outcome {
                Some(usual) if !rule.has_other_conditions && rule.interfaces.is_empty() => {
                    return Outcomes { usual, others };
                }
                _ => others.extend(outcome),
            }
        }
        Outcomes { usual: Outcome::Return, others }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn always(verdict: Verdict) -> Rule {
        Rule { interfaces: vec![], states: vec![], has_other_conditions: false, verdict }
    }

    /// Whether a chain with the policy `drop` drops, and whether there are exceptions.
    fn predict(rules: Vec<Rule>) -> (bool, bool) {
        let chains =
            [("main".to_owned(), rules), ("ignored".to_owned(), vec![always(Verdict::Accept)])].into();
        let filter = Filter { name: String::new(), drops_by_default: true, entry: "main".into(), chains };
        let prediction = filter.predict(&Ignore { chain: |name| name == "ignored", interface: |_| false });
        (prediction.is_dropped, prediction.has_exceptions)
    }

    #[test]
    fn accepting_only_established_connections_still_drops_the_first_packet() {
        assert_eq!(
            predict(vec![Rule { states: vec![ESTABLISHED], ..always(Verdict::Accept) }]),
            (true, false)
        );
    }

    #[test]
    fn accepting_by_dnat_status_passes_everything() {
        assert_eq!(predict(vec![Rule { states: vec![DNAT], ..always(Verdict::Accept) }]), (false, false));
    }

    #[test]
    fn a_condition_that_is_not_understood_makes_an_exception() {
        assert_eq!(
            predict(vec![Rule { has_other_conditions: true, ..always(Verdict::Accept) }]),
            (true, true)
        );
    }

    #[test]
    fn a_jump_to_an_ignored_chain_has_no_effect() {
        assert_eq!(predict(vec![always(Verdict::Jump("ignored".into()))]), (true, false));
    }

    #[test]
    fn a_loop_of_jumps_ends() {
        assert_eq!(predict(vec![always(Verdict::Jump("main".into()))]), (true, true));
    }
}
