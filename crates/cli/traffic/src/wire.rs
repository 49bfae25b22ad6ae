//! The lines that `on-node traffic` and `on-node trace` print. One release reads what another writes, so fields may be
//! added but never changed.

use std::net::SocketAddr;

use routing::traffic::{Outcome, Traffic};
use serde::{Deserialize, Serialize};

/// Both kinds of line have it in their field `version`.
pub const VERSION: u32 = Traffic::VERSION;

/// A line of `on-node traffic`.
#[derive(Serialize, Deserialize)]
pub struct NodeTraffic {
    #[serde(flatten)]
    pub traffic: Traffic,
    /// How many quieter frontends were left out.
    pub omitted: usize,
    /// Absent unless frontends were named, and conntrack's events can be had.
    pub spread: Option<Spread>,
}

/// How many connections went to each endpoint. One may be listed twice.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spread {
    pub seconds: f64,
    pub endpoints: Vec<(SocketAddr, u64)>,
}

/// A line of `on-node trace`. The first, and one every few seconds, has only the version.
#[derive(Default, Serialize, Deserialize)]
pub struct TraceLine {
    pub version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<Connection>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<Skipped>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    /// When the node saw it, in milliseconds since 1970.
    pub unix_milliseconds: i64,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    pub protocol: String,
    pub endpoint: Option<SocketAddr>,
    pub outcome: Outcome,
    /// `None` if the event that would tell was lost.
    pub answered: Option<bool>,
}

/// The connections that were not printed since the last such line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Skipped {
    /// Those over the rate, that did not fail.
    pub good: u64,
    /// Those over the rate, that failed.
    pub failed: u64,
    /// Whether the kernel had no room to note some others.
    pub may_be_more: bool,
}
