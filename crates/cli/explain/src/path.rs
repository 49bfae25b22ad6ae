//! Follows one client's connection through a route, as the proxy's fixed chains apply it.

use std::net::SocketAddr;

use ipnet::IpNet;
use proxy_config::{LocalDetector, Mode};
use routing::{Action, Basis, Exposure, Forward, Reasons, Role, Route, Scheduler, Selection};
use service_model::Service;

use crate::directory::{Directory, NO_SUCH_PORT};
use crate::nodes::{Client, InRanges, Node};
use crate::question::Origin;
use crate::report::{Endpoint, Path, Source, Verdict};

pub const HINTS_FIELD: &str = "endpoints[].hints";

/// A frontend that has a route on a node.
pub struct RoutedFrontend<'a> {
    pub node: &'a Node,
    pub service: &'a Service,
    pub is_ipv6: bool,
    pub route: &'a Route,
    pub reasons: &'a Reasons,
    pub directory: Directory<'a>,
}

impl<'a> RoutedFrontend<'a> {
    pub fn follow(&self, origin: Origin) -> Path {
        let mut path = match &self.route.action {
            Action::Forward(forward) => self.forwarded(forward, origin),
            Action::Reject => self.rejected(),
        };
        let Some(ranges) = self.route.allowed_sources.as_deref() else { return path };
        let dropped = |reason| Path::new(Verdict::Drop, reason, "spec.loadBalancerSourceRanges");
        match self.node.is_in_ranges(origin, self.is_ipv6, ranges) {
            InRanges::Yes => {}
            InRanges::Partly => path.only_from = Some(ranges.iter().map(IpNet::to_string).collect()),
            InRanges::No if !ranges.is_empty() => {
                path = dropped("the client is outside loadBalancerSourceRanges")
            }
            InRanges::No if self.node.proxy.is_kube_proxy() => {
                path.reason += "; loadBalancerSourceRanges has no range of this family, which kube-proxy then \
                                leaves open to all (nodegate would close it)";
            }
            InRanges::No => path = dropped("loadBalancerSourceRanges has no range of this family"),
        }
        path
    }

    fn forwarded(&self, forward: &'a Forward, origin: Origin) -> Path {
        let client = self.node.client(origin, self.is_ipv6);
        let (selection, is_local, source) = self.apply_policy(forward, client);
        let is_external = self.reasons.role != Role::ClusterIp;
        let field = if is_external { "spec.externalTrafficPolicy" } else { "spec.internalTrafficPolicy" };
        let policy = field.trim_start_matches("spec.");
        let omitted = if is_local { &self.reasons.left_out_locally } else { &self.reasons.left_out };
        let left_out = self.directory.left_out(omitted);
        // A pod that the proxy does not detect as one is treated as an external client.
        let aside = match origin == Origin::Pod && is_local && is_external {
            true => format!("; a pod counts as outside, since {}", self.detection(client)),
            false => String::new(),
        };
        if selection.targets.is_empty() {
            let reason = format!("{policy} is Local, and the node has no usable endpoint{aside}");
            return Path { left_out, is_node_relative: true, ..Path::new(Verdict::Drop, reason, field) };
        }
        let zone = self.node.context.zone.as_deref().unwrap_or_default();
        let reason = match (selection.basis, is_local) {
            (Basis::Ready, true) => &format!("the ready endpoints on the node, as {policy} is Local{aside}"),
            (Basis::Terminating, true) => &format!(
                "the node's terminating endpoints, as {policy} is Local and none there is ready{aside}"
            ),
            (Basis::Terminating, _) => "the terminating endpoints that still serve, as none is ready",
            (Basis::NodeHint, _) => "the ready endpoints that are hinted for the node",
            (Basis::ZoneHint, _) => &format!("the ready endpoints that are hinted for the zone {zone}"),
            (Basis::Ready, _) if self.reasons.ignores_hints => {
                "the ready endpoints; hints count only if all have them and some name the node or its zone"
            }
            (Basis::Ready, _) => "the ready endpoints",
        };
        let is_hinted = matches!(selection.basis, Basis::NodeHint | Basis::ZoneHint);
        let field = is_local.then_some(field).or(is_hinted.then_some(HINTS_FIELD));
        let endpoints =
            Vec::from_iter(selection.targets.iter().map(|it| self.endpoint(*it, origin, client, &source)));
        Path {
            has_source_exception: endpoints.iter().any(|endpoint| endpoint.source_kept != source.kept),
            endpoints,
            left_out,
            source: Some(source),
            affinity_seconds: forward.affinity.as_ref().map(|affinity| affinity.timeout_seconds),
            scheduler: self.scheduler(forward).map(Scheduler::name),
            is_node_relative: is_local || selection.basis == Basis::NodeHint,
            ..Path::new(Verdict::Forward, reason, field)
        }
    }

