//! Completes the flags about roles with what the metadata service knows.

use iam_config::{Base, Discoverable, Policy, RoleSettings, is_role_arn};

use crate::Error;
use crate::metadata::Upstream;

/// The metadata item `iam/info`.
#[derive(Default, serde::Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IamInfo {
    instance_profile_arn: String,
}

/// Reads what `--auto-discover-base-arn` and `--auto-discover-default-role` ask for.
pub async fn resolve_policy(settings: &RoleSettings, upstream: &Upstream) -> Result<Policy, Error> {
    let base = match &settings.base {
        Discoverable::Given(base) => base.clone(),
        Discoverable::Discover => {
            let info = upstream.discover("meta-data/iam/info", "--base-role-arn").await?;
            let info: IamInfo = serde_json::from_str(&info).unwrap_or_default();
            Base::of_instance_profile(&info.instance_profile_arn)?
        }
    };
    let default = match &settings.default {
        Discoverable::Given(name) => name.clone(),
        Discoverable::Discover => {
            let names = upstream.discover("meta-data/iam/security-credentials/", "--default-role").await?;
            tracing::warn!(
                "With --auto-discover-default-role, every pod can have the node's role, and through it any role that \
                 trusts the node. It also works only if that role trusts itself. Prefer a role for each component"
            );
            names.lines().next().map(str::to_owned)
        }
    };
    let policy =
        Policy { default_arn: default.map(|name| base.expand(&name)), base, settings: settings.clone() };
    if let Some(arn) = policy.default_arn.clone().filter(|arn| !is_role_arn(arn)) {
        return Err(Error::DefaultRole(arn));
    }
    if settings.restrictions.is_none() {
        tracing::warn!(
            "With --namespace-restrictions=false, whoever can create a pod can have any role that trusts the node"
        );
    }
    tracing::info!(base = policy.base.as_str(), default = policy.default_arn, "Resolved the roles");
    Ok(policy)
}
