//! Keeps the agent unready while any pod could reach the real metadata service, or could not reach the agent.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use netfilter::redirect::Redirection;
use tokio::sync::watch;

use super::cilium::{Cilium, Path};
use super::kernel;
use super::rules::CILIUM_POD_PREFIX;
use crate::Error;
use crate::agent::Agent;
use crate::callers::{SandboxMatch, Store};
use crate::health::Condition;
use crate::pod::Pod;
use crate::sandbox::{DumpCache, Sandbox, Sandboxes};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The check also runs when no pod changes, because links and other programs' rules can change at any time.
const MAX_INTERVAL: Duration = Duration::from_secs(10);
/// The most pods that the readiness message names.
const MAX_NAMED_PODS: usize = 5;
const OR_TRUST: &str = "or accept that with --trusted-namespace";

/// What is wrong with a pod, if anything, as the predicate of a sentence about it.
type Finding = Result<Option<String>, netfilter::Error>;

/// Keeps the condition `Coverage` up to date, for ever.
pub async fn watch_coverage(agent: Arc<Agent>, mut sandboxes: Sandboxes) {
    let (mut changes, mut foreign) = (agent.callers.changes(), ForeignRedirects::default());
    let cilium = OnceLock::new();
    agent.callers.synced().await;
    loop {
        foreign.is_listed_in_this_pass = false;
        let problem = Pass {
            agent: &agent,
            sandboxes: &mut sandboxes,
            foreign: &mut foreign,
            cilium: &cilium,
            local_addresses: client::local_addresses(),
            dumps: DumpCache::default(),
        }
        .check_all(&changes.borrow_and_update());
        let pause = if problem.is_some() { Duration::ZERO } else { MAX_INTERVAL };
        agent.readiness.report(Condition::Coverage, problem);
        tokio::time::sleep(MIN_INTERVAL).await;
        drop(tokio::time::timeout(pause, changes.changed()).await);
    }
}

/// Other programs' redirect rules, which matter only without `--iptables`.
#[derive(Default)]
struct ForeignRedirects {
    rules: Vec<Redirection>,
    listed_at: Option<Instant>,
    is_listed_in_this_pass: bool,
    /// Whether any such rule was ever found.
    were_found: bool,
}

impl ForeignRedirects {
    /// Whether another program redirects the pods behind `interface`. Listing the rules can be slow, so it is repeated
    /// only when they miss a pod or are old, and at most once in a pass.
    fn check(&mut self, agent: &Agent, interface: &str) -> Result<bool, netfilter::Error> {
        let is_recent = self.listed_at.is_some_and(|time| time.elapsed() < MAX_INTERVAL);
        let is_stale = !is_recent || !self.cover(agent, interface);
        if is_stale && !std::mem::replace(&mut self.is_listed_in_this_pass, true) {
            self.rules = agent.reconciler.foreign_redirections()?;
            self.listed_at = Some(Instant::now());
            self.were_found |= !self.rules.is_empty();
        }
        Ok(self.cover(agent, interface))
    }

    fn cover(&self, agent: &Agent, interface: &str) -> bool {
        // A redirected request proves a redirect that the agent cannot parse, unless a known rule could explain it.
        let is_proven = agent.has_seen_redirect.load(Ordering::Relaxed) && !self.were_found;
        is_proven || self.rules.iter().any(|rule| rule.covers(interface))
    }
}

/// One pass over the node's pods.
struct Pass<'a> {
    agent: &'a Agent,
    sandboxes: &'a mut Sandboxes,
    foreign: &'a mut ForeignRedirects,
    /// The watch of Cilium's ConfigMap, which starts when the first Cilium pod is found.
    cilium: &'a OnceLock<watch::Receiver<Cilium>>,
    local_addresses: Vec<IpAddr>,
    dumps: DumpCache,
}

