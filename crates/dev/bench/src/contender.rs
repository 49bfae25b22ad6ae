//! The programs that are measured: nodegate and the peers that it is compared with.

use std::net::SocketAddr;
use std::path::Path;

use testbed::{Cluster, Host, Iptables, Node, Program, Proxy};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Contender {
    #[value(skip)]
    Nodegate,
    /// An earlier release of nodegate.
    #[value(skip)]
    Previous,
    /// nodegate with this scheduler as its default.
    #[value(skip)]
    Scheduler(&'static str),
    /// nodegate with `--endpoint-health=eject`.
    #[value(skip)]
    Ejecting,
    /// nodegate with `--no-connection-counts`.
    #[value(skip)]
    NotCounting,
    /// The IAM agent, with a credentials server.
    #[value(skip)]
    WithServer,
    /// A credentials server with this flag.
    #[value(skip)]
    ServerFlag(&'static str),
    /// nftables mode (failover, scale, growth and neighbours)
    Nftables,
    /// iptables mode on the legacy back end (scale and growth)
    IptablesLegacy,
    /// iptables mode on the nft back end, which takes many minutes to start many Services (scale, growth and neighbours)
    IptablesNft,
    /// nftables mode behind haproxy (failover)
    Haproxy,
    /// nginx serving the same bytes (iam)
    Nginx,
}

impl Contender {
    pub const USUAL_PEERS: [Self; 4] = [Self::Nftables, Self::IptablesLegacy, Self::Haproxy, Self::Nginx];
    /// The first has the default, `random`.
    pub const SCHEDULERS: [Self; 4] = [
        Self::Nodegate,
        Self::Scheduler("round-robin"),
        Self::Scheduler("source-hash"),
        Self::Scheduler("least-connections"),
    ];

    pub fn title(self) -> &'static str {
        match self {
            Self::Nodegate => "nodegate",
            Self::Previous => "nodegate, earlier",
            Self::Scheduler(name) | Self::ServerFlag(name) => name,
            Self::WithServer => "nodegate with a server",
            Self::Ejecting => "nodegate with `eject`",
            Self::NotCounting => "nodegate without counts",
            Self::Nftables => "kube-proxy nftables",
            Self::IptablesLegacy => "kube-proxy iptables-legacy",
            Self::IptablesNft => "kube-proxy iptables-nft",
            Self::Haproxy => "kube-proxy behind haproxy",
            Self::Nginx => "nginx",
        }
    }

    pub fn is_nodegate(self) -> bool {
        matches!(
            self,
            Self::Nodegate | Self::Previous | Self::Scheduler(_) | Self::Ejecting | Self::NotCounting
        )
    }

    /// Configures the proxy with kubeadm's settings, changing only kube-proxy's mode or one flag of nodegate's.
    pub fn prepare(self, cluster: &Cluster, node: &Node, nodegate: &Path) -> Proxy {
        if self.is_nodegate() {
            let mut proxy = cluster.proxy(node, Program::Nodegate(nodegate.to_owned()));
            match self {
                Self::Scheduler(name) => _ = proxy.flag(format!("--scheduler={name}")),
                Self::Ejecting => _ = proxy.flag("--endpoint-health=eject"),
                Self::NotCounting => _ = proxy.flag("--no-connection-counts"),
                _ => {}
            }
            return proxy;
        }
        let mut proxy = cluster.proxy(node, Program::KubeProxy);
        if matches!(self, Self::IptablesLegacy | Self::IptablesNft) {
            let back_end = if self.uses_nftables() { Iptables::Nft } else { Iptables::Legacy };
            proxy.set("mode", "iptables").iptables(back_end);
        } else {
            proxy.set("mode", "nftables");
        }
        proxy
    }

    pub fn uses_nftables(self) -> bool {
        self != Self::IptablesLegacy
    }

    /// Removes all rules, as a firewall's reload does.
    pub fn flush(self, node: &Host) {
        if self.uses_nftables() {
            node.exec("nft", &["flush ruleset"]);
            return;
        }
        for table in ["mangle", "nat", "filter"] {
            for action in ["--flush", "--delete-chain"] {
                node.exec("iptables-legacy", &["--wait", "--table", table, action]);
            }
        }
    }

    /// The `nft` command that breaks a TCP frontend by deleting one set element. `None` if the proxy uses no sets.
    pub fn element_deletion(self, frontend: SocketAddr) -> Option<String> {
        let set = match self {
            Self::Nodegate | Self::Previous | Self::Scheduler(_) | Self::Ejecting | Self::NotCounting => {
                "nodegate address-served"
            }
            Self::Nftables | Self::Haproxy => "kube-proxy service-ips",
            Self::IptablesLegacy
            | Self::IptablesNft
            | Self::Nginx
            | Self::WithServer
            | Self::ServerFlag(_) => return None,
        };
        Some(format!("delete element ip {set} {{ {} . tcp . {} }}", frontend.ip(), frontend.port()))
    }
}
