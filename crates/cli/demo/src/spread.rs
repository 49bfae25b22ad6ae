//! Sends traffic to one frontend, draws where it went, and holds that against the route.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use netfilter::Family;
use ops::terminal::{Page, WIDTH, printable};
use routing::{Action, Basis, Exposure, Frontend, FrontendAddress, Protocol, Route};
use socket2::Type;

use crate::Error;
use crate::network::{Network, Outcome, of_family};
use crate::node::Node;
use crate::plan::{MAX_FRONTENDS, Plan};

pub const CONNECTIONS: usize = 300;
// A client never needs a source port twice.
const _: () = assert!((MAX_FRONTENDS + 1) * CONNECTIONS < 64_000);

const BAR_WIDTH: usize = 20;
/// So long that only a lost packet waits it out.
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);
const SILENCE_PATIENCE: Duration = Duration::from_millis(200);

/// How many connections each endpoint answered.
pub type Spread = BTreeMap<SocketAddr, usize>;

/// What a route promises one client.
struct Promise<'a> {
    endpoints: &'a [SocketAddr],
    is_refusal: bool,
    reasons: Vec<&'static str>,
}

/// The parts that traffic passes through.
pub struct Stage {
    pub plan: Plan,
    pub network: Network,
    pub node: Node,
}

impl Stage {
    pub fn is_cluster_ip(&self, frontend: Frontend) -> bool {
        matches!(frontend, Frontend::Port(FrontendAddress::Address(address), ..)
            if self.node.routes.contains_key(&Frontend::OtherPorts(address)))
    }

    /// Shows where connections to `frontend` go. The endpoints `also_listed` get a row even if none goes there.
    pub fn show_spread(
        &mut self,
        frontend: Frontend,
        also_listed: &[SocketAddr],
        page: &mut Page<'_>,
    ) -> Result<Spread, Error> {
        let (Frontend::Port(entrance, protocol, port), Some(route)) =
            (frontend, self.node.routes.get(&frontend))
        else {
            return Ok(Spread::new());
        };
        let family = if entrance.is_ipv6() { Family::Ipv6 } else { Family::Ipv4 };
        let is_internal = self.is_cluster_ip(frontend);
        let (address, role) = match entrance {
            FrontendAddress::Address(address) if is_internal => (address, "ClusterIP, from a pod"),
            FrontendAddress::Address(address) => (address, "external address, from outside"),
            FrontendAddress::NodePort { .. } => (of_family(self.plan.node, family), "NodePort, from outside"),
        };
        let target = SocketAddr::new(address, port);
        page.line(2, format_args!("{}  {target}/{protocol}  ({role})", route.service));
        let kind = match protocol {
            _ if !self.node.features.families.contains(&family) => {
                Err("this kernel cannot proxy that IP family")
            }
            Protocol::Sctp => Err("the rules are written, but the demo does not speak SCTP"),
            Protocol::Tcp => Ok(Type::STREAM),
            Protocol::Udp => Ok(Type::DGRAM),
        };
        let Ok(kind) = kind.inspect_err(|reason| page.line(4, format_args!("not tried: {reason}"))) else {
            return Ok(Spread::new());
        };

        let client = if is_internal { &mut self.network.client } else { &mut self.network.outsider };
        let source = client.address(family);
        let is_local = self.plan.services.iter().any(|api::Service { metadata, spec, .. }| {
            let policy =
                if is_internal { &spec.internal_traffic_policy } else { &spec.external_traffic_policy };
            policy == "Local" && route.service == metadata.into()
        });
        let mut promise = Promise::of(route, source, is_local);
        promise.is_refusal &= self.node.features.can_reject;
        let expects_silence = promise.endpoints.is_empty() && !promise.is_refusal;
        let patience = if expects_silence { SILENCE_PATIENCE } else { ANSWER_PATIENCE };
        let outcomes = client.send(kind, target, CONNECTIONS, patience)?;

        let mut spread: Spread = promise.endpoints.iter().chain(also_listed).map(|it| (*it, 0)).collect();
        for outcome in &outcomes {
            if let Outcome::Answered { endpoint, .. } = outcome {
                *spread.entry(*endpoint).or_default() += 1;
            }
        }
        let fate = outcomes.last().and_then(|last| describe(*last, source, is_internal));
        let remarks: Vec<_> = fate.into_iter().chain(promise.reasons.iter().copied()).collect();
        spread.iter().for_each(|(endpoint, count)| page.verbatim(&self.row(*endpoint, *count)));
        if !remarks.is_empty() {
            page.line(4, remarks.join("; "));
        }
        if !outcomes.iter().all(|outcome| promise.allows(*outcome)) {
            return Err(Error::Astray(format!("{target}/{protocol}")));
        }
        Ok(spread)
    }

    pub fn pod_name(&self, endpoint: SocketAddr) -> &str {
        self.plan.pods.get(&endpoint.ip()).map_or("", |pod| &pod.name)
    }

    fn row(&self, endpoint: SocketAddr, count: usize) -> String {
        let bar = "#".repeat((count * BAR_WIDTH + CONNECTIONS / 2) / CONNECTIONS);
        let name = printable(self.pod_name(endpoint));
        let row = format!("    {count:>3} {bar:<BAR_WIDTH$}  {endpoint}  {name}");
        if row.chars().count() > WIDTH {
            return format!("{row:.0$}...", WIDTH - 3);
        }
        row.trim_end().to_owned()
    }
}

/// What is worth saying about the fate of a connection from `source`.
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

impl<'a> Promise<'a> {
    fn of(route: &'a Route, source: IpAddr, is_local: bool) -> Self {
        let nowhere = |is_refusal, reason| Self { endpoints: &[], is_refusal, reasons: vec![reason] };
        let is_barred = |ranges: &[ipnet::IpNet]| !ranges.iter().any(|range| range.contains(&source));
        let forward = match &route.action {
            Action::Reject => return nowhere(true, "this port has no ready endpoint"),
            Action::Forward(_) if route.allowed_sources.as_deref().is_some_and(is_barred) => {
                return nowhere(false, "the client is outside loadBalancerSourceRanges");
            }
            Action::Forward(forward) => forward,
        };
        let selection = match &forward.exposure {
            Exposure::ExternalLocal(local) => local,
            Exposure::Internal | Exposure::External => &forward.endpoints,
        };
        if selection.targets.is_empty() {
            return nowhere(false, "the policy is Local, and this node has no endpoint");
        }
        let basis = match selection.basis {
            Basis::Ready => None,
            Basis::NodeHint => Some("only pods hinted for this node"),
            Basis::ZoneHint => Some("only pods hinted for this zone"),
            Basis::Terminating => Some("no pod is ready, so terminating ones serve"),
        };
        let affinity = forward.affinity.as_ref().map(|_| "ClientIP affinity: one client keeps to one pod");
        let policy = is_local.then_some("policy Local: only this node's pods");
        let reasons = [policy, basis, affinity].into_iter().flatten().collect();
        Self { endpoints: &selection.targets, is_refusal: false, reasons }
    }

    fn allows(&self, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Answered { endpoint, .. } => self.endpoints.contains(&endpoint),
            Outcome::Refused => self.is_refusal,
            Outcome::Dropped => self.endpoints.is_empty() && !self.is_refusal,
        }
    }
}
