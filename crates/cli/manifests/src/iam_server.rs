//! The credentials servers of the IAM agent: a DaemonSet on trusted nodes, with what it needs.
//!
//! They get each of the agent's flags that they know, so both decide a pod's role alike.

use iam_config::{Options, SERVER_NAME, SESSION_NAME_KEY, ServerOptions, has_flag};
use k8s_openapi::api::admissionregistration::v1::{
    ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use model::daemon::KnownArguments;
use model::placement::OS_LABEL;
use model::{Component, ObjectRef, StringMap};
use serde_json::{Value, json};

use crate::json::without_empty;
use crate::{Error, Settings, placement, quoted, words};

const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
/// The labels under `kubernetes.io` that the admission plugin NodeRestriction lets a kubelet set.
const KUBELETS_LABELS: [&str; 3] = ["kubernetes.io/hostname", "kubernetes.io/arch", OS_LABEL];
const KUBELETS_DOMAINS: [&str; 4] =
    ["kubelet.kubernetes.io", "node.kubernetes.io", "topology.kubernetes.io", "beta.kubernetes.io"];
/// The flags that rename the annotations which the admission policy protects.
const KEY_FLAGS: [&str; 2] = ["iam-role-key", "iam-external-id"];
const AWS_KEY_VARIABLES: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SHARED_CREDENTIALS_FILE"];

/// What the server's container runs, after validation.
pub(crate) struct Server {
    arguments: Vec<String>,
    status_port: u16,
    /// The pod annotations that decide a role or a session.
    annotations: [String; 3],
}

impl Server {
    /// `identity` holds the agent's flags for reaching the API. `known` is `given`, with its variables expanded.
    pub fn new(
        settings: &Settings,
        identity: &[String],
        given: &[String],
        known: &KnownArguments,
        agent_ports: [u16; 2],
    ) -> Result<Self, Error> {
        let fail =
            |problem: &dyn std::fmt::Display| Error(vec![format!("the server's arguments: {problem}")]);
        if let Some(flag) = words::only(&known.unknown, |name| KEY_FLAGS.contains(&name)).first() {
            return Err(fail(&format_args!(
                "the admission policy cannot follow {}; write its value",
                quoted(flag)
            )));
        }
        let own = |all| words::only(all, has_flag::<ServerOptions>);
        let parsed = iam_config::parse_server(&own(&known.words)).map_err(|error| fail(&error))?;
        if parsed.port.min(parsed.status_port) < 1024 {
            return Err(fail(&"it has no privileges, so use ports from 1024 up"));
        }
        if let Some(port) = agent_ports.iter().find(|port| [parsed.port, parsed.status_port].contains(port)) {
            return Err(fail(&format_args!(
                "the agent listens on port {port} too; change --listen-port or --status-port"
            )));
        }
        let head = ["iam-server".to_owned(), format!("--namespace={}", settings.namespace)];
        let keys = parsed.callers.keys;
        Ok(Self {
            arguments: [&head, identity, &own(given)].concat(),
            status_port: parsed.status_port,
            annotations: [keys.role, keys.external_id, SESSION_NAME_KEY.to_owned()],
        })
    }

    /// The ValidatingAdmissionPolicy's `spec`. A write to an object's status can change its annotations and labels too.
    /// Every worker may make such writes: its kubelet to its pods, and its network plugin to nodes.
    pub fn policy(&self, settings: &Settings) -> Value {
        let labels = Vec::from_iter(node_labels(settings).into_keys().filter(|key| !is_kubelets_label(key)));
        let unchanged = |resource: &str, field: &str, keys: &[String], message: &str| {
            let expression = format!(
                "request.resource.resource != '{resource}' || {}.all(key,\n  \
                 object.metadata.?{field}[?key] == oldObject.metadata.?{field}[?key])",
                json!(keys)
            );
            json!({"expression": expression, "message": message, "reason": "Forbidden"})
        };
        let validations = [
            unchanged(
                "pods",
                "annotations",
                &self.annotations,
                "a write to a pod's status may not change the annotations that decide its AWS role",
            ),
            unchanged(
                "nodes",
                "labels",
                &labels,
                "a write to a node's status may not change the labels that place credentials servers",
            ),
        ];
        let resources = ["pods/status", "nodes/status"];
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": resources});
        json!({"failurePolicy": "Fail", "matchConstraints": {"resourceRules": [rule]}, "validations": validations})
    }

    /// `config_map` is the name of the one with the agent's kubeconfig, if there is one.
    pub fn pod_spec(&self, settings: &Settings, environment: Value, config_map: Option<&str>) -> Value {
        let mut volumes = vec![json!({"name": "nodegate-state", "emptyDir": {}})];
        let mut mounts = vec![json!({"name": "nodegate-state", "mountPath": iam_config::DEFAULT_STATE_DIR})];
        if let Some(name) = config_map {
            volumes.push(json!({"name": "nodegate-config", "configMap": {"name": name}}));
            mounts.push(json!({"name": "nodegate-config", "mountPath": "/etc/nodegate", "readOnly": true}));
        }
        volumes.extend(settings.volumes.iter().map(|it| it.json().clone()));
        mounts.extend(settings.volume_mounts.iter().map(|it| it.json().clone()));
        let port = self.status_port;
        let container = without_empty(json!({
            "name": "iam-server",
            "image": settings.image,
            "imagePullPolicy": settings.image_pull_policy,
            "command": [model::BINARY],
            "args": self.arguments,
            "env": environment,
            "envFrom": settings.env_from,
            "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
            "readinessProbe": {"httpGet": {"port": port, "path": "/readyz"}, "periodSeconds": 2, "timeoutSeconds": 5},
            "livenessProbe": {"tcpSocket": {"port": port}, "timeoutSeconds": 5, "failureThreshold": 6},
            "securityContext": {
                "runAsNonRoot": true,
                "runAsUser": 65_532,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
        }));
        let mut nodes = node_labels(settings);
        nodes.insert(OS_LABEL.to_owned(), "linux".to_owned());
        let secrets: Vec<_> = settings.image_pull_secrets.iter().map(|name| json!({"name": name})).collect();
        without_empty(json!({
            "serviceAccountName": SERVER_NAME,
            // From there it reaches the real metadata service, and it works before any network plugin does.
            "hostNetwork": true,
            "enableServiceLinks": false,
            "priorityClassName": Some(&settings.priority_class_name).filter(|name| !name.is_empty()),
            "nodeSelector": nodes,
            "tolerations": [placement::tolerate_all()],
            "imagePullSecrets": secrets,
            "containers": [container],
            "volumes": volumes,
        }))
    }
}

fn node_labels(settings: &Settings) -> StringMap {
    settings.iam_server.clone().filter(|it| !it.is_empty()).unwrap_or_else(control_plane)
}

fn control_plane() -> StringMap {
    [(CONTROL_PLANE_LABEL.to_owned(), String::new())].into()
}

pub(crate) fn labels() -> StringMap {
    let mut labels = Component::Iam.labels();
    labels.insert("app.kubernetes.io/component".to_owned(), "iam-server".to_owned());
    labels
}

/// [`Settings::iam_server`] for servers whose pods have this node selector.
pub fn server_nodes(mut selector: StringMap) -> StringMap {
    selector.remove(OS_LABEL);
    if selector == control_plane() { StringMap::new() } else { selector }
}

/// Whether the server has the flag `--name`, and the agent does not.
pub fn is_server_only_flag(name: &str) -> bool {
    has_flag::<ServerOptions>(name) && !has_flag::<Options>(name)
}

/// The servers' objects, in the order to apply them.
pub fn server_objects(namespace: &str) -> [ObjectRef; 7] {
    [
        ObjectRef::of::<ServiceAccount>(namespace, SERVER_NAME),
        ObjectRef::of::<ValidatingAdmissionPolicy>("", SERVER_NAME),
        ObjectRef::of::<ValidatingAdmissionPolicyBinding>("", SERVER_NAME),
        ObjectRef::of::<ClusterRole>("", SERVER_NAME),
        ObjectRef::of::<ClusterRoleBinding>("", SERVER_NAME),
        ObjectRef::of::<ConfigMap>(namespace, SERVER_NAME),
        ObjectRef::of::<DaemonSet>(namespace, SERVER_NAME),
    ]
}

/// The warning for an agent that may leave a server's node out.
pub(crate) fn coverage_warning(settings: &Settings) -> Option<String> {
    (settings.iam_server.is_some() && !placement::narrowings(settings).is_empty()).then(|| {
        "the agent must run on each node of a credentials server, or any pod there can have every role"
            .to_owned()
    })
}

pub(crate) fn check(settings: &Settings, problems: &mut Vec<String>) {
    let Some(nodes) = &settings.iam_server else { return };
    let faults = nodes.iter().filter_map(|(key, value)| placement::label_fault(key, value));
    problems.extend(faults.map(|fault| format!("--iam-server-nodes: {fault}")));
    if !nodes.is_empty() && nodes.keys().all(|key| is_kubelets_label(key)) {
        problems.push(format!(
            "--iam-server-nodes: a worker can give itself the label {}, and would then run a server. Label the trusted \
             nodes node-restriction.kubernetes.io/iam-server=true, and pass that",
            quoted(&Vec::from_iter(nodes.keys().cloned()).join(","))
        ));
    }
    let variables = settings.env.iter().filter(|it| AWS_KEY_VARIABLES.contains(&&*it.name));
    let variables = variables.map(|it| format!("the variable {}", it.name));
    let mounts =
        settings.volume_mounts.iter().filter(|it| it.mount_path.split('/').any(|part| part == ".aws"));
    let mounts = mounts.map(|it| format!("the mount at {}", quoted(&it.mount_path)));
    if let Some(source) = variables.chain(mounts).next() {
        problems.push(format!(
            "--iam-server: {source} would put the servers' AWS keys on every worker; remove it, and give the servers' \
             nodes an instance profile"
        ));
    }
    // The Secret is not read, so its variables are unknown.
    if let Some(secret) = settings.env_from.iter().find_map(|it| it.secret_ref.as_ref()) {
        problems.push(format!(
            "--iam-server: envFrom would put the Secret {} on every worker, with any AWS keys in it; remove it, and \
             list the other variables that you need in env",
            quoted(&secret.name)
        ));
    }
}

fn is_kubelets_label(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_within =
        |parent: &str| domain.strip_suffix(parent).is_some_and(|it| it.is_empty() || it.ends_with('.'));
    let is_reserved = is_within("kubernetes.io") || is_within("k8s.io");
    !is_reserved || KUBELETS_LABELS.contains(&key) || KUBELETS_DOMAINS.into_iter().any(is_within)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aws_keys_are_kept_from_workers() {
        let problems = |env_from: Value, mount_path: &str| {
            let mount = json!({"name": "a", "mountPath": mount_path});
            let settings = Settings {
                iam_server: Some(server_nodes(Default::default())),
                env_from: vec![serde_json::from_value(env_from).unwrap()],
                volume_mounts: vec![serde_json::from_value(mount).unwrap()],
                ..Settings::new(Component::Iam, "nodegate")
            };
            let mut problems = Vec::new();
            check(&settings, &mut problems);
            problems.concat()
        };
        let config_map = || json!({"configMapRef": {"name": "more"}});
        assert_eq!(problems(config_map(), "/etc/my.aws"), "");
        assert!(problems(config_map(), "/root/.aws/credentials").contains("AWS keys on every worker"));
        assert!(
            problems(json!({"secretRef": {"name": "aws"}}), "/etc/ssl")
                .contains("envFrom would put the Secret")
        );
    }
}
