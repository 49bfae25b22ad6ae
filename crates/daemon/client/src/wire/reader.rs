//! Reads the body of a response: a list or a watch as it arrives, or an error.

use bytes::BytesMut;
use http::HeaderMap;

use super::object::{Encoded, Encoding, WatchEvent};
use super::{json, protobuf};
use crate::Failure;

/// Reads one list or one watch. It buffers only the object that is arriving.
pub struct Reader {
    buffer: BytesMut,
    parser: Parser,
}

enum Parser {
    Protobuf(protobuf::ListParser),
    Json(json::ListParser),
}

impl Reader {
    /// A reader at the start of a body.
    pub fn new(encoding: Encoding) -> Self {
        let parser = match encoding {
            Encoding::Protobuf => Parser::Protobuf(protobuf::ListParser::default()),
            Encoding::Json => Parser::Json(json::ListParser::default()),
        };
        Self { buffer: BytesMut::new(), parser }
    }

    /// Adds the next chunk of the body.
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event of a watch, if all of it has arrived.
    pub fn next_event(&mut self) -> Result<Option<WatchEvent>, Failure> {
        match self.parser {
            Parser::Protobuf(_) => protobuf::next_event(&mut self.buffer),
            Parser::Json(_) => json::next_event(&mut self.buffer),
        }
    }

    /// The next item of a list, if all of it has arrived.
    pub fn next_item(&mut self) -> Result<Option<Encoded>, Failure> {
        Ok(match &mut self.parser {
            Parser::Protobuf(list) => {
                list.next(&mut self.buffer)?.map(|item| Encoded(Encoding::Protobuf, item))
            }
            Parser::Json(list) => list.next(&mut self.buffer)?.map(|item| Encoded(Encoding::Json, item)),
        })
    }

    /// The list's metadata. A truncated list, or any other object, is an error and never a shorter list.
    pub fn finish_list(self) -> Result<api::ListMeta, Failure> {
        let metadata = match self.parser {
            Parser::Protobuf(list) => list.finish(),
            Parser::Json(list) => list.finish(),
        };
        let metadata = metadata.filter(|metadata| !metadata.resource_version.is_empty());
        metadata.ok_or_else(|| Failure::malformed("the list is incomplete"))
    }
}

/// Reads an error response. An API server's body is a Status, and a load balancer's may be anything.
pub fn refusal(code: u16, headers: &HeaderMap, body: &[u8]) -> Failure {
    let status = protobuf::decode(body).ok().or_else(|| serde_json::from_slice(body).ok());
    let mut status = status.unwrap_or_else(|| {
        let text = String::from_utf8_lossy(body);
        // A failing /readyz lists all its checks, and marks the failed ones with `[-]`.
        let failed: Vec<_> = text.lines().filter(|line| line.starts_with("[-]")).collect();
        let message = if failed.is_empty() { text.trim().to_owned() } else { failed.join(", ") };
        api::Status { message, ..api::Status::default() }
    });
    status.code = code.into();
    if let Some(seconds) =
        headers.get(http::header::RETRY_AFTER).and_then(|it| it.to_str().ok()?.trim().parse().ok())
    {
        status.details.retry_after_seconds = seconds;
    }
    status.into()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::HeaderValue;

    use super::*;

    #[test]
    fn an_error_is_read_from_a_status_in_json() {
        let failure = refusal(403, &HeaderMap::new(), br#"{"kind":"Status","message":"no","code":403}"#);
        assert_eq!(failure.to_string(), "the server answered 403: no");
    }

    #[test]
    fn a_failed_readiness_probe_names_only_the_failed_checks() {
        let failure = refusal(500, &HeaderMap::new(), b"[+]ping ok\n[-]etcd failed\n[+]log ok\n");
        assert_eq!(failure.to_string(), "the server answered 500: [-]etcd failed");
    }

    #[test]
    fn retry_after_is_honoured_up_to_five_minutes() {
        let delay = |text| {
            let headers = HeaderMap::from_iter([(http::header::RETRY_AFTER, HeaderValue::from_static(text))]);
            refusal(429, &headers, b"").retry_after()
        };
        assert_eq!(["7", "99999999", "-1", "soon"].map(delay), [7, 300, 0, 0].map(Duration::from_secs));
    }
}
