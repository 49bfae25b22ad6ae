//! Selects objects, and lists them once.

use std::time::Duration;

use api::Object;

use crate::backoff::{Backoff, between};
use crate::failure::within;
use crate::transport::{Body, Request};
use crate::wire::{Encoded, Reader};
use crate::{Client, Connection, Failure};

const PAGE_LEN: &str = "2000";
/// How often one page is asked for while the server answers 429, before the list starts again.
const MAX_PAGE_ATTEMPTS: u32 = 10;
/// A little longer than the API server's own request timeout of one minute.
pub(super) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(70);

/// Which objects to follow.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// One namespace, or all.
    pub namespace: Option<String>,
    /// A label selector.
    pub labels: String,
    /// A field selector.
    pub fields: String,
    /// If the daemon can run without these objects, the feature that it then lacks, for the log.
    pub optional_for: Option<&'static str>,
    /// Whether `optional_for` ends with the first list, since the daemon then acts on these objects.
    pub is_required_once_listed: bool,
    /// How recent the first list must be.
    pub first_list: Consistency,
}

impl Query {
    /// The one object with this name.
    pub fn named(name: &str) -> Self {
        Self::with_field("metadata.name", name)
    }

    /// The objects in which a field has this value.
    pub fn with_field(field: &str, value: &str) -> Self {
        let escaped = value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        Self { fields: format!("{field}={escaped}"), ..Self::default() }
    }

    pub(super) fn request<K: Object>(&self, parameters: &[(&str, &str)]) -> Request {
        let scope =
            self.namespace.as_ref().map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        let selectors = [("labelSelector", self.labels.as_str()), ("fieldSelector", self.fields.as_str())];
        let given = selectors.iter().chain(parameters).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        Request::get(format!("{}{scope}/{}?{query}", K::API_PATH, K::PLURAL))
    }

    pub(super) fn selects_one(&self) -> bool {
        self.fields.starts_with("metadata.name=")
    }
}

/// How recent a list must be.
#[derive(Clone, Debug, Default)]
pub enum Consistency {
    /// Any version, from the server's cache, which may lag. Safe only if no existing state, such as kernel rules, was
    /// built from newer data.
    Any,
    /// This resource version or a later one, from the server's cache.
    AtLeast(String),
    /// A consistent read, in pages.
    #[default]
    Latest,
    /// A consistent read in one response, for when continue tokens expire before the last page is read.
    LatestUnpaged,
}

impl Client {
    /// Visits the objects that `query` selects, once, from the server's cache.
    pub async fn list<K: Object>(&self, query: &Query, visit: impl FnMut(K)) -> Result<(), Failure> {
        self.list_at(&*self.connection().await, query, &Consistency::Any, visit).await.map(drop)
    }

    /// Whether the server is known not to serve this kind. A 403 does not tell: a Kubernetes release without the
    /// kind also has no RBAC rule for it, and authorization is checked first.
    pub(super) async fn lacks_kind<K: Object>(&self, connection: &Connection) -> bool {
        let plural = K::PLURAL.as_bytes();
        // The group's discovery document holds the plural name as plain bytes, in both JSON and protobuf.
        let index = self.fetch(connection, &Request::get(K::API_PATH), RESPONSE_TIMEOUT).await;
        index.is_ok_and(|index| !index.windows(plural.len()).any(|name| name == plural))
    }

    /// Like [`list`](Self::list), but includes everything that was written before the call.
    pub async fn list_latest<K: Object>(&self, query: &Query, visit: impl FnMut(K)) -> Result<(), Failure> {
        self.list_at(&*self.connection().await, query, &Consistency::LatestUnpaged, visit).await.map(drop)
    }

    /// Visits the objects on `connection`, and returns the list's resource version.
    pub(super) async fn list_at<K: Object>(
        &self,
        connection: &Connection,
        query: &Query,
        consistency: &Consistency,
        mut visit: impl FnMut(K),
    ) -> Result<String, Failure> {
        let first = match consistency {
            Consistency::Any => ("resourceVersion", "0"),
            Consistency::AtLeast(version) => ("resourceVersion", version.as_str()),
            Consistency::Latest => ("limit", PAGE_LEN),
            Consistency::LatestUnpaged => ("limit", ""),
        };
        let mut body = self.send(connection, &query.request::<K>(&[first]), RESPONSE_TIMEOUT).await?;
        loop {
            let mut reader = Reader::new(body.encoding);
            while let Some(chunk) = within(RESPONSE_TIMEOUT, body.next()).await? {
                reader.push(&chunk);
                while let Some(item) = reader.next_item()? {
                    decode(&item).into_iter().for_each(&mut visit);
                }
                // Let pings and the other watches run while a long list is decoded.
                tokio::task::yield_now().await;
            }
            let page = reader.finish_list()?;
            if page.r#continue.is_empty() {
                return Ok(page.resource_version);
            }
            let request = query.request::<K>(&[("limit", PAGE_LEN), ("continue", &page.r#continue)]);
            body = self.next_page(connection, &request).await?;
        }
    }

    /// Starting again after each 429 would add to the server's load, and a long list might never get through.
    async fn next_page(&self, connection: &Connection, request: &Request) -> Result<Body, Failure> {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(8));
        for _ in 1..MAX_PAGE_ATTEMPTS {
            let retry_after = match self.send(connection, request, RESPONSE_TIMEOUT).await {
                Err(failure) if failure.code() == Some(429) => failure.retry_after(),
                result => return result,
            };
            tokio::select! {
                () = tokio::time::sleep(backoff.next().max(between(retry_after, retry_after * 5 / 4))) => {}
                _ = connection.closed() => break,
            }
        }
        self.send(connection, request, RESPONSE_TIMEOUT).await
    }
}

/// Decodes an object. One that cannot be decoded is logged and skipped, so that it affects no other.
pub(super) fn decode<K: Object>(object: &Encoded) -> Option<K> {
    let warn = |error: &anyhow::Error| {
        let api::ObjectMeta { namespace, name, .. } = object.names().unwrap_or_default();
        tracing::warn!("Skipping {} {namespace}/{name} until it is corrected: {error}", K::PLURAL);
    };
    object.decode().inspect_err(warn).ok()
}
