//! From settings to objects.

use iam_config::SERVER_NAME;
use model::{
    Component, IAM_SERVER_PERMISSIONS, Object, Permission, SERVER_LIST_PERMISSION, STARTUP_TAINT_PERMISSION,
    StringMap,
};
use serde_json::{Value, json};

use crate::config_map::ConfigMap;
use crate::daemon::{Daemon, HOST_IDENTITY_FOLDER};
use crate::iam_server::{self, Server};
use crate::json::without_empty;
use crate::pod::{self, CONFIG_ANNOTATION};
use crate::{CHECKSUM_ANNOTATION, Error, Settings, Style, check, placement, policy, servers};

/// How many earlier revisions of the DaemonSet are kept, each with its ConfigMap.
const KEPT_REVISIONS: u8 = 5;
const RBAC: &str = "rbac.authorization.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

impl Settings {
    /// The objects, in the order to apply them. The last is the daemon's DaemonSet, or the static Pod.
    pub fn objects(&self) -> Result<Vec<Object>, Error> {
        let daemon = self.resolve()?;
        if self.style == Style::StaticPod {
            return Ok(vec![self.static_pod(&daemon)]);
        }
        let mut objects = vec![self.owner().namespaced("v1", "ServiceAccount", [])];
        objects.extend(self.permissions());
        objects.extend(daemon.config_map.as_ref().map(|it| self.config_map(it)));
        objects.extend(daemon.server.iter().flat_map(|server| self.server(&daemon, server)));
        objects.push(self.daemon_set(&daemon));
        Ok(objects)
    }

    /// Settings that will work, but probably not as meant. Empty if [`objects`](Self::objects) fails.
    pub fn warnings(&self) -> Vec<String> {
        self.resolve().map(|daemon| daemon.warnings).unwrap_or_default()
    }

    /// The warnings about flags that have no effect, because the configuration file decides.
    pub fn overridden_flags(&self) -> Vec<proxy_config::Warning> {
        self.resolve().map(|daemon| daemon.overridden_flags).unwrap_or_default()
    }

    /// The objects as one file. A static pod starts with instructions, as a comment.
    pub fn to_yaml(&self) -> Result<String, Error> {
        let documents: Vec<_> = self.objects()?.iter().map(|object| yaml::to_yaml(object.json())).collect();
        let instructions = format!(
            "# A static pod has no ServiceAccount, so each node needs a kubeconfig for the user
# system:kube-proxy. Never use the kubelet's. Issue one on a control-plane machine:
#
#     (umask 077; kubeadm kubeconfig user --client-name=system:kube-proxy >kubeconfig.conf)
#
# Copy it to {HOST_IDENTITY_FOLDER}/kubeconfig.conf on the node, owned by root, and
# renew it before it expires. Then save this file, rather than applying it, as
# /etc/kubernetes/manifests/nodegate-proxy.yaml.
"
        );
        Ok(if self.style == Style::StaticPod { instructions } else { String::new() }
            + &documents.join("---\n"))
    }

    fn resolve(&self) -> Result<Daemon, Error> {
        let mut problems = Vec::new();
        check::names(self, &mut problems);
        check::combination(self, &mut problems);
        placement::check(self, &mut problems);
        iam_server::check(self, &mut problems);
        let servers = servers::parse_all(self, &mut problems);
        match Daemon::new(self, &servers) {
            Ok(daemon) => {
                let pod = model::Typed::from_json(pod::spec(self, &daemon))
                    .expect("the pod is built from typed parts");
                check::volumes(&pod, &mut problems);
                if problems.is_empty() {
                    return Ok(daemon);
                }
            }
            Err(more) => problems.extend(more.0),
        }
        Err(Error(problems))
    }

    fn permissions(&self) -> Vec<Object> {
        let owner = self.owner();
        let user = format!("system:serviceaccount:{}:{}", self.namespace, owner.name);
        // The admission policy comes first, so that the permission that it limits is never granted without it.
        let mut objects = Vec::from_iter(
            self.startup_taint.iter().flat_map(|key| owner.admission(policy::spec(&user, key))),
        );
        if self.component == Component::Iam {
            let for_taint = self.startup_taint.as_ref().map(|_| &STARTUP_TAINT_PERMISSION);
            let for_servers = self.iam_server.as_ref().map(|_| &SERVER_LIST_PERMISSION);
            objects.push(owner.role(self.component.permissions().iter().chain(for_taint).chain(for_servers)));
        }
        objects.push(owner.binding(self.component.cluster_role()));
        objects
    }

