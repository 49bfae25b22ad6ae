//! Credentials from a program that the kubeconfig names.

use std::io::IsTerminal;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::profile::{MAX_SECRET_LEN, Profile, Source};
use super::tls;
use super::token::Token;

const TIME_LIMIT: Duration = Duration::from_secs(60);
const LOGIN_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Plugin {
    pub exec: kubeconfig::Exec,
    /// Whether a person runs us, who may have to log in.
    pub is_attended: bool,
    /// What the cluster's entry holds for plugins.
    pub cluster_config: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Output {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

/// What a plugin gave.
#[derive(Clone)]
pub struct Issued {
    pub token: Option<Token>,
    pub certificate: Option<Arc<CertifiedKey>>,
    expires: Option<Timestamp>,
}

impl Issued {
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= Timestamp::now())
    }
}

impl Plugin {
    pub async fn run(&self, profile: &Profile) -> Result<Issued, String> {
        let limit = if self.is_attended { LOGIN_LIMIT } else { TIME_LIMIT };
        let output = tokio::time::timeout(limit, self.output(profile)).await;
        let output = output.unwrap_or_else(|_| Err(format!("did not finish within {limit:?}")));
        let issued = output.and_then(|output| interpret(&output));
        issued
            .map_err(|cause| format!("the kubeconfig's exec plugin {} {cause}", self.exec.command.display()))
    }

    fn is_interactive(&self) -> bool {
        self.is_attended && self.exec.interactive_mode != "Never" && std::io::stdin().is_terminal()
    }

    async fn output(&self, profile: &Profile) -> Result<Vec<u8>, String> {
        let mut child = tokio::process::Command::new(&self.exec.command)
            .args(&self.exec.args)
            .envs(self.exec.env.iter().map(|variable| (&variable.name, &variable.value)))
            .env("KUBERNETES_EXEC_INFO", self.request(profile).to_string())
            .stdin(if self.is_interactive() { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| {
                let mend = if self.is_attended { "install it" } else { "put it in the image" };
                format!("cannot be started: {error}; {mend}. {}", self.exec.install_hint)
            })?;
        let mut output = Vec::new();
        if let Some(stdout) = child.stdout.take() {
            stdout
                .take(MAX_SECRET_LEN)
                .read_to_end(&mut output)
                .await
                .map_err(|error| format!("cannot be read: {error}"))?;
        }
        match child.wait().await {
            Ok(status) if status.success() => Ok(output),
            Ok(status) => Err(format!("failed with {status}; its own messages precede this one")),
            Err(error) => Err(format!("was lost: {error}")),
        }
    }

    fn request(&self, profile: &Profile) -> serde_json::Value {
        let mut spec = serde_json::json!({ "interactive": self.is_interactive() });
        if self.exec.provide_cluster_info {
            let authority = profile.authority.as_ref().and_then(|source| source.read().ok());
            spec["cluster"] = serde_json::json!({
                "server": profile.server,
                "tls-server-name": profile.server_name,
                "insecure-skip-tls-verify": profile.skips_verification,
                "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem)),
                "proxy-url": profile.proxy_url,
                "config": self.cluster_config,
            });
        }
        serde_json::json!({ "apiVersion": self.exec.api_version, "kind": "ExecCredential", "spec": spec })
    }
}

fn interpret(output: &[u8]) -> Result<Issued, String> {
    let output = yaml::documents::<Output>(output, "its output").unwrap_or_default().into_iter().next();
    let status = output.ok_or("did not print an ExecCredential with a status")?.status;
    let given =
        |field, text: Option<String>| text.filter(|it| !it.is_empty()).map(|it| Source::Text(field, it));
    let unusable = |cause| format!("printed something unusable: {cause}");
    let token =
        given("token", status.token).map(|source| Token::read(&source)).transpose().map_err(unusable)?;
    let pair = given("clientCertificateData", status.client_certificate_data)
        .zip(given("clientKeyData", status.client_key_data));
    let certificate =
        pair.map(|(chain, key)| tls::read_certificate(&chain, &key)).transpose().map_err(unusable)?;
    if token.is_none() && certificate.is_none() {
        return Err("printed neither a token nor a certificate with its key".to_owned());
    }
    Ok(Issued { token, certificate, expires: status.expiration_timestamp.and_then(|text| text.parse().ok()) })
}
