//! `nodegate top`: the Services' connections and failures a second.

mod table;
mod text;

use std::collections::BTreeMap;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use explain::Target;
use k8s_openapi::api::core::v1::Namespace;
use model::{Api, Query, Source};

use crate::feed::{self, Message};
use crate::names::Names;
use crate::proxies::{ProxyPod, Sample};
use crate::wire::NodeTraffic;
use table::Scope;
pub use table::Table;

/// How often the nodes have new counts.
const PERIOD: Duration = Duration::from_secs(5);
/// Later tables come this long after the nodes' lines are due, so that none repeats the last.
const SLACK: Duration = Duration::from_millis(700);

/// What to show.
#[derive(clap::Args)]
pub struct Options {
    /// Only this Service, with all its endpoints: NAMESPACE/SERVICE, SERVICE or svc/SERVICE
    service: Option<Target>,
    /// Only this namespace; or that of a Service that is named without one [default: all; for a Service, the context's]
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// All namespaces, which is the default
    #[arg(short = 'A', long = "all-namespaces", conflicts_with_all = ["namespace", "service"])]
    _all_namespaces: bool,
    /// Only the connections that this node handles: those of its pods, and those that arrive there from outside
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// The most nodes to ask
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=500))]
    max_nodes: u16,
}

fn namespace(text: &str) -> Result<String> {
    ensure!(model::is_dns_label(text), "a namespace has only lower-case letters, digits and hyphens");
    Ok(text.to_owned())
}

/// The nodes' counts, as they arrive.
pub struct Top {
    scope: Scope,
    sample: Sample,
    lines: Receiver<Message<NodeTraffic>>,
    names: Names,
    latest: BTreeMap<String, Result<NodeTraffic, String>>,
    next_table: Option<Instant>,
}

impl Top {
    /// Starts following the nodes.
    pub fn start(api: &Api, options: &Options) -> Result<Self> {
        let mut scope =
            Scope { namespace: options.namespace.clone(), service: None, node: options.node.clone() };
        let mut arguments = Vec::new();
        if let Some(target) = &options.service {
            ensure!(
                !matches!(target, Target::Service { port: Some(_), .. }),
                "top counts whole Services; leave the port out"
            );
            let source = Source::Cluster(api.clone());
            let (service, frontends) =
                explain::frontends_of(&source, target, scope.namespace.take().as_deref())?;
            arguments.extend(
                [format!("--service={service}")].into_iter().chain(frontends.iter().map(|it| it.notation())),
            );
            scope.service = Some(service.to_string());
        } else if let Some(namespace) = &scope.namespace {
            let is_absent = matches!(api.first(&Query::<Namespace>::named("", namespace)), Ok(None));
            ensure!(
                !is_absent,
                "there is no namespace {namespace}; use a name that `kubectl get namespaces` shows"
            );
            arguments.push(format!("--namespace={namespace}"));
        }
        let sample = Sample::take(api, options.node.as_deref(), options.max_nodes)?;
        let command = move |pod: &ProxyPod| {
            [&["traffic".to_owned(), "--follow".to_owned(), pod.metrics.to_string()], &arguments[..]].concat()
        };
        let lines = feed::follow(api, &sample.pods, command)?;
        Ok(Self { scope, sample, lines, names: Names::new(api), latest: BTreeMap::new(), next_table: None })
    }

    /// Waits for the next table. The first comes once every node has answered or failed to, and is an error if all failed.
    pub fn next_table(&mut self) -> Result<Table> {
        if let Some(due) = self.next_table {
            while let Ok((node, line)) =
                self.lines.recv_timeout(due.saturating_duration_since(Instant::now()))
            {
                self.latest.insert(node, line);
            }
        } else {
            while self.latest.len() < self.sample.pods.len() {
                let (node, line) = self.lines.recv()?;
                self.latest.insert(node, line);
            }
            if let (Some((node, Err(cause))), true) =
                (self.latest.first_key_value(), self.latest.values().all(Result::is_err))
            {
                bail!("no node gave its counts; on {node}, {cause}");
            }
        }
        let now = Instant::now();
        self.next_table = Some(self.next_table.map_or(now + PERIOD + SLACK, |due| now.max(due + PERIOD)));
        let mut table = Table::new(self.scope.clone(), self.sample.running, &self.latest);
        table.name_endpoints(&mut self.names);
        Ok(table)
    }
}
