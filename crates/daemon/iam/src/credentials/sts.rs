//! AssumeRole, through the AWS SDK.

use std::error::Error as _;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, imds};
use aws_sdk_sts::error::{ProvideErrorMetadata, SdkError};
use client::{Backoff, Outbound};
use jiff::Timestamp;

use super::http::for_sdk;
use super::{Assumption, Grant, Issuer, Refusal, RefusalKind};
use crate::Error;
use crate::metadata::Upstream;
use iam_config::role_name;

const ATTEMPT_LIMIT: Duration = Duration::from_secs(5);
const CALL_LIMIT: Duration = Duration::from_secs(12);
const MAX_MESSAGE_LEN: usize = 500;

#[derive(Clone)]
pub struct Sts(aws_sdk_sts::Client);

impl Sts {
    /// Uses the SDK's usual chain of credentials, in which `upstream` is the only metadata service.
    pub async fn new(upstream: &Upstream) -> Result<Self, Error> {
        let region = region(upstream).await?;
        tracing::info!("Using STS in the region {region}");
        let bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let outbound = Outbound::from_environment(bundle.as_deref());
        let http = for_sdk(outbound.map_err(|cause| Error::Flags(vec![format!("AWS_CA_BUNDLE: {cause}")]))?);
        let providers = ProviderConfig::without_region()
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_region(Some(region.clone()))
            .with_http_client(http.clone());
        let imds = imds_client(upstream.address, &providers)?;
        // A profile with `credential_source` would otherwise get a client of the default address.
        let for_profiles = ImdsCredentialsProvider::builder().configure(&providers).imds_client(imds.clone());
        let chain = DefaultCredentialsChain::builder()
            .with_custom_credential_source("Ec2InstanceMetadata", for_profiles.build())
            .configure(providers)
            .region(region.clone())
            .imds_client(imds);
        let limits =
            TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_LIMIT).operation_timeout(CALL_LIMIT);
        let loader = aws_config::defaults(BehaviorVersion::latest())
            .http_client(http)
            .region(region)
            .credentials_provider(chain.build().await)
            .timeout_config(limits.build());
        Ok(Self(aws_sdk_sts::Client::new(&loader.load().await)))
    }

    /// Returns once STS has accepted the node's credentials, and tells `report` of each failure until then.
    pub async fn reach(&self, report: impl Fn(String)) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
        // The call needs no permission, but the policy of a VPC endpoint may deny it.
        while let Err(error) = Box::pin(self.0.get_caller_identity().send()).await {
            match explain(&error, None) {
                Refusal { kind: RefusalKind::Denied, .. } => break,
                refusal => report(refusal.explanation),
            }
            tokio::time::sleep(backoff.next()).await;
        }
    }
}

impl Issuer for Sts {
    async fn assume(&self, assumption: &Assumption, lifetime: Duration) -> Result<Grant, Refusal> {
        let call = (self.0.assume_role().role_arn(&assumption.arn))
            .role_session_name(&assumption.session_name)
            .set_external_id(assumption.external_id.clone())
            .set_duration_seconds(lifetime.as_secs().try_into().ok());
        let answer = call.send().await.map_err(|error| explain(&error, Some(&assumption.arn)))?;
        let grant = answer.credentials().and_then(|keys| {
            let parts = [keys.access_key_id(), keys.secret_access_key(), keys.session_token()];
            let expiration = Timestamp::from_second(keys.expiration().secs()).ok()?;
            (!parts.contains(&"")).then(|| Grant::new(parts, expiration))
        });
        grant.filter(Grant::is_usable).ok_or_else(|| {
            Refusal::unavailable("STS gave no credentials that are valid now; check the node's clock")
        })
    }
}

/// The SDK's own search would end at the default metadata address, so the last step is ours.
async fn region(upstream: &Upstream) -> Result<Region, Error> {
    let configured = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    match configured.region().await.filter(|region| !region.as_ref().is_empty()) {
        Some(region) => Ok(region),
        None => upstream.discover("meta-data/placement/region", "AWS_REGION").await.map(Region::new),
    }
}

/// It never goes through a proxy, which would see the node's keys and answer with its own.
fn imds_client(address: SocketAddr, providers: &ProviderConfig) -> Result<imds::Client, Error> {
    let direct = providers.clone().with_http_client(for_sdk(Outbound::direct()));
    let builder = imds::Client::builder().configure(&direct).endpoint(format!("http://{address}"));
    Ok(builder.map_err(|error| Error::Flags(vec![format!("--metadata-addr: {error}")]))?.build())
}

fn explain<E>(error: &SdkError<E>, role: Option<&str>) -> Refusal
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let Some(code) = error.code() else {
        // The SDK's fuller form prints whole answers, and what a credential source says is not for pods.
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let causes: Vec<_> = causes.map(|cause| first_line(&cause.to_string())).collect();
        let status = error.raw_response().map(|answer| answer.status().as_u16());
        tracing::warn!(role, status, "No usable answer from STS: {error}: {}", causes.join(": "));
        return Refusal::unavailable(
            "STS did not answer, or the node has no credentials of its own; check the node's instance profile, \
             its route to STS, AWS_ENDPOINT_URL_STS, HTTPS_PROXY and AWS_CA_BUNDLE",
        );
    };
    let message = first_line(error.message().unwrap_or_default());
    let is_own_role = role.is_some_and(|arn| message.contains(&format!(":assumed-role/{}/", role_name(arn))));
    let mend = match code {
        "AccessDenied" if is_own_role => Some(
            "This is the node's own role, which lacks self-trust: its trust policy must name the role itself. \
             Better, give the pod a role of its own",
        ),
        "AccessDenied" => Some(
            "The role must exist, its trust policy must name the node's role and accept the pod's external ID, \
             and the node's role must be allowed sts:AssumeRole on it",
        ),
        "ValidationError" => Some("If it is the duration, lower --iam-role-session-ttl, which is half of it"),
        "RegionDisabledException" => Some("Activate STS in this region, or set AWS_REGION to another"),
        _ => None,
    };
    let explanation = format!("{code}: {}. {}", message.trim_end_matches('.'), mend.unwrap_or_default());
    Refusal {
        code: first_line(code),
        explanation: explanation.trim_end().to_owned(),
        kind: RefusalKind::of(code),
    }
}

/// After a wrong signature AWS goes on to quote the request, with the node's session token.
fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_LEN).collect()
}
