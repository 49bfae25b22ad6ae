//! A request to an API server, before a connection is chosen for it.

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method};
use kubeconfig::ServerUrl;

use crate::identity::Credentials;
use crate::{Failure, wire};

const AGENT: &str = concat!("nodegate/", env!("CARGO_PKG_VERSION"));

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    /// The path and the query.
    pub path: String,
    /// The body's media type and content.
    pub body: Option<(HeaderValue, Bytes)>,
    /// The `Accept` header. Without one, protobuf is requested.
    pub accept: Option<&'static str>,
    /// The `Impersonate-*` headers of this request alone.
    pub impersonation: HeaderMap,
}

impl Request {
    pub fn get(path: impl Into<String>) -> Self {
        Self {
            method: Method::GET,
            path: path.into(),
            body: None,
            accept: None,
            impersonation: HeaderMap::new(),
        }
    }

    /// A request that sends JSON with the given media type, and accepts JSON.
    pub fn json(method: Method, path: &str, media_type: &'static str, body: &serde_json::Value) -> Self {
        let body = Some((HeaderValue::from_static(media_type), body.to_string().into()));
        Self { method, body, accept: Some("application/json"), ..Self::get(path) }
    }

    /// The HTTP request, with an absolute URI. A token is only ever sent over TLS.
    pub fn build(&self, url: &ServerUrl, credentials: &Credentials) -> Result<http::Request<Bytes>, Failure> {
        let mut builder = http::Request::builder()
            .method(&self.method)
            .uri(format!("{}://{}{}{}", url.scheme(), url.host_header(), url.prefix(), self.path))
            .header(USER_AGENT, AGENT)
            .header(ACCEPT, self.accept.map_or_else(|| format!("{}, */*", wire::PROTOBUF), str::to_owned));
        if let Some(token) = credentials.token.as_ref().filter(|_| url.is_tls()) {
            builder = builder.header(AUTHORIZATION, token.header());
        }
        let request = match &self.body {
            Some((media_type, content)) => builder.header(CONTENT_TYPE, media_type).body(content.clone()),
            None => builder.body(Bytes::new()),
        };
        let mut request = request.map_err(Failure::transport)?;
        if !self.impersonation.is_empty() && !credentials.impersonation.is_empty() {
            return Err(Failure::Credentials(
                "the request cannot be made while another user is impersonated".into(),
            ));
        }
        request.headers_mut().extend(credentials.impersonation.clone());
        request.headers_mut().extend(self.impersonation.clone());
        Ok(request)
    }
}
