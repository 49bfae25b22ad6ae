//! What the user asks, and how the arguments are parsed.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use model::is_dns_label;
use routing::Protocol;

/// kubectl's names for the kind, as in `svc/web`. Each is also a valid name for a namespace.
pub const KIND_NAMES: [&str; 3] = ["svc", "service", "services"];

/// What to explain.
#[derive(Clone, Debug)]
pub struct Question {
    /// The destination of the connection.
    pub target: Target,
    /// The namespace of a Service that is named without one. It defaults to the context's.
    pub namespace: Option<String>,
    /// The node that handles the connection. Without one, all nodes are explained, in groups.
    pub node: Option<String>,
    /// The client. Without one, each kind of client is explained.
    pub from: Option<Origin>,
    /// Whether every node's kernel is compared, and not just a few.
    pub asks_all_nodes: bool,
    /// Whether every group lists its endpoints, as JSON needs. Otherwise only the groups that the text shows do.
    pub details_all_groups: bool,
}

impl Question {
    /// The namespace for objects in files that name none. Manifests often leave it to the command that applies them.
    pub fn namespace_for_files(&self) -> &str {
        match (&self.namespace, &self.target) {
            (Some(namespace), _) => namespace,
            (_, Target::Service { namespace: Some(it), .. }) if !KIND_NAMES.contains(&it.as_str()) => it,
            _ => "default",
        }
    }
}

/// The destination of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Target {
    /// The frontends of a Service: all, or those of one port, which is given by its number or its name.
    Service { namespace: Option<String>, name: String, port: Option<String> },
    /// An IP address. Without a port or a protocol, each one that a Service has there.
    Address { ip: IpAddr, port: Option<u16>, protocol: Option<Protocol> },
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let (head, tail) = split(text, '/');
        let with_port = head.parse().map(|it: SocketAddr| (it.ip(), Some(it.port())));
        let Ok((ip, port)) =
            with_port.or_else(|_| head.trim_matches(['[', ']']).parse().map(|ip| (ip, None)))
        else {
            return parse_service(text).context(
                "write NAMESPACE/SERVICE or SERVICE in lower case, or an IP address; either may end in :PORT, \
                 which needs brackets around an IPv6 address",
            );
        };
        let is_reachable = port != Some(0) && !ip.is_unspecified();
        ensure!(is_reachable, "nothing can connect to that; give a real address, and a port from 1 to 65535");
        let protocol = tail.map(|name| {
            let known = Protocol::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(name));
            known.with_context(|| format!("{name:?} is not a protocol; write TCP, UDP or SCTP"))
        });
        Ok(Self::Address { ip: ip.to_canonical(), port, protocol: protocol.transpose()? })
    }
}

/// Reads `NAME`, `NAMESPACE/NAME` or the DNS name `NAME.NAMESPACE[.svc[.DOMAIN]]`, each with an optional `:PORT`.
fn parse_service(text: &str) -> Option<Target> {
    let (text, port) = split(text, ':');
    let labels: Vec<_> = text.trim_end_matches('.').split('.').collect();
    let (namespace, name) = match (text.split_once('/'), &labels[..]) {
        (Some((namespace, name)), _) => (Some(namespace), name),
        (_, [name]) => (None, *name),
        // A name of digits is more likely a mistyped IP address.
        (_, [name, namespace] | [name, namespace, "svc", ..]) if name.contains(char::is_alphabetic) => {
            (Some(*namespace), *name)
        }
        _ => return None,
    };
    let is_valid = [namespace, Some(name), port].into_iter().flatten().all(is_dns_label);
    let (namespace, name, port) = (namespace.map(Into::into), name.into(), port.map(Into::into));
    is_valid.then_some(Target::Service { namespace, name, port })
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

impl Display for Target {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service { namespace, name, port } => {
                namespace.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
                f.write_str(name)?;
                port.iter().try_for_each(|port| write!(f, ":{port}"))
            }
            Self::Address { ip, port, protocol } => {
                f.write_str(&port.map_or(ip.to_string(), |port| SocketAddr::new(*ip, port).to_string()))?;
                protocol.iter().try_for_each(|protocol| write!(f, "/{protocol}"))
            }
        }
    }
}

/// The client of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A pod on the node.
    #[default]
    Pod,
    /// The node itself, or one of its host-network pods.
    Node,
    /// A machine outside the cluster, whose packets arrive at the node.
    External,
    /// The client that has this address.
    #[serde(untagged)]
    Address(IpAddr),
}

impl Origin {
    pub(crate) const KINDS: [Self; 3] = [Self::Pod, Self::Node, Self::External];
}

impl FromStr for Origin {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "pod" => Ok(Self::Pod),
            "node" => Ok(Self::Node),
            "external" => Ok(Self::External),
            _ => api::parse_address(text.trim_matches(['[', ']']))
                .map(Self::Address)
                .context("write pod, node, external or the client's IP address"),
        }
    }
}
