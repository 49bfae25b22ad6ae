//! Nodes and their pods.

use std::net::IpAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use ipnet::IpNet;

use crate::seal::scratch_folder;
use crate::{DualStack, Endpoint, Family, Host, NodeObject};

/// The offset in a node's pod network of the address that its pods route through.
const ROUTER: u32 = 1;
const BRIDGE_PORT_PREFIX: &str = "veth";

/// A [`Host`] that forwards for pods. Each node is in a zone of its own.
#[derive(Debug)]
pub struct Node {
    host: Host,
    pod_cidrs: DualStack<IpNet>,
    zone: String,
    var_lib: PathBuf,
    next_pod: AtomicU32,
    bridge: Once,
}

/// A [`Host`] behind a node.
#[derive(Clone, Debug)]
pub struct Pod {
    host: Host,
    endpoint: Endpoint,
    /// The node's end of its veth pair.
    link: String,
}

impl Node {
    /// The name of the bridge that holds the pods of [`add_bridged_pod`](Self::add_bridged_pod).
    pub const BRIDGE: &str = "cbr0";
    /// The prefix of the interface names that [`add_pod`](Self::add_pod) uses on the node.
    pub const POD_LINK_PREFIX: &str = "pod";

    pub(super) fn new(host: Host, pod_cidrs: DualStack<IpNet>, zone: String) -> Self {
        for path in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            host.namespace().set_sysctl(path, "1").expect("let a node forward");
        }
        let var_lib = scratch_folder("var-lib");
        Self { host, pod_cidrs, zone, var_lib, next_pod: AtomicU32::new(ROUTER + 1), bridge: Once::new() }
    }

    /// The node's pod CIDRs.
    pub fn pod_cidrs(&self) -> DualStack<IpNet> {
        self.pod_cidrs
    }

    /// The node's addresses on the links to its pods. A pod sees masqueraded traffic come from these.
    pub fn router_ips(&self) -> DualStack<IpAddr> {
        self.pod_cidrs.nth(ROUTER)
    }

    /// The value of the node's zone label.
    pub fn zone(&self) -> &str {
        &self.zone
    }

    /// The folder that proxies on this node see as `/var/lib`. It persists across their restarts.
    pub fn var_lib(&self) -> &Path {
        &self.var_lib
    }

    /// The object that a kubelet would register for this node.
    pub fn object(&self) -> NodeObject {
        NodeObject::new(self.name()).addresses(self.ips()).pod_cidrs(self.pod_cidrs).zone(&self.zone)
    }

    /// The endpoint of a host-network pod on this node.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint_of(&self.host)
    }

    /// Adds a pod on a routed veth pair.
    pub fn add_pod(&self, name: &str) -> Pod {
        self.add_pod_behind(name, Self::POD_LINK_PREFIX)
    }

    /// Like [`add_pod`](Self::add_pod), with the interface prefix of another network plugin.
    pub fn add_pod_behind(&self, name: &str, link_prefix: &str) -> Pod {
        let pod = self.plug_in_next(name, link_prefix);
        self.act_as_router_on(&pod.link);
        self.route_to(&pod, &pod.link);
        pod
    }

    /// Adds a pod on the node's bridge. Its traffic is still routed, even to a pod on the same
    /// bridge, so that
    /// replies are translated back without br_netfilter.
    pub fn add_bridged_pod(&self, name: &str) -> Pod {
        self.bridge.call_once(|| {
            self.namespace().add_bridge(Self::BRIDGE).expect("create a pod bridge");
            self.act_as_router_on(Self::BRIDGE);
        });
        let pod = self.plug_in_next(name, BRIDGE_PORT_PREFIX);
        self.namespace().attach(&pod.link, Self::BRIDGE).expect("attach a pod");
        self.route_to(&pod, Self::BRIDGE);
        pod
    }

    /// Unplugs a pod, and adds another of the same kind that has its addresses, and its link's name and index.
    pub fn replace_pod(&self, old: &Pod, name: &str) -> Pod {
        let listing = self.exec("ip", &["-o", "link", "show", &old.link]);
        let index =
            listing.split(':').next().and_then(|index| index.parse().ok()).expect("a link has an index");
        self.exec("ip", &["link", "delete", &old.link]);
        let pod = self.plug_in(Host::new(name, old.ips()), old.link.clone(), index);
        if pod.link.starts_with(BRIDGE_PORT_PREFIX) {
            self.namespace().attach(&pod.link, Self::BRIDGE).expect("attach a pod");
        } else {
            self.act_as_router_on(&pod.link);
            self.route_to(&pod, &pod.link);
        }
        pod
    }

    fn plug_in_next(&self, name: &str, link_prefix: &str) -> Pod {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        self.plug_in(Host::new(name, self.pod_cidrs.nth(number)), format!("{link_prefix}{number}"), 0)
    }

    /// With an `index` of 0 the kernel chooses one.
    fn plug_in(&self, pod: Host, link: String, index: u32) -> Pod {
        self.namespace().add_veth_at(index, &link, pod.namespace(), "eth0").expect("plug a pod in");
        for family in Family::BOTH {
            let router = self.router_ips()[family];
            pod.add_address("eth0", pod.ip(family).into());
            pod.add_route("eth0", router.into(), None);
            pod.add_route("eth0", family.everywhere(), Some(router));
        }
        Pod { endpoint: self.endpoint_of(&pod), host: pod, link }
    }

    fn act_as_router_on(&self, link: &str) {
        for address in self.router_ips() {
            self.add_address(link, address.into());
        }
    }

    fn route_to(&self, pod: &Host, link: &str) {
        for address in pod.ips() {
            self.add_route(link, address.into(), None);
        }
    }

    fn endpoint_of(&self, pod: &Host) -> Endpoint {
        Endpoint::new(pod.name(), pod.ips(), self.name(), &self.zone)
    }
}

impl Pod {
    /// The name of the node's end of its veth pair.
    pub fn link(&self) -> &str {
        &self.link
    }

    /// The pod as a ready endpoint.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
