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
/// IRSA's ServiceAccount annotation, which names the role of its pods.
pub const ACCOUNT_ROLE_KEY: &str = "eks.amazonaws.com/role-arn";
/// kiam's pod annotation, which names the role session.
pub const SESSION_NAME_KEY: &str = "iam.amazonaws.com/session-name";
/// The annotation that marks the API's mirror of a static pod.
pub const MIRROR_KEY: &str = "kubernetes.io/config.mirror";
/// The volume that AWS's webhook adds for IRSA.
pub const WEB_IDENTITY_VOLUME: &str = "aws-iam-token";
/// The volume that AWS's webhook adds for the container-credentials protocol.
pub const POD_TOKEN_VOLUME: &str = "eks-pod-identity-token";
/// The audience of the token in that volume.
pub const POD_TOKEN_AUDIENCE: &str = "pods.eks.amazonaws.com";
/// The name of each of the server's objects, and the audience of the agents' tokens for it.
pub const SERVER_NAME: &str = "nodegate-iam-server";
/// The default of `--iam-server-token-file`.
pub const SERVER_TOKEN_PATH: &str = "/var/run/secrets/nodegate/iam-server/token";
