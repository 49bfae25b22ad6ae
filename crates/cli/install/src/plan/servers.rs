//! Chooses the API servers that a daemon starts from.

use kubeconfig::ServerUrl;
use manifests::{Settings, Style};
use model::Component;
use model::control_plane::is_service_name;
use model::daemon::{Fetch, Resolved};
use terminal::short_list;

use super::state::Plan;
use crate::error::{Error, Result};
use crate::snapshot::Snapshot;

/// The daemon discovers any others by itself.
const MAX_SERVERS: usize = 5;

impl Plan {
    pub(super) fn carry_servers(&self, current: &Resolved, fetch: Fetch<'_>) -> Result<Vec<String>> {
        let mut servers: Vec<_> = current.servers.known.iter().map(|server| server.url.to_string()).collect();
        servers.dedup();
        let Some(cause) = current.servers.unresolved.as_ref().filter(|_| servers.is_empty()) else {
            return Ok(servers);
        };
        // The file that cannot be read may name no server, in which case the environment does.
        match current.daemon.server_in_environment(fetch) {
            Ok(Some(address)) if !model::daemon::has_variable(&address) => {
                Ok(vec![format!("https://{address}")])
            }
            // The servers' own addresses would bypass a load balancer, and may not outlast a change of the servers.
            _ if self.component == Component::Proxy => Err(Error::stopped(format_args!(
                "the API server of {} is unknown, because {cause}; pass it as --api-server",
                current.daemon.workload.reference
            ))),
            _ => Ok(servers),
        }
    }

    /// Completes the servers in `settings`, which are those of `--api-server`, those carried over, or none.
    pub(super) fn choose_servers(
        &mut self,
        snapshot: &Snapshot,
        settings: &mut Settings,
        are_given: bool,
        are_nodegates: bool,
    ) -> Result<()> {
        let address = |text: &String| ServerUrl::parse(text, true).ok()?.address();
        let (cluster_ips, trusts_names) = (snapshot.cluster_ips.clone()?, settings.not_cluster_ip);
        let is_service = |text: &String| match address(text) {
            Some(address) => cluster_ips.contains(&address.ip()),
            None => !trusts_names && ServerUrl::parse(text, true).is_ok_and(|it| is_service_name(&it)),
        };
        let needs_one = self.component == Component::Proxy || settings.style == Style::ConfigMap;
        // `manifests` guesses which address is the ClusterIP. Here it is known.
        settings.not_cluster_ip = true;
        let servers = &mut settings.api_servers;
        if let Some(url) = servers.iter().find(|url| are_given && needs_one && is_service(url)) {
            return Err(Error::stopped(format_args!(
                "--api-server {url} is the kubernetes Service, which works only once a proxy runs; leave it out, and \
                 the servers' own addresses are used"
            )));
        }
        servers.retain(|url| are_given || !is_service(url) && !url.starts_with("http://"));
        let is_settled = are_given || are_nodegates && !servers.is_empty();
        let mut others = if needs_one && !is_settled { snapshot.api_servers.clone()? } else { Vec::new() };
        // Any address that is not a server's own is a load balancer or a relay, which the operator chose.
        if !others.is_empty() && servers.iter().all(|url| address(url).is_some_and(|it| others.contains(&it)))
        {
            others.retain(|other| servers.iter().all(|url| address(url) != Some(*other)));
            others.sort();
            servers.extend(others.iter().map(|other| format!("https://{other}")));
            servers.truncate(MAX_SERVERS);
        }
        if !servers.is_empty() {
            self.notes.push(format!("API servers: {}.", short_list(servers)));
        }
        Ok(())
    }
}
