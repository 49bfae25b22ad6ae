//! Withholds readiness while some pod could reach the metadata service, or could not reach the daemon.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use netfilter::redirect::Redirection;

use super::cilium::{Cilium, Path};
use super::rules::CILIUM_POD_PREFIX;
use super::{Keeper, Redirect, boot_time};
use crate::Error;
use crate::callers::{Pod, Sighting, Store};
use crate::health::Condition;
use crate::sandbox::{Listings, Sandbox, Sandboxes};
use crate::web::Agent;

const SPACING: Duration = Duration::from_secs(1);
/// Links and other programs' rules change without a word from the API.
const LONGEST_SPACING: Duration = Duration::from_secs(10);
const MOST_NAMED: usize = 5;
const TRUST: &str = "or accept that with --trusted-namespace";

pub async fn watch_coverage(agent: Arc<Agent>, mut sandboxes: Sandboxes) {
    let (mut changes, mut foreign) = (agent.callers.changes(), ForeignRedirects::default());
    let start_cilium = || Cilium::watch(agent.client.clone());
    let cilium = LazyLock::new(start_cilium);
    agent.callers.synced().await;
    loop {
        let problem = NodeReport {
            redirect: &agent.settings.redirect,
            local_addresses: client::local_addresses(),
            keeper: &agent.keeper,
            sandboxes: &mut sandboxes,
            listings: Listings::default(),
            foreign: &mut foreign,
            may_list_foreign: true,
            cilium_path: &|installs_dnat| cilium.borrow().path(installs_dnat),
            is_redirect_proven: agent.has_seen_redirect.load(Ordering::Relaxed),
        }
        .run(&changes.borrow_and_update(), &agent.settings.callers.trusted_namespaces);
        let pause = if problem.is_some() { Duration::ZERO } else { LONGEST_SPACING };
        agent.health.report(Condition::Coverage, problem);
        tokio::time::sleep(SPACING).await;
        drop(tokio::time::timeout(pause, changes.changed()).await);
    }
}

/// Other programs' redirects. Listing can be slow, so it is repeated only when they miss a pod, or after a while.
#[derive(Default)]
struct ForeignRedirects {
    rules: Vec<Redirection>,
    listed_at: Option<Instant>,
    /// Whether there ever was one. It then explains any request that came, which so proves no other.
    were_found: bool,
}

struct NodeReport<'a> {
    redirect: &'a Redirect,
    local_addresses: Vec<IpAddr>,
    keeper: &'a Keeper,
    sandboxes: &'a mut Sandboxes,
    listings: Listings,
    foreign: &'a mut ForeignRedirects,
    may_list_foreign: bool,
    /// Starts following Cilium's settings when it is first called.
    cilium_path: &'a dyn Fn(bool) -> Path,
    /// Whether a request has come by the metadata address, perhaps through a redirect that we cannot read.
    is_redirect_proven: bool,
}

