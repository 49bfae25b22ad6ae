//! The state that request handlers and background tasks share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::bound_token::Verifier;
use crate::callers::Callers;
use crate::denials::Reporter;
use crate::health::{Liveness, Readiness};
use crate::metadata::{Tokens, Upstream};
use crate::metrics::Metrics;
use crate::redirect::Reconciler;
use crate::service::Service;

/// A running agent. Its HTTP handlers are in `web`.
pub struct Agent {
    pub settings: iam_config::Settings,
    pub node: String,
    pub client: client::Client,
    pub callers: Arc<Callers>,
    pub reconciler: Arc<Reconciler>,
    /// Whether any request has arrived by way of a metadata address, which proves that something redirects pods.
    pub has_seen_redirect: AtomicBool,
    pub service: Service,
    /// Checks pods' own tokens, if the container-credentials protocol is on.
    pub verifier: Option<Verifier>,
    pub tokens: Tokens,
    pub upstream: Arc<Upstream>,
    pub reporter: Reporter,
    pub readiness: Arc<Readiness>,
    pub liveness: Liveness,
    pub metrics: Arc<Metrics>,
}
