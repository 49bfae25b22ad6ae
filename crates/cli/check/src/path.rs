//! The ways that traffic takes, and what came of trying one.

use std::fmt;

use serde::Serialize;

/// Who connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    /// A process on the node's own network.
    Node,
    /// A pod on the node.
    Pod,
    /// A process on another node.
    OtherNode,
}

/// What is connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Not a connection: whether the node forwarded packets when the check began.
    Forwarding,
    /// A ClusterIP, whose endpoint is on another node if there is one.
    ClusterIp,
    /// The node's own NodePort.
    NodePort,
    /// Another node's pod, without any Service.
    OtherPod,
    /// A ClusterIP whose endpoint is the pod on this node. From that pod, this is a hairpin.
    Hairpin,
    /// A ClusterIP, by UDP.
    Udp,
    /// The cluster's DNS.
    Dns,
    /// A ClusterIP whose endpoints have just changed.
    EndpointChange,
}

/// An IP family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[allow(missing_docs, clippy::upper_case_acronyms, reason = "these are the API's names")]
pub enum Family {
    IPv4,
    IPv6,
}

impl Family {
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }
}

/// One way for traffic. Displays as "IPv4 NodePort from a pod".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Path {
    #[serde(rename = "path")]
    pub(crate) kind: Kind,
    pub(crate) from: Client,
    pub(crate) family: Family,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match (self.kind, self.from) {
            (Kind::Forwarding, _) => return write!(f, "forwarding ({:?})", self.family),
            (Kind::ClusterIp, _) => "ClusterIP",
            (Kind::NodePort, _) => "NodePort",
            (Kind::OtherPod, _) => "another node's pod",
            (Kind::Hairpin, Client::Pod) => "hairpin",
            (Kind::Hairpin, _) => "a local endpoint",
            (Kind::Udp, _) => "UDP",
            (Kind::Dns, _) => "DNS",
            (Kind::EndpointChange, _) => "a change of endpoints",
        };
        let from = match self.from {
            Client::Node => "the node",
            Client::Pod => "a pod",
            Client::OtherNode => "another node",
        };
        write!(f, "{what} from {from} ({:?})", self.family)
    }
}

/// What came of a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "result", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Outcome {
    /// The right endpoint answered.
    Passed,
    /// It did not.
    Failed {
        /// What the client saw.
        symptom: String,
        /// Why, and what to do.
        cause: String,
        /// The node that is at fault, which may be the one that has the endpoint.
        at_fault: String,
        /// Whether the node's settings show the cause. If not, it follows from which other paths work.
        is_certain: bool,
    },
    /// It could not be tried.
    NotChecked {
        /// Why not.
        reason: String,
    },
}

/// A path, and what came of it.
#[derive(Clone, Debug, Serialize)]
pub struct PathResult {
    /// What was tried.
    #[serde(flatten)]
    pub path: Path,
    /// What came of it.
    #[serde(flatten)]
    pub outcome: Outcome,
}