    /// The ConfigMap starts empty, and the servers write their addresses and certificates to it.
    fn server(&self, daemon: &Daemon, server: &Server) -> Vec<Object> {
        let owner = Owner { name: SERVER_NAME, labels: iam_server::labels(), namespace: &self.namespace };
        let pod =
            server.pod_spec(self, json!(daemon.environment), daemon.config_map.as_ref().map(|it| &*it.name));
        let spec = json!({
            "selector": {"matchLabels": owner.labels},
            "revisionHistoryLimit": KEPT_REVISIONS,
            "minReadySeconds": self.min_ready_seconds,
            "template": {"metadata": {"labels": owner.labels}, "spec": pod},
        });
        let mut objects = vec![owner.namespaced("v1", "ServiceAccount", [])];
        objects.extend(owner.admission(server.policy(self)));
        objects.extend([owner.role(IAM_SERVER_PERMISSIONS.iter()), owner.binding(SERVER_NAME)]);
        objects.push(owner.namespaced("v1", "ConfigMap", []));
        objects.push(owner.namespaced("apps/v1", "DaemonSet", [("spec", spec)]));
        objects
    }

    fn owner(&self) -> Owner<'_> {
        Owner {
            name: self.component.object_name(),
            labels: self.component.labels(),
            namespace: &self.namespace,
        }
    }

    fn config_map(&self, map: &ConfigMap) -> Object {
        // A GitOps tool would delete an earlier revision's ConfigMap at once, while pods still need it.
        let annotations = map.is_immutable.then(|| {
            json!({"argocd.argoproj.io/sync-options": "PruneLast=true", "kustomize.toolkit.fluxcd.io/prune": "disabled"})
        });
        let labels = self.component.labels();
        let metadata = json!({"name": map.name, "namespace": self.namespace, "labels": labels, "annotations": annotations});
        let fields = [
            ("immutable", map.is_immutable.then_some(true).into()),
            ("data", Value::from_iter(map.files.clone())),
        ];
        object("v1", "ConfigMap", metadata, fields)
    }

    fn daemon_set(&self, daemon: &Daemon) -> Object {
        let checksum = daemon.config_map.as_ref().map(|map| map.checksum.clone());
        let (labels, annotations) = self.pod_metadata(CHECKSUM_ANNOTATION, checksum);
        let metadata = without_empty(json!({"labels": labels, "annotations": annotations}));
        let spec = json!({
            "selector": {"matchLabels": self.component.labels()},
            "revisionHistoryLimit": KEPT_REVISIONS,
            "minReadySeconds": self.min_ready_seconds,
            "updateStrategy": self.update_strategy,
            "template": {"metadata": metadata, "spec": pod::spec(self, daemon)},
        });
        self.owner().namespaced("apps/v1", "DaemonSet", [("spec", spec)])
    }

    fn static_pod(&self, daemon: &Daemon) -> Object {
        let (labels, annotations) = self.pod_metadata(CONFIG_ANNOTATION, daemon.config.clone());
        let name = self.component.object_name();
        let metadata =
            json!({"name": name, "namespace": self.namespace, "labels": labels, "annotations": annotations});
        object("v1", "Pod", metadata, [("spec", pod::spec(self, daemon))])
    }

    /// The pods' labels and annotations. They get the annotation `key` if there is a `value`.
    fn pod_metadata(&self, key: &str, value: Option<String>) -> (StringMap, StringMap) {
        let (mut labels, mut annotations) = (self.pod_labels.clone(), self.pod_annotations.clone());
        labels.extend(self.component.labels());
        annotations.extend(value.map(|value| (key.to_owned(), value)));
        if self.component == Component::Iam {
            annotations.insert(iam_config::RESTRICTS_BY_DEFAULT.to_owned(), "true".to_owned());
        }
        (labels, annotations)
    }
}

/// The name and the labels that one daemon's objects share.
struct Owner<'a> {
    name: &'static str,
    labels: StringMap,
    namespace: &'a str,
}

