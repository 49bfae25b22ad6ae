//! AssumeRole, through the AWS SDK.

use std::error::Error as _;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, imds};
use aws_sdk_sts::config::SharedCredentialsProvider;
use aws_sdk_sts::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_sts::types::Tag;
use client::{Backoff, Outbound};
use iam_config::{RoleRequest, SERVER_NAME, role_name};
use jiff::Timestamp;

use super::http::for_sdk;
use super::issuer::Issuer;
use super::types::{Credentials, Request, StsError, StsErrorKind, StsResult, Urgency};
use crate::Error;
use crate::health::{Condition, Readiness};
use crate::metadata::Upstream;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(12);
const MAX_MESSAGE_LEN: usize = 500;

#[derive(Clone)]
pub struct Sts {
    client: aws_sdk_sts::Client,
    hub: Option<String>,
    /// The ARN that STS knows the caller by, once it has said.
    caller: Arc<OnceLock<String>>,
}

impl Sts {
    /// Uses the SDK's default credential chain, with `upstream` as its only metadata service. With the ARN of a
    /// `hub` role, it assumes that first.
    pub async fn new(upstream: &Upstream, hub: Option<String>) -> Result<Self, Error> {
        let region = region(upstream).await?;
        tracing::info!("Using STS in the region {region}");
        let bundle = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let outbound = Outbound::from_environment(bundle.as_deref());
        let http =
            for_sdk(outbound.map_err(|it| Error::Setting { name: "AWS_CA_BUNDLE", cause: it.into() })?);
        let providers = ProviderConfig::without_region()
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_region(Some(region.clone()))
            .with_http_client(http.clone());
        let imds = imds_client(upstream.address, &providers)?;
        // A profile with `credential_source` would otherwise use the default metadata address.
        let for_profiles = ImdsCredentialsProvider::builder().configure(&providers).imds_client(imds.clone());
        let chain = DefaultCredentialsChain::builder()
            .with_custom_credential_source("Ec2InstanceMetadata", for_profiles.build())
            .configure(providers)
            .region(region.clone())
            .imds_client(imds);
        let timeouts = TimeoutConfig::builder()
            .operation_attempt_timeout(ATTEMPT_TIMEOUT)
            .operation_timeout(CALL_TIMEOUT);
        let loader = aws_config::defaults(BehaviorVersion::latest())
            .http_client(http)
            .region(region)
            .credentials_provider(chain.build().await)
            .timeout_config(timeouts.build());
        let mut config = loader.load().await;
        if let Some(arn) = &hub {
            let provider =
                AssumeRoleProvider::builder(arn).session_name(SERVER_NAME).configure(&config).build().await;
            config =
                config.into_builder().credentials_provider(SharedCredentialsProvider::new(provider)).build();
        }
        Ok(Self { client: aws_sdk_sts::Client::new(&config), hub, caller: Arc::default() })
    }

    /// The principal that pods' roles must trust, if it is known. STS does not tell a role's path, so that is missing.
    pub fn principal(&self) -> Option<String> {
        let of_session = |caller: &String| match caller.split_once(":assumed-role/") {
            Some((account, session)) => {
                Some(format!("{}:role/{}", account.replacen(":sts:", ":iam:", 1), session.split('/').next()?))
            }
            None => Some(caller.clone()),
        };
        self.hub.clone().or_else(|| of_session(self.caller.get()?))
    }

    /// Keeps the daemon unready until STS has accepted the node's credentials once. A later outage does not affect
    /// readiness, because taking the node out of service would not bring STS back.
    pub async fn check_once(self, readiness: Arc<Readiness>) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(8));
        let ask = async || {
            let identity = Box::pin(self.client.get_caller_identity().send()).await;
            identity.map(|it| drop(self.caller.set(it.arn.unwrap_or_default())))
        };
        while let Err(error) = ask().await {
            let StsError { kind, explanation, .. } = classify(&error, None, self.hub.as_deref());
            // A denial counts as success: the call needs no permission, but a VPC endpoint's policy may deny it.
            if kind == StsErrorKind::Denied {
                break;
            }
            readiness.report(Condition::Sts, Some(format!("STS cannot be used: {explanation}")));
            tokio::time::sleep(backoff.next()).await;
        }
        readiness.report(Condition::Sts, None);
    }
}

