//! From settings to objects.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::daemon::{Daemon, HOST_IDENTITY_FOLDER};
use crate::pod::{self, CONFIG_ANNOTATION, without_empty};
use crate::servers::{self, Server};
use crate::{CHECKSUM_ANNOTATION, Component, Error, Right, STARTUP_TAINT_RIGHT, Settings, Style};
use crate::{check, placement, policy};

const RBAC: &str = "rbac.authorization.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

impl Settings {
    /// The objects, in the order to apply them. The last is the DaemonSet, or the static Pod.
    pub fn objects(&self) -> Result<Vec<Value>, Error> {
        let (servers, daemon) = self.resolve()?;
        if self.style == Style::StaticPod {
            return Ok(vec![self.static_pod(&daemon)]);
        }
        let mut objects = vec![self.namespaced("v1", "ServiceAccount")];
        objects.extend(self.permissions());

        let server = servers.first().filter(|_| self.style == Style::ConfigMap);
        let files = [("config.conf", daemon.config.clone()), ("kubeconfig.conf", server.map(kubeconfig))];
        let files: Vec<_> = files.into_iter().filter_map(|(name, text)| Some((name, text?))).collect();
        let mut checksum = None;
        if !files.is_empty() {
            let content: String = files.iter().map(|(_, text)| text.as_str()).collect();
            let hash = digest(&SHA256, content.as_bytes());
            checksum = Some(hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect());
            objects.push(with(self.namespaced("v1", "ConfigMap"), "data", Value::from_iter(files)));
        }
        objects.push(self.daemon_set(&daemon, checksum));
        Ok(objects)
    }

    /// What will work, but probably not as meant. Empty if [`objects`](Self::objects) fails.
    pub fn warnings(&self) -> Vec<String> {
        self.resolve().map(|(_, daemon)| daemon.warnings).unwrap_or_default()
    }

    /// The objects as one file. A static pod is headed by what to do with it.
    pub fn to_yaml(&self) -> Result<String, Error> {
        let documents: Vec<_> = self.objects()?.iter().map(yaml::to_yaml).collect();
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

    fn resolve(&self) -> Result<(Vec<Server>, Daemon), Error> {
        let mut problems = Vec::new();
        check::names(self, &mut problems);
        check::combination(self, &mut problems);
        placement::check(self, &mut problems);
        let servers = servers::parse_all(self, &mut problems);
        match Daemon::new(self, &servers) {
            Ok(daemon) => {
                check::volumes(&pod::spec(self, &daemon), &mut problems);
                if problems.is_empty() {
                    return Ok((servers, daemon));
                }
            }
            Err(more) => problems.extend(more),
        }
        Err(Error(problems))
    }

    /// The policy comes before the right that it confines.
    fn permissions(&self) -> Vec<Value> {
        let (name, version) = (self.component.object_name(), format!("{RBAC}/v1"));
        let mut objects = Vec::new();
        if let Some(key) = &self.startup_taint {
            let spec = policy::spec(&format!("system:serviceaccount:{}:{name}", self.namespace), key);
            objects.push(with(self.global(ADMISSION, "ValidatingAdmissionPolicy"), "spec", spec));
            let spec = json!({"policyName": name, "validationActions": ["Deny"]});
            objects.push(with(self.global(ADMISSION, "ValidatingAdmissionPolicyBinding"), "spec", spec));
        }
        if self.component == Component::Iam {
            let for_taint = self.startup_taint.as_ref().map(|_| &STARTUP_TAINT_RIGHT);
            let rules = self.component.rights().iter().chain(for_taint).map(Right::rule).collect();
            objects.push(with(self.global(&version, "ClusterRole"), "rules", rules));
        }
        let mut binding = self.global(&version, "ClusterRoleBinding");
        binding["roleRef"] =
            json!({"apiGroup": RBAC, "kind": "ClusterRole", "name": self.component.cluster_role()});
        binding["subjects"] = json!([{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}]);
        objects.push(binding);
        objects
    }

    fn daemon_set(&self, daemon: &Daemon, checksum: Option<String>) -> Value {
        let metadata = self.pod_metadata(json!({}), CHECKSUM_ANNOTATION, checksum);
        let spec = json!({
            "selector": {"matchLabels": self.component.labels()},
            // A version that fails, also just after becoming ready, gets no further than one node. Two pods
            // on a node would want the same ports.
            "minReadySeconds": 5,
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0}},
            "template": {"metadata": metadata, "spec": pod::spec(self, daemon)},
        });
        with(self.namespaced("apps/v1", "DaemonSet"), "spec", spec)
    }

    fn static_pod(&self, daemon: &Daemon) -> Value {
        let mut pod = self.namespaced("v1", "Pod");
        pod["metadata"] = self.pod_metadata(pod["metadata"].take(), CONFIG_ANNOTATION, daemon.config.clone());
        with(pod, "spec", pod::spec(self, daemon))
    }

    fn pod_metadata(&self, mut metadata: Value, annotation: &str, text: Option<String>) -> Value {
        metadata["labels"] = json!(self.pod_labels);
        for (key, value) in self.component.labels().as_object().into_iter().flatten() {
            metadata["labels"][key] = value.clone();
        }
        let mut annotations = self.pod_annotations.clone();
        annotations.extend(text.map(|text| (annotation.to_owned(), text)));
        if self.component == Component::Iam {
            annotations.insert(iam::RESTRICTS_BY_DEFAULT.to_owned(), "true".to_owned());
        }
        without_empty(with(metadata, "annotations", json!(annotations)))
    }

    fn global(&self, version: &str, kind: &str) -> Value {
        self.object(version, kind, None)
    }

    fn namespaced(&self, version: &str, kind: &str) -> Value {
        self.object(version, kind, Some(&self.namespace))
    }

    fn object(&self, version: &str, kind: &str, namespace: Option<&str>) -> Value {
        let (name, labels) = (self.component.object_name(), self.component.labels());
        let metadata = without_empty(json!({"name": name, "namespace": namespace, "labels": labels}));
        json!({"apiVersion": version, "kind": kind, "metadata": metadata})
    }
}

fn with(mut object: Value, key: &str, value: Value) -> Value {
    object[key] = value;
    object
}

/// It holds no credential, only the paths of the pod's own.
fn kubeconfig(server: &Server) -> String {
    format!(
        "apiVersion: v1
kind: Config
clusters:
- name: default
  cluster:
    server: {}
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
",
        server.url
    )
}
