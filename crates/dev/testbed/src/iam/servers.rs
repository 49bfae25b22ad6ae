//! Credentials servers, with the objects that `nodegate manifests` prints for them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Agent, Aws, add_namespace, pod_object};
use crate::{Api, Cluster, Node, Object, scratch_file};

const AGENT: &str = "nodegate-iam";
const SERVER: &str = "nodegate-iam-server";

/// The objects of agents and servers, in a namespace of their own. No controller starts their pods.
#[derive(Debug)]
pub struct ServerSetUp<'a> {
    cluster: &'a Cluster,
    aws: &'a Aws,
    binary: PathBuf,
    namespace: String,
}

impl<'a> ServerSetUp<'a> {
    /// The audience of an agent's token for the servers.
    pub const AUDIENCE: &'static str = SERVER;

    /// Creates `namespace`, and applies the manifests to it.
    #[track_caller]
    pub fn apply(cluster: &'a Cluster, aws: &'a Aws, binary: &Path, namespace: &str) -> Self {
        let (api, gateway) = (cluster.api(), cluster.gateway());
        add_namespace(api, namespace);
        let arguments =
            ["manifests", "--image=none", "--component=iam", "--iam-server", "--namespace", namespace];
        let manifests = gateway.exec(&binary.to_string_lossy(), &arguments);
        for mut object in yaml::documents::<Value>(manifests.as_bytes(), "manifests").expect("they are YAML")
        {
            // Set-ups share the cluster, so its objects need names of their own.
            let is_shared = object["metadata"]["namespace"].is_null();
            for pointer in
                ["/metadata/name", "/roleRef/name", "/spec/policyName"].iter().filter(|_| is_shared)
            {
                if let Some(Value::String(name)) = object.pointer_mut(pointer) {
                    *name = format!("{namespace}-{name}");
                }
            }
            api.create(object);
        }
        Self { cluster, aws, binary: binary.to_owned(), namespace: namespace.to_owned() }
    }

    /// The namespace of the agents and the servers.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Prepares a server on `node`.
    pub fn server(&self, node: &Node) -> Agent {
        let mut server = self.daemon(node, SERVER).into_server();
        server.set("namespace", &self.namespace);
        server
    }

    /// Prepares an agent on `node` that uses the servers.
    pub fn agent(&self, node: &Node) -> Agent {
        let mut agent = self.daemon(node, AGENT);
        let token_file = scratch_file(&self.add_agent_pod(node.name()));
        agent.set("iam-server-namespace", &self.namespace).set("iam-server-token-file", token_file.display());
        agent
    }

    /// Creates an agent's pod, which is named after its node, and returns its token for the servers.
    pub fn add_agent_pod(&self, node: &str) -> String {
        let spec = json!({"spec": {"serviceAccountName": AGENT, "hostNetwork": true}});
        let pod = self.api().create(pod_object(&self.namespace, node, node, None).with(spec));
        self.api().projected_token(&pod, Self::AUDIENCE)
    }

    /// The servers' entries in their ConfigMap.
    pub fn directory(&self) -> BTreeMap<String, String> {
        let map = self.api().get(&format!("/api/v1/namespaces/{}/configmaps/{SERVER}", self.namespace));
        serde_json::from_value(map.get("data").map_or(json!({}), Value::clone)).expect("its values are text")
    }

    fn daemon(&self, node: &Node, account: &str) -> Agent {
        Agent::with_token(
            self.cluster,
            self.aws,
            node,
            &self.binary,
            &self.api().token(&self.namespace, account),
        )
    }

    fn api(&self) -> &Api {
        self.cluster.api()
    }
}