impl NodeReport<'_> {
    fn run(&mut self, store: &Store, trusted: &[String]) -> Option<String> {
        let mut problems = BTreeSet::new();
        for pod in store.pods().filter(|pod| !pod.addresses.is_empty() && !trusted.contains(&pod.namespace)) {
            let problem = self
                .check(store, pod)
                .unwrap_or_else(|error| Some(format!("cannot be checked: {}", Error::from(error))));
            problems.extend(problem.map(|problem| format!("pod {pod} {problem}")));
        }
        let rest = problems
            .len()
            .checked_sub(MOST_NAMED)
            .filter(|count| *count > 0)
            .map(|count| format!("{count} more"));
        let named = Vec::from_iter(problems.into_iter().take(MOST_NAMED).chain(rest));
        (!named.is_empty()).then(|| named.join(". And "))
    }

    fn check(&mut self, store: &Store, pod: &Pod) -> Result<Option<String>, netfilter::Error> {
        if let Some(problem) = self.check_host_ip(pod).filter(|_| self.redirect.installs_dnat) {
            return Ok(Some(problem));
        }
        let sightings =
            pod.addresses.iter().map(|address| (*address, store.bindings.sighting(pod, *address)));
        for (address, sighting) in sightings.clone() {
            if let Some(Sighting::Own(sandbox)) = sighting
                && self.sandboxes.holds(sandbox, address)?
            {
                return self.check_sandbox(sandbox, address);
            }
        }
        let runs = pod.is_running && pod.started_at > Some(boot_time());
        for (address, sighting) in sightings.filter(|_| !pod.is_terminating) {
            let problem = match sighting {
                None => "has a sandbox that cannot be looked for; the log says why".to_owned(),
                Some(Sighting::Nothing) if self.sandboxes.is_beside_node(address)? => format!(
                    "is on the node's own network, as with macvlan, and so can reach the node's role; move it, {TRUST}"
                ),
                Some(Sighting::Nothing) if runs => format!(
                    "has no sandbox that shows its address {address}, so it is refused and may be unguarded; move it, {TRUST}"
                ),
                Some(Sighting::Newer) if runs && store.holders(address).len() == 1 => format!(
                    "is refused, since the sandbox at {address} is newer than its status; if that lasts, the node's \
                     clock was set, so restart the pod"
                ),
                // One that is merely gone is the kubelet's to replace.
                Some(Sighting::Own(_))
                    if runs
                        && store.holders(address).len() == 1
                        && !self.sandboxes.holders(address, &mut self.listings)?.is_empty() =>
                {
                    format!(
                        "is refused, since {address} has passed to another sandbox; if that lasts, restart the pod"
                    )
                }
                _ => continue,
            };
            return Ok(Some(problem));
        }
        Ok(None)
    }

    /// One IP family that leads to the daemon is enough.
    fn check_host_ip(&self, pod: &Pod) -> Option<String> {
        let is_of_pod = |host: &&IpAddr| pod.addresses.iter().any(|it| it.is_ipv4() == host.is_ipv4());
        let hosts = Vec::from_iter(self.redirect.host_ips.iter().filter(is_of_pod));
        match hosts.first() {
            None => Some("is of another IP family; add an address of that to --host-ip".to_owned()),
            Some(_) if hosts.iter().any(|host| self.local_addresses.contains(host)) => None,
            Some(host) => Some(format!("is sent to {host}, which is not this node's; correct --host-ip")),
        }
    }

    fn check_sandbox(
        &mut self,
        sandbox: &Sandbox,
        address: IpAddr,
    ) -> Result<Option<String>, netfilter::Error> {
        let name = &sandbox.interface;
        if let Some(bypass) = self.sandboxes.bypass(sandbox, &mut self.listings)? {
            return Ok(Some(format!("{bypass}, and so can reach the node's role; move it, {TRUST}")));
        }
        if !self.redirect.interfaces.covers(name) {
            return Ok(Some(format!("is behind the interface {name}; add that to --host-interface")));
        }
        if name.starts_with(CILIUM_POD_PREFIX) {
            match (self.cilium_path)(self.redirect.installs_dnat) {
                Path::Unguarded(cause) => return Ok(Some(format!("is behind Cilium, and {cause}"))),
                Path::LocalRedirect => return Ok(None),
                Path::Netfilter => {}
            }
        }
        if !self.redirect.installs_dnat && !self.is_redirected_by_another(name)? {
            return Ok(Some(format!(
                "is behind the interface {name}, which nothing redirects; pass --iptables and --host-ip"
            )));
        }
        let pin = sandbox.is_bridged.then(|| self.keeper.confirm_pin(address, &sandbox.port));
        Ok(pin.and_then(Result::err).map(|cause| format!("is refused, since {cause}")))
    }

    fn is_redirected_by_another(&mut self, interface: &str) -> Result<bool, netfilter::Error> {
        let covers = |rules: &[Redirection]| rules.iter().any(|rule| rule.covers(interface));
        let is_recent = self.foreign.listed_at.is_some_and(|time| time.elapsed() < LONGEST_SPACING);
        let is_proven = |foreign: &ForeignRedirects| self.is_redirect_proven && !foreign.were_found;
        let is_settled = is_recent && (covers(&self.foreign.rules) || is_proven(self.foreign));
        if !is_settled && std::mem::take(&mut self.may_list_foreign) {
            let rules = self.keeper.foreign_redirections()?;
            let were_found = self.foreign.were_found || !rules.is_empty();
            *self.foreign = ForeignRedirects { rules, listed_at: Some(Instant::now()), were_found };
        }
        Ok(covers(&self.foreign.rules) || is_proven(self.foreign))
    }
}
