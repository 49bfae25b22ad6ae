//! What Kubernetes and container runtimes accept as names.

pub(crate) const LABEL_KEY: &str =
    "up to 63 letters, digits, '-', '_' and '.', which may follow a lower-case domain and '/'";
pub(crate) const LABEL_VALUE: &str = "up to 63 letters, digits, '-', '_' and '.'";

/// Letters and digits, with `inner` characters anywhere but at the ends.
fn is_word(text: &str, inner: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.chars().all(|c| is_alphanumeric(c) || inner.contains(c))
}

fn is_lower_case(text: &str) -> bool {
    !text.contains(char::is_uppercase)
}

pub(crate) fn is_domain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(|part| is_word(part, "-")) && is_lower_case(text)
}

pub(crate) fn is_label_value(text: &str) -> bool {
    text.is_empty() || (text.len() <= 63 && is_word(text, "-_."))
}

pub(crate) fn is_label_key(text: &str) -> bool {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_domain) && !name.is_empty() && is_label_value(name)
}

/// The names that every supported release of Kubernetes accepts.
pub(crate) fn is_variable_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Why `text` is not `[REGISTRY/]PATH[:TAG][@DIGEST]`. The API server accepts anything, and pods then never start.
pub(crate) fn image_fault(text: &str) -> Option<&'static str> {
    let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
    let (name, tag) = match rest.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (rest, None),
    };
    let (registry, path) = match name.split_once('/') {
        Some((first, path)) if first.contains(['.', ':']) => (Some(first), path),
        _ => (None, name),
    };
    let faults = [
        (text.contains("://"), "it takes no scheme"),
        (name.len() > 255, "its name is over 255 characters"),
        (!registry.is_none_or(is_registry), "its registry is not a host with an optional port"),
        (
            !path.split('/').all(is_path_part),
            "its name may hold only lower-case words joined by '.', '_', '-' or '/'",
        ),
        (!tag.is_none_or(is_tag), "its tag must be 1 to 128 letters, digits, '_', '.' and '-'"),
        (!digest.is_none_or(is_digest), "its digest must be sha256: and 64 lower-case hexadecimal digits"),
    ];
    faults.into_iter().find_map(|(is_wrong, fault)| is_wrong.then_some(fault))
}

fn is_registry(text: &str) -> bool {
    let host = text.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(text, |it| it.0);
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => is_domain(&host.to_ascii_lowercase()),
    }
}

fn is_path_part(text: &str) -> bool {
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    is_word(text, "._-") && is_lower_case(text) && text.split(char::is_alphanumeric).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_digest(text: &str) -> bool {
    matches!(
        text.split_once(':').map(|(algorithm, digits)| (algorithm, digits.len())),
        Some(("sha256", 64) | ("sha384", 96) | ("sha512", 128))
    ) && text.bytes().skip("sha256:".len()).all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn image_references_follow_the_distribution_grammar() {
        let digest = format!("@sha256:{}", "0a".repeat(32));
        for good in
            ["nodegate", "a/b__c--d.e:V1_2", "localhost:5000/a", "[2001:db8::1]:5000/a:1", "Example.com/a"]
        {
            assert_eq!((image_fault(good), image_fault(&format!("{good}{digest}"))), (None, None), "{good}");
        }
        for bad in
            ["", "a:", "a b", "A", "a//b", "a/", "a..b", "a:-1", "a:1:2", "a:b/c", "a@sha256:0a", "a\n", "é"]
        {
            assert!(image_fault(bad).is_some(), "{bad}");
        }
    }
}
