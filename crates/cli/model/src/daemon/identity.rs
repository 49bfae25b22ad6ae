//! Whom the API server will take a daemon for.

use std::path::Path;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};

use super::{Daemon, Fetch, Mounted, Program, Unresolved};

/// Where a pod's token is mounted, without the leading `/var`. `/var/run` is a link to `/run`, so both are in use.
const TOKEN_PATH: &str = "/run/secrets/kubernetes.io/serviceaccount/token";

/// Whom the API server will take a daemon for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Identity {
    /// A ServiceAccount.
    ServiceAccount { namespace: String, name: String },
    /// The subject of a client certificate.
    User { name: String, groups: Vec<String> },
    /// The daemon connects without credentials.
    Anonymous,
    /// The pod has no token and no kubeconfig, so the daemon does not connect at all.
    None,
}

impl Identity {
    /// The user name and the groups that the server sees.
    pub fn user(&self) -> Option<(String, Vec<String>)> {
        let (name, mut groups) = match self {
            Self::ServiceAccount { namespace, name } => (
                format!("system:serviceaccount:{namespace}:{name}"),
                vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")],
            ),
            Self::User { name, groups } => (name.clone(), groups.clone()),
            Self::Anonymous => {
                return Some(("system:anonymous".into(), vec!["system:unauthenticated".into()]));
            }
            Self::None => return None,
        };
        groups.push("system:authenticated".to_owned());
        Some((name, groups))
    }

    /// That of a daemon which uses the token that is mounted in its pod.
    pub(super) fn in_cluster(daemon: &Daemon) -> Self {
        let workload = &daemon.workload;
        let is_mounted = daemon.mounted_at(&format!("/var{TOKEN_PATH}")) == Some(Mounted::Token);
        let has_no_token = workload.pod_spec.automount_service_account_token == Some(false) && !is_mounted;
        // kiam's agent talks to kiam's server, and not to the API.
        let needs_none = daemon.program == Program::Kiam && workload.service_account() == "default";
        if workload.is_static_pod() || has_no_token || needs_none { Self::None } else { Self::of_pod(daemon) }
    }

    /// That of the `user` in the kubeconfig at `path`.
    pub(super) fn of_kubeconfig(
        daemon: &Daemon,
        path: &str,
        user: &kubeconfig::User,
        fetch: Fetch<'_>,
    ) -> Result<Self, Unresolved> {
        let beside_kubeconfig =
            |file: &str| Path::new(path).with_file_name("").join(file).display().to_string();
        // The server tries the certificate before the token.
        if !user.client_certificate_data.is_empty() {
            let encoded = user.client_certificate_data.replace(char::is_whitespace, "");
            Self::of_certificate(&BASE64_STANDARD.decode(encoded).unwrap_or_default())
        } else if !user.client_certificate.is_empty() {
            Self::of_certificate(
                &daemon.read_file(&beside_kubeconfig(&user.client_certificate), fetch)?.content,
            )
        } else if !user.token_file.is_empty() {
            let path = beside_kubeconfig(&user.token_file);
            match daemon.mounted_at(&path) {
                Some(Mounted::Token) => Ok(Self::of_pod(daemon)),
                None if path.ends_with(TOKEN_PATH) => Ok(Self::in_cluster(daemon)),
                _ => Self::of_token(&String::from_utf8_lossy(&daemon.read_file(&path, fetch)?.content)),
            }
        } else if !user.token.is_empty() {
            Self::of_token(&user.token)
        } else if user.exec.is_some() || user.auth_provider.is_some() || !user.username.is_empty() {
            Err(Unresolved::Hidden("its kubeconfig logs in by a plugin or a password".to_owned()))
        } else {
            Ok(Self::Anonymous)
        }
    }

    /// Only a ServiceAccount's token names its owner. The token is decoded here, and never sent anywhere.
    pub(super) fn of_token(token: &str) -> Result<Self, Unresolved> {
        #[derive(serde::Deserialize)]
        struct Claims {
            sub: String,
        }
        let account = || {
            let claims = BASE64_URL_SAFE_NO_PAD.decode(token.trim().split('.').nth(1)?).ok()?;
            let Claims { sub } = serde_json::from_slice(&claims).ok()?;
            let (namespace, name) = sub.strip_prefix("system:serviceaccount:")?.split_once(':')?;
            Some(Self::ServiceAccount { namespace: namespace.to_owned(), name: name.to_owned() })
        };
        account().ok_or_else(|| Unresolved::Hidden("its token does not say whose it is".to_owned()))
    }

    fn of_pod(daemon: &Daemon) -> Self {
        let workload = &daemon.workload;
        Self::ServiceAccount {
            namespace: workload.namespace().to_owned(),
            name: workload.service_account().to_owned(),
        }
    }

    /// Kubernetes takes the common name for the user, and the organizations for the groups.
    fn of_certificate(pem: &[u8]) -> Result<Self, Unresolved> {
        let user = || {
            let block = pem::parse_many(pem).ok()?.into_iter().find(|it| it.tag() == "CERTIFICATE")?;
            let subject = x509_cert::Certificate::from_der(block.contents()).ok()?.tbs_certificate.subject;
            let values = |oid| {
                let attributes = subject.0.iter().flat_map(|it| it.0.iter()).filter(move |it| it.oid == oid);
                attributes.map(|it| String::from_utf8_lossy(it.value.value()).into_owned())
            };
            Some(Self::User {
                name: values(COMMON_NAME).next()?,
                groups: values(ORGANIZATION_NAME).collect(),
            })
        };
        user().ok_or_else(|| Unresolved::Hidden("its client certificate cannot be read".to_owned()))
    }
}
