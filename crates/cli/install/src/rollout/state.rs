//! What the steps of one component's rollout share.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use model::{Api, Source, Workload};
use parking_lot::Mutex;

use crate::daemon_set::{self, DaemonSet};
use crate::error::{Error, Result};
use crate::nodes::{self, Node};
use crate::options::RolloutOptions;
use crate::plan::Plan;

pub struct Rollout<'a> {
    pub api: &'a Api,
    pub options: &'a RolloutOptions,
    pub plan: Plan,
    /// The nodes that this run has checked.
    pub checked: Mutex<BTreeSet<String>>,
    /// The Service of each externalIP and load balancer's address, read when a message first needs it.
    pub external_addresses: OnceLock<BTreeMap<IpAddr, String>>,
    /// During a rollback, a failure on one node does not stop the others.
    pub is_rolling_back: bool,
    /// When the run began, or the one that it resumes, in Unix milliseconds.
    pub started_at: i64,
    /// The nodes that keep nodegate's rules although it leaves them.
    pub uncleaned: Mutex<BTreeSet<String>>,
    /// Set once a node has failed, so that no other is started or waited for.
    is_cancelled: AtomicBool,
}

impl<'a> Rollout<'a> {
    pub fn new(api: &'a Api, options: &'a RolloutOptions, plan: Plan, started_at: i64) -> Self {
        Self {
            api,
            options,
            is_rolling_back: plan.is_abandoning,
            plan,
            checked: Mutex::default(),
            external_addresses: OnceLock::new(),
            started_at,
            uncleaned: Mutex::default(),
            is_cancelled: false.into(),
        }
    }

    pub fn source(&self) -> Source {
        Source::Cluster(self.api.clone())
    }

    /// nodegate's DaemonSet, by name and selector.
    pub fn nodegate(&self) -> Workload {
        daemon_set::nodegate(self.plan.component, &self.plan.record.namespace)
    }

    /// The nodes as they are now.
    pub fn list_nodes(&self) -> Result<Vec<Node>> {
        let plan = &self.plan;
        nodes::list(
            &self.source(),
            plan.component,
            &plan.record.namespace,
            plan.predecessor().map(DaemonSet::workload),
        )
    }

    /// Works on up to `parallelism` nodes at once, until one fails.
    pub fn for_each<T: Sync>(
        &self,
        nodes: &[T],
        parallelism: usize,
        work: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let first_error = Mutex::new(None);
        model::parallel_up_to(parallelism, nodes, |node| {
            if !self.is_cancelled.load(Ordering::Relaxed)
                && let Err(error) = work(node)
            {
                first_error.lock().get_or_insert(error);
                self.is_cancelled.store(true, Ordering::Relaxed);
            }
        });
        self.is_cancelled.store(false, Ordering::Relaxed);
        first_error.into_inner().map_or(Ok(()), Err)
    }

    /// Fails once another node has failed, or another run has taken over.
    pub fn check_not_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Ordering::Relaxed) {
            return Err(Error::stopped("another node has failed"));
        }
        self.plan.store.check_not_superseded(self.api)
    }
}
