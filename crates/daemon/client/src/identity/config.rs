//! The settings for reaching an API server, before any file that they name is read: client-go's `rest.Config`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use kubeconfig::{Cluster, User};

use super::exec::Plugin;
use super::source::Source;

/// Where the kubelet mounts a pod's ServiceAccount.
pub const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";

#[derive(Clone, Default)]
pub struct RestConfig {
    pub server: Option<String>,
    pub server_name: Option<String>,
    pub proxy_url: Option<String>,
    /// Whether the server's certificate is left unverified.
    pub is_insecure: bool,
    /// Whether `--insecure` set `is_insecure`. The flag still applies when the kubeconfig is read again.
    pub has_insecure_flag: bool,
    /// The CA bundle. Without one, the system's roots are used.
    pub authority: Option<Source>,
    /// The client certificate's chain, and its key.
    pub certificate: Option<(Source, Source)>,
    pub token: Option<Source>,
    /// The kubeconfig's inline `token`, which is used until its `tokenFile` can be read.
    pub fallback_token: Option<Source>,
    /// `user:password`.
    pub basic_auth: Option<Vec<u8>>,
    pub plugin: Option<Arc<Plugin>>,
    /// The `Impersonate-*` headers.
    pub impersonation: HeaderMap,
}

impl RestConfig {
    /// Validates a kubeconfig's cluster and user, as client-go does.
    pub fn from_kubeconfig(cluster: Cluster, user: User) -> Result<Self> {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let file = |directory: &Path, path| given(path).map(|path| Source::File(directory.join(path)));
        let data = |field, text| given(text).map(|text| Source::Base64(field, text));
        let authority = data("certificate-authority-data", &cluster.certificate_authority_data)
            .or(file(&cluster.directory, &cluster.certificate_authority));
        let chain = data("client-certificate-data", &user.client_certificate_data)
            .or(file(&user.directory, &user.client_certificate));
        let key = data("client-key-data", &user.client_key_data).or(file(&user.directory, &user.client_key));
        let inline_token = given(&user.token).map(|token| Source::Text("token", token));
        let mut tokens = file(&user.directory, &user.token_file).into_iter().chain(inline_token);

        ensure!(
            user.auth_provider.is_none(),
            "its user has an auth-provider, which Kubernetes has retired; use exec, tokenFile or a certificate"
        );
        ensure!(
            authority.is_none() || !cluster.insecure_skip_tls_verify,
            "its cluster has both a certificate authority and insecure-skip-tls-verify; remove the latter"
        );
        ensure!(
            chain.is_none() || key.is_some(),
            "its user has a client-certificate but no client-key; give both"
        );
        let plugin = user.exec.clone().map(|mut exec| {
            ensure!(
                !exec.command.as_os_str().is_empty() && !exec.api_version.is_empty(),
                "its user has an exec plugin that lacks its command or apiVersion; give both"
            );
            // A bare name is looked up in PATH, and any other command is relative to the kubeconfig.
            if exec.command.components().count() > 1 {
                exec.command = PathBuf::from_iter([&user.directory, &exec.command]);
            }
            Ok(Arc::new(Plugin {
                exec,
                cluster: cluster.clone(),
                authority: authority.clone(),
                is_operator: false,
            }))
        });
        Ok(Self {
            server: given(&cluster.server),
            server_name: given(&cluster.tls_server_name),
            proxy_url: given(&cluster.proxy_url),
            is_insecure: cluster.insecure_skip_tls_verify,
            has_insecure_flag: false,
            authority,
            certificate: chain.zip(key),
            token: tokens.next(),
            fallback_token: tokens.next(),
            basic_auth: given(&user.username).map(|name| format!("{name}:{}", user.password).into()),
            plugin: plugin.transpose()?,
            impersonation: impersonation(&user)
                .context("its user has an `as` field that cannot be sent as a header; correct it")?,
        })
    }

    /// The pod's ServiceAccount. With `has_other_servers`, the environment need not name a server.
    pub fn in_cluster(has_other_servers: bool) -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let server = variable(HOST_VARIABLE).zip(variable(PORT_VARIABLE)).map(|(host, port)| {
            let needs_brackets = host.parse::<std::net::Ipv6Addr>().is_ok();
            if needs_brackets { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
        });
        let [token, authority] = ["token", "ca.crt"].map(|name| Path::new(SERVICE_ACCOUNT).join(name));
        ensure!(
            server.is_some() || has_other_servers && token.exists(),
            "no kubeconfig or --master is given, and {HOST_VARIABLE} and {PORT_VARIABLE} are not both set, as they \
             are in a pod; pass --kubeconfig, or set clientConnection.kubeconfig in the --config file"
        );
        ensure!(
            token.exists(),
            "no kubeconfig or --master is given, and there is no ServiceAccount token at {SERVICE_ACCOUNT}/token; \
             set automountServiceAccountToken on the pod, or pass --kubeconfig"
        );
        // As in client-go, the system's roots are used if ca.crt is not mounted.
        let authority = authority.try_exists().unwrap_or(true).then_some(Source::File(authority));
        Ok(Self { server, authority, token: Some(Source::File(token)), ..Self::default() })
    }

