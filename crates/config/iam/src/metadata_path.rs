//! Which paths of the real metadata service pods may read: a built-in allow-list, and `--allow-route`.

use std::str::FromStr;

/// Paths below the API version. A final `/*` includes everything under the folder.
const ALLOWED_BY_DEFAULT: &[&str] = &[
    "",
    "dynamic",
    "dynamic/instance-identity",
    // SDKs read the region from the document. Its signed forms stay hidden: they would let a pod impersonate the node.
    "dynamic/instance-identity/document",
    "meta-data",
    "meta-data/ami-id",
    "meta-data/ami-launch-index",
    "meta-data/ami-manifest-path",
    "meta-data/autoscaling/*",
    "meta-data/block-device-mapping/*",
    "meta-data/events/*",
    "meta-data/hostname",
    "meta-data/instance-action",
    "meta-data/instance-id",
    "meta-data/instance-life-cycle",
    "meta-data/instance-type",
    "meta-data/ipv6",
    "meta-data/kernel-id",
    "meta-data/local-hostname",
    "meta-data/local-ipv4",
    "meta-data/mac",
    "meta-data/metrics/*",
    "meta-data/network/*",
    "meta-data/placement/*",
    "meta-data/product-codes",
    "meta-data/profile",
    "meta-data/public-hostname",
    "meta-data/public-ipv4",
    "meta-data/ramdisk-id",
    "meta-data/reservation-id",
    "meta-data/security-groups",
    "meta-data/services/*",
    "meta-data/spot/*",
    "meta-data/system",
];

/// Whether the first segment of a path names a version of the metadata API.
pub fn is_version(segment: &str) -> bool {
    let is_date = segment.len() == 10 && segment.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    is_date || ["latest", "1.0"].contains(&segment)
}

/// Whether pods may read the path with these segments, which follow the version.
pub fn is_allowed(segments: &[&str], extra: &[AllowedPath]) -> bool {
    let path = segments.join("/");
    let covers = |pattern: &str| match pattern.strip_suffix("/*") {
        Some(folder) => {
            path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        }
        None => path == pattern,
    };
    let mut patterns = ALLOWED_BY_DEFAULT.iter().copied().chain(extra.iter().map(|it| it.0.as_str()));
    segments.iter().all(|segment| is_literal(segment)) && !is_always_hidden(&path) && patterns.any(covers)
}

/// Whether every server reads the segment the same way, because it has nothing to decode, truncate or resolve.
fn is_literal(segment: &str) -> bool {
    segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:+=,@".contains(&byte))
        && segment.bytes().any(|byte| byte != b'.')
}

/// Whether the path leads to the node's role or to the metadata service's own tokens, which no flag exposes.
fn is_always_hidden(path: &str) -> bool {
    let path = path.to_ascii_lowercase();
    path.starts_with("meta-data/iam") || path.starts_with("api")
}

/// One value of `--allow-route`. It applies under every API version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedPath(String);

impl FromStr for AllowedPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = text.trim_matches('/');
        let path = path.split_once('/').filter(|(first, _)| is_version(first)).map_or(path, |(_, rest)| rest);
        let folder = path.strip_suffix("/*").unwrap_or(path);
        if !folder.split('/').all(is_literal) || is_version(folder) {
            return Err("write a path such as user-data, or one that ends in /* such as meta-data/tags/*");
        }
        if is_always_hidden(folder) {
            return Err("the node's role cannot be opened; annotate the pod with a role instead");
        }
        Ok(Self(path.to_owned()))
    }
}
