//! Credentials servers for a test, and a client that asks them whatever it likes, as a broken-into worker could.

use std::path::Path;

use iam::simulation::{PodRef, SimulatedAgent};
use serde_json::Value;
use testbed::iam::{Agent, BASE_ARN, ServerSetUp};
use testbed::{Host, Node, scratch_file};

use crate::fixture::{BINARY, Fixture, WAIT};

pub struct Servers {
    pub set_up: ServerSetUp<'static>,
    pub nodes: Vec<Node>,
    pub daemons: Vec<Agent>,
}

impl Servers {
    /// Prepares servers on nodes of their own. The fixture's agent will use them, and STS refuses its node.
    pub fn new(fixture: &mut Fixture, count: usize) -> Self {
        let name = fixture.node.name();
        let set_up =
            ServerSetUp::apply(fixture.cluster, fixture.aws, Path::new(BINARY), &format!("{name}-system"));
        let nodes =
            Vec::from_iter((0..count).map(|it| fixture.cluster.add_node(&format!("{name}-server-{it}"))));
        let daemons = nodes.iter().map(|node| set_up.server(node)).collect();
        fixture.aws.revoke_assume_role(&fixture.node);
        fixture.agent = set_up.agent(&fixture.node);
        fixture.agent.set(WAIT, "12s").set("rate-limit", 0);
        Self { set_up, nodes, daemons }
    }

    pub fn set(&mut self, flag: &str, value: &str) -> &mut Self {
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.set(flag, value));
        self
    }

    pub fn start(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| _ = daemon.start());
    }

    /// A client with an empty cache. It needs a tokio runtime.
    pub fn client(&self, node: &str, token: &str) -> SimulatedAgent {
        SimulatedAgent::new(node, scratch_file(token), &self.set_up.directory())
    }

    /// Asks from `caller` with `token` for the role of a stored Pod. The error is the server's explanation.
    pub fn ask(&self, caller: &Host, token: &str, pod: &Value, role: &str) -> Result<(), String> {
        let (client, arn) = (self.client(caller.name(), token), format!("{BASE_ARN}{role}"));
        caller.run(|| runtime().block_on(client.ask_server(&reference(pod), &arn)))
    }
}

pub fn reference(pod: &Value) -> PodRef {
    serde_json::from_value(pod["metadata"].clone()).expect("the Pod is a stored one")
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start a runtime")
}