impl Issuer for Sts {
    async fn assume(&self, request: &Request, lifetime: Duration, _: Urgency) -> StsResult<Credentials> {
        let request = &request.role;
        let mut call = (self.client.assume_role().role_arn(&request.arn))
            .role_session_name(&request.session_name)
            .set_external_id(request.external_id.clone())
            .set_source_identity(request.source_identity.clone())
            .set_duration_seconds(lifetime.as_secs().try_into().ok());
        for (key, value) in &request.tags {
            let tag = Tag::builder()
                .key(&**key)
                .value(value)
                .build()
                .expect("a key and a value are all that it needs");
            call = call.tags(tag).transitive_tag_keys(&**key);
        }
        let response =
            call.send().await.map_err(|error| classify(&error, Some(request), self.hub.as_deref()))?;
        let credentials = response.credentials().and_then(|keys| {
            let parts = [keys.access_key_id(), keys.secret_access_key(), keys.session_token()];
            let expiration = Timestamp::from_second(keys.expiration().secs()).ok()?;
            (!parts.contains(&"")).then(|| Credentials::new(parts, expiration))
        });
        credentials.filter(Credentials::is_usable).ok_or_else(|| {
            StsError::unavailable("STS gave no credentials that are valid now; check the node's clock")
        })
    }
}

/// The region from the environment or the profile, or else from `upstream`. The SDK's default chain is not used,
/// because its last step would ask the default metadata address.
async fn region(upstream: &Upstream) -> Result<Region, Error> {
    let configured = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
        .or_else(ProfileFileRegionProvider::new());
    match configured.region().await.filter(|region| !region.as_ref().is_empty()) {
        Some(region) => Ok(region),
        None => upstream.discover("meta-data/placement/region", "AWS_REGION").await.map(Region::new),
    }
}

/// The client for the node's own credentials. It never uses an HTTP proxy, which would reach the metadata service of
/// the proxy's instance, and could read the credentials.
fn imds_client(address: SocketAddr, providers: &ProviderConfig) -> Result<imds::Client, Error> {
    let direct = providers.clone().with_http_client(for_sdk(Outbound::direct()));
    let builder = imds::Client::builder().configure(&direct).endpoint(format!("http://{address}"));
    Ok(builder.map_err(|cause| Error::Setting { name: "--metadata-addr", cause })?.build())
}

/// Classifies an SDK error, and adds the likely fix. `hub` is the ARN of the role that made the call, if any.
fn classify<E>(error: &SdkError<E>, request: Option<&RoleRequest>, hub: Option<&str>) -> StsError
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let role = request.map(|it| it.arn.as_str());
    let Some(code) = error.code() else {
        // The causes go only to the log, because pods must not see what a credential source says. The SDK's
        // `DisplayErrorContext` is not used, because it prints whole responses.
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let causes: Vec<_> = causes.map(|cause| first_line(&cause.to_string())).collect();
        let status = error.raw_response().map(|answer| answer.status().as_u16());
        tracing::warn!(role, status, "No usable answer from STS: {error}: {}", causes.join(": "));
        if let Some(hub) = hub {
            return StsError::unavailable(&format!(
                "STS did not answer, or the hub role {hub} cannot be assumed; check that it trusts the node's role, and \
                 the log of the daemon that calls STS"
            ));
        }
        return StsError::unavailable(
            "STS did not answer, or the node has no credentials of its own; check the node's instance profile, \
             its route to STS, AWS_ENDPOINT_URL_STS, HTTPS_PROXY and AWS_CA_BUNDLE",
        );
    };
    let message = first_line(error.message().unwrap_or_default());
    let is_own_role = role.is_some_and(|arn| message.contains(&format!(":assumed-role/{}/", role_name(arn))));
    let fix = match code {
        "AccessDenied" if is_own_role => Some(
            "This is the node's own role, which lacks self-trust: its trust policy must name the role itself. \
             Better, give the pod a role of its own",
        ),
        "AccessDenied" if request.is_some_and(|it| !it.tags.is_empty() || it.source_identity.is_some()) => {
            Some(
                "The role must exist, and both its trust policy and the caller's policy must allow sts:AssumeRole, \
             sts:TagSession for tags, and sts:SetSourceIdentity for a source identity; see `nodegate explain --pod`",
            )
        }
        "AccessDenied" => Some(
            "The role must exist, its trust policy must name the caller's role and accept the pod's external ID, \
             and that role must be allowed sts:AssumeRole on it; see `nodegate explain --pod`",
        ),
        "PackedPolicyTooLarge" => Some("The session tags are too long; use --session-tags=service-account"),
        "ValidationError" => Some("If it is the duration, lower --iam-role-session-ttl, which is half of it"),
        "RegionDisabledException" => Some("Activate STS in this region, or set AWS_REGION to another"),
        _ => None,
    };
    let explanation = format!("{code}: {}. {}", message.trim_end_matches('.'), fix.unwrap_or_default());
    let explanation = explanation.trim_end().to_owned();
    StsError { code: first_line(code), explanation, kind: StsErrorKind::of(code) }
}

/// Drops all further lines: after a signature error they quote the request, including the node's session token.
fn first_line(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(MAX_MESSAGE_LEN).collect()
}
