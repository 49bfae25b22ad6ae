//! The URL of an API server, as a kubeconfig or a flag gives it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use http::Uri;

/// An API server's URL.
#[derive(Clone, Debug, Eq)]
pub struct ServerUrl {
    is_tls: bool,
    host: String,
    port: u16,
    host_header: String,
    prefix: String,
}

/// Text that is not an API server's URL. The message leaves out any user name and password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text:?} is not an API server's URL: {problem}; write it as https://HOST:PORT")]
pub struct UrlError {
    text: String,
    problem: UrlProblem,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
enum UrlProblem {
    #[error("it cannot be parsed")]
    Syntax,
    #[error("its scheme is neither https nor http")]
    Scheme,
    #[error("it has no host")]
    NoHost,
    #[error("it holds a user name")]
    UserInfo,
    #[error("its port is not from 1 to 65535")]
    Port,
}

impl ServerUrl {
    /// Reads a URL, or a bare `host:port`, for which `tls_by_default` gives the scheme.
    pub fn parse(text: &str, tls_by_default: bool) -> Result<Self, UrlError> {
        // Errors are logged, so they leave out a password.
        let shown = text.rsplit('@').next().unwrap_or_default();
        let invalid = |problem| UrlError { text: shown.to_owned(), problem };
        let text = text.trim();
        let scheme = if text.contains("://") {
            ""
        } else if tls_by_default {
            "https://"
        } else {
            "http://"
        };
        let uri: Uri = format!("{scheme}{text}").parse().map_err(|_| invalid(UrlProblem::Syntax))?;
        let is_tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(invalid(UrlProblem::Scheme)),
        };
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(|| invalid(UrlProblem::NoHost))?;
        let port = match uri.authority().and_then(|authority| authority.as_str().strip_prefix(host)) {
            None => return Err(invalid(UrlProblem::UserInfo)),
            Some("" | ":") => Some(if is_tls { 443 } else { 80 }),
            Some(_) => uri.port_u16().filter(|port| *port != 0),
        };
        Ok(Self {
            is_tls,
            host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
            port: port.ok_or_else(|| invalid(UrlProblem::Port))?,
            host_header: uri.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")),
            prefix: uri.path().trim_end_matches('/').to_owned(),
        })
    }

    /// The HTTPS URL of an address.
    pub fn of(address: SocketAddr) -> Self {
        let (host, host_header) = (address.ip().to_string(), address.to_string());
        Self { is_tls: true, host, port: address.port(), host_header, prefix: String::new() }
    }

    /// Whether the scheme is `https`.
    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    /// A name in lower case, or an IP address without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port that was written, or else the scheme's default.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host and port exactly as they were written. Go sends that text, and a reverse proxy may route by it.
    pub fn host_header(&self) -> &str {
        &self.host_header
    }

    /// The path that precedes every request's path, without a final slash. Usually empty.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// `https` or `http`.
    pub fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
    }

    /// The socket address, if the host is an IP address.
    pub fn address(&self) -> Option<SocketAddr> {
        self.host.parse::<IpAddr>().ok().map(|address| SocketAddr::new(address, self.port))
    }

    /// `host:port`.
    pub fn authority(&self) -> String {
        self.address().map_or_else(|| format!("{}:{}", self.host, self.port), |address| address.to_string())
    }
}

/// Ignores differences of spelling, such as capitals or a default port that is written out.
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
            let message = ServerUrl::parse(text, true).unwrap_err().to_string();
            assert!(message.contains("https://HOST:PORT") && !message.contains("secret"), "{message}");
        }
    }
}
