//! The ways in which a node chooses among a frontend's endpoints.

use std::fmt::{self, Display, Formatter};

/// What an operator can ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scheduler {
    /// Any endpoint, with equal chances.
    #[default]
    Random,
    /// Each endpoint in turn.
    RoundRobin,
    /// The endpoint that follows from the client's address.
    SourceHash,
    /// At random, with better chances for endpoints that have fewer open connections from this node.
    LeastConnections,
}

impl Scheduler {
    /// The annotation by which a Service chooses its own.
    pub const ANNOTATION: &str = "nodegate/scheduler";
    /// Every scheduler.
    pub const ALL: [Self; 4] = [Self::Random, Self::RoundRobin, Self::SourceHash, Self::LeastConnections];
    /// Their names, for a message.
    pub const CHOICES: &str = "random, round-robin, source-hash or least-connections";

    /// Its name in the annotation and in `--scheduler`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::RoundRobin => "round-robin",
            Self::SourceHash => "source-hash",
            Self::LeastConnections => "least-connections",
        }
    }

    /// What it does, for an operator. `None` for the default, which needs no remark.
    pub fn description(self) -> Option<&'static str> {
        Some(match self {
            Self::Random => return None,
            Self::RoundRobin => "round-robin: each endpoint gets a connection in turn",
            Self::SourceHash => "source-hash: the client's address decides, alike on every node",
            Self::LeastConnections => "least-connections: endpoints with fewer open connections get more",
        })
    }

    /// The inverse of [`Self::name`].
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name() == name)
    }

    /// The counterpart of an IPVS scheduler. kube-proxy gives all endpoints the same weight, so each weighted one
    /// acts like its plain form.
    pub fn of_ipvs(name: &str) -> Option<Self> {
        match name {
            "rr" | "wrr" => Some(Self::RoundRobin),
            "sh" | "mh" => Some(Self::SourceHash),
            "lc" | "wlc" | "sed" | "nq" => Some(Self::LeastConnections),
            _ => None,
        }
    }
}

impl Display for Scheduler {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A [`Scheduler`] as one node applies it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Schedule {
    /// See [`Scheduler::Random`].
    #[default]
    Random,
    /// See [`Scheduler::RoundRobin`].
    RoundRobin {
        /// Whose turn is first, modulo the number of endpoints. It differs between nodes, or the first connection of
        /// every node would go to the same endpoint.
        first: u8,
    },
    /// See [`Scheduler::SourceHash`].
    SourceHash,
    /// The weights are in the [`Selection`](crate::Selection), as repeats of its endpoints.
    LeastConnections,
}

impl Schedule {
    /// The scheduler that it applies.
    pub fn scheduler(self) -> Scheduler {
        match self {
            Self::Random => Scheduler::Random,
            Self::RoundRobin { .. } => Scheduler::RoundRobin,
            Self::SourceHash => Scheduler::SourceHash,
            Self::LeastConnections => Scheduler::LeastConnections,
        }
    }
}
