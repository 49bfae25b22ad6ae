//! The effective configuration, as the proxy needs it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;
use routing::Scheduler;

use crate::fields::{Field, Fields};
use crate::media_type;
use crate::own_flags::{EndpointHealth, OwnFlags};

/// Valid settings. Each accessor reads the section that belongs to the mode.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub(crate) fields: Fields,
    pub(crate) mode: Mode,
    pub(crate) masquerade_bit: u8,
    pub(crate) sync_period: Duration,
    pub(crate) min_sync_period: Duration,
    pub(crate) local_detector: LocalDetector,
    pub(crate) node_port_addresses: NodePortAddresses,
    pub(crate) bind_address: IpAddr,
    pub(crate) health_address: SocketAddr,
    pub(crate) metrics_address: SocketAddr,
    pub(crate) conntrack: Conntrack,
    pub(crate) oom_score_adj: i16,
    pub(crate) logging: logging::Settings,
    pub(crate) own_flags: OwnFlags,
}

/// The kube-proxy mode whose behaviour is kept. The rules are nftables in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `iptables`, and the default.
    Iptables,
    /// `ipvs`.
    Ipvs,
    /// `nftables`.
    Nftables,
}

/// How to tell that a packet comes from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LocalDetector {
    /// By source address, with at most one range for each IP family. In a family without a range, no
    /// packet counts as a pod's.
    ClusterCidr(Vec<IpNet>),
    /// By source, within the Node's `podCIDRs`.
    NodeCidr,
    /// By the name of the input interface: 1 to 15 bytes.
    BridgeInterface(String),
    /// By how the name of the input interface begins: 1 to 15 bytes.
    InterfaceNamePrefix(String),
}

/// The local addresses on which NodePorts answer. [`Config::localhost_node_ports`] decides for loopback.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortAddresses {
    /// Every local address.
    All,
    /// The addresses that either field selects. An IP family in which neither selects any is not restricted.
    Only {
        /// The Node's primary IP of each family, unless that is loopback.
        primary: bool,
        /// The addresses within these ranges.
        cidrs: Vec<IpNet>,
    },
}

/// The conntrack sysctls. `None` leaves a sysctl as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conntrack {
    /// See [`Self::max`].
    pub max_per_core: u32,
    /// See [`Self::max`].
    pub min: u32,
    /// `nf_conntrack_tcp_timeout_established`.
    pub tcp_established_timeout: Option<Duration>,
    /// `nf_conntrack_tcp_timeout_close_wait`.
    pub tcp_close_wait_timeout: Option<Duration>,
    /// `nf_conntrack_udp_timeout`.
    pub udp_timeout: Option<Duration>,
    /// `nf_conntrack_udp_timeout_stream`.
    pub udp_stream_timeout: Option<Duration>,
    /// Set `nf_conntrack_tcp_be_liberal`. False leaves it as it is.
    pub tcp_be_liberal: bool,
}

impl Conntrack {
    /// `nf_conntrack_max` for a machine with this many CPUs.
    pub fn max(&self, cpus: usize) -> Option<u64> {
        let scaled = u64::from(self.max_per_core).saturating_mul(cpus as u64);
        (self.max_per_core != 0).then_some(scaled.max(self.min.into()))
    }
}

impl Mode {
    /// The fields that hold the mode's sync period and its minimum sync period.
    pub(crate) fn period_fields(self) -> [Field; 2] {
        match self {
            Self::Iptables => [Field::IptablesSync, Field::IptablesMinSync],
            Self::Ipvs => [Field::IpvsSync, Field::IpvsMinSync],
            Self::Nftables => [Field::NftablesSync, Field::NftablesMinSync],
        }
    }

