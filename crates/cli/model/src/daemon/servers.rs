//! The API servers that a daemon is configured with.

use kubeconfig::ServerUrl;

use super::{Daemon, Fetch, Program, Unresolved, has_variable};
use crate::control_plane::authority;

/// Gives the server's host to a daemon without a kubeconfig. The kubelet sets it to the `kubernetes` ClusterIP.
pub const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
/// Gives the server's port. The kubelet sets it to 443.
pub const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";

/// Where a server's address is configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerOrigin {
    /// In the flag of this name.
    Flag(&'static str),
    /// In the kubeconfig.
    Kubeconfig,
    /// In [`HOST_VARIABLE`] and [`PORT_VARIABLE`].
    Environment,
}

/// One configured API server.
#[derive(Clone, Debug)]
pub struct Server {
    /// Its URL.
    pub url: ServerUrl,
    /// The address as it is written.
    pub written: String,
    /// Where it is written.
    pub origin: ServerOrigin,
}

/// A daemon's API servers. If both fields are empty, it uses the address that the kubelet gives every pod.
#[derive(Clone, Debug, Default)]
pub struct Servers {
    /// Those that could be read, in the order of their precedence.
    pub known: Vec<Server>,
    /// Why there may be others.
    pub unresolved: Option<Unresolved>,
}

impl Servers {
    /// `in_kubeconfig` is the server of the daemon's kubeconfig, if it has one that names a cluster.
    pub(super) fn of(
        daemon: &Daemon,
        in_kubeconfig: Result<Option<String>, Unresolved>,
        fetch: Fetch<'_>,
    ) -> Self {
        let mut servers = Self::default();
        match (daemon.flag("master").filter(|_| daemon.program.is_proxy()), in_kubeconfig) {
            (Some(url), _) => servers.add(url, ServerOrigin::Flag("master")),
            (_, Ok(Some(url))) => servers.add(&url, ServerOrigin::Kubeconfig),
            (_, Err(cause)) => servers.unresolved = Some(cause),
            (_, Ok(None)) => match daemon.server_in_environment(fetch) {
                Ok(address) => address.iter().for_each(|it| servers.add(it, ServerOrigin::Environment)),
                // With --api-server, what envFrom may hold does not matter.
                Err(_) if daemon.variable(HOST_VARIABLE).is_none() && daemon.flag("api-server").is_some() => {
                }
                Err(cause) => servers.unresolved = Some(cause),
            },
        }
        // kube2iam ignores --api-server unless it also has a token.
        if daemon.program.is_nodegate()
            || daemon.program == Program::Kube2iam && daemon.flag("api-token").is_some()
        {
            let listed =
                daemon.flags("api-server").flat_map(|list| list.split(',')).filter(|url| !url.is_empty());
            listed.for_each(|url| servers.add(url, ServerOrigin::Flag("api-server")));
        }
        servers
    }

    fn add(&mut self, written: &str, origin: ServerOrigin) {
        match ServerUrl::parse(written, true) {
            _ if has_variable(written) => {
                self.unresolved = Some(Unresolved::only_in_pod("its server's address"))
            }
            Ok(url) => self.known.push(Server { url, written: written.to_owned(), origin }),
            Err(error) => self.unresolved = Some(Unresolved::Invalid(error.to_string())),
        }
    }
}

impl Daemon {
    /// `HOST:PORT` from [`HOST_VARIABLE`] and [`PORT_VARIABLE`], if the container sets the first.
    pub fn server_in_environment(&self, fetch: Fetch<'_>) -> Result<Option<String>, Unresolved> {
        let Some(host) = self.read_variable(HOST_VARIABLE, fetch)? else { return Ok(None) };
        Ok(Some(authority(&host, self.read_variable(PORT_VARIABLE, fetch)?.as_deref().unwrap_or("443"))))
    }
}
