//! The chains that count connections by their outcome, and note those that a trace asks for.
//!
//! A statement that adds to a full set ends its rule. So each has a rule of its own, apart from any verdict.

use std::time::Duration;

use netfilter::nft::Statement::{self, Count, Drop, Lookup, Return, UpdateSet};
use netfilter::nft::{Chain, Rule};
use routing::traffic::Outcome;

use super::Layout;
use super::build::{chain, jump};
use crate::sets::{ADDRESS, FrontendSets, NODE_PORT, Pool};
use crate::traffic_sets::{TRACED_FAILURES, for_outcome};

/// How long a failed connection stays noted for a trace. A client's first retransmissions find the same element.
const TRACE_TIMEOUT: Duration = Duration::from_secs(3);

fn counting_chain(pool: &Pool) -> String {
    pool.pick_chain.replace("-pick", "-count")
}

impl Layout {
    /// The rule that comes just before a connection goes to `pool`. It cannot come later, since `dnat` ends the chain.
    pub(super) fn count_forwarded(&self, pool: &Pool) -> Option<Rule> {
        self.counts_connections.then(|| [jump(&counting_chain(pool))].into())
    }

    /// The chains that [`Self::count_forwarded`] leads to, and each [`FrontendSets::failure_chain`]. `refusal` is the
    /// verdict for a frontend without endpoints.
    pub(super) fn counting(&self, refusal: &Statement) -> Vec<Chain> {
        let mut chains = Vec::new();
        for sets in [&ADDRESS, &NODE_PORT] {
            for (outcome, counters) in sets.traffic.counters {
                let count = self.counts_connections.then(|| Rule::from([Count(sets.frontend(), counters)]));
                let verdict = match outcome {
                    Outcome::Forwarded => {
                        chains.extend(count.into_iter().flat_map(|count| forwarded(sets, count)));
                        continue;
                    }
                    Outcome::NoEndpoints => refusal.clone(),
                    _ => Drop,
                };
                let trace = for_outcome(&TRACED_FAILURES, *outcome).map(|set| {
                    [
                        Lookup(sets.frontend(), &sets.traffic.traced),
                        UpdateSet(set.key.into(), set, TRACE_TIMEOUT),
                    ]
                    .into()
                });
                let rules = count.into_iter().chain(trace).chain([[verdict].into()]);
                chains.push(chain(&sets.failure_chain(*outcome), rules.collect()));
            }
        }
        chains
    }
}

fn forwarded(sets: &'static FrontendSets, count: Rule) -> [Chain; 2] {
    [&sets.any, &sets.local].map(|pool| {
        chain(
            &counting_chain(pool),
            vec![[Lookup(sets.frontend(), &pool.empty), Return].into(), count.clone()],
        )
    })
}
