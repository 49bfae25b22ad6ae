//! The types of routing's output: frontends, their routes, and notices.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::{MAX_ENDPOINTS, Protocol, Schedule, Scheduler, Selection, ServiceName};

/// The addresses on which a frontend listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FrontendAddress {
    /// One address: a ClusterIP, an externalIP or a load balancer's.
    Address(IpAddr),
    /// This node's NodePort addresses of one family.
    NodePort {
        /// Which family.
        is_ipv6: bool,
    },
}

impl FrontendAddress {
    /// Which family it belongs to.
    pub fn is_ipv6(self) -> bool {
        match self {
            Self::Address(address) => address.is_ipv6(),
            Self::NodePort { is_ipv6 } => is_ipv6,
        }
    }
}

/// An address and port that clients connect to. Each frontend has at most one [`Route`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Frontend {
    /// One port.
    Port(FrontendAddress, Protocol, u16),
    /// Every port of a ClusterIP that its Service does not define.
    OtherPorts(IpAddr),
}

impl Frontend {
    /// Which family it belongs to.
    pub fn is_ipv6(self) -> bool {
        match self {
            Self::Port(address, ..) => address.is_ipv6(),
            Self::OtherPorts(address) => address.is_ipv6(),
        }
    }
}

impl Display for Frontend {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Port(FrontendAddress::Address(address), protocol, port) => {
                write!(f, "{}/{protocol}", SocketAddr::new(address, port))
            }
            Self::Port(FrontendAddress::NodePort { is_ipv6 }, protocol, port) => {
                write!(f, "{} NodePort {port}/{protocol}", if is_ipv6 { "IPv6" } else { "IPv4" })
            }
            Self::OtherPorts(address) => write!(f, "{address}"),
        }
    }
}

/// What happens to new connections to a frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The Service that owns the frontend.
    pub service: ServiceName,
    /// The `loadBalancerSourceRanges`: if present, connections from other sources are dropped. Sorted, and no range
    /// contains another.
    pub allowed_sources: Option<Box<[IpNet]>>,
    /// What happens to connections from allowed sources.
    pub action: Action,
    /// For UDP, the endpoints on which an existing flow may stay, whatever the policies and hints. Sorted.
    pub serving: Box<[SocketAddr]>,
}

impl Route {
    /// Its endpoints, unless it rejects.
    pub fn forward(&self) -> Option<&Forward> {
        if let Action::Forward(forward) = &self.action { Some(forward) } else { None }
    }
}

/// What happens to a new connection that is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// It is refused, since no node has an endpoint for it.
    Reject,
    /// It goes to an endpoint, or is dropped if a Local policy leaves none.
    Forward(Box<Forward>),
}

/// The endpoints behind a frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forward {
    /// Where connections go, unless `exposure` says otherwise.
    pub endpoints: Selection,
    /// Whether connections are masqueraded, and whether external ones stay on this node.
    pub exposure: Exposure,
    /// The session affinity, if it is on.
    pub affinity: Option<Affinity>,
    /// How an endpoint is chosen for a client that has no affinity to one.
    pub schedule: Schedule,
    /// The endpoints to avoid while the proxy runs, oldest first. [`Self::remainders`] applies the limits.
    pub ejections: Box<[Ejection]>,
}

/// The wish that an endpoint get no new TCP connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ejection {
    /// The only client that is to avoid it. `None` for all.
    pub client: Option<IpAddr>,
    /// The endpoint.
    pub endpoint: SocketAddr,
}

impl Forward {
    /// The endpoints for external connections under `externalTrafficPolicy: Local`; otherwise none.
    pub fn local_targets(&self) -> &[SocketAddr] {
        match &self.exposure {
            Exposure::ExternalLocal(local) => &local.targets,
            Exposure::Internal | Exposure::External => &[],
        }
    }

    /// [`Self::local_targets`], or else the endpoints for all other connections.
    pub fn targets(&self, is_local: bool) -> &[SocketAddr] {
        if is_local { self.local_targets() } else { &self.endpoints.targets }
    }

    /// The number of endpoints in the larger of its selections.
    pub fn largest_selection(&self) -> usize {
        self.endpoints.targets.len().max(self.local_targets().len())
    }
}

/// How a frontend treats the source of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exposure {
    /// A ClusterIP. The source address is kept, unless it is known not to be a pod's or `masqueradeAll` is set.
    Internal,
    /// `externalTrafficPolicy: Cluster`: the source is always masqueraded.
    External,
    /// `externalTrafficPolicy: Local`: sources other than pods and this node keep their address, and reach
    /// only these endpoints.
    ExternalLocal(Selection),
}