impl Pass<'_> {
    /// Returns the readiness message if any pod has a problem.
    fn check_all(&mut self, store: &Store) -> Option<String> {
        let (trusted, mut problems) = (&self.agent.settings.callers.trusted_namespaces, BTreeSet::new());
        for pod in store.pods().filter(|pod| !pod.addresses.is_empty() && !trusted.contains(&pod.namespace)) {
            let unchecked = |error| Some(format!("cannot be checked: {}", Error::Kernel(error)));
            problems.extend(
                self.check_pod(store, pod).unwrap_or_else(unchecked).map(|it| format!("pod {pod} {it}")),
            );
        }
        let unnamed = problems.len().saturating_sub(MAX_NAMED_PODS);
        let rest = (unnamed > 0).then(|| format!("{unnamed} more"));
        let parts = Vec::from_iter(problems.into_iter().take(MAX_NAMED_PODS).chain(rest));
        (!parts.is_empty()).then(|| parts.join(". And "))
    }

    fn check_pod(&mut self, store: &Store, pod: &Pod) -> Finding {
        if let Some(problem) = self.check_host_ip(pod).filter(|_| self.agent.settings.redirect.installs_dnat)
        {
            return Ok(Some(problem));
        }
        let matches = pod.addresses.iter().map(|address| (*address, store.bindings.sandbox(pod, *address)));
        for (address, found) in matches.clone() {
            if let Some(SandboxMatch::Own(sandbox)) = found
                && self.sandboxes.still_has(sandbox, address)?
            {
                return self.check_sandbox(sandbox, address);
            }
        }
        // The pod has no live sandbox. A status from before the last boot may only seem to be running.
        let runs = pod.is_running && pod.started_at > Some(kernel::boot_time());
        for (address, found) in matches.filter(|_| !pod.is_terminating) {
            let runs_alone = runs && store.pods_at(address).len() == 1;
            let problem = match found {
                None => "has a sandbox that cannot be looked for; the log says why".to_owned(),
                Some(SandboxMatch::Nothing) if self.sandboxes.is_on_node_network(address)? => format!(
                    "is on the node's own network, as with macvlan, and so can reach the node's role; move it, {OR_TRUST}"
                ),
                Some(SandboxMatch::Nothing) if runs => format!(
                    "has no sandbox that shows its address {address}, so it is refused and may be unguarded; move it, {OR_TRUST}"
                ),
                Some(SandboxMatch::Newer) if runs_alone => format!(
                    "is refused, since the sandbox at {address} is newer than its status; if that lasts, the node's \
                     clock was set, so restart the pod"
                ),
                // A sandbox that is gone and not replaced is no problem here: the kubelet will create a new one.
                Some(SandboxMatch::Own(_)) if runs_alone && self.has_sandbox_at(address)? => format!(
                    "is refused, since {address} has passed to another sandbox; if that lasts, restart the pod"
                ),
                _ => continue,
            };
            return Ok(Some(problem));
        }
        Ok(None)
    }

    fn has_sandbox_at(&mut self, address: IpAddr) -> Result<bool, netfilter::Error> {
        Ok(!self.sandboxes.candidates(address, &mut self.dumps)?.is_empty())
    }

    /// Checks that `--host-ip` has an address of this node in at least one of the pod's IP families.
    fn check_host_ip(&self, pod: &Pod) -> Option<String> {
        let is_of_pod = |host: &&IpAddr| pod.addresses.iter().any(|it| it.is_ipv4() == host.is_ipv4());
        let hosts = Vec::from_iter(self.agent.settings.redirect.host_ips.iter().filter(is_of_pod));
        match hosts.first() {
            None => Some("is of another IP family; add an address of that to --host-ip".to_owned()),
            Some(_) if hosts.iter().any(|host| self.local_addresses.contains(host)) => None,
            Some(host) => Some(format!("is sent to {host}, which is not this node's; correct --host-ip")),
        }
    }

    fn check_sandbox(&mut self, sandbox: &Sandbox, address: IpAddr) -> Finding {
        let (agent, redirect, name) = (self.agent, &self.agent.settings.redirect, &sandbox.interface);
        if let Some(bypass) = self.sandboxes.bypass(sandbox, &mut self.dumps)? {
            return Ok(Some(format!("{bypass}, and so can reach the node's role; move it, {OR_TRUST}")));
        }
        if !redirect.interfaces.covers(name) {
            return Ok(Some(format!("is behind the interface {name}; add that to --host-interface")));
        }
        if name.starts_with(CILIUM_POD_PREFIX) {
            let cilium = self.cilium.get_or_init(|| Cilium::watch(agent.client.clone()));
            match cilium.borrow().path(redirect.installs_dnat) {
                Path::Unguarded(cause) => return Ok(Some(format!("is behind Cilium, and {cause}"))),
                Path::LocalRedirect => return Ok(None),
                Path::Netfilter => {}
            }
        }
        if !redirect.installs_dnat && !self.foreign.check(agent, name)? {
            let fix = "pass --iptables and --host-ip";
            return Ok(Some(format!("is behind the interface {name}, which nothing redirects; {fix}")));
        }
        Ok(agent.reconciler.confirm_pin(address, sandbox).err().map(|it| format!("is refused, since {it}")))
    }
}
