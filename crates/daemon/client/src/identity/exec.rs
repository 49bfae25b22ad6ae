//! Runs a kubeconfig's exec credential plugin.

use std::io::IsTerminal;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::io::AsyncReadExt;

use super::source::{MAX_SECRET_LEN, Source};
use super::tls;
use super::token::Token;

const DAEMON_TIMEOUT: Duration = Duration::from_secs(60);
/// An operator may have to log in, for example in a browser.
const OPERATOR_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Plugin {
    pub exec: kubeconfig::Exec,
    /// The cluster that the plugin is told about, if it has `provideClusterInfo`.
    pub cluster: kubeconfig::Cluster,
    /// That cluster's CA bundle.
    pub authority: Option<Source>,
    /// Whether an operator's command runs the plugin, and not a daemon.
    pub is_operator: bool,
}

/// What a plugin prints.
#[derive(Deserialize)]
struct ExecCredential {
    status: ExecStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// The credentials in a plugin's output.
#[derive(Clone)]
pub struct PluginCredentials {
    pub token: Option<Token>,
    pub certificate: Option<Arc<CertifiedKey>>,
    expires: Option<Timestamp>,
}

impl PluginCredentials {
    fn parse(output: &[u8]) -> Result<Self> {
        // The parser's error is dropped, because it may quote a secret.
        let documents = yaml::Source::new(output, "").documents().unwrap_or_default();
        let printed = documents.first().and_then(|it| it.deserialize::<ExecCredential>().ok());
        let status = printed.context("it did not print an ExecCredential with a status")?.status;
        let given =
            |field, text: Option<String>| text.filter(|it| !it.is_empty()).map(|it| Source::Text(field, it));
        let token = given("token", status.token).as_ref().map(Token::read).transpose()?;
        let pair = given("clientCertificateData", status.client_certificate_data)
            .zip(given("clientKeyData", status.client_key_data));
        let certificate = pair.map(|(chain, key)| tls::read_certificate(&chain, &key)).transpose()?;
        ensure!(
            token.is_some() || certificate.is_some(),
            "it printed neither a token nor a certificate with its key"
        );
        Ok(Self {
            token,
            certificate,
            expires: status.expiration_timestamp.and_then(|text| text.parse().ok()),
        })
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= Timestamp::now())
    }
}

impl Plugin {
    pub async fn run(&self) -> Result<PluginCredentials> {
        let timeout = if self.is_operator { OPERATOR_TIMEOUT } else { DAEMON_TIMEOUT };
        let output = tokio::time::timeout(timeout, self.output()).await;
        let output = output.unwrap_or_else(|_| Err(anyhow!("it did not finish within {timeout:?}")));
        let credentials = output.and_then(|output| PluginCredentials::parse(&output));
        credentials
            .with_context(|| format!("the kubeconfig's exec plugin {} failed", self.exec.command.display()))
    }

    async fn output(&self) -> Result<Vec<u8>> {
        let exec = &self.exec;
        let is_interactive =
            self.is_operator && exec.interactive_mode != "Never" && std::io::stdin().is_terminal();
        let fix = if self.is_operator { "install it" } else { "put it in the image" };
        let mut child = tokio::process::Command::new(&exec.command)
            .args(&exec.args)
            .envs(exec.env.iter().map(|variable| (&variable.name, &variable.value)))
            .env("KUBERNETES_EXEC_INFO", self.exec_info(is_interactive).to_string())
            .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| anyhow!("it cannot be started: {error}; {fix}. {}", exec.install_hint))?;
        let mut output = Vec::new();
        if let Some(stdout) = child.stdout.take() {
            stdout.take(MAX_SECRET_LEN).read_to_end(&mut output).await?;
        }
        let status = child.wait().await?;
        ensure!(status.success(), "{status}; its own messages precede this one");
        Ok(output)
    }

    /// The plugin's input. Like client-go, it leaves out each field that is empty or false, except `config`.
    fn exec_info(&self, is_interactive: bool) -> Value {
        let mut spec = Map::from_iter([("interactive".to_owned(), is_interactive.into())]);
        if self.exec.provide_cluster_info {
            let authority = self.authority.as_ref().and_then(|source| source.read().ok()).unwrap_or_default();
            let mut cluster = json!({
                "server": self.cluster.server,
                "tls-server-name": self.cluster.tls_server_name,
                "insecure-skip-tls-verify": self.cluster.insecure_skip_tls_verify,
                "certificate-authority-data": BASE64_STANDARD.encode(authority),
                "proxy-url": self.cluster.proxy_url,
                "disable-compression": self.cluster.disable_compression,
                "config": self.cluster.exec_config(),
            });
            if let Some(fields) = cluster.as_object_mut() {
                fields.retain(|name, value| name == "config" || *value != "" && *value != false);
            }
            spec.insert("cluster".to_owned(), cluster);
        }
        json!({"apiVersion": self.exec.api_version, "kind": "ExecCredential", "spec": spec})
    }
}
