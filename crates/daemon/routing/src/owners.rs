//! Which Services claim each frontend, and which of them wins it.

use std::collections::HashMap;

use crate::claim::ClaimKind;
use crate::{Frontend, ServiceName};

/// A Service's claim to a frontend. The smallest wins, so every node picks the same Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    pub kind: ClaimKind,
    pub created: i64,
    pub service: ServiceName,
}

/// A claimed frontend is in exactly one of the two maps.
#[derive(Default)]
pub(crate) struct Owners {
    /// The frontends whose only claim is [`ClaimKind::Allocated`]. They are nearly all, so they are kept small.
    sole: HashMap<Frontend, ServiceName>,
    /// The claims to each other frontend, winner first.
    ranked: HashMap<Frontend, Vec<Claim>>,
}

impl Owners {
    /// The Services that claim a frontend, winner first.
    pub fn claimants(&self, frontend: Frontend) -> impl Iterator<Item = &ServiceName> {
        let ranked = self.ranked.get(&frontend).into_iter().flatten();
        self.sole.get(&frontend).into_iter().chain(ranked.map(|claim| &claim.service))
    }

    /// Every claimed frontend.
    pub fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.sole.keys().chain(self.ranked.keys()).copied()
    }

    /// Replaces one Service's claim to a frontend. `created` gives the creation time of any other claimant. Returns
    /// the old and the new winner, if they differ.
    pub fn set(
        &mut self,
        frontend: Frontend,
        service: &ServiceName,
        claim: Option<Claim>,
        created: impl Fn(&ServiceName) -> i64,
    ) -> [Option<ServiceName>; 2] {
        let mut claims = match self.sole.remove(&frontend) {
            Some(service) => vec![Claim { kind: ClaimKind::Allocated, created: created(&service), service }],
            None => self.ranked.remove(&frontend).unwrap_or_default(),
        };
        let winner = |claims: &[Claim]| claims.first().map(|claim| claim.service.clone());
        let old_winner = winner(&claims);
        claims.retain(|claim| claim.service != *service);
        if let Some(claim) = claim {
            claims.reserve_exact(1);
            claims.insert(claims.partition_point(|other| *other < claim), claim);
        }
        let new_winner = winner(&claims);
        match &claims[..] {
            [] => {}
            [only] if only.kind == ClaimKind::Allocated => {
                _ = self.sole.insert(frontend, only.service.clone())
            }
            _ => _ = self.ranked.insert(frontend, claims),
        }
        if old_winner == new_winner { [None, None] } else { [old_winner, new_winner] }
    }
}
