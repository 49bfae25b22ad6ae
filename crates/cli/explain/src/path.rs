//! What a route does with one client's connection, as the proxy's fixed chains apply it.

use ipnet::IpNet;
use proxy_config::LocalDetector;
use routing::{Action, Basis, Exposure, Forward, Frontend, Reasons, Role, Route, Selection};

use crate::Origin;
use crate::endpoints::Directory;
use crate::nodes::{Admission, Client, Node};
use crate::report::{Endpoint, Path, Source, Verdict};
use crate::subject::Service;

const RANGES: &str = "spec.loadBalancerSourceRanges";

/// A frontend that has a route on a node.
pub struct Entry<'a> {
    node: &'a Node<'a>,
    service: &'a Service,
    is_ipv6: bool,
    route: &'a Route,
    reasons: &'a Reasons,
    directory: Directory<'a>,
}

/// A path that leads to no endpoint.
pub fn ending(from: Origin, verdict: Verdict, reason: &str, field: Option<&'static str>) -> Path {
    Path {
        from,
        verdict,
        reason: reason.to_owned(),
        field,
        only_from: None,
        source: None,
        affinity_seconds: None,
        endpoints: Vec::new(),
        left_out: Vec::new(),
        is_node_relative: false,
    }
}

impl<'a> Entry<'a> {
    pub fn new(
        node: &'a Node<'a>,
        service: &'a Service,
        frontend: Frontend,
        route: &'a Route,
        reasons: &'a Reasons,
    ) -> Self {
        let directory = Directory::new(service, frontend, &reasons.port_name);
        Self { node, service, is_ipv6: frontend.is_ipv6(), route, reasons, directory }
    }

    pub fn follow(&self, origin: Origin) -> Path {
        let Some(ranges) = self.route.allowed_sources.as_deref() else { return self.admitted(origin) };
        match self.node.admission(origin, self.is_ipv6, ranges) {
            Admission::Admitted => self.admitted(origin),
            Admission::Depends => Path {
                only_from: Some(ranges.iter().map(IpNet::to_string).collect()),
                ..self.admitted(origin)
            },
            Admission::Refused if !ranges.is_empty() => {
                ending(origin, Verdict::Drop, "the client is outside loadBalancerSourceRanges", Some(RANGES))
            }
            Admission::Refused if self.node.proxy.is_kube_proxy() => {
                let mut path = self.admitted(origin);
                path.reason += "; loadBalancerSourceRanges has no range of this family, which kube-proxy then \
                                leaves open to all (nodegate would close it)";
                path
            }
            Admission::Refused => ending(
                origin,
                Verdict::Drop,
                "loadBalancerSourceRanges has no range of this family",
                Some(RANGES),
            ),
        }
    }

    fn admitted(&self, origin: Origin) -> Path {
        let Action::Forward(forward) = &self.route.action else { return self.rejected(origin) };
        let client = self.node.client(origin, self.is_ipv6);
        let (selection, is_local, source) = self.treatment(forward, client);
        let (policy, field) = match self.reasons.role {
            Role::ClusterIp => ("internalTrafficPolicy", "spec.internalTrafficPolicy"),
            _ => ("externalTrafficPolicy", "spec.externalTrafficPolicy"),
        };
        let omitted = if is_local { &self.reasons.left_out_locally } else { &self.reasons.left_out };
        let left_out = self.directory.left_out(omitted);
        // A client that may be a pod, but is not taken for one, gets what an outsider gets.
        let surprise = match origin == Origin::Pod && is_local && self.reasons.role != Role::ClusterIp {
            true => format!("; a pod counts as outside, since {}", self.detection(client)),
            false => String::new(),
        };
        if selection.targets.is_empty() {
            let reason = format!("{policy} is Local, and the node has no usable endpoint{surprise}");
            return Path {
                left_out,
                is_node_relative: true,
                ..ending(origin, Verdict::Drop, &reason, Some(field))
            };
        }
        let reason = match (selection.basis, is_local) {
            (Basis::Ready, true) => {
                format!("the ready endpoints on the node, as {policy} is Local{surprise}")
            }
            (Basis::Terminating, true) => {
                format!(
                    "the node's terminating endpoints, as {policy} is Local and none there is ready{surprise}"
                )
            }
            (Basis::Terminating, _) => {
                "the terminating endpoints that still serve, as none is ready".to_owned()
            }
            (Basis::NodeHint, _) => "the ready endpoints that are hinted for the node".to_owned(),
            (Basis::ZoneHint, _) => {
                let zone = self.node.surroundings.zone.as_deref().unwrap_or_default();
                format!("the ready endpoints that are hinted for the zone {zone}")
            }
            (Basis::Ready, _) if self.reasons.ignores_hints => {
                "the ready endpoints; hints count only if all have them and some name the node or its zone"
                    .to_owned()
            }
            (Basis::Ready, _) => "the ready endpoints".to_owned(),
        };
        let is_hinted = matches!(selection.basis, Basis::NodeHint | Basis::ZoneHint);
        Path {
            endpoints: self.endpoints(selection, origin, client, source.kept),
            left_out,
            source: Some(source),
            affinity_seconds: forward.affinity.as_ref().map(|affinity| affinity.timeout_seconds),
            is_node_relative: is_local || selection.basis == Basis::NodeHint,
            ..ending(
                origin,
                Verdict::Forward,
                &reason,
                is_local.then_some(field).or(is_hinted.then_some("endpoints[].hints")),
            )
        }
    }

