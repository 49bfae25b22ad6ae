//! All that can be chosen.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// One of the daemons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Component {
    /// The Service proxy, in place of kube-proxy
    Proxy,
    /// The IAM agent, in place of kube2iam
    Iam,
}

/// How a daemon is run, and where its identity comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Style {
    /// A DaemonSet whose kubeconfig, in a ConfigMap, points to the pod's own token
    #[value(name = "configmap")]
    ConfigMap,
    /// A DaemonSet with no kubeconfig, and the API server in its environment
    InCluster,
    /// The proxy as a file for the kubelet, with a kubeconfig on the node
    StaticPod,
}

/// What to run, where and how. Each [`Value`] has the shape of its namesake in a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The daemon.
    pub component: Component,
    /// A namespace that exists.
    pub namespace: String,
    /// How it is run.
    pub style: Style,
    /// The image's reference.
    pub image: String,
    /// `Always`, `IfNotPresent` or `Never`.
    pub image_pull_policy: String,
    /// The names of Secrets in the namespace.
    pub image_pull_secrets: Vec<String>,
    /// URLs. Only the IAM agent, in the in-cluster style, can do without.
    pub api_servers: Vec<String>,
    /// Accept an address that looks like the `kubernetes` Service's.
    pub not_cluster_ip: bool,
    /// Labels that a node needs, besides being Linux.
    pub node_selector: BTreeMap<String, String>,
    /// If there is none, every taint is tolerated. Otherwise those of a node that is starting are added.
    pub tolerations: Vec<Value>,
    /// Null for none.
    pub affinity: Value,
    /// Further labels for the pods. Ours win.
    pub pod_labels: BTreeMap<String, String>,
    /// Further annotations for the pods. Ours win.
    pub pod_annotations: BTreeMap<String, String>,
    /// The container's requests and limits.
    pub resources: Value,
    /// The text of a file that holds the proxy's configuration. Without one, flags alone apply.
    pub config: Option<String>,
    /// What messages call that file.
    pub config_name: String,
    /// The daemon's flags, in which the kubelet expands `$(NAME)`. They replace our defaults, and may not
    /// include [`Component::reserved_flags`].
    pub arguments: Vec<String>,
    /// Further variables. They replace ours of the same name.
    pub env: Vec<Value>,
    /// Further sources of variables.
    pub env_from: Vec<Value>,
    /// Further volumes.
    pub volumes: Vec<Value>,
    /// Further mounts.
    pub volume_mounts: Vec<Value>,
    /// The key of the taint that the IAM agent lifts once it is ready.
    pub startup_taint: Option<String>,
    /// Let the IAM agent be kept off some nodes, whose pods then get the node's role.
    pub allow_uncovered_nodes: bool,
    /// Have an init container of the IAM agent's leave a systemd unit, which guards the node from its next boot on.
    pub guards_boot: bool,
    /// Give the IAM agent `--require-imdsv2=new-pods`, unless `arguments` decide.
    pub requires_tokens: bool,
}

impl Settings {
    /// The defaults. The proxy also needs [`api_servers`](Self::api_servers).
    pub fn new(component: Component, image: &str) -> Self {
        let (style, cpu) = match component {
            Component::Proxy => (Style::ConfigMap, "50m"),
            Component::Iam => (Style::InCluster, "10m"),
        };
        Self {
            component,
            namespace: "kube-system".to_owned(),
            style,
            image: image.to_owned(),
            image_pull_policy: "IfNotPresent".to_owned(),
            image_pull_secrets: Vec::new(),
            api_servers: Vec::new(),
            not_cluster_ip: false,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            affinity: Value::Null,
            pod_labels: BTreeMap::new(),
            pod_annotations: BTreeMap::new(),
            // No limits: a node whose proxy is throttled or killed stops following its Services.
            resources: json!({"requests": {"cpu": cpu, "memory": "32Mi"}}),
            config: None,
            config_name: "config.conf".to_owned(),
            arguments: Vec::new(),
            env: Vec::new(),
            env_from: Vec::new(),
            volumes: Vec::new(),
            volume_mounts: Vec::new(),
            startup_taint: None,
            allow_uncovered_nodes: false,
            guards_boot: true,
            requires_tokens: true,
        }
    }
}

impl Component {
    /// The subcommand, which is also the container's name and the component label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Proxy => "proxy",
            Self::Iam => "iam",
        }
    }

    /// The name of each of its objects.
    pub fn object_name(self) -> &'static str {
        match self {
            Self::Proxy => "nodegate-proxy",
            Self::Iam => "nodegate-iam",
        }
    }

    /// The labels on each of its objects, by which the DaemonSet also selects its pods.
    pub fn labels(self) -> Value {
        json!({"app.kubernetes.io/name": "nodegate", "app.kubernetes.io/component": self.name()})
    }

    /// The node label by which `install` moves a node between this daemon and its predecessor.
    pub const fn handover_label(self) -> &'static str {
        match self {
            Self::Proxy => "nodegate/proxy-handover",
            Self::Iam => "nodegate/iam-handover",
        }
    }

    /// The flags that follow from other settings, without their dashes. Each takes a value.
    pub fn reserved_flags(self) -> &'static [&'static str] {
        match self {
            Self::Proxy => &["api-server", "config", "kubeconfig", "master", "state-dir"],
            Self::Iam => {
                &["api-server", "api-token", "boot-guard", "kubeconfig", "startup-taint", "state-dir"]
            }
        }
    }

    /// The folder that it keeps on the node.
    pub(crate) fn state_folder(self) -> &'static str {
        match self {
            Self::Proxy => proxy_config::DEFAULT_STATE_DIR,
            Self::Iam => iam::DEFAULT_STATE_DIR,
        }
    }
}
