//! Everything that a user can choose about a daemon's objects.

use k8s_openapi::api::apps::v1::{DaemonSetUpdateStrategy, RollingUpdateDaemonSet};
use k8s_openapi::api::core::v1::{
    Affinity, EnvFromSource, EnvVar, ResourceRequirements, Toleration, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use model::{Component, KUBE_SYSTEM, Lossless, StringMap};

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

/// What to run, where and how. Parts of a pod are [`Lossless`], since `install` copies them from a running one.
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
    /// The labels that a node must have. One for Linux is always added.
    pub node_selector: StringMap,
    /// If there is none, every taint is tolerated. Otherwise tolerations for a starting node are added.
    pub tolerations: Vec<Lossless<Toleration>>,
    /// The pods' affinity.
    pub affinity: Option<Lossless<Affinity>>,
    /// Further labels for the pods. They cannot override nodegate's own.
    pub pod_labels: StringMap,
    /// Further annotations for the pods. They cannot override nodegate's own.
    pub pod_annotations: StringMap,
    /// The container's requests and limits.
    pub resources: Option<Lossless<ResourceRequirements>>,
    /// How the DaemonSet controller replaces pods. `install` does not use it, but leaves it in place.
    pub update_strategy: DaemonSetUpdateStrategy,
    /// For how long a new pod must be ready before the controller goes on.
    pub min_ready_seconds: i32,
    /// The pods' priority class.
    pub priority_class_name: String,
    /// The text of a file that holds the proxy's configuration. Without one, flags alone apply.
    pub config: Option<String>,
    /// What messages call that file.
    pub config_name: String,
    /// The daemon's flags, in which the kubelet expands `$(NAME)`. They replace the default flags, and may not
    /// include [`reserved_flags`].
    pub arguments: Vec<String>,
    /// Further variables. They replace nodegate's own of the same name.
    pub env: Vec<Lossless<EnvVar>>,
    /// Further sources of variables.
    pub env_from: Vec<Lossless<EnvFromSource>>,
    /// Further volumes.
    pub volumes: Vec<Lossless<Volume>>,
    /// Further mounts.
    pub volume_mounts: Vec<Lossless<VolumeMount>>,
    /// The key of the taint that the IAM agent removes once it is ready.
    pub startup_taint: Option<String>,
    /// If the IAM agent is to use credentials servers, the labels of their nodes. Without any, they are the control plane's.
    pub iam_server: Option<StringMap>,
    /// Let the IAM agent be kept off some nodes, whose pods then get the node's role.
    pub allow_uncovered_nodes: bool,
    /// Add an init container that installs a systemd unit, which blocks the metadata service after a reboot.
    pub guards_boot: bool,
    /// Give the IAM agent `--require-imdsv2=new-pods`, unless `arguments` has that flag.
    pub requires_tokens: bool,
}

impl Settings {
    /// The defaults. The proxy also needs [`api_servers`](Self::api_servers).
    pub fn new(component: Component, image: &str) -> Self {
        let (style, cpu) = match component {
            Component::Proxy => (Style::ConfigMap, "50m"),
            Component::Iam => (Style::InCluster, "10m"),
        };
        let requests =
            [("cpu", cpu), ("memory", "32Mi")].map(|(name, it)| (name.to_owned(), Quantity(it.into())));
        // A bad version gets no further than one node. There is no surge, since two pods on a node would need the same
        // ports.
        let [max_unavailable, max_surge] = [1, 0].map(|count| Some(IntOrString::Int(count)));
        let rolling_update = Some(RollingUpdateDaemonSet { max_surge, max_unavailable });
        Self {
            component,
            namespace: KUBE_SYSTEM.to_owned(),
            style,
            image: image.to_owned(),
            image_pull_policy: "IfNotPresent".to_owned(),
            image_pull_secrets: Vec::new(),
            api_servers: Vec::new(),
            not_cluster_ip: false,
            node_selector: StringMap::new(),
            tolerations: Vec::new(),
            affinity: None,
            pod_labels: StringMap::new(),
            pod_annotations: StringMap::new(),
            // No limits: a node whose proxy is throttled or killed stops following its Services.
            resources: Some(
                ResourceRequirements { requests: Some(requests.into()), ..Default::default() }.into(),
            ),
            update_strategy: DaemonSetUpdateStrategy {
                type_: Some("RollingUpdate".to_owned()),
                rolling_update,
            },
            // A version that fails just after becoming ready must not get any further either.
            min_ready_seconds: 5,
            priority_class_name: "system-node-critical".to_owned(),
            config: None,
            config_name: "config.conf".to_owned(),
            arguments: Vec::new(),
            env: Vec::new(),
            env_from: Vec::new(),
            volumes: Vec::new(),
            volume_mounts: Vec::new(),
            startup_taint: None,
            iam_server: None,
            allow_uncovered_nodes: false,
            guards_boot: true,
            requires_tokens: true,
        }
    }
}

/// The daemon's flags that follow from other settings, without their dashes. Each takes a value.
pub fn reserved_flags(component: Component) -> &'static [&'static str] {
    match component {
        Component::Proxy => &["api-server", "config", "kubeconfig", "master", "state-dir"],
        Component::Iam => &[
            "agent-service-account",
            "api-server",
            "api-token",
            "boot-guard",
            "iam-server",
            "iam-server-namespace",
            "iam-server-nodes",
            "iam-server-token-file",
            "kubeconfig",
            "namespace",
            "startup-taint",
            "state-dir",
        ],
    }
}
