//! A worker node whose proxy is pointed at one API server, directly or through haproxy.

use std::fs;

use testbed::{ApiServer, eventually};

use super::haproxy::{self, Haproxy};
use crate::contender::Contender;
use crate::proxy_node::ProxyNode;

const KUBECONFIG: &str = "kubeconfig.conf";

pub struct Worker<'a> {
    pub proxy_node: ProxyNode,
    servers: &'a [ApiServer],
    /// The kubeconfig as kubeadm wrote it, which names the first server.
    kubeconfig: String,
    configured: usize,
    haproxy: Option<Haproxy>,
}

impl<'a> Worker<'a> {
    pub fn new(mut proxy_node: ProxyNode, servers: &'a [ApiServer]) -> Self {
        let kubeconfig = proxy_node.proxy.config_map().read(KUBECONFIG);
        Self { proxy_node, servers, kubeconfig, configured: 0, haproxy: None }
    }

    pub fn contender(&self) -> Contender {
        self.proxy_node.contender
    }

    /// Starts the proxy, configured for the server numbered `server`.
    pub fn start(&mut self, server: usize) {
        self.configured = server;
        let mut address = self.servers[server].url();
        if self.contender() == Contender::Haproxy {
            self.haproxy = Some(Haproxy::start(&self.proxy_node.node, self.servers, server));
            // kubeadm's certificates do not name loopback.
            address = format!("{}\n    tls-server-name: kubernetes", haproxy::URL);
        }
        let kubeconfig = self.kubeconfig.replace(&self.servers[0].url(), &address);
        self.proxy_node.proxy.config_map().write(KUBECONFIG, &kubeconfig);
        self.proxy_node.proxy.start();
    }

    pub fn clear(&mut self) {
        self.proxy_node.clear();
        self.haproxy = None;
    }

    /// Waits until the proxy has synced and, if it is nodegate, has saved all the servers in its state file.
    pub fn wait_until_settled(&mut self) {
        self.proxy_node.proxy.wait_until_synced();
        if self.contender() == Contender::Nodegate {
            let file = self.proxy_node.node.var_lib().join("nodegate/api-servers.json");
            eventually("nodegate knows every server", || {
                let saved = fs::read_to_string(&file).unwrap_or_default();
                let is_complete = self.servers.iter().all(|it| saved.contains(&it.address().to_string()));
                is_complete.then_some(()).ok_or(saved)
            });
        }
    }

    /// The number of the server that the proxy is really using.
    pub fn server_in_use(&self) -> Option<usize> {
        if self.contender() == Contender::Nodegate {
            let url = self.proxy_node.proxy.metrics().api_server()?;
            return self.servers.iter().position(|server| url.contains(&server.address().to_string()));
        }
        self.haproxy.as_ref().map_or(Some(self.configured), Haproxy::server_in_use)
    }
}
