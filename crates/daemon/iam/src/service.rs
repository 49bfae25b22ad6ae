//! Gives a pod its role and its credentials. The metadata service, the container-credentials protocol and the server's
//! protocol only differ in how they learn which pod is meant.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use client::Client;
use iam_config::{CallerSettings, NoRole, Policy, RoleRequest};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::callers::{Store, check_staleness, is_older_than};
use crate::credentials::{Cache, Credentials, Request, StsError, StsResult};
use crate::denials::{Channel, Reason};
use crate::pod::{Pod, PodRef};
use crate::source::Source;

/// For this long after its grace period, a terminating pod still counts as alive, as it does for the API server's
/// check of tokens. Without a limit, a node could keep a deleted pod's role by never reporting that it has stopped.
const DELETION_LEEWAY_SECONDS: i64 = 60;

/// Why a pod gets no role.
#[derive(Debug)]
pub enum Refusal {
    /// There is no such pod, or no longer.
    UnknownPod,
    /// Information from the API server is missing, as the text explains, so a retry may succeed.
    Unconfirmed(&'static str),
    NoRole(NoRole),
}

impl Refusal {
    /// How the refusal is counted and reported.
    pub fn reason(&self) -> (Reason, Channel) {
        match self {
            Self::UnknownPod => (Reason::UnknownCaller, Channel::Log),
            Self::Unconfirmed(_) => (Reason::UnconfirmedCaller, Channel::Log),
            Self::NoRole(NoRole::UnknownAccount) => (Reason::UnconfirmedCaller, Channel::LogAndEvent),
            Self::NoRole(NoRole::Unnamed | NoRole::Empty(_)) => (Reason::NoRole, Channel::Log),
            Self::NoRole(NoRole::Malformed(_)) => (Reason::InvalidAnnotation, Channel::LogAndEvent),
            Self::NoRole(NoRole::Forbidden(..) | NoRole::PodRole(_) | NoRole::StaticPod) => {
                (Reason::RoleNotAllowed, Channel::LogAndEvent)
            }
        }
    }

    /// Whether a watch may be about to deliver what is missing.
    pub fn is_transient(&self) -> bool {
        self.reason().0 == Reason::UnconfirmedCaller
    }
}

pub struct Service {
    pub policy: Policy,
    pub cache: Cache<Source>,
    pub settings: CallerSettings,
    pub client: Client,
    pub store: watch::Receiver<Store>,
}

impl Service {
    /// Calls `look` again after each change of the store, for as long as `may_pass` holds for its error and the
    /// request may wait.
    pub async fn wait_for<T, E>(
        &self,
        look: impl Fn(&Store) -> Result<T, E>,
        may_pass: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        let (deadline, mut changes) = (Instant::now() + self.settings.wait, self.store.clone());
        loop {
            let result = look(&changes.borrow_and_update());
            if !result.as_ref().is_err_and(&may_pass) || Instant::now() >= deadline {
                return result;
            }
            drop(timeout_at(deadline, changes.changed()).await);
        }
    }

    /// Whether the watches are open, so that the store misses nothing.
    pub fn is_current(&self) -> bool {
        !is_older_than(&self.client, Duration::ZERO)
    }

    /// The pod that a token or an agent names.
    pub fn find(&self, store: &Store, wanted: &PodRef) -> Result<Arc<Pod>, Refusal> {
        check_staleness(&self.client, &self.settings).map_err(Refusal::Unconfirmed)?;
        let is_over = |end: i64| Timestamp::now().as_second() > end.saturating_add(DELETION_LEEWAY_SECONDS);
        match store.pod(wanted) {
            Some(pod) if pod.deleted_at.is_some_and(is_over) => Err(Refusal::UnknownPod),
            Some(pod) => Ok(Arc::clone(pod)),
            None if !store.is_synced() || !self.is_current() => {
                Err(Refusal::Unconfirmed("the pod is not known, and no API server can be asked about it"))
            }
            None => Err(Refusal::UnknownPod),
        }
    }

    /// The pod's role, as the store has it now.
    pub fn assign(&self, store: &Store, pod: &Pod) -> Result<RoleRequest, Refusal> {
        if store.lacks_namespace_of(pod) {
            return Err(Refusal::Unconfirmed("the pod's namespace has not been listed yet"));
        }
        let assigned = self.policy.assign(&pod.facts(), store.accounts.of(pod), store.allowed_roles(pod));
        assigned.map(|(role, _)| role).map_err(Refusal::NoRole)
    }

    /// The pod's role. It waits a while for a namespace or a ServiceAccount that is newer than the watch.
    pub async fn role(&self, pod: &Pod) -> Result<RoleRequest, Refusal> {
        self.wait_for(|store| self.assign(store, pod), Refusal::is_transient).await
    }

    /// The cause of a refusal, and its fix. `pod` is `None` if that is what is unknown.
    pub fn explain(&self, refusal: &Refusal, pod: Option<&Pod>) -> String {
        match (refusal, pod) {
            (Refusal::NoRole(cause), Some(pod)) => cause.explain(&pod.facts(), &self.settings.keys),
            (Refusal::Unconfirmed(cause), _) => (*cause).to_owned(),
            _ => "the pod has been deleted, has finished, or is on another node".to_owned(),
        }
    }

    pub fn request(&self, pod: &Pod, role: RoleRequest) -> Request {
        Request { role, pod: matches!(self.cache.issuer(), Source::Servers(_)).then(|| pod.reference()) }
    }

    pub async fn credentials(&self, pod: &Pod, request: &Request) -> StsResult<Arc<Credentials>> {
        self.cache.get(request, &pod.uid).await
    }
}

/// Logs that a pod has received these credentials, unless it had them already. `remote` is who asked.
pub fn log_grant(
    pod: &Pod,
    Request { role, pod: via_server }: &Request,
    credentials: &Credentials,
    remote: IpAddr,
) {
    if credentials.add_recipient(&pod.uid) {
        tracing::info!(
            ns.name = pod.namespace,
            pod.name = pod.name,
            pod.uid = pod.uid,
            pod.iam.role = role.arn,
            req.remote = %remote,
            // A server names the session by its own flags, and logs it.
            session = via_server.is_none().then_some(&role.session_name),
            expires = %credentials.expiration,
            "Granted credentials"
        );
    }
}

/// The note for a pod whose role could not be assumed.
pub fn assume_failure(request: &Request, error: &StsError) -> String {
    format!("cannot assume {}: {}", request.role.arn, error.explanation)
}
