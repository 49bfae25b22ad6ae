//! One contender on a node of its own, with a client and a backend.

use std::path::Path;

use testbed::{Cluster, Node, Proxy};

use crate::contender::Contender;
use crate::traffic::{Client, add_backend};

pub struct Station {
    pub contender: Contender,
    pub proxy: Proxy,
    pub node: Node,
    pub client: Client,
}

impl Station {
    /// The proxy is not started yet.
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

    /// Ends the proxy, and leaves the kernel with no rule and no flow.
    pub fn clear(&mut self) {
        if self.proxy.is_running() {
            self.proxy.kill();
        }
        self.contender.flush(&self.node);
        self.node.exec("conntrack", &["--flush"]);
    }
}
