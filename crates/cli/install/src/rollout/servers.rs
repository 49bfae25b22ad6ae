//! The servers that IAM agents depend on: nodegate's own, or kiam's.

use std::time::Instant;

use k8s_openapi::api::apps::v1 as apps;
use model::ObjectRef;
use node_pods::{failure as pod_failure, poll_delay};

use super::state::Rollout;
use crate::error::{Error, Result};
use crate::pods;

impl Rollout<'_> {
    /// Applies the DaemonSet of nodegate's servers, and waits until they are up to date. Its controller replaces one at
    /// a time, so a version that does not start leaves the others serving.
    pub(super) fn update_iam_server(&self) -> Result<()> {
        let Some(server) = self.plan.goal.iam_server() else { return Ok(()) };
        if !self.plan.record.is_helm_release {
            self.api.apply(server.reference(), &server.object)?;
        }
        self.wait_for_controller(server.reference())?;
        let (start, timeout, nodes) = (Instant::now(), self.options.timeout, self.list_nodes()?);
        let expected = Vec::from_iter(
            nodes.iter().filter(|it| it.is_included(self.options) && server.runs_on(&it.info)),
        );
        loop {
            self.check_not_cancelled()?;
            let revisions = pods::Revisions::read(self.api, server.workload(), self.plan.component)?;
            let mut pods = pods::list(&self.source(), server.workload(), None)?;
            pods.retain(|pod| !pod.is_terminating && revisions.is_up_to_date(pod));
            pods.retain(|pod| expected.iter().any(|node| node.name() == pod.node));
            let unready = pods.iter().find(|pod| !pod.is_ready);
            if unready.is_none() && pods.len() == expected.len() {
                return Ok(());
            }
            if let Some(pod) = unready {
                let late =
                    || pod_failure::timed_out(self.api, &pod.reference, &pod.status, "become ready", timeout);
                let failure = pod_failure::permanent(&pod.status, Some(0));
                if let Some(failure) = failure.or_else(|| (start.elapsed() > timeout).then(late)) {
                    return Err(failure.of(&pod.node, &pod.reference).into());
                }
            } else if start.elapsed() > timeout {
                return Err(Error::failed(format_args!(
                    "{} has an up-to-date pod on {} of its {} nodes after {timeout:?} (--timeout); see `kubectl describe` \
                     of it",
                    server.reference(),
                    pods.len(),
                    expected.len()
                )));
            }
            poll_delay(start);
        }
    }

    /// Waits until kiam's server has a pod that is ready, before its agents come back.
    pub(super) fn wait_for_kiam_server(&self) -> Result<()> {
        let Some(server) = self.plan.record.kiam_server() else { return Ok(()) };
        let (start, at) = (Instant::now(), &server.workload.reference);
        while self.ready_count(at)? == 0 {
            self.check_not_cancelled()?;
            if start.elapsed() > self.options.timeout {
                return Err(Error::failed(format_args!(
                    "{at} has no ready pod after {:?} (--timeout); check that its TLS Secret still exists, and has not \
                     expired",
                    self.options.timeout
                )));
            }
            poll_delay(start);
        }
        Ok(())
    }

    fn ready_count(&self, at: &ObjectRef) -> Result<i32> {
        let count = match at.is::<apps::DaemonSet>() {
            true => self.api.get(at)?.and_then(|it: apps::DaemonSet| Some(it.status?.number_ready)),
            false => self.api.get(at)?.and_then(|it: apps::Deployment| it.status?.ready_replicas),
        };
        Ok(count.unwrap_or(0))
    }
}
