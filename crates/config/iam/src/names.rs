//! Annotation keys, paths and object names that the agent and the operator's commands must agree on.

/// The default of `--iam-role-key`: the pod annotation that names the role.
pub const DEFAULT_ROLE_KEY: &str = "iam.amazonaws.com/role";
/// The default of `--namespace-key`: the namespace annotation that lists the allowed roles.
pub const DEFAULT_NAMESPACE_KEY: &str = "iam.amazonaws.com/allowed-roles";
/// kiam's namespace annotation, which holds one regular expression.
pub const PERMITTED_KEY: &str = "iam.amazonaws.com/permitted";
/// The annotation that marks an agent's pod as restricting roles when `--namespace-restrictions` is absent, which the
/// first release did not. Manifests set this rather than the flag, because a rollout halts for a pod that loses its
/// role only while the flag is absent.
pub const RESTRICTS_BY_DEFAULT: &str = "nodegate/restricts-by-default";
/// The default of `--state-dir`.
pub const DEFAULT_STATE_DIR: &str = "/var/lib/nodegate/iam";
/// Where a container that runs `--guard-boot` or `--cleanup` mounts the node's `/etc`.
pub const HOST_ETC: &str = "/host/etc";
/// The ConfigMap that holds Cilium's settings.
pub const CILIUM_CONFIG: &str = "cilium-config";
/// The agent's ClusterRole, as `nodegate manifests` names it.
pub const CLUSTER_ROLE: &str = "nodegate-iam";
