//! The address of an API server, as it was configured.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use http::Uri;

/// An API server's URL.
#[derive(Clone, Debug, Eq)]
pub struct ServerUrl {
    pub(crate) is_tls: bool,
    /// A name, or an address without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The host and port as they were written, which is how Go sends them. A front may route by that text.
    pub(crate) host_header: String,
    /// What precedes every path, without a final slash.
    pub(crate) prefix: String,
}

impl ServerUrl {
    /// Reads a URL, or a bare `host:port`, for which `tls_by_default` gives the scheme.
    pub fn parse(text: &str, tls_by_default: bool) -> Result<Self, String> {
        // A password is no part of a server's address, and must not reach the log.
        let shown = text.rsplit('@').next().unwrap_or_default();
        let invalid =
            |cause| format!("{shown:?} is not an API server's URL: {cause}; write it as https://HOST:PORT");
        let text = text.trim();
        let scheme = if text.contains("://") {
            ""
        } else if tls_by_default {
            "https://"
        } else {
            "http://"
        };
        let uri: Uri = format!("{scheme}{text}").parse().map_err(|_| invalid("it cannot be read"))?;
        let is_tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(invalid("its scheme is neither https nor http")),
        };
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(|| invalid("it has no host"))?;
        let port = match uri.authority().and_then(|authority| authority.as_str().strip_prefix(host)) {
            None => return Err(invalid("it holds a user name")),
            Some("" | ":") => Some(if is_tls { 443 } else { 80 }),
            Some(_) => uri.port_u16().filter(|port| *port != 0),
        };
        Ok(Self {
            is_tls,
            host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
            port: port.ok_or_else(|| invalid("its port is not from 1 to 65535"))?,
            host_header: uri.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
            prefix: uri.path().trim_end_matches('/').to_owned(),
        })
    }

    pub(crate) fn of(address: SocketAddr) -> Self {
        let (host, host_header) = (address.ip().to_string(), address.to_string());
        Self { is_tls: true, host, port: address.port(), host_header, prefix: String::new() }
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
    }

    /// Its address, unless it has a name.
    pub fn address(&self) -> Option<SocketAddr> {
        self.host.parse::<IpAddr>().ok().map(|address| SocketAddr::new(address, self.port))
    }

    /// `host:port`.
    pub fn authority(&self) -> String {
        self.address().map_or_else(|| format!("{}:{}", self.host, self.port), |address| address.to_string())
    }
}

/// Two spellings of one URL are the same server.
impl PartialEq for ServerUrl {
    fn eq(&self, other: &Self) -> bool {
        (self.is_tls, &self.host, self.port, &self.prefix)
            == (other.is_tls, &other.host, other.port, &other.prefix)
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme(), self.authority(), self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_read() {
        for (text, expected) in [
            ("https://API.example", "https://api.example:443"),
            (" 203.0.113.1:6443 ", "https://203.0.113.1:6443"),
            ("http://localhost:8080/", "http://localhost:8080"),
            ("https://[2001:db8::1]:6443", "https://[2001:db8::1]:6443"),
            ("https://gateway.example/clusters/a/", "https://gateway.example:443/clusters/a"),
        ] {
            assert_eq!(ServerUrl::parse(text, true).unwrap().to_string(), expected);
        }
        assert_eq!(ServerUrl::parse("localhost:8080", false).unwrap().to_string(), "http://localhost:8080");
    }

    #[test]
    fn the_host_header_has_a_port_only_if_one_was_written() {
        for (written, sent) in
            [("API.example", "API.example"), ("a:443", "a:443"), ("a:", "a"), ("[::1]", "[::1]")]
        {
            assert_eq!(ServerUrl::parse(&format!("https://{written}/b"), true).unwrap().host_header, sent);
        }
    }

    #[test]
    fn a_bad_url_is_explained_without_its_password() {
        for text in [
            "",
            "ftp://a",
            "https://a:99999",
            "https://a:0",
            "https://a b",
            "https://me:secret@a",
            "https://a:x@a",
        ] {
            let message = ServerUrl::parse(text, true).unwrap_err();
            assert!(message.contains("https://HOST:PORT") && !message.contains("secret"), "{message}");
        }
    }
}