    fn rejected(&self, origin: Origin) -> Path {
        let left_out = self.directory.left_out(&self.reasons.left_out);
        let (reason, field) = match left_out.first() {
            _ if !self.reasons.left_out.is_empty() => {
                ("no endpoint is ready", "endpoints[].conditions.ready")
            }
            Some(first) if first.id == "no-such-port" => ("no endpoint has this port", "spec.ports"),
            Some(_) => ("no EndpointSlice is for this proxy", "endpoints"),
            None if self.service.selector().is_empty() => ("it has no endpoints", "endpoints"),
            None => ("it has no endpoints", "spec.selector"),
        };
        Path { left_out, ..ending(origin, Verdict::Reject, reason, Some(field)) }
    }

    /// The endpoints that the client gets, whether a Local policy chose them, and what becomes of its address.
    fn treatment(&self, forward: &'a Forward, client: Client) -> (&'a Selection, bool, Source) {
        let source = |kept, reason: &str| Source { kept, reason: reason.to_owned() };
        let (all, is_pod) = (&forward.endpoints, client.is_pod == Some(true));
        match &forward.exposure {
            Exposure::Internal => {
                let source = match self.node.layout.masquerades_all {
                    true => source(false, "masqueradeAll is on"),
                    false => source(client.is_pod != Some(false), &self.detection(client)),
                };
                (all, self.reasons.is_policy_local, source)
            }
            Exposure::External => (all, false, source(false, "externalTrafficPolicy is Cluster")),
            Exposure::ExternalLocal(_) if is_pod => (all, false, source(true, &self.detection(client))),
            Exposure::ExternalLocal(_) if client.is_node => {
                (all, false, source(false, "externalTrafficPolicy: Local does not apply to the node itself"))
            }
            Exposure::ExternalLocal(local) => (local, true, source(true, "externalTrafficPolicy is Local")),
        }
    }

    /// Why the client is or is not taken for a pod.
    fn detection(&self, client: Client) -> String {
        let is = if client.is_pod == Some(true) { "is" } else { "is not" };
        let family = if self.is_ipv6 { "IPv6" } else { "IPv4" };
        match self.node.proxy.config.local_detector() {
            _ if self.node.proxy.is_assumed => format!("the client {is} a pod"),
            LocalDetector::ClusterCidr(_) if client.is_pod.is_none() => {
                format!("the proxy has no {family} clusterCIDR to tell pods by")
            }
            LocalDetector::ClusterCidr(_) => format!("the client {is} in clusterCIDR"),
            LocalDetector::NodeCidr if client.is_pod.is_none() => {
                format!("the Node has no {family} podCIDR to tell pods by")
            }
            LocalDetector::NodeCidr => format!("the client {is} in the Node's podCIDRs"),
            LocalDetector::BridgeInterface(name) => format!("the client {is} behind the bridge {name}"),
            LocalDetector::InterfaceNamePrefix(prefix) => {
                format!("the client {is} behind an interface {prefix}*")
            }
        }
    }

    fn endpoints(
        &self,
        selection: &Selection,
        origin: Origin,
        client: Client,
        is_kept: bool,
    ) -> Vec<Endpoint> {
        let endpoint = |&address: &std::net::SocketAddr| {
            let source_kept = match self.node.holds(address.ip()) {
                // A packet from elsewhere to the node's own address never passes the hook that masquerades.
                true => is_kept || !client.is_node,
                // A pod that reached itself under its own address would answer past the node.
                false => is_kept && origin != Origin::Address(address.ip()),
            };
            let (pod, node) = self.directory.whose(address.ip());
            Endpoint { address, pod, node, source_kept }
        };
        selection.targets.iter().map(endpoint).collect()
    }
}
