//! Reads the cluster and works out what a command would do. Nothing here changes anything.

mod arguments;
mod back;
mod carry;
mod difference;
mod forward;
mod mode;
mod owners;
mod predecessor;
mod rights;
mod roles;
mod servers;

use manifests::Component;
use ops::Api;
use ops::terminal::{Style, counted, short_list};
use serde_json::{Value, json};

pub use back::uninstall;
pub use forward::install;
pub use rights::check_rights;

use crate::daemon_set::Revisions;
use crate::gate::{self, Place, Side};
use crate::nodes::{self, Node};
use crate::options::Pace;
use crate::record::{Goal, Record, Store};
use crate::{Error, Result, console, objects};
use difference::Difference;
use roles::Grant;

const COMPONENTS: [Component; 2] = [Component::Proxy, Component::Iam];

/// On which nodes a `FORWARD` chain that drops stops the run. Outside nftables mode the proxy has accept rules there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ForwardCheck {
    Nowhere,
    /// Those that are new to the proxy.
    OnTakeover,
    /// The proxy is changing to nftables mode, in which it no longer writes those rules.
    Everywhere,
}

/// What is to become of one daemon.
pub struct Plan {
    pub component: Component,
    pub store: Store,
    /// The record as it was found.
    pub found: Option<Record>,
    /// The record to start with.
    pub record: Record,
    pub goal: Goal,
    pub nodes: Vec<Node>,
    pub forward_check: ForwardCheck,
    pub keeps_rules: bool,
    pub grants: Vec<Grant>,
    /// Why it must not be carried out, although it is worth showing.
    pub obstacle: Option<Error>,
    headline: String,
    notes: Vec<String>,
    warnings: Vec<String>,
    differences: Vec<Difference>,
    visit_count: usize,
}

impl Plan {
    fn new(api: &Api, component: Component) -> Result<Self> {
        let (store, found) = Store::load(api, component)?;
        Ok(Self {
            component,
            store,
            record: found.clone().unwrap_or_default(),
            found,
            goal: Goal::Predecessor,
            nodes: Vec::new(),
            forward_check: ForwardCheck::Nowhere,
            keeps_rules: false,
            grants: Vec::new(),
            obstacle: None,
            headline: String::new(),
            notes: Vec::new(),
            warnings: Vec::new(),
            differences: Vec::new(),
            visit_count: 0,
        })
    }

    pub fn has_work(&self) -> bool {
        let is_unfinished = |record: &Record| {
            record.fallback.is_some()
                || record.stage != self.record.stage
                || record.incumbent.is_none() && self.nodes.iter().any(|node| node.label.is_some())
        };
        self.goal == Goal::Predecessor
            || self.visit_count > 0
            || !self.differences.is_empty()
            || self.found.as_ref().is_none_or(is_unfinished)
    }

    /// Starts a handover, unless one is open. Each node keeps the side that serves it until its turn.
    fn open_handover(&mut self) {
        if self.record.incumbent.is_some() {
            return;
        }
        let is_ours_everywhere = self.nodes.iter().any(Node::is_served_by_us)
            && self.nodes.iter().all(|node| node.our_pod.is_some() || !node.has_predecessors_pod);
        self.record.incumbent = Some(if is_ours_everywhere { Side::Nodegate } else { Side::Predecessor });
        for node in &mut self.nodes {
            // Where both run, the gate stops one, whose rules then need clearing.
            node.label = match (node.our_pod.is_some(), node.has_predecessors_pod) {
                (true, true) if is_ours_everywhere || node.is_served_by_us() => {
                    Some(Place::Moving(Side::Nodegate))
                }
                (true, true) => Some(Place::Moving(Side::Predecessor)),
                (true, false) if !is_ours_everywhere => Some(Place::Settled(Side::Nodegate)),
                _ => None,
            };
        }
    }

