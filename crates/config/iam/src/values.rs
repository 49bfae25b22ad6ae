//! Parsers for single flag values, which accept what Go programs accept. An error is the advice that clap prints.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use duration::GoDuration;
use tracing::Level;

use crate::session::is_plain;
use crate::{SessionNaming, TokenRequirement};

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("write true or false"),
    }
}

pub fn token_requirement(text: &str) -> Result<TokenRequirement, &'static str> {
    match boolean(text) {
        Ok(true) => Ok(TokenRequirement::EveryPod),
        Ok(false) => Ok(TokenRequirement::NoPod),
        Err(_) if text == "new-pods" => Ok(TokenRequirement::NewPods),
        Err(_) => Err("write true, false or new-pods"),
    }
}

pub fn session_naming(text: &str) -> Result<SessionNaming, &'static str> {
    match text {
        "node" => Ok(SessionNaming::Node),
        "pod" => Ok(SessionNaming::Pod),
        _ if text.starts_with("kiam-") && text.len() <= 64 && text.chars().all(is_plain) => {
            Ok(SessionNaming::Fixed(text.to_owned()))
        }
        _ => Err("write node, pod, or kiam-NAME in up to 64 letters, digits and _+=,.@-"),
    }
}

pub fn tag_value(text: &str) -> Result<String, &'static str> {
    let is_valid =
        text.len() <= 256 && text.chars().all(|it| it.is_ascii_alphanumeric() || "_.:/=+-@".contains(it));
    is_valid.then(|| text.to_owned()).ok_or("write up to 256 letters, digits and _.:/=+-@")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    GoDuration::parse(text).and_then(GoDuration::to_std).ok_or("write a duration such as 90s or 1h30m")
}

pub fn log_level(text: &str) -> Result<Level, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "panic" | "fatal" | "error" => Ok(Level::ERROR),
        "warn" | "warning" => Ok(Level::WARN),
        "info" => Ok(Level::INFO),
        "debug" => Ok(Level::DEBUG),
        "trace" => Ok(Level::TRACE),
        _ => Err("write error, warn, info, debug or trace"),
    }
}

/// Parses an IP address with an optional port, which defaults to 80.
pub fn parse_endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let parsed = text.parse().ok().or_else(|| Some(SocketAddr::new(bare.parse::<IpAddr>().ok()?, 80)));
    parsed
        .filter(|it| it.port() != 0 && !it.ip().is_unspecified())
        .map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()))
        .ok_or("write an IP address, or an address and a port")
}
