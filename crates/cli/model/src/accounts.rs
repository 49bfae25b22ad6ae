//! The roles that ServiceAccounts name, and the tokens that pods have for AWS.

use std::collections::BTreeMap;

use iam_config::{ACCOUNT_ROLE_KEY, POD_TOKEN_VOLUME, WEB_IDENTITY_VOLUME};
use k8s_openapi::api::core::v1::ServiceAccount;

use crate::{Error, Query, Source, Workload};

/// The role annotation of each ServiceAccount, by its namespace and name.
pub type AccountRoles = BTreeMap<(String, String), String>;

/// Reads the ServiceAccounts that name a role.
pub fn account_roles(source: &Source) -> Result<AccountRoles, Error> {
    let roles = source.filter_map(&Query::all(), |ServiceAccount { metadata, .. }| {
        let role = metadata.annotations?.remove(ACCOUNT_ROLE_KEY)?;
        Some(((metadata.namespace.unwrap_or_default(), metadata.name?), role))
    });
    roles.map(AccountRoles::from_iter)
}

/// Whether AWS's webhook has given the pods a token for IRSA, which SDKs try before they ask any agent.
pub fn has_web_identity(workload: &Workload) -> bool {
    has_volume(workload, WEB_IDENTITY_VOLUME)
}

/// Whether the pods have a token for the container-credentials protocol.
pub fn has_pod_token(workload: &Workload) -> bool {
    has_volume(workload, POD_TOKEN_VOLUME)
}

fn has_volume(workload: &Workload, name: &str) -> bool {
    workload.pod_spec.volumes.iter().flatten().any(|it| it.name == name)
}