    fn scheduler(&self, forward: &Forward) -> Option<Scheduler> {
        match self.node.proxy.is_kube_proxy() {
            true => (self.node.proxy.config.mode() != Mode::Ipvs).then_some(Scheduler::Random),
            false => Some(forward.schedule.scheduler()),
        }
    }

    fn rejected(&self) -> Path {
        let left_out = self.directory.left_out(&self.reasons.left_out);
        let (reason, field) = match &left_out[..] {
            _ if !self.reasons.left_out.is_empty() => {
                ("no endpoint is ready", "endpoints[].conditions.ready")
            }
            all if all.iter().any(|it| it.id == NO_SUCH_PORT) => ("no endpoint has this port", "spec.ports"),
            [_, ..] => ("no EndpointSlice is for this proxy", "endpoints"),
            [] if self.service.selector.is_empty() => ("it has no endpoints", "endpoints"),
            [] => ("it has no endpoints", "spec.selector"),
        };
        Path { left_out, ..Path::new(Verdict::Reject, reason, field) }
    }

    /// The endpoints that the client gets, whether a Local policy chose them, and whether it is masqueraded.
    fn apply_policy(&self, forward: &'a Forward, client: Client) -> (&'a Selection, bool, Source) {
        let source = |kept, reason: &str| Source { kept, reason: reason.to_owned() };
        let (all, is_local) = (&forward.endpoints, self.reasons.is_policy_local);
        let by_detection = source(client.is_pod != Some(false), &self.detection(client));
        match &forward.exposure {
            Exposure::Internal if self.node.layout.masquerades_all => {
                (all, is_local, source(false, "masqueradeAll is on"))
            }
            Exposure::Internal => (all, is_local, by_detection),
            Exposure::External => (all, false, source(false, "externalTrafficPolicy is Cluster")),
            Exposure::ExternalLocal(_) if client.is_pod == Some(true) => (all, false, by_detection),
            Exposure::ExternalLocal(_) if client.is_node => {
                (all, false, source(false, "externalTrafficPolicy: Local does not apply to the node itself"))
            }
            Exposure::ExternalLocal(local) => (local, true, source(true, "externalTrafficPolicy is Local")),
        }
    }

    /// Why the proxy does or does not detect the client as a pod.
    fn detection(&self, client: Client) -> String {
        let is = if client.is_pod == Some(true) { "the client is" } else { "the client is not" };
        let family = if self.is_ipv6 { "IPv6" } else { "IPv4" };
        match (self.node.proxy.config.local_detector(), client.is_pod) {
            _ if self.node.proxy.is_assumed => format!("{is} a pod"),
            (LocalDetector::ClusterCidr(_), None) => {
                format!("the proxy has no {family} clusterCIDR to tell pods by")
            }
            (LocalDetector::ClusterCidr(_), _) => format!("{is} in clusterCIDR"),
            (LocalDetector::NodeCidr, None) => format!("the Node has no {family} podCIDR to tell pods by"),
            (LocalDetector::NodeCidr, _) => format!("{is} in the Node's podCIDRs"),
            (LocalDetector::BridgeInterface(name), _) => format!("{is} behind the bridge {name}"),
            (LocalDetector::InterfaceNamePrefix(prefix), _) => format!("{is} behind an interface {prefix}*"),
        }
    }

    fn endpoint(&self, address: SocketAddr, origin: Origin, client: Client, source: &Source) -> Endpoint {
        let source_kept = match self.node.has_address(address.ip()) {
            // A packet that arrives for the node's own address never reaches postrouting, where masquerading happens.
            true => source.kept || !client.is_node,
            // A pod that reaches itself is masqueraded, or else its reply would bypass the node's conntrack.
            false => source.kept && origin != Origin::Address(address.ip()),
        };
        let (pod, node) = self.directory.pod_and_node(address.ip());
        Endpoint { address, pod, node, source_kept }
    }
}
