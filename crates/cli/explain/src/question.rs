//! What is asked.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ops::terminal::printable;
use routing::Protocol;

/// What to explain.
#[derive(Clone, Debug)]
pub struct Question {
    /// Where the connection is to.
    pub target: Target,
    /// The node that handles it. Without one, all nodes are explained, in groups.
    pub node: Option<String>,
    /// Who makes it. Without one, each kind of client is explained.
    pub from: Option<Origin>,
    /// Whether to compare the routes with what nodes' kernels hold, where that is possible.
    pub reads_kernels: bool,
}

/// Where a connection is to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// Every frontend of a Service, by its namespace and name. An empty namespace is the context's.
    Service(String, String),
    /// One address and port. Without a protocol, each that a Service has there, or else TCP.
    Address(SocketAddr, Option<Protocol>),
}

/// Who makes a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A pod on the node.
    Pod,
    /// The node itself, or one of its host-network pods.
    Node,
    /// A machine outside the cluster, whose packets arrive at the node.
    External,
    /// Whoever has this address.
    Address(IpAddr),
}

pub(crate) const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

impl Target {
    /// The same, with `namespace` for a Service that has none.
    pub fn within(&self, namespace: &str) -> Self {
        match self {
            Self::Service(given, name) if given.is_empty() => {
                Self::Service(namespace.to_owned(), name.clone())
            }
            other => other.clone(),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (head, tail) = text.split_once('/').map_or((text, None), |(head, tail)| (head, Some(tail)));
        if let Ok(address) = head.parse::<SocketAddr>() {
            if address.port() == 0 || address.ip().is_unspecified() {
                return Err(
                    "nothing can connect to that; give a real address, and a port from 1 to 65535".into()
                );
            }
            let named = |name: &str| {
                let known = PROTOCOLS.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(name));
                known.ok_or_else(|| format!("{} is no protocol; write TCP, UDP or SCTP", printable(name)))
            };
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            return Ok(Self::Address(address, tail.map(named).transpose()?));
        }
        if let Ok(address) = head.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Err(format!("an address needs a port, as in {}", SocketAddr::new(address, 80)));
        }
        let (namespace, name) = tail.map_or(("", head), |name| (head, name));
        if is_label(name) && (tail.is_none() || is_label(namespace)) {
            return Ok(Self::Service(namespace.to_owned(), name.to_owned()));
        }
        let mut labels = text.split(['.', ':']);
        let is_name = |it: &&str| is_label(it) && it.contains(char::is_alphabetic);
        Err(match (labels.next().filter(is_name), labels.next().filter(is_name)) {
            (Some(name), Some(namespace)) => format!("for a Service's name in DNS, write {namespace}/{name}"),
            _ => "write NAMESPACE/SERVICE or SERVICE, in lower case and without a port; or IP:PORT, with an \
                  IPv6 address in brackets"
                .into(),
        })
    }
}

fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed)
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(namespace, name) => write!(f, "{namespace}/{name}"),
            Self::Address(address, Some(protocol)) => write!(f, "{address}/{protocol}"),
            Self::Address(address, None) => write!(f, "{address}"),
        }
    }
}

impl Origin {
    pub(crate) const KINDS: [Self; 3] = [Self::Pod, Self::Node, Self::External];
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let kind = Self::KINDS.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(text));
        kind.or_else(|| api::parse_address(text.trim_matches(['[', ']'])).map(Self::Address))
            .ok_or("write pod, node, external or the client's IP address")
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod => f.write_str("pod"),
            Self::Node => f.write_str("node"),
            Self::External => f.write_str("external"),
            Self::Address(address) => write!(f, "{address}"),
        }
    }
}

impl serde::Serialize for Origin {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
