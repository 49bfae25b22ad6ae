//! Adapts nodegate's HTTP client for the AWS SDK.
//!
//! That client reads the proxy variables and CA roots as Go does, and so as kube2iam did. The SDK's own client follows
//! curl's conventions.

use std::sync::Arc;

use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use client::Outbound;

pub fn for_sdk(outbound: Outbound) -> SharedHttpClient {
    let connector = SharedHttpConnector::new(Connector(Arc::new(outbound)));
    http_client_fn(move |_, _| connector.clone())
}

struct Connector(Arc<Outbound>);

/// The SDK requires `Debug`. It is not derived, because that would print a proxy's password.
impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let outbound = Arc::clone(&self.0);
        HttpConnectorFuture::new(async move {
            let request = request.try_into_http1x().map_err(|error| ConnectorError::user(error.into()))?;
            // No request to STS or for credentials has a streaming body.
            let request = request.map(|body| Bytes::copy_from_slice(body.bytes().unwrap_or_default()));
            let response =
                outbound.send(request).await.map_err(|failure| ConnectorError::io(failure.into()))?;
            HttpResponse::try_from(response.map(SdkBody::from))
                .map_err(|error| ConnectorError::other(error.into(), None))
        })
    }
}
