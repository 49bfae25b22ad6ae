//! What a proxy reports of the endpoints that fail its clients. One release reads the JSON that another writes, so fields
//! may be added but never changed.

use std::fmt::{self, Display, Formatter};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// The body of `/suspects`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspects {
    version: u32,
    suspects: Vec<Suspect>,
}

impl Suspects {
    const VERSION: u32 = 1;

    /// A report in the current format.
    pub fn new(suspects: Vec<Suspect>) -> Self {
        Self { version: Self::VERSION, suspects }
    }

    /// Its content, unless it has another format.
    pub fn if_current(self) -> Option<Vec<Suspect>> {
        (self.version == Self::VERSION).then_some(self.suspects)
    }
}

/// An endpoint that failed a client's TCP connection, and then the node's own probe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suspect {
    /// Its Service, as `NAMESPACE/NAME`.
    pub service: String,
    /// Its address and port.
    pub endpoint: SocketAddr,
    /// How it fails.
    pub fault: Fault,
    /// How many connections have failed since it became suspect.
    pub failed_connections: u64,
    /// For whom it is taken out.
    pub ejected_for: EjectedFor,
}

/// How an endpoint fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// It answers with a reset.
    Refuses,
    /// It answers nobody, while an endpoint like it answers the node.
    Silent,
    /// It answers nobody, and nothing shows that the node is allowed to reach it.
    SilentOrBlocked,
}

/// For whom an endpoint is taken out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum EjectedFor {
    Nobody,
    /// The clients that it did not answer.
    SomeClients,
    AllClients,
}

impl Fault {
    /// What an operator should look at, to follow the word "check".
    pub fn what_to_check(self) -> &'static str {
        match self {
            Self::Refuses => "that its pod listens on that port, and has a readiness probe",
            Self::Silent => "its pod, that pod's node and the network between the nodes",
            Self::SilentOrBlocked => {
                "its pod, that pod's node, and whether a NetworkPolicy blocks the clients"
            }
        }
    }
}

/// A predicate for the endpoint.
impl Display for Fault {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refuses => "refuses connections",
            Self::Silent => "does not answer, though others do",
            Self::SilentOrBlocked => "does not answer some clients or their node",
        })
    }
}

impl Display for EjectedFor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nobody => "not ejected",
            Self::SomeClients => "ejected for the clients that it did not answer",
            Self::AllClients => "ejected for all clients",
        })
    }
}
