//! From settings to objects.

use aws_lc_rs::digest::{SHA256, digest};
use kubeconfig::ServerUrl;
use model::{Component, Object, Permission, STARTUP_TAINT_PERMISSION, StringMap};
use serde_json::{Value, json};

use crate::daemon::{Daemon, HOST_IDENTITY_FOLDER};
use crate::pod::{self, CONFIG_ANNOTATION, without_empty};
use crate::{CHECKSUM_ANNOTATION, Error, Settings, Style, check, placement, policy, servers};

const RBAC: &str = "rbac.authorization.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

impl Settings {
    /// The objects, in the order to apply them. The last is the DaemonSet, or the static Pod.
    pub fn objects(&self) -> Result<Vec<Object>, Error> {
        let (servers, daemon) = self.resolve()?;
        if self.style == Style::StaticPod {
            return Ok(vec![self.static_pod(&daemon)]);
        }
        let mut objects = vec![self.namespaced("v1", "ServiceAccount", [])];
        objects.extend(self.permissions());

        let server = servers.first().filter(|_| self.style == Style::ConfigMap);
        let files = [("config.conf", daemon.config.clone()), ("kubeconfig.conf", server.map(kubeconfig))];
        let files: Vec<_> = files.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
        let mut checksum = None;
        if !files.is_empty() {
            let content: String = files.iter().map(|(_, text)| text.as_str()).collect();
            let hash = digest(&SHA256, content.as_bytes());
            checksum = Some(hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect());
            objects.push(self.namespaced("v1", "ConfigMap", [("data", Value::from_iter(files))]));
        }
        objects.push(self.daemon_set(&daemon, checksum));
        Ok(objects)
    }

    /// Settings that will work, but probably not as meant. Empty if [`objects`](Self::objects) fails.
    pub fn warnings(&self) -> Vec<String> {
        self.resolve().map(|(_, daemon)| daemon.warnings).unwrap_or_default()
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

    fn resolve(&self) -> Result<(Vec<ServerUrl>, Daemon), Error> {
        let mut problems = Vec::new();
        check::names(self, &mut problems);
        check::combination(self, &mut problems);
        placement::check(self, &mut problems);
        let servers = servers::parse_all(self, &mut problems);
        match Daemon::new(self, &servers) {
            Ok(daemon) => {
                let pod = model::Typed::from_json(pod::spec(self, &daemon))
                    .expect("the pod is built from typed parts");
                check::volumes(&pod, &mut problems);
                if problems.is_empty() {
                    return Ok((servers, daemon));
                }
            }
            Err(more) => problems.extend(more.0),
        }
        Err(Error(problems))
    }

    /// The admission policy comes first, so that the permission that it limits is never granted without it.
    fn permissions(&self) -> Vec<Object> {
        let (name, version) = (self.component.object_name(), format!("{RBAC}/v1"));
        let mut objects = Vec::new();
        if let Some(key) = &self.startup_taint {
            let spec = policy::spec(&format!("system:serviceaccount:{}:{name}", self.namespace), key);
            objects.push(self.global(ADMISSION, "ValidatingAdmissionPolicy", [("spec", spec)]));
            let spec = json!({"policyName": name, "validationActions": ["Deny"]});
            objects.push(self.global(ADMISSION, "ValidatingAdmissionPolicyBinding", [("spec", spec)]));
        }
        if self.component == Component::Iam {
            let for_taint = self.startup_taint.as_ref().map(|_| &STARTUP_TAINT_PERMISSION);
            let rules =
                Vec::from_iter(self.component.permissions().iter().chain(for_taint).map(Permission::rule));
            objects.push(self.global(&version, "ClusterRole", [("rules", json!(rules))]));
        }
        let role = json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": self.component.cluster_role()});
        let subjects = json!([{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}]);
        objects.push(self.global(
            &version,
            "ClusterRoleBinding",
            [("roleRef", role), ("subjects", subjects)],
        ));
        objects
    }

    fn daemon_set(&self, daemon: &Daemon, checksum: Option<String>) -> Object {
        let (labels, annotations) = self.pod_metadata(CHECKSUM_ANNOTATION, checksum);
        let metadata = without_empty(json!({"labels": labels, "annotations": annotations}));
        let spec = json!({
            "selector": {"matchLabels": self.component.labels()},
            // A version that fails, even just after becoming ready, gets no further than one node. There is no
            // surge, since two pods on a node would need the same ports.
            "minReadySeconds": 5,
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0}},
            "template": {"metadata": metadata, "spec": pod::spec(self, daemon)},
        });
        self.namespaced("apps/v1", "DaemonSet", [("spec", spec)])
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

    fn global<const N: usize>(&self, version: &str, kind: &str, fields: [(&str, Value); N]) -> Object {
        object(
            version,
            kind,
            json!({"name": self.component.object_name(), "labels": self.component.labels()}),
            fields,
        )
    }

    fn namespaced<const N: usize>(&self, version: &str, kind: &str, fields: [(&str, Value); N]) -> Object {
        let (name, labels) = (self.component.object_name(), self.component.labels());
        object(version, kind, json!({"name": name, "namespace": self.namespace, "labels": labels}), fields)
    }
}

/// Objects are written as JSON literals, which keeps their fields in the order in which people write them. A test
/// reads them back as `k8s_openapi` types, to catch a misspelt field.
fn object<const N: usize>(version: &str, kind: &str, metadata: Value, fields: [(&str, Value); N]) -> Object {
    let head = [("apiVersion", version.into()), ("kind", kind.into()), ("metadata", without_empty(metadata))];
    Object::from_json(head.into_iter().chain(fields).collect())
}

/// A kubeconfig that holds no credential, only the paths of the pod's token and CA.
fn kubeconfig(server: &ServerUrl) -> String {
    format!(
        "apiVersion: v1
kind: Config
clusters:
- name: default
  cluster:
    server: {server}
    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
users:
- name: default
  user:
    tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
contexts:
- name: default
  context:
    cluster: default
    user: default
current-context: default
"
    )
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::admissionregistration::v1::{
        ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding,
    };
    use k8s_openapi::api::apps::v1::DaemonSet;
    use k8s_openapi::api::core::v1::{ConfigMap, Pod, ServiceAccount};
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
                image_pull_secrets: vec!["a".into()],
                ..new(Component::Iam)
            },
        ];
        for object in variants.iter().flat_map(|settings| settings.objects().unwrap()) {
            let typed = match object.kind.as_str() {
                "ClusterRole" => json!(object.cast::<ClusterRole>()),
                "ClusterRoleBinding" => json!(object.cast::<ClusterRoleBinding>()),
                "ConfigMap" => json!(object.cast::<ConfigMap>()),
                "DaemonSet" => json!(object.cast::<DaemonSet>()),
                "Pod" => json!(object.cast::<Pod>()),
                "ServiceAccount" => json!(object.cast::<ServiceAccount>()),
                "ValidatingAdmissionPolicy" => json!(object.cast::<ValidatingAdmissionPolicy>()),
                _ => json!(object.cast::<ValidatingAdmissionPolicyBinding>()),
            };
            assert_eq!(&typed, object.json());
        }
    }
}
