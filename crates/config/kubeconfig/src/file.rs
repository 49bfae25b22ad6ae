//! The fields of a kubeconfig file. As in client-go, an empty string means that a field is not set.
//!
//! No type here implements `Debug`, because any of them may hold a credential.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Problem};

/// The name of the cluster extension that is passed to an exec plugin.
const EXEC_EXTENSION: &str = "client.authentication.k8s.io/exec";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct File {
    pub current_context: String,
    pub contexts: Vec<NamedContext>,
    pub clusters: Vec<NamedCluster>,
    pub users: Vec<NamedUser>,
}

impl File {
    /// Parses the first document whose kind is `Config` or is left out. A file with no document is empty.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self, Error> {
        let documents = yaml::Source::new(bytes, name).documents()?;
        let kinds = Vec::from_iter(documents.iter().map(|document| document.get("kind")?.as_str()));
        if let Some(index) = kinds.iter().position(|kind| kind.is_none_or(|kind| kind == "Config")) {
            return Ok(yaml::typed(&documents[index], name)?);
        }
        let problem = match kinds.first().copied().flatten() {
            None => return Ok(Self::default()),
            Some("KubeProxyConfiguration") => Problem::ProxyConfiguration,
            Some(kind) => Problem::WrongKind(kind.to_owned()),
        };
        Err(Error::Invalid { name: name.to_owned(), problem })
    }

    /// Reads a file, and records its directory in each cluster and user.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut file = Self::parse(&yaml::read_file(path)?, &path.display().to_string())?;
        let mut directory = std::path::absolute(path).unwrap_or_default();
        directory.pop();
        for entry in &mut file.clusters {
            entry.cluster.directory.clone_from(&directory);
        }
        for entry in &mut file.users {
            entry.user.directory.clone_from(&directory);
        }
        Ok(file)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NamedContext {
    pub name: String,
    pub context: Context,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NamedCluster {
    pub name: String,
    pub cluster: Cluster,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct NamedUser {
    pub name: String,
    pub user: User,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Context {
    pub cluster: String,
    pub user: String,
    pub namespace: String,
}

/// An API server, and how to reach and verify it.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[allow(missing_docs, reason = "these are the kubeconfig's own fields")]
pub struct Cluster {
    pub server: String,
    pub tls_server_name: String,
    pub insecure_skip_tls_verify: bool,
    pub certificate_authority: String,
    pub certificate_authority_data: String,
    pub proxy_url: String,
    pub disable_compression: bool,
    extensions: Vec<Extension>,
    /// The directory that relative paths start from. Empty if the kubeconfig was not read from a file.
    #[serde(skip)]
    pub directory: PathBuf,
}

impl Cluster {
    /// The settings that an exec plugin receives as `spec.cluster.config`.
    pub fn exec_config(&self) -> Option<&serde_json::Value> {
        self.extensions.iter().find(|entry| entry.name == EXEC_EXTENSION).map(|entry| &entry.extension)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Extension {
    name: String,
    extension: serde_json::Value,
}

/// Credentials, and whom to impersonate. The `_data` fields are in base64.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
#[allow(missing_docs, reason = "these are the kubeconfig's own fields")]
pub struct User {
    pub client_certificate: String,
    pub client_certificate_data: String,
    pub client_key: String,
    pub client_key_data: String,
    pub token: String,
    #[serde(rename = "tokenFile")]
    pub token_file: String,
    pub username: String,
    pub password: String,
    pub exec: Option<Exec>,
    pub auth_provider: Option<AuthProvider>,
    pub r#as: String,
    pub as_uid: String,
    pub as_groups: Vec<String>,
    pub as_user_extra: BTreeMap<String, Vec<String>>,
    /// The directory that relative paths start from. Empty if the kubeconfig was not read from a file.
    #[serde(skip)]
    pub directory: PathBuf,
}

/// A credential plugin: a program that prints a token or a client certificate.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "these are the kubeconfig's own fields")]
pub struct Exec {
    pub command: PathBuf,
    pub api_version: String,
    pub args: Vec<String>,
    pub env: Vec<EnvVar>,
    pub install_hint: String,
    pub provide_cluster_info: bool,
    pub interactive_mode: String,
}

/// An environment variable for a credential plugin.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
#[allow(missing_docs, reason = "these are the kubeconfig's own fields")]
pub struct EnvVar {
    pub name: String,
    pub value: String,
}

/// The mechanism that exec plugins replaced. kubectl still has its `oidc` provider.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct AuthProvider {
    /// The provider's settings.
    pub config: OidcConfig,
}

/// The settings of the `oidc` auth provider.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct OidcConfig {
    /// The bearer token, which kubectl renews in the file.
    pub id_token: String,
}
