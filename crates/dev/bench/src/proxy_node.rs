//! A node that runs one of the measured proxies, with a client pod and a backend pod.

use std::path::Path;

use testbed::{Cluster, Node, Proxy};

use crate::contender::Contender;
use crate::traffic::{Client, add_backend};

pub struct ProxyNode {
    pub contender: Contender,
    pub proxy: Proxy,
    pub node: Node,
    pub client: Client,
}

impl ProxyNode {
    /// Adds the node and its pods to the cluster, without starting the proxy.
    pub fn new(cluster: &Cluster, name: &str, contender: Contender, nodegate: &Path) -> Self {
        let node = cluster.add_node(name);
        add_backend(&node);
        Self {
            contender,
            proxy: contender.prepare(cluster, &node, nodegate),
            client: Client::new(&node),
            node,
        }
    }

    /// Kills the proxy, and flushes the node's rules and conntrack entries.
    pub fn clear(&mut self) {
        if self.proxy.is_running() {
            self.proxy.kill();
        }
        self.contender.flush(&self.node);
        self.node.exec("conntrack", &["--flush"]);
    }
}
