//! What runs in pods: boto3 and the Rust SDK, unmodified, and a poller with a short timeout.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use aws_config::imds::{self, credentials::ImdsCredentialsProvider};
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::provider::ProvideCredentials;
use testbed::iam::{BASE_ARN, CREDENTIALS, metadata_address};
use testbed::{Daemon, Family, Host, WAIT_TIMEOUT};

use crate::fixture::Fixture;

const POLL_TIMEOUT: Duration = Duration::from_millis(300);

/// Starts a Python script. Only boto3's timeout is raised, for a busy machine.
pub fn python(fixture: &Fixture, pod: &Host, script: &str) -> Daemon {
    let mut command = fixture.aws.command("python3");
    pod.start(
        "boto3",
        command.env("AWS_METADATA_SERVICE_TIMEOUT", WAIT_TIMEOUT.as_secs().to_string()).args(["-c", script]),
    )
}

/// The Rust SDK's metadata client. Like one process, it keeps its IMDSv2 token for six hours.
pub struct RustSdk {
    pod: Host,
    client: imds::Client,
}

impl RustSdk {
    pub fn new(pod: &Host) -> Self {
        let endpoint = format!("http://{}", metadata_address(Family::V4));
        let client =
            imds::Client::builder().configure(&configuration()).endpoint(endpoint).expect("it is a URL");
        let client = client.connect_timeout(WAIT_TIMEOUT).read_timeout(WAIT_TIMEOUT).max_attempts(1).build();
        Self { pod: pod.clone(), client }
    }

    /// Fetches credentials. Returns the role that STS says they belong to, and the time until their advertised expiry.
    pub fn role(&self, fixture: &Fixture) -> Result<(String, Duration), String> {
        let provider =
            ImdsCredentialsProvider::builder().configure(&configuration()).imds_client(self.client.clone());
        let keys =
            self.block_on(provider.build().provide_credentials()).map_err(|error| format!("{error:?}"))?;
        let left =
            keys.expiry().and_then(|end| end.duration_since(SystemTime::now()).ok()).unwrap_or_default();
        Ok((fixture.aws.owner(keys.access_key_id()).trim_start_matches(BASE_ARN).to_owned(), left))
    }

    pub fn get(&self, path: &str) -> Option<String> {
        self.block_on(self.client.get(path)).ok().map(Into::into)
    }

    fn block_on<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start a runtime");
        self.pod.run(|| runtime().block_on(work))
    }
}

fn configuration() -> ProviderConfig {
    ProviderConfig::without_region()
        .with_behavior_version(Some(aws_config::BehaviorVersion::latest()))
        .with_http_client(aws_smithy_http_client::Builder::new().build_http())
}

/// The listed role and its access key, if both arrive quickly. `None` may be just a slow answer, so a test must not
/// take it for a refusal.
pub fn poll(pod: &Host, family: Family) -> Option<(String, String)> {
    let fetch = |path: &str| {
        let mut stream = TcpStream::connect_timeout(&metadata_address(family), POLL_TIMEOUT).ok()?;
        let mut answer = String::new();
        stream.set_read_timeout(Some(POLL_TIMEOUT)).ok()?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).ok()?;
        stream.read_to_string(&mut answer).ok()?;
        let (head, body) = answer.split_once("\r\n\r\n")?;
        head.contains(" 200 ").then(|| body.to_owned())
    };
    pod.run(|| {
        let name = fetch(CREDENTIALS)?;
        let keys: serde_json::Value = fetch(&format!("{CREDENTIALS}{name}"))?.parse().ok()?;
        Some((name, keys["AccessKeyId"].as_str()?.to_owned()))
    })
}
