//! Asks the metadata service for credentials, as an AWS SDK does.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Request;
use serde::Deserialize;

const CREDENTIALS: &str = "/latest/meta-data/iam/security-credentials/";
const MAX_BODY_LEN: usize = 64 << 10;
/// An agent holds a request for up to a few seconds, while it learns of a new pod or waits for STS.
const TIMEOUT: Duration = Duration::from_secs(10);
/// kube2iam passes the token's request on, and an instance's hop limit may then drop the answer.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the name of the role for which the service at `address` gave keys. The keys themselves are dropped.
pub fn fetch_credentials(address: SocketAddr) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Credentials {
        access_key_id: String,
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let send = |request, timeout| -> Result<String> {
        let exchange = async {
            tokio::time::timeout(timeout, runtime::send_request(address, request, MAX_BODY_LEN)).await
        };
        let response = runtime.block_on(exchange).ok().context("no answer")??;
        let body = String::from_utf8_lossy(response.body());
        ensure!(response.status().is_success(), "{}: {:.800}", response.status(), body.trim());
        Ok(body.into_owned())
    };
    let for_token = Request::put("/latest/api/token").header("x-aws-ec2-metadata-token-ttl-seconds", 60);
    let token = send(for_token, TOKEN_TIMEOUT).ok();
    let get = |path: &str| {
        let request =
            token.iter().fold(Request::get(path), |it, token| it.header("x-aws-ec2-metadata-token", token));
        send(request, TIMEOUT)
    };
    let role = get(CREDENTIALS)?.trim().to_owned();
    // The parser's error could quote a key.
    let credentials = serde_json::from_str::<Credentials>(&get(&format!("{CREDENTIALS}{role}"))?).ok();
    ensure!(credentials.is_some_and(|it| !it.access_key_id.is_empty()), "the answer holds no keys");
    Ok(role)
}
