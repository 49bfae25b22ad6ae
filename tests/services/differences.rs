//! Every point on which nodegate deliberately differs from kube-proxy 1.34.3.
//!
//! Scenarios assert both sides, so the list cannot drift from either program.

use crate::harness::Outcome;

/// What each proxy does in one situation.
#[derive(Clone, Copy)]
pub struct Difference<T> {
    pub kube_proxy: T,
    pub nodegate: T,
}

/// What happens to the conntrack entry of a UDP flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    Kept,
    Flushed,
}

/// How a running proxy reacts to a change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    AppliesAtOnce,
    WaitsForRestart,
    EndsTheProcess,
}

/// A load balancer's address, when the source ranges are all of the other family.
pub const SOURCE_RANGES_OF_THE_OTHER_FAMILY: Difference<Outcome> =
    Difference { kube_proxy: Outcome::Served, nodegate: Outcome::Dropped };

/// Whether an address that is listed both as ready and as terminating always counts as ready.
pub const READY_COPY_ALWAYS_WINS: Difference<bool> = Difference { kube_proxy: false, nodegate: true };

/// A UDP flow whose Service loses its last endpoint.
pub const UDP_AFTER_THE_LAST_ENDPOINT: Difference<Entry> =
    Difference { kube_proxy: Entry::Kept, nodegate: Entry::Flushed };

/// A UDP flow whose Service is deleted.
pub const UDP_AFTER_THE_SERVICE: Difference<Entry> =
    Difference { kube_proxy: Entry::Kept, nodegate: Entry::Flushed };

/// A UDP flow to an address that a Service then claims, with no change to its endpoints.
pub const UDP_AFTER_A_SERVICE_ONLY_CHANGE: Difference<Entry> =
    Difference { kube_proxy: Entry::Kept, nodegate: Entry::Flushed };

/// A UDP flow whose Service or last endpoint went while no proxy was running.
pub const UDP_AFTER_A_LOSS_WHILE_DOWN: Difference<Entry> =
    Difference { kube_proxy: Entry::Kept, nodegate: Entry::Flushed };

/// A UDP flow to some other host, on the number of a NodePort whose endpoints change.
pub const UDP_ELSEWHERE_ON_A_NODE_PORT: Difference<Entry> =
    Difference { kube_proxy: Entry::Flushed, nodegate: Entry::Kept };

/// A ServiceCIDR is added or removed.
pub const SERVICE_CIDR_CHANGE: Difference<Change> =
    Difference { kube_proxy: Change::WaitsForRestart, nodegate: Change::AppliesAtOnce };

/// The Node's addresses change.
pub const NODE_ADDRESS_CHANGE: Difference<Change> =
    Difference { kube_proxy: Change::WaitsForRestart, nodegate: Change::AppliesAtOnce };

/// The Node's pod networks change, under `detectLocalMode: NodeCIDR`.
pub const POD_CIDR_CHANGE: Difference<Change> =
    Difference { kube_proxy: Change::EndsTheProcess, nodegate: Change::AppliesAtOnce };

/// Whether the proxy knows the feature gate `AllowServiceExternalIPs`. kube-proxy exits on one that it does not know.
pub const KNOWS_THE_EXTERNAL_IPS_GATE: Difference<bool> = Difference { kube_proxy: false, nodegate: true };

/// The status of a health probe that follows a PROXY protocol header, where it would otherwise be 200.
pub const PROBE_AFTER_A_PROXY_HEADER: Difference<u16> = Difference { kube_proxy: 400, nodegate: 200 };

/// A health-check port, where `nodePortAddresses` restricts only one family. In kube-proxy the families race for it.
pub const BOTH_FAMILIES_ALWAYS_GET_THE_HEALTH_CHECK_PORT: Difference<bool> =
    Difference { kube_proxy: false, nodegate: true };

/// How many new flows a client may lose in a scenario that restarts the proxy. At a start kube-proxy replaces each
/// Service's rule, and a packet that races the commit can miss in the old rule's anonymous map and get no DNAT.
pub const MOST_FLOWS_LOST_TO_RESTARTS: Difference<usize> = Difference { kube_proxy: 3, nodegate: 0 };