    /// Applies kube2iam's `--insecure`.
    pub fn set_insecure_flag(&mut self) {
        (self.authority, self.is_insecure, self.has_insecure_flag) = (None, true, true);
    }

    /// Whether both have the same server and kind of identity. A half-written kubeconfig usually does not.
    pub fn is_compatible(&self, other: &Self) -> bool {
        let kind = |config: &Self| [config.has_credentials(), config.impersonation.is_empty()];
        self.server == other.server && kind(self) == kind(other)
    }

    /// Whether there is a certificate, token or password. An exec plugin is then never run.
    pub fn has_static_credentials(&self) -> bool {
        self.certificate.is_some() || self.token.is_some() || self.basic_auth.is_some()
    }

    pub fn has_credentials(&self) -> bool {
        self.has_static_credentials() || self.plugin.is_some()
    }
}

/// The headers for a user's `as` fields. Ignoring those fields would give a daemon more permissions than intended.
pub fn impersonation(user: &User) -> Option<HeaderMap> {
    let mut pairs = vec![("user".to_owned(), &user.r#as), ("uid".to_owned(), &user.as_uid)];
    pairs.extend(user.as_groups.iter().map(|group| ("group".to_owned(), group)));
    for (key, values) in &user.as_user_extra {
        let key = form_urlencoded::byte_serialize(key.as_bytes()).collect::<String>().replace('+', "%20");
        pairs.extend(values.iter().map(|value| (format!("extra-{key}"), value)));
    }
    let mut headers = HeaderMap::new();
    for (name, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let name = HeaderName::try_from(format!("impersonate-{name}")).ok()?;
        headers.try_append(name, HeaderValue::from_bytes(value.as_bytes()).ok()?).ok()?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a kubeconfig in `/etc/proxy` whose cluster and user have these fields.
    fn read(cluster: &str, user: &str) -> Result<RestConfig> {
        let text = format!("clusters: [{{cluster: {{{cluster}}}}}]\nusers: [{{user: {{{user}}}}}]");
        let chosen = kubeconfig::choose(text.as_bytes(), "kubeconfig").unwrap();
        let (mut cluster, mut user) = (chosen.cluster.unwrap(), chosen.user);
        (cluster.directory, user.directory) = ("/etc/proxy".into(), "/etc/proxy".into());
        RestConfig::from_kubeconfig(cluster, user)
    }

    fn error(cluster: &str, user: &str) -> String {
        read(cluster, user).err().unwrap().to_string()
    }

    #[test]
    fn paths_are_relative_to_the_kubeconfig() {
        let config =
            read("certificate-authority: ca.crt", "exec: {command: ./plugin, apiVersion: v1}").unwrap();
        assert_eq!(config.authority.unwrap().to_string(), "/etc/proxy/ca.crt");
        assert_eq!(config.plugin.unwrap().exec.command, Path::new("/etc/proxy/plugin"));
    }

    #[test]
    fn a_token_file_is_preferred_to_an_inline_token() {
        let config = read("", "token: inline, tokenFile: ../token").unwrap();
        assert_eq!(config.token.unwrap().to_string(), "/etc/proxy/../token");
        assert_eq!(config.fallback_token.unwrap().to_string(), "the field token");
    }

    #[test]
    fn impersonation_becomes_headers() {
        let config = read("", "as: ann, as-groups: [a, b], as-user-extra: {x.io/y: [z]}").unwrap();
        let headers: Vec<_> =
            config.impersonation.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        let expected = [r#"user="ann""#, r#"group="a""#, r#"group="b""#, r#"extra-x.io%2fy="z""#];
        assert_eq!(headers, expected.map(|header| format!("impersonate-{header}")));
    }

    #[test]
    fn a_name_that_cannot_be_a_header_is_an_error() {
        assert!(error("", "as: \"a\\nb\"").contains("header"));
    }

    #[test]
    fn a_client_certificate_needs_its_key() {
        assert!(error("", "client-certificate: chain.pem").contains("give both"));
    }

    #[test]
    fn an_exec_plugin_needs_its_api_version() {
        assert!(error("", "exec: {command: plugin}").contains("apiVersion"));
    }

    #[test]
    fn an_auth_provider_is_an_error() {
        assert!(error("", "auth-provider: {name: oidc}").contains("auth-provider"));
    }

    #[test]
    fn a_ca_conflicts_with_skipping_verification() {
        assert!(
            error("insecure-skip-tls-verify: true, certificate-authority: ca", "")
                .contains("remove the latter")
        );
    }
}