    /// Notes what to go back to, unless an unfinished run has already.
    fn note_fallback(&mut self, api: &Api) -> Result<()> {
        if self.record.fallback.is_some() {
            self.notes
                .push("An earlier run did not finish. This one carries on from where that stopped.".into());
            return Ok(());
        }
        let was_open = self.found.as_ref().is_some_and(|found| found.incumbent.is_some());
        let ours = nodes::our_daemon_set(self.component, &self.record.namespace);
        let live = api.get(&objects::path(&ours))?;
        let was_shared = !was_open && self.record.incumbent == Some(Side::Predecessor);
        let live = live.filter(|_| !was_shared || self.nodes.iter().any(Node::is_served_by_us));
        let Some(mut daemon_set) = live.map(objects::authored) else {
            self.record.fallback = Some(Goal::Predecessor);
            return Ok(());
        };
        gate::open(&mut daemon_set, self.component);
        let mut snapshot = Vec::new();
        for reference in self.record.created.iter().filter(|it| it["kind"] != "DaemonSet") {
            snapshot.extend(api.get(&objects::path(reference))?.map(objects::authored));
        }
        snapshot.push(daemon_set);
        let stage = self.found.as_ref().and_then(|found| found.stage.clone());
        // Going back to a stage keeps the predecessor, for the nodes that our DaemonSet did not cover.
        let stage = stage.or_else(|| {
            (was_shared && self.predecessor().is_some()).then(|| stage_of(Vec::new(), Vec::new()))
        });
        self.record.fallback = Some(Goal::Nodegate { objects: snapshot, stage });
        Ok(())
    }

    /// Says which nodes change, and in what order. `revisions` are ours, unless all our pods are to be replaced.
    fn note_visits(&mut self, pace: &Pace, revisions: Option<&Revisions>) -> Result<()> {
        let mut named = pace.canary.iter().chain(&pace.skipped_nodes);
        if let Some(stranger) = named.find(|name| self.nodes.iter().all(|node| node.name() != *name)) {
            return Err(Error::Stopped(format!(
                "there is no Linux node {stranger:?}; see `kubectl get nodes`"
            )));
        }
        let pending = self.nodes.iter().filter(|node| node.needs_visit(&self.goal, &self.record, revisions));
        let (visits, left_out): (Vec<_>, Vec<_>) = pending.partition(|node| pace.visits(node));
        self.visit_count = visits.len();
        if let Some(first) = visits.iter().min_by_key(|node| pace.rank(node)) {
            let rest = match visits.len() - 1 {
                0 => String::new(),
                count => format!(", then {count} more, {} at a time", pace.width(self.nodes.len())),
            };
            self.notes.push(format!("Nodes: {} first{rest}.", first.name()));
        }
        if !left_out.is_empty() {
            self.warnings.push(format!(
                "{} will be neither checked nor waited for, being unreachable or skipped: {}",
                counted(left_out.len(), "node"),
                short_list(left_out.iter().map(|node| node.name()))
            ));
        }
        Ok(())
    }

    pub fn show(&self, with_diff: bool) {
        console::write(|page| {
            page.blank();
            page.styled(0, Style::Strong, format_args!("{}: {}", self.component.name(), self.headline));
            if !self.has_work() {
                return page.line(2, "It is all in place.");
            }
            self.differences.iter().for_each(|difference| difference.summarise(page));
            self.notes.iter().for_each(|note| page.line(2, note));
            self.warnings.iter().for_each(|warning| page.labelled(2, Style::Warning, "warning:", warning));
            self.differences.iter().filter(|_| with_diff).for_each(|difference| difference.detail(page));
        });
    }

    /// The predecessor's DaemonSet, from the backup.
    pub fn predecessor(&self) -> Option<&Value> {
        self.record.replaced.as_ref().map(|backup| &backup.daemon_set)
    }
}

/// The nodes with these labels whose taints are tolerated. With no toleration, all are.
fn stage_of(labels: Vec<(String, String)>, mut tolerations: Vec<Value>) -> Value {
    if tolerations.is_empty() {
        tolerations.push(json!({"operator": "Exists"}));
    }
    json!({"nodeSelector": Value::from_iter(labels), "tolerations": tolerations, "hostNetwork": true})
}
