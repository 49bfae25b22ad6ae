//! Decides which proxy, if any, a server is reached through. The rules are those of Go's HTTP client.

use std::net::IpAddr;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use ipnet::IpNet;
use kubeconfig::ServerUrl;
use percent_encoding::percent_decode_str;

pub enum Proxies {
    None,
    /// The kubeconfig's `proxy-url`, to which `NO_PROXY` does not apply.
    Always(ProxyUrl),
    Environment {
        https: Option<ProxyUrl>,
        http: Option<ProxyUrl>,
        no_proxy: Vec<NoProxyEntry>,
    },
}

impl Proxies {
    /// Uses the kubeconfig's `proxy-url` if there is one, and otherwise the environment's proxy variables.
    pub fn new(proxy_url: Option<&str>) -> anyhow::Result<Self> {
        let Some(text) = proxy_url else {
            return Ok(Self::from_environment(|name| std::env::var(name).ok()));
        };
        let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        let is_known = matches!(scheme.as_deref(), Some("http" | "https" | "socks5" | "socks5h"));
        ProxyUrl::parse(text)
            .filter(|_| is_known)
            .map(Self::Always)
            .context("the kubeconfig's proxy-url is not an http://, https:// or socks5:// URL; correct it")
    }

    fn from_environment(read: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| {
            let value = |name: &str| read(name).filter(|value| !value.is_empty());
            value(name).or_else(|| value(&name.to_lowercase()))
        };
        let proxy = |name| {
            let proxy = ProxyUrl::parse(&variable(name)?);
            if proxy.is_none() {
                tracing::warn!(
                    "Ignoring {name}, which is not a URL; write it as http://USER:PASSWORD@HOST:PORT, with any /, ? \
                     or # in the password percent-encoded"
                );
            }
            proxy
        };
        let no_proxy =
            variable("NO_PROXY").unwrap_or_default().split(',').filter_map(NoProxyEntry::parse).collect();
        Self::Environment { https: proxy("HTTPS_PROXY"), http: proxy("HTTP_PROXY"), no_proxy }
    }

    pub fn for_server(&self, server: &ServerUrl) -> Option<&ProxyUrl> {
        match self {
            Self::None => None,
            Self::Always(proxy) => Some(proxy),
            Self::Environment { https, http, no_proxy } => {
                let address = server.address().map(|address| address.ip().to_canonical());
                let is_direct = server.host() == "localhost"
                    || address.is_some_and(|address| address.is_loopback())
                    || no_proxy.iter().any(|entry| entry.matches(server, address));
                if server.is_tls() { https } else { http }.as_ref().filter(|_| !is_direct)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Https,
    Socks5,
}

/// A proxy's URL. It has no `Debug`, because it may hold a password.
#[derive(Clone)]
pub struct ProxyUrl {
    pub protocol: Protocol,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
    /// The user and the password.
    pub login: Option<(Vec<u8>, Vec<u8>)>,
}

impl ProxyUrl {
    /// As in Go, a missing or unknown scheme means HTTP, and a path is ignored.
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "https" => (Protocol::Https, 443),
            "socks5" | "socks5h" => (Protocol::Socks5, 1080),
            _ => (Protocol::Http, 80),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // The password has an unescaped `/`, `?` or `#`. Its start would be parsed as the host, and then logged.
        if path.contains('@') {
            return None;
        }
        let (login, host_and_port) =
            authority.rsplit_once('@').map_or((None, authority), |(a, b)| (Some(a), b));
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            (percent_decode_str(user).collect(), percent_decode_str(password).collect())
        });
        let (host, port) = split_port(host_and_port)?;
        // Go dials this machine when only a port is given.
        let host = if host.is_empty() { port.and(Some("localhost"))? } else { host };
        Some(Self { protocol, host: host.to_owned(), port: port.unwrap_or(default_port), login })
    }

    /// The value of `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<HeaderValue> {
        let (user, password) = self.login.as_ref()?;
        let secret = BASE64_STANDARD.encode([user.as_slice(), b":", password].concat());
        let mut value = HeaderValue::try_from(format!("Basic {secret}")).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

/// Splits `host`, `host:port`, `[address]:port` or a bare IPv6 address.
fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']').map(|(host, port)| (host, port.trim_start_matches(':')))?,
        None if text.parse::<IpAddr>().is_ok() => (text, ""),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    Some((host, if port.is_empty() { None } else { Some(port.parse().ok()?) }))
}

