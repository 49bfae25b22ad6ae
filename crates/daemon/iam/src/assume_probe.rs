//! Finds out which roles a node's own credentials can assume, for `nodegate doctor`.

use std::net::SocketAddr;
use std::time::Duration;

use iam_config::{AssumeReport, RoleRequest};

use crate::Error;
use crate::credentials::{Issuer, Request, Sts, StsErrorKind, Urgency};
use crate::metadata::Upstream;

/// The shortest session that STS grants. The keys are dropped at once.
const LIFETIME: Duration = Duration::from_mins(15);

/// Asks STS for each role, with the credentials that the metadata service at `metadata` or the environment gives.
pub fn try_roles(metadata: SocketAddr, roles: Vec<RoleRequest>) -> Result<AssumeReport, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (sts, mut calls) = (Sts::new(&Upstream::new(metadata), None).await?, tokio::task::JoinSet::new());
        for role in roles {
            let (sts, request) = (sts.clone(), Request { role, pod: None });
            calls.spawn(
                async move { (sts.assume(&request, LIFETIME, Urgency::Awaited).await, request.role.arn) },
            );
        }
        let mut report = AssumeReport { version: 1, assumed: Vec::new(), undecided: Vec::new() };
        for (result, arn) in calls.join_all().await {
            match result {
                Ok(_) => report.assumed.push(arn),
                Err(error) if error.kind == StsErrorKind::Denied => {}
                Err(error) => report.undecided.push(error.explanation),
            }
        }
        Ok(report)
    })
}
