//! What a proxy reports of the connections that it has counted. One release reads the JSON that another writes, so
//! fields and outcomes may be added but never changed.

use std::collections::BTreeMap;
use std::iter::Sum;
use std::net::SocketAddr;
use std::ops::{AddAssign, Index, IndexMut};

use serde::{Deserialize, Serialize};

/// What became of a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It was sent to an endpoint.
    Forwarded,
    /// It was refused, since no node has an endpoint.
    NoEndpoints,
    /// It was dropped, since a Local policy leaves no endpoint on this node.
    NoLocalEndpoints,
    /// It was dropped, since its source is outside `loadBalancerSourceRanges`.
    SourceNotAllowed,
    /// It was forwarded, and counted as that too. Then its endpoint answered with a reset.
    EndpointRefused,
    /// The same, with no answer.
    EndpointUnanswered,
}

impl Outcome {
    /// Every outcome, in the order of their numbers.
    pub const ALL: [Self; 6] = [
        Self::Forwarded,
        Self::NoEndpoints,
        Self::NoLocalEndpoints,
        Self::SourceNotAllowed,
        Self::EndpointRefused,
        Self::EndpointUnanswered,
    ];
    /// Those that the rules decide. Each connection has exactly one of them.
    pub const VERDICTS: [Self; 4] =
        [Self::Forwarded, Self::NoEndpoints, Self::NoLocalEndpoints, Self::SourceNotAllowed];

    /// Its name in metrics and JSON.
    pub fn label(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::NoEndpoints => "no_endpoints",
            Self::NoLocalEndpoints => "no_local_endpoints",
            Self::SourceNotAllowed => "source_not_allowed",
            Self::EndpointRefused => "endpoint_refused",
            Self::EndpointUnanswered => "endpoint_unanswered",
        }
    }

    /// Its name for a person.
    pub fn words(self) -> String {
        self.label().replace('_', " ")
    }
}

/// A number of connections for each outcome. In JSON it is an object of those that are not zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, u64>", into = "BTreeMap<Outcome, u64>")]
pub struct Counts([u64; Outcome::ALL.len()]);

impl Counts {
    /// `count` connections with one outcome.
    pub fn of(outcome: Outcome, count: u64) -> Self {
        let mut counts = Self::default();
        counts[outcome] = count;
        counts
    }

    /// The outcomes whose count is not zero.
    pub fn iter(self) -> impl Iterator<Item = (Outcome, u64)> {
        Outcome::ALL.into_iter().zip(self.0).filter(|(_, count)| *count > 0)
    }

    /// Whether every count is zero.
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    /// Whether any connection had another outcome than [`Outcome::Forwarded`].
    pub fn has_failures(self) -> bool {
        self.iter().any(|(outcome, _)| outcome != Outcome::Forwarded)
    }

    /// How far each count exceeds that of `other`.
    pub fn above(self, other: Self) -> Self {
        Self(Outcome::ALL.map(|outcome| self[outcome].saturating_sub(other[outcome])))
    }

    /// Such as "30 forwarded, 2 endpoint refused".
    pub fn words(self) -> String {
        Vec::from_iter(self.iter().map(|(outcome, count)| format!("{count} {}", outcome.words()))).join(", ")
    }
}

impl Index<Outcome> for Counts {
    type Output = u64;

    fn index(&self, outcome: Outcome) -> &u64 {
        &self.0[outcome as usize]
    }
}

impl IndexMut<Outcome> for Counts {
    fn index_mut(&mut self, outcome: Outcome) -> &mut u64 {
        &mut self.0[outcome as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        other.iter().for_each(|(outcome, count)| self[outcome] = self[outcome].saturating_add(count));
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|counts| sum += counts);
        sum
    }
}

/// The outcomes of a later release are skipped.
impl From<BTreeMap<String, u64>> for Counts {
    fn from(by_label: BTreeMap<String, u64>) -> Self {
        Self(Outcome::ALL.map(|outcome| by_label.get(outcome.label()).copied().unwrap_or(0)))
    }
}

impl From<Counts> for BTreeMap<Outcome, u64> {
    fn from(counts: Counts) -> Self {
        counts.iter().collect()
    }
}

/// The body of `/traffic`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    /// [`Self::VERSION`].
    pub version: u32,
    /// The time that the `recent` counts cover.
    pub seconds: f64,
    /// The frontends that have had a connection.
    pub frontends: Vec<FrontendTraffic>,
    /// The endpoints that have failed a connection recently.
    pub endpoints: Vec<EndpointTraffic>,
}

impl Traffic {
    /// The current format.
    pub const VERSION: u32 = 1;
}

/// The connections to one frontend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrontendTraffic {
    /// Its Service, as `NAMESPACE/NAME`.
    pub service: String,
    /// Its [notation](crate::Frontend::notation).
    pub frontend: String,
    /// Since the Service got the frontend on this node.
    pub total: Counts,
    /// In the last [`Traffic::seconds`].
    pub recent: Counts,
}

/// The failures of one endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndpointTraffic {
    /// Its Service, as `NAMESPACE/NAME`.
    pub service: String,
    /// Its address and port.
    pub endpoint: SocketAddr,
    /// In the last [`Traffic::seconds`].
    pub recent: Counts,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_outcome_is_written_and_read_under_its_label() {
        for outcome in Outcome::ALL {
            let (counts, written) = (Counts::of(outcome, 3), json!({outcome.label(): 3}));
            assert_eq!(json!(counts), written);
            assert_eq!(serde_json::from_value::<Counts>(written).unwrap(), counts);
        }
    }

    #[test]
    fn an_outcome_of_a_later_release_is_skipped() {
        let counts: Counts = serde_json::from_value(json!({"forwarded": 2, "mirrored": 7})).unwrap();
        assert_eq!(counts, Counts::of(Outcome::Forwarded, 2));
    }
}
