//! A station, and the way by which its proxy reaches the API servers.

use std::fs;

use testbed::{ApiServer, eventually};

use super::haproxy::{self, Haproxy};
use crate::contender::Contender;
use crate::station::Station;

const KUBECONFIG: &str = "kubeconfig.conf";

pub struct Worker<'a> {
    pub station: Station,
    servers: &'a [ApiServer],
    /// As kubeadm wrote it, naming the first server.
    kubeconfig: String,
    configured: usize,
    haproxy: Option<Haproxy>,
}

impl<'a> Worker<'a> {
    pub fn new(mut station: Station, servers: &'a [ApiServer]) -> Self {
        let kubeconfig = station.proxy.config_map().read(KUBECONFIG);
        Self { station, servers, kubeconfig, configured: 0, haproxy: None }
    }

    pub fn contender(&self) -> Contender {
        self.station.contender
    }

    /// Starts the proxy, configured for the server numbered `server`.
    pub fn start(&mut self, server: usize) {
        self.configured = server;
        let mut address = self.servers[server].url();
        if self.contender() == Contender::Haproxy {
            self.haproxy = Some(Haproxy::start(&self.station.node, self.servers, server));
            // kubeadm's certificates do not name loopback.
            address = format!("{}\n    tls-server-name: kubernetes", haproxy::URL);
        }
        let kubeconfig = self.kubeconfig.replace(&self.servers[0].url(), &address);
        self.station.proxy.config_map().write(KUBECONFIG, &kubeconfig);
        self.station.proxy.start();
    }

    pub fn clear(&mut self) {
        self.station.clear();
        self.haproxy = None;
    }

    /// Waits until it has synced and, if it is nodegate, has saved the list of all the servers.
    pub fn wait_until_settled(&mut self) {
        self.station.proxy.wait_until_synced();
        if self.contender() == Contender::Nodegate {
            let file = self.station.node.var_lib().join("nodegate/api-servers.json");
            eventually("nodegate knows every server", || {
                let saved = fs::read_to_string(&file).unwrap_or_default();
                let is_complete = self.servers.iter().all(|it| saved.contains(&it.address().to_string()));
                is_complete.then_some(()).ok_or(saved)
            });
        }
    }

    /// The number of the server that it is really using.
    pub fn server_in_use(&self) -> Option<usize> {
        if self.contender() == Contender::Nodegate {
            let url = self.station.proxy.metrics().api_server()?;
            return self.servers.iter().position(|server| url.contains(&server.address().to_string()));
        }
        self.haproxy.as_ref().map_or(Some(self.configured), Haproxy::server_in_use)
    }
}