/// An entry of `NO_PROXY`.
pub struct NoProxyEntry {
    hosts: Hosts,
    port: Option<u16>,
}

enum Hosts {
    All,
    Network(IpNet),
    /// This name and its subdomains.
    Domain(String),
    /// The names with this suffix, which starts with a dot.
    Subdomains(String),
}

impl NoProxyEntry {
    fn parse(entry: &str) -> Option<Self> {
        let entry = entry.trim().to_lowercase();
        if let Some(network) = api::parse_network(&entry) {
            return Some(Self { hosts: Hosts::Network(network), port: None });
        }
        let (host, port) = split_port(&entry)?;
        let hosts = match host.parse::<IpAddr>() {
            Ok(address) => Hosts::Network(address.to_canonical().into()),
            Err(_) if entry == "*" => Hosts::All,
            Err(_) if host.is_empty() => return None,
            Err(_) if host.starts_with("*.") => Hosts::Subdomains(host[1..].to_owned()),
            Err(_) if host.starts_with('.') => Hosts::Subdomains(host.to_owned()),
            Err(_) => Hosts::Domain(host.to_owned()),
        };
        Some(Self { hosts, port })
    }

    fn matches(&self, server: &ServerUrl, address: Option<IpAddr>) -> bool {
        let has_host = match (&self.hosts, address) {
            (Hosts::All, _) => true,
            (Hosts::Network(network), Some(address)) => network.contains(&address),
            (Hosts::Domain(name), None) => {
                server.host().strip_suffix(name).is_some_and(|start| start.is_empty() || start.ends_with('.'))
            }
            (Hosts::Subdomains(ending), None) => server.host().ends_with(ending),
            _ => false,
        };
        has_host && self.port.is_none_or(|port| port == server.port())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_url_takes_the_forms_that_go_takes() {
        let read = |text| {
            let ProxyUrl { protocol, host, port, login } = ProxyUrl::parse(text)?;
            let login =
                login.map(|(user, password)| format!("{}|{}", user.escape_ascii(), password.escape_ascii()));
            Some(format!("{protocol:?} {host} {port} {}", login.unwrap_or_default()))
        };
        for (text, expected) in [
            ("gate.example:3128", "Http gate.example 3128 "),
            ("me:p@ss:w%2Frd%ff@gate:3128/path", r"Http gate 3128 me|p@ss:w/rd\xff"),
            ("HTTPS://me@gate", "Https gate 443 me|"),
            ("socks5h://[2001:db8::1]", "Socks5 2001:db8::1 1080 "),
            ("tcp://gate:", "Http gate 80 "),
            ("http://:3128", "Http localhost 3128 "),
        ] {
            assert_eq!(read(text).as_deref(), Some(expected));
        }
        for text in ["http://", "gate:port", "gate:99999", "http://me:12/34@gate", "[::1"] {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn no_proxy_takes_the_forms_that_go_takes() {
        let is_direct = |no_proxy: &str, server| {
            let variables = [("https_proxy", "gate:3128"), ("NO_PROXY", ""), ("no_proxy", no_proxy)];
            let read = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
            Proxies::from_environment(read).for_server(&ServerUrl::parse(server, true).unwrap()).is_none()
        };
        for (server, matching, others) in [
            (
                "203.0.113.1:6443",
                "*|other, 203.0.113.1|203.0.113.77/24|203.000.113.0/24|203.0.113.1:6443|::ffff:203.0.113.1",
                "|203.0.113.1:443|203.0.113.11|113.1|.1|203.0.113.*|*:6443|a 203.0.113.1",
            ),
            (
                "[2001:db8::1]:6443",
                "2001:DB8:0::1|[2001:db8::1]:6443|2001:db8::/32",
                "[2001:db8::1]:443|0.0.0.0/0",
            ),
            (
                "a.api.example",
                "example|.example|*.api.example|A.API.example:443|.example:443",
                ".a.api.example|*.a.api.example|pi.example|example:6443|*example|.",
            ),
        ] {
            for no_proxy in matching.split('|') {
                assert!(is_direct(no_proxy, server), "{no_proxy}");
            }
            for no_proxy in others.split('|') {
                assert!(!is_direct(no_proxy, server), "{no_proxy}");
            }
        }
        for server in ["127.0.0.2:6443", "[::1]", "localhost", "http://api.example"] {
            assert!(is_direct("", server), "{server}");
        }
    }
}