    /// The name in a file or flag.
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Config {
    /// The configured mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The bit of the packet mark that asks for masquerading: 0 to 31.
    pub fn masquerade_bit(&self) -> u8 {
        self.masquerade_bit
    }

    /// Whether all traffic to cluster IPs is masqueraded.
    pub fn masquerade_all(&self) -> bool {
        // Validation has cleared the field of the section that the mode does not use.
        self.fields.iptables_masquerade_all || self.fields.nftables_masquerade_all
    }

    /// The delay before a failed sync is retried. The proxy is unhealthy once a change has waited twice
    /// this long. Never zero.
    pub fn sync_period(&self) -> Duration {
        self.sync_period
    }

    /// The least time between two syncs. Zero means no delay.
    pub fn min_sync_period(&self) -> Duration {
        self.min_sync_period
    }

    /// The scheduler of the Services that name none.
    pub fn scheduler(&self) -> Scheduler {
        self.ipvs_scheduler().and_then(Scheduler::of_ipvs).or(self.own_flags.scheduler).unwrap_or_default()
    }

    /// `--endpoint-health`.
    pub fn endpoint_health(&self) -> EndpointHealth {
        self.own_flags.endpoint_health
    }

    /// Whether `--no-connection-counts` is off.
    pub fn counts_connections(&self) -> bool {
        !self.own_flags.no_connection_counts
    }

    /// `--max-connection-series`.
    pub fn max_connection_series(&self) -> usize {
        self.own_flags.max_connection_series.unwrap_or(2000).into()
    }

    /// Where a program on the node reaches the metrics port.
    pub fn local_metrics_address(&self) -> SocketAddr {
        let mut address = self.metrics_address();
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        address
    }

    /// `ipvs.excludeCIDRs`, in any mode: the addresses whose virtual servers are never removed.
    pub fn ipvs_excluded(&self) -> Vec<IpNet> {
        self.fields.ipvs_exclude_cidrs.iter().flatten().filter_map(|it| crate::address::cidr(it)).collect()
    }

    /// `ipvs.scheduler`, if it is set and the mode is ipvs.
    pub fn ipvs_scheduler(&self) -> Option<&str> {
        self.fields.ipvs_scheduler_in_use()
    }

    /// This configuration, with those of `other`'s settings that no file can hold.
    pub fn with_flags_of(self, other: &Self) -> Self {
        Self { own_flags: other.own_flags, ..self }
    }

    /// How to tell that a packet comes from a pod.
    pub fn local_detector(&self) -> &LocalDetector {
        &self.local_detector
    }

    /// Where NodePorts answer.
    pub fn node_port_addresses(&self) -> &NodePortAddresses {
        &self.node_port_addresses
    }

    /// Whether NodePorts answer on 127.0.0.1: in iptables mode, unless turned off or outside the
    /// NodePort addresses.
    pub fn localhost_node_ports(&self) -> bool {
        let covers_loopback = match &self.node_port_addresses {
            NodePortAddresses::All => true,
            NodePortAddresses::Only { primary, cidrs } => {
                let has_primary =
                    *primary && !(self.bind_address.is_ipv4() && self.bind_address.is_loopback());
                let is_unrestricted = !has_primary && cidrs.iter().all(|cidr| cidr.addr().is_ipv6());
                is_unrestricted || cidrs.iter().any(|cidr| cidr.contains(&IpAddr::from(Ipv4Addr::LOCALHOST)))
            }
        };
        self.mode == Mode::Iptables && self.fields.localhost_node_ports && covers_loopback
    }

    /// The addresses among `node_ips` that `primary` in `nodePortAddresses` stands for. An IP family has none
    /// if its node IP, or [`Self::bind_address`], is a loopback address.
    pub fn primary_node_port_addresses(&self, node_ips: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
        let is_overridden =
            |ip: &IpAddr| self.bind_address.is_loopback() && self.bind_address.is_ipv4() == ip.is_ipv4();
        node_ips.iter().copied().filter(move |ip| !ip.is_loopback() && !is_overridden(ip))
    }

    /// `bindAddress`. Despite its name nothing is bound to it: unless it is `0.0.0.0` or `::`, it replaces
    /// the Node's primary IP.
    pub fn bind_address(&self) -> IpAddr {
        self.bind_address
    }

    /// Whether failing to open the health or metrics port is fatal, rather than retried.
    pub fn bind_address_hard_fail(&self) -> bool {
        self.fields.bind_address_hard_fail
    }

    /// Where to serve `/healthz` and `/livez`. As in kube-proxy, this cannot be turned off.
    pub fn health_address(&self) -> SocketAddr {
        self.health_address
    }

    /// Where to serve `/metrics`. As in kube-proxy, this cannot be turned off.
    pub fn metrics_address(&self) -> SocketAddr {
        self.metrics_address
    }

    /// The conntrack sysctls.
    pub fn conntrack(&self) -> &Conntrack {
        &self.conntrack
    }

    /// The process's `oom_score_adj`: -1000 to 1000.
    pub fn oom_score_adj(&self) -> i16 {
        self.oom_score_adj
    }

    /// The Node's name, trimmed and in lower case, if it is not to be the host name.
    pub fn hostname_override(&self) -> Option<String> {
        Some(self.fields.hostname_override.trim().to_lowercase()).filter(|name| !name.is_empty())
    }

    /// The kubeconfig that the file names, or else `--kubeconfig`.
    pub fn kubeconfig(&self) -> Option<&Path> {
        (!self.fields.kubeconfig.is_empty()).then(|| Path::new(&self.fields.kubeconfig))
    }

    /// Whether to ask for JSON instead of protobuf. As in client-go, `acceptContentTypes` comes before `contentType`.
    pub fn asks_for_json(&self) -> bool {
        let lists = [&self.fields.accept_content_types, &self.fields.content_type];
        lists.into_iter().find_map(|list| media_type::first_known(list)) == Some(media_type::JSON)
    }

    /// What to pass to [`logging::init`].
    pub fn logging(&self) -> &logging::Settings {
        &self.logging
    }

    /// The paths of the fields that differ in `other`, such as `nftables.syncPeriod`.
    pub fn changed_fields(&self, other: &Self) -> Vec<&'static str> {
        let differs = |&field: &Field| self.fields.get(field).to_json() != other.fields.get(field).to_json();
        Field::ALL.iter().copied().filter(differs).map(Field::path).collect()
    }
}