/// ClientIP session affinity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Affinity {
    /// The name of the Service's port. All frontends of one port share their affinity entries.
    pub port_name: Box<str>,
    /// How long an affinity entry lasts after the client's last new connection.
    pub timeout_seconds: u32,
}

/// A `healthCheckNodePort` of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// Which family.
    pub is_ipv6: bool,
    /// The port to answer on.
    pub port: u16,
    /// The ready endpoints on this node.
    pub local_endpoints: usize,
}

/// Something that a Service asks for and does not get.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Notice {
    /// This other Service has a stronger claim to the frontend.
    Taken(Frontend, ServiceName),
    /// The node reaches its API servers at this frontend, and none of the Service's endpoints is an API server.
    CapturesApiServer(Frontend),
    /// The node reaches its API servers at this frontend, and only some endpoints are API servers. Only those are
    /// used.
    NotAllApiServers(Frontend),
    /// The `AllowServiceExternalIPs` gate is off.
    ExternalIpsDisabled,
    /// A port has more endpoints than [`MAX_ENDPOINTS`].
    TooManyEndpoints,
    /// Its frontends times their endpoints exceed this limit, so some frontends are left out.
    TooLarge(usize),
    /// Its frontends times their endpoints exceed this limit, so some frontends are served without session
    /// affinity.
    TooLargeForAffinity(usize),
    /// Its scheduler would need too many rules and elements, so some frontends choose at random.
    TooLargeForScheduler,
    /// Its annotation starts with this text, which names no scheduler.
    UnknownScheduler(String),
    /// It is to use `source-hash`, and the kernel cannot hash.
    CannotHash,
}

impl Notice {
    /// The `reason` of the Event that reports this notice.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Taken(..) => "AddressConflict",
            Self::CapturesApiServer(_) | Self::NotAllApiServers(_) => "AddressRefused",
            Self::ExternalIpsDisabled => "ExternalIPsDisabled",
            Self::TooManyEndpoints => "TooManyEndpoints",
            Self::TooLarge(_) | Self::TooLargeForAffinity(_) | Self::TooLargeForScheduler => {
                "ServiceTooLarge"
            }
            Self::UnknownScheduler(_) => "InvalidScheduler",
            Self::CannotHash => "SchedulerUnavailable",
        }
    }
}

impl Display for Notice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Taken(frontend, winner) => write!(
                f,
                "{frontend} is also claimed by Service {winner}, which keeps it; give one of the two another \
                 address or port"
            ),
            Self::CapturesApiServer(frontend) => write!(
                f,
                "{frontend} is not served: it is the address of an API server or of their load balancer, and \
                 taking it would cut the node off from the control plane; use another address or port or, for the \
                 balancer, ready endpoints that EndpointSlice default/kubernetes lists"
            ),
            Self::NotAllApiServers(frontend) => write!(
                f,
                "{frontend} is the address of the API servers' load balancer, so it leads only to the endpoints \
                 that EndpointSlice default/kubernetes lists; remove the others"
            ),
            Self::ExternalIpsDisabled => f.write_str(
                "its externalIPs are not served, since the feature gate AllowServiceExternalIPs is off; use a \
                 Service of type LoadBalancer",
            ),
            Self::TooManyEndpoints => write!(
                f,
                "a port has more than {MAX_ENDPOINTS} endpoints, and only that many get traffic; split the Service"
            ),
            Self::TooLargeForAffinity(limit) => write!(
                f,
                "its addresses times ports times usable endpoints exceed {limit}, so those past that limit are served \
                 without session affinity (ClusterIPs come first); split the Service"
            ),
            Self::TooLargeForScheduler => f.write_str(
                "it has too many addresses, ports and endpoints for its scheduler, so some of them choose at random \
                 (ClusterIPs come first); split the Service",
            ),
            Self::UnknownScheduler(value) => write!(
                f,
                "its annotation {} is '{}', so each node uses its default scheduler; set it to {}",
                Scheduler::ANNOTATION,
                value.escape_debug(),
                Scheduler::CHOICES
            ),
            Self::CannotHash => f.write_str(
                "a node chooses its endpoints at random, since source-hash needs CONFIG_NFT_HASH; load the module \
                 nft_hash there, and restart the proxy",
            ),
            Self::TooLarge(limit) => write!(
                f,
                "its addresses times ports times usable endpoints exceed {limit}, so those past that limit are not \
                 served (ClusterIPs come first); split the Service"
            ),
        }
    }
}
