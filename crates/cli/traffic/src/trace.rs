//! `nodegate trace`: a Service's new connections, one by one.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result, bail};
use explain::Target;
use jiff::Timestamp;
use model::{Api, Source};
use routing::traffic::Outcome;
use serde::Serialize;
use terminal::{Page, Style, counted};

use crate::feed::{self, Message};
use crate::names::Names;
use crate::proxies::Sample;
use crate::wire::{self, Skipped, TraceLine};

/// What to trace.
#[derive(clap::Args)]
pub struct Options {
    /// NAMESPACE/SERVICE, SERVICE or svc/SERVICE, with an optional :PORT
    service: Target,
    /// The namespace of a Service that is named without one [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Only the connections that this node handles: those of its pods, and those that arrive there from outside
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// The most nodes to ask
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=500))]
    max_nodes: u16,
    /// The most connections that each node shows in a second, and as many failures
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..=1000))]
    rate: u16,
    /// Show only the connections that fail
    #[arg(long)]
    failures: bool,
}

/// One line of the output.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Event {
    /// Every node that is asked has begun to trace, or has failed to.
    Started {
        service: String,
        tracing: usize,
        asked: usize,
        running: usize,
    },
    Connection(Connection),
    Skipped {
        node: String,
        #[serde(flatten)]
        skipped: Skipped,
    },
    /// The node's connections are not shown until it is `Resumed`.
    NotTraced {
        node: String,
        cause: String,
    },
    Resumed {
        node: String,
    },
}

/// A connection, with the names of its pods.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    time: String,
    node: String,
    client: SocketAddr,
    client_pod: Option<String>,
    frontend: SocketAddr,
    protocol: String,
    endpoint: Option<SocketAddr>,
    endpoint_pod: Option<String>,
    outcome: Outcome,
    answered: Option<bool>,
}

/// A running trace. It ends on the nodes when this process does.
pub struct Trace {
    service: String,
    sample: Sample,
    lines: Receiver<Message<TraceLine>>,
    names: Names,
    /// Each node that has answered, with the cause if it does not trace.
    states: BTreeMap<String, Option<String>>,
    has_started: bool,
}

impl Trace {
    /// Starts tracing on the nodes.
    pub fn start(api: &Api, options: &Options) -> Result<Self> {
        let source = Source::Cluster(api.clone());
        let (service, frontends) =
            explain::frontends_of(&source, &options.service, options.namespace.as_deref())?;
        let sample = Sample::take(api, options.node.as_deref(), options.max_nodes)?;
        let mut arguments = vec!["trace".to_owned(), format!("--rate={}", options.rate), service.to_string()];
        arguments.extend(options.failures.then(|| "--failures".to_owned()));
        arguments.extend(frontends.iter().map(|it| it.notation()));
        let lines = feed::follow(api, &sample.pods, move |_| arguments.clone())?;
        let (service, names) = (service.to_string(), Names::new(api));
        Ok(Self { service, sample, lines, names, states: BTreeMap::new(), has_started: false })
    }

    /// Waits for the next event. Fails if no node could begin.
    pub fn next_event(&mut self) -> Result<Event> {
        loop {
            let (asked, running) = (self.sample.pods.len(), self.sample.running);
            if self.states.len() == asked && !std::mem::replace(&mut self.has_started, true) {
                match self.states.values().filter(|cause| cause.is_none()).count() {
                    0 => bail!("no node can trace; the lines above say why"),
                    tracing => {
                        return Ok(Event::Started { service: self.service.clone(), tracing, asked, running });
                    }
                }
            }
            let (node, line) = self.lines.recv().context("no node is asked any more")?;
            let before = self.states.insert(node.clone(), line.as_ref().err().cloned()).flatten();
            match line {
                Err(cause) if before.as_ref() != Some(&cause) => return Ok(Event::NotTraced { node, cause }),
                Ok(TraceLine { connection: Some(it), .. }) => {
                    return Ok(Event::Connection(self.name(node, it)));
                }
                Ok(TraceLine { skipped: Some(skipped), .. }) => return Ok(Event::Skipped { node, skipped }),
                Ok(_) if before.is_some() => return Ok(Event::Resumed { node }),
                _ => {}
            }
        }
    }

    fn name(&mut self, node: String, connection: wire::Connection) -> Connection {
        let wire::Connection { unix_milliseconds, client, frontend, protocol, endpoint, outcome, answered } =
            connection;
        Connection {
            time: format!("{:.3}", Timestamp::from_millisecond(unix_milliseconds).unwrap_or_default()),
            client_pod: self.names.client(&node, client.ip()),
            endpoint_pod: endpoint.and_then(|it| self.names.backend(&self.service, it.ip())?.pod),
            node,
            client,
            frontend,
            protocol,
            endpoint,
            outcome,
            answered,
        }
    }
}

impl Event {
    /// Writes it for a person.
    pub fn write(&self, page: &mut Page) {
        let (style, text) = match self {
            Self::Connection(connection) => connection.line(),
            Self::Started { service, tracing, asked, running } => {
                let sample =
                    if asked < running { ", which is a sample; see --node and --max-nodes" } else { "" };
                let nodes = counted(*running, "node");
                (Style::Strong, format!("Tracing {service} on {tracing} of {nodes}{sample}. Times are UTC."))
            }
            Self::Skipped { node, skipped: Skipped { good, failed, may_be_more } } => {
                let over_rate = (good.saturating_add(*failed) > 0).then(|| {
                    format!(
                        "{} over --rate, of which {failed} failed",
                        counted(good.saturating_add(*failed) as usize, "connection")
                    )
                });
                let lost = may_be_more
                    .then(|| "an unknown number that came too fast for the kernel to note".to_owned());
                (
                    Style::Faint,
                    format!(
                        "{node} skipped {}",
                        Vec::from_iter(over_rate.into_iter().chain(lost)).join(", and ")
                    ),
                )
            }
            Self::NotTraced { node, cause } => (Style::Warning, format!("{node} is not traced: {cause}")),
            Self::Resumed { node } => (Style::Plain, format!("{node} is traced again")),
        };
        page.row(style, &text);
    }
}

impl Connection {
    fn line(&self) -> (Style, String) {
        let named = |address: SocketAddr, pod: &Option<String>| {
            pod.as_ref().map_or(address.to_string(), |pod| format!("{pod} ({address})"))
        };
        let result = match (self.outcome, self.answered) {
            (Outcome::Forwarded, None) => "forwarded, answer unknown",
            (Outcome::Forwarded, _) => "answered",
            (Outcome::NoEndpoints, _) => "REJECTED: no endpoints",
            (Outcome::NoLocalEndpoints, _) => "DROPPED: no local endpoints",
            (Outcome::SourceNotAllowed, _) => "DROPPED: source not allowed",
            (Outcome::EndpointRefused, _) => "REFUSED by the endpoint",
            (Outcome::EndpointUnanswered, _) => "NO ANSWER",
        };
        let Self { node, frontend, protocol, .. } = self;
        let (time, client) =
            (self.time.get(11..19).unwrap_or_default(), named(self.client, &self.client_pod));
        let endpoint =
            self.endpoint.map(|it| format!(" > {}", named(it, &self.endpoint_pod))).unwrap_or_default();
        let style = if self.outcome == Outcome::Forwarded { Style::Plain } else { Style::Bad };
        (style, format!("{time} {node} {client} > {frontend}/{protocol}{endpoint} {result}"))
    }
}
