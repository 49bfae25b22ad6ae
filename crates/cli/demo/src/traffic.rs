//! Sends traffic to one frontend, draws where it went, and checks that against the route.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use netfilter::Family;
use routing::{Action, Basis, Exposure, Frontend, FrontendAddress, Protocol, Route};
use socket2::Type;
use terminal::{WIDTH, printable};

use crate::network::{Network, Outcome, of_family};
use crate::node::Node;
use crate::output::print;
use crate::plan::{MAX_FRONTENDS, Plan};

pub const CONNECTIONS: usize = 300;
// A client must never need a source port twice.
const _: () = assert!((MAX_FRONTENDS + 1) * CONNECTIONS < 64_000);

const BAR_WIDTH: usize = 20;
/// The timeout when the route predicts an answer. It is long, so that only a lost packet reaches it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout when the route predicts a drop.
const DROP_TIMEOUT: Duration = Duration::from_millis(200);

/// How many connections each endpoint answered.
pub type Spread = BTreeMap<SocketAddr, usize>;

/// The running demo.
pub struct Demo {
    pub plan: Plan,
    pub network: Network,
    pub node: Node,
}

impl Demo {
    pub fn is_cluster_ip(&self, frontend: Frontend) -> bool {
        matches!(frontend, Frontend::Port(FrontendAddress::Address(address), ..)
            if self.node.routes.contains_key(&Frontend::OtherPorts(address)))
    }

    /// Shows where connections to `frontend` go. A `removed` endpoint gets a row too, to show that it gets none.
    pub fn show_spread(&mut self, frontend: Frontend, removed: Option<SocketAddr>) -> Result<Spread> {
        let Frontend::Port(address, protocol, port) = frontend else { return Ok(Spread::new()) };
        let Some(route) = self.node.routes.get(&frontend) else { return Ok(Spread::new()) };
        let family = if address.is_ipv6() { Family::Ipv6 } else { Family::Ipv4 };
        let is_internal = self.is_cluster_ip(frontend);
        let (ip, role) = match address {
            FrontendAddress::Address(ip) if is_internal => (ip, "ClusterIP, from a pod"),
            FrontendAddress::Address(ip) => (ip, "external address, from outside"),
            FrontendAddress::NodePort { .. } => (of_family(self.plan.node, family), "NodePort, from outside"),
        };
        let target = SocketAddr::new(ip, port);
        print(|page| page.line(2, format_args!("{}  {target}/{protocol}  ({role})", route.service)))?;
        let skip =
            |reason| print(|page| page.line(4, format_args!("not tried: {reason}"))).map(|()| Spread::new());
        let kind = match protocol {
            _ if !self.node.features.families.contains(&family) => {
                return skip("this kernel cannot proxy that IP family");
            }
            Protocol::Sctp => return skip("the rules are written, but the demo does not speak SCTP"),
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };

        let client = if is_internal { &mut self.network.client } else { &mut self.network.external_client };
        let source = client.address(family);
        let is_local = self.node.router.reasons(frontend).is_some_and(|reasons| reasons.is_policy_local);
        let (endpoints, reasons) = predict(route, source, is_local);
        let is_rejected = route.action == Action::Reject && self.node.features.can_reject;
        let is_dropped = endpoints.is_empty() && !is_rejected;
        let outcomes =
            client.send(kind, target, CONNECTIONS, if is_dropped { DROP_TIMEOUT } else { ANSWER_TIMEOUT })?;

        let mut spread: Spread = endpoints.iter().chain(&removed).map(|it| (*it, 0)).collect();
        let mut is_as_predicted = true;
        for outcome in &outcomes {
            is_as_predicted &= match outcome {
                Outcome::Answered { endpoint, .. } => {
                    *spread.entry(*endpoint).or_default() += 1;
                    endpoints.contains(endpoint)
                }
                Outcome::Refused => is_rejected,
                Outcome::Dropped => is_dropped,
            };
        }
        let observed = outcomes.last().and_then(|last| describe(*last, source, is_internal));
        let remarks = Vec::from_iter(observed.into_iter().chain(reasons)).join("; ");
        print(|page| {
            spread.iter().for_each(|(endpoint, count)| page.verbatim(4, self.row(*endpoint, *count)));
            if !remarks.is_empty() {
                page.line(4, remarks);
            }
        })?;
        let fix = "please report this, with the output of uname -r";
        ensure!(is_as_predicted, "traffic to {target}/{protocol} did not follow the rules; {fix}");
        Ok(spread)
    }

    pub fn pod_name(&self, endpoint: SocketAddr) -> &str {
        self.plan.pods.get(&endpoint.ip()).map_or("", |pod| &pod.name)
    }

    /// One row of the chart, cut to fit after an indent of four.
    fn row(&self, endpoint: SocketAddr, count: usize) -> String {
        let bar = "#".repeat((count * BAR_WIDTH + CONNECTIONS / 2) / CONNECTIONS);
        let row = format!("{count:>3} {bar:<BAR_WIDTH$}  {endpoint}  {}", printable(self.pod_name(endpoint)));
        if row.chars().count() > WIDTH - 4 {
            format!("{row:.0$}...", WIDTH - 7)
        } else {
            row.trim_end().to_owned()
        }
    }
}

/// Describes the outcome of a connection from `source`, unless it is the ordinary one.
fn describe(outcome: Outcome, source: IpAddr, is_internal: bool) -> Option<&'static str> {
    match outcome {
        Outcome::Refused => Some("refused"),
        Outcome::Dropped => Some("dropped"),
        Outcome::Answered { seen_source, .. } if seen_source != source => {
            Some("masqueraded: pods see the node's address")
        }
        Outcome::Answered { .. } => (!is_internal).then_some("pods see the client's own address"),
    }
}

/// The endpoints that a route gives the client at `source`, and the reasons why it gets no others.
fn predict(route: &Route, source: IpAddr, is_local: bool) -> (&[SocketAddr], Vec<&'static str>) {
    let Action::Forward(forward) = &route.action else {
        return (&[], vec!["this port has no ready endpoint"]);
    };
    if route.allowed_sources.as_ref().is_some_and(|ranges| !ranges.iter().any(|it| it.contains(&source))) {
        return (&[], vec!["the client is outside loadBalancerSourceRanges"]);
    }
    let selection =
        if let Exposure::ExternalLocal(local) = &forward.exposure { local } else { &forward.endpoints };
    if selection.targets.is_empty() {
        return (&[], vec!["the policy is Local, and this node has no endpoint"]);
    }
    let basis = match selection.basis {
        Basis::Ready => None,
        Basis::NodeHint => Some("only pods hinted for this node"),
        Basis::ZoneHint => Some("only pods hinted for this zone"),
        Basis::Terminating => Some("no pod is ready, so terminating ones serve"),
    };
    let affinity = forward.affinity.as_ref().map(|_| "ClientIP affinity: one client keeps to one pod");
    let policy = is_local.then_some("policy Local: only this node's pods");
    (
        &selection.targets,
        [policy, basis, affinity, forward.schedule.scheduler().description()].into_iter().flatten().collect(),
    )
}
