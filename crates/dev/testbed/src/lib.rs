//! Sealed Kubernetes clusters for tests and benchmarks.
//!
//! A [`Cluster`] is a real etcd and real kube-apiservers on a LAN that exists only inside [`sealed`].
//! Nodes, pods and outside clients are network namespaces. No kubelet or controller runs, so a test
//! writes EndpointSlices itself, or starts controllers with [`Cluster::start_controllers`]. For real pods on
//! real kubelets there is [`real`], and for other kernels [`guest`].
//!
//! ```no_run
//! use testbed::{Cluster, EndpointSlice, Family, Program, Service, Target, eventually};
//!
//! testbed::sealed(|| {
//!     let cluster = Cluster::start(1);
//!     let node = cluster.add_node("node-1");
//!     let (client, server) = (node.add_pod("client"), node.add_pod("server"));
//!     let _echo = server.serve(8080);
//!
//!     let mut proxy = cluster.proxy(&node, Program::KubeProxy);
//!     proxy.set("mode", "nftables").start().wait_until_synced();
//!
//!     let web = cluster.api().create(Service::new("web").tcp("http", 80));
//!     cluster.api().create(EndpointSlice::new(&web, Family::V4, 8080).endpoints([server.endpoint()]));
//!
//!     let target = Target::tcp(web.cluster_ip(Family::V4), 80);
//!     let answer = eventually("the Service answers", || client.probe_once(target));
//!     assert_eq!((answer.backend.as_str(), answer.source), ("server", client.ip(Family::V4)));
//! });
//! ```
//!
//! Set-up failures panic, since no test can go on after one. Every daemon prints the end of its log when a
//! panic unwinds past it. `scripts/prerequisites` installs the programs that are needed.

mod canary;
mod cluster;
mod control_plane;
mod daemon;
pub mod guest;
mod haproxy;
mod http;
pub mod iam;
mod iptables;
mod kubeconfig;
mod network;
mod objects;
mod proxy;
pub mod real;
mod ruleset;
mod seal;
mod traffic;
mod volume;
mod wait;

pub use canary::Canary;
pub use cluster::Cluster;
pub use control_plane::{Api, ApiServer, Authority, Etcd, KeyPair, Snapshot};
pub use daemon::{Daemon, StalledLog};
pub use http::Response;
pub use iptables::Iptables;
pub use kubeconfig::kubeconfig;
pub use network::{DualStack, Family, Host, Lan, Node, Pod, ranges};
pub use objects::{Endpoint, EndpointSlice, NodeObject, Object, Service};
pub use proxy::{Program, Proxy};
pub use ruleset::{ruleset_contents, set_endpoint_slot};
pub use seal::{scratch_file, sealed, set_hosts};
pub use traffic::{Answer, Echo, Failure, Flow, Protocol, Report, Target, Traffic};
pub use volume::Volume;
pub use wait::{WAIT_TIMEOUT, eventually, eventually_eq, eventually_within};
