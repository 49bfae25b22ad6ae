//! Selects objects, and lists them once.

use std::time::Duration;

use api::Object;

use crate::client::within;
use crate::transport::Request;
use crate::wire::{Encoded, ListReader};
use crate::{Client, Connection, Failure};

const PAGE_LEN: &str = "2000";
/// The API server gives up on a request after a minute.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(70);

/// Which objects to follow.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// One namespace, or all.
    pub namespace: Option<&'static str>,
    /// A label selector.
    pub labels: String,
    /// A field selector.
    pub fields: String,
    /// If the daemon can do without these objects, what it then goes without.
    pub optional_for: Option<&'static str>,
    /// Whether the first list may come from the server's cache, which is much quicker but may lag. Set
    /// this only when nothing was built from newer data.
    pub may_start_stale: bool,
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
        let scope = self.namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
        let selectors = [("labelSelector", self.labels.as_str()), ("fieldSelector", self.fields.as_str())];
        let given = selectors.iter().chain(parameters).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        Request::get(format!("{}{scope}/{}?{query}", K::API_PATH, K::PLURAL))
    }

    pub(super) fn names_one(&self) -> bool {
        self.fields.starts_with("metadata.name=")
    }
}

/// How new a list must be.
#[derive(Clone, Debug)]
pub(super) enum Freshness {
    Any,
    AtLeast(String),
    /// As etcd has it, in pages.
    Latest,
    /// Likewise in one piece, for when pages expire faster than they are read.
    LatestUnpaged,
}

impl Client {
    /// Visits the objects that `query` selects, once, from the server's cache.
    pub async fn list<K: Object>(&self, query: &Query, visit: impl FnMut(K)) -> Result<(), Failure> {
        self.list_at(&*self.connection().await, query, &Freshness::Any, visit).await.map(drop)
    }

    /// Whether the server is known not to have this kind of object. Its denial alone does not tell: a
    /// release that lacks a kind also lacks it in its roles, and checks those first.
    pub(super) async fn lacks<K: Object>(&self, connection: &Connection) -> bool {
        let plural = K::PLURAL.as_bytes();
        // The index of the group spells the name alike in JSON and in protobuf.
        let index = self.fetch(connection, &Request::get(K::API_PATH), ANSWER_LIMIT).await;
        index.is_ok_and(|index| !index.windows(plural.len()).any(|name| name == plural))
    }

    /// Like [`list`](Self::list), but nothing that was written before the call is missed.
    pub async fn list_latest<K: Object>(&self, query: &Query, visit: impl FnMut(K)) -> Result<(), Failure> {
        self.list_at(&*self.connection().await, query, &Freshness::LatestUnpaged, visit).await.map(drop)
    }

    /// Returns the list's version.
    pub(super) async fn list_at<K: Object>(
        &self,
        connection: &Connection,
        query: &Query,
        freshness: &Freshness,
        mut visit: impl FnMut(K),
    ) -> Result<String, Failure> {
        let first = match freshness {
            Freshness::Any => ("resourceVersion", "0"),
            Freshness::AtLeast(version) => ("resourceVersion", version.as_str()),
            Freshness::Latest => ("limit", PAGE_LEN),
            Freshness::LatestUnpaged => ("limit", ""),
        };
        let mut request = query.request::<K>(&[first]);
        loop {
            let mut body = self.send(connection, &request, ANSWER_LIMIT).await?;
            let mut reader = ListReader::new(body.encoding);
            while let Some(piece) = within(ANSWER_LIMIT, body.next()).await? {
                reader.push(&piece);
                while let Some(item) = reader.next()? {
                    decode(&item).into_iter().for_each(&mut visit);
                }
                // Let pings and the other watches run while a long list is decoded.
                tokio::task::yield_now().await;
            }
            let page = reader.finish()?;
            if page.r#continue.is_empty() {
                return Ok(page.resource_version);
            }
            request = query.request::<K>(&[("limit", PAGE_LEN), ("continue", &page.r#continue)]);
        }
    }
}

/// An object that cannot be read harms only itself.
pub(super) fn decode<K: Object>(object: &Encoded) -> Option<K> {
    let complain = |error: &String| {
        let api::ObjectMeta { namespace, name, .. } = object.names().unwrap_or_default();
        tracing::warn!("Skipping {} {namespace}/{name} until it is corrected: {error}", K::PLURAL);
    };
    object.decode().inspect_err(complain).ok()
}