impl Owner<'_> {
    fn admission(&self, policy: Value) -> [Object; 2] {
        let binding = json!({"policyName": self.name, "validationActions": ["Deny"]});
        [
            self.global(ADMISSION, "ValidatingAdmissionPolicy", [("spec", policy)]),
            self.global(ADMISSION, "ValidatingAdmissionPolicyBinding", [("spec", binding)]),
        ]
    }

    fn role<'a>(&self, permissions: impl Iterator<Item = &'a Permission>) -> Object {
        let rules = Vec::from_iter(permissions.map(Permission::rule));
        self.global(&format!("{RBAC}/v1"), "ClusterRole", [("rules", json!(rules))])
    }

    fn binding(&self, cluster_role: &str) -> Object {
        let role = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": cluster_role});
        let subjects = json!([{"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}]);
        self.global(&format!("{RBAC}/v1"), "ClusterRoleBinding", [("roleRef", role), ("subjects", subjects)])
    }

    fn global<const N: usize>(&self, version: &str, kind: &str, fields: [(&str, Value); N]) -> Object {
        object(version, kind, json!({"name": self.name, "labels": self.labels}), fields)
    }

    fn namespaced<const N: usize>(&self, version: &str, kind: &str, fields: [(&str, Value); N]) -> Object {
        object(
            version,
            kind,
            json!({"name": self.name, "namespace": self.namespace, "labels": self.labels}),
            fields,
        )
    }
}

/// Objects are written as JSON literals, which keeps their fields in the order in which people write them. A test
/// reads them back as `k8s_openapi` types, to catch a misspelt field.
fn object<const N: usize>(version: &str, kind: &str, metadata: Value, fields: [(&str, Value); N]) -> Object {
    let head = [("apiVersion", version.into()), ("kind", kind.into()), ("metadata", without_empty(metadata))];
    Object::from_json(head.into_iter().chain(fields).filter(|(_, value)| !value.is_null()).collect())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::admissionregistration::v1::{
        ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
    };
    use k8s_openapi::api::apps::v1::DaemonSet;
    use k8s_openapi::api::core::v1::{self as core, Pod, ServiceAccount};
    use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};

    use super::*;

    #[test]
    fn every_field_that_is_written_is_known_to_kubernetes() {
        let new = |component| Settings {
            api_servers: vec!["https://a:6443".into()],
            ..Settings::new(component, "a")
        };
        let config =
            Some("apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n".into());
        let variants = [
            new(Component::Proxy),
            Settings { style: Style::StaticPod, config, ..new(Component::Proxy) },
            Settings {
                startup_taint: Some("a".into()),
                iam_server: Some(StringMap::new()),
                image_pull_secrets: vec!["a".into()],
                ..new(Component::Iam)
            },
        ];
        for object in variants.iter().flat_map(|settings| settings.objects().unwrap()) {
            let typed = match object.kind.as_str() {
                "ClusterRole" => json!(object.cast::<ClusterRole>()),
                "ClusterRoleBinding" => json!(object.cast::<ClusterRoleBinding>()),
                "ConfigMap" => json!(object.cast::<core::ConfigMap>()),
                "DaemonSet" => json!(object.cast::<DaemonSet>()),
                "Pod" => json!(object.cast::<Pod>()),
                "ServiceAccount" => json!(object.cast::<ServiceAccount>()),
                "ValidatingAdmissionPolicy" => json!(object.cast::<ValidatingAdmissionPolicy>()),
                _ => json!(object.cast::<ValidatingAdmissionPolicyBinding>()),
            };
            assert_eq!(&typed, object.json());
        }
    }

    fn config_map(mode: &str, arguments: &[&str]) -> Object {
        let config = format!(
            "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\nmode: {mode}\n"
        );
        let mut settings = Settings { config: Some(config), ..Settings::new(Component::Proxy, "a") };
        settings.api_servers.push("https://a:6443".into());
        settings.arguments.extend(arguments.iter().map(ToString::to_string));
        let mut objects = settings.objects().unwrap();
        let (daemon_set, map) = (objects.pop().unwrap(), objects.pop().unwrap());
        assert!(
            daemon_set.json().to_string().contains(&format!(r#""configMap":{{"name":"{}"}}"#, map.name()))
        );
        assert!(crate::is_config_map_name(Component::Proxy, map.name()));
        map
    }

    #[test]
    fn other_settings_get_another_immutable_config_map() {
        let [first, second] = ["iptables", "nftables"].map(|mode| config_map(mode, &[]));
        assert_ne!(first.name(), second.name());
        assert_eq!(first.json()["immutable"], true);
    }

    #[test]
    fn a_proxy_that_reloads_its_file_keeps_one_config_map_that_can_be_edited() {
        let map = config_map("iptables", &["--reload-config"]);
        assert_eq!((map.name(), map.json().get("immutable")), ("nodegate-proxy", None));
    }

    #[test]
    fn the_install_record_is_not_taken_for_settings() {
        assert!(!crate::is_config_map_name(Component::Proxy, "nodegate-proxy-install"));
    }
}
