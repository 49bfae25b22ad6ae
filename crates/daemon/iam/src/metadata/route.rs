//! Classifies a request's path. The path is normalised once, and only that form is checked or forwarded.

use iam_config::metadata_path::{AllowedPath, is_allowed, is_version};

#[derive(Debug, PartialEq, Eq)]
pub enum Route {
    /// `api/token`, under the version `latest` or another.
    Token { is_latest: bool },
    /// `meta-data/iam`.
    IamListing,
    /// `meta-data/iam/info`.
    IamInfo,
    /// `meta-data/iam/security-credentials`.
    RoleListing,
    /// A role's credentials, with the role's name as the caller wrote it.
    Credentials(String),
    /// An allowed item of the real service, with the normalised path, which is safe to forward.
    Upstream(String),
    /// Hidden too, but programs may really need these, so a denial earns an Event.
    UserDataOrTags,
    /// Everything else.
    Hidden,
}

impl Route {
    pub fn of(raw_path: &str, allowed_paths: &[AllowedPath]) -> Self {
        let Ok(decoded) = percent_encoding::percent_decode_str(raw_path).decode_utf8() else {
            return Self::Hidden;
        };
        let mut segments = Vec::new();
        for segment in decoded.split('/') {
            match segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        match &segments[..] {
            [] => Self::Upstream("/".to_owned()),
            [version, "api", "token"] => Self::Token { is_latest: *version == "latest" },
            [_, "meta-data", "iam"] => Self::IamListing,
            [_, "meta-data", "iam", "info"] => Self::IamInfo,
            [_, "meta-data", "iam", "security-credentials"] => Self::RoleListing,
            [_, "meta-data", "iam", "security-credentials", role @ ..] => Self::Credentials(role.join("/")),
            [version, below @ ..] if is_version(version) && is_allowed(below, allowed_paths) => {
                let final_slash = if decoded.ends_with('/') { "/" } else { "" };
                Self::Upstream(format!("/{}{final_slash}", segments.join("/")))
            }
            [_, "user-data", ..] | [_, "meta-data", "tags", ..] => Self::UserDataOrTags,
            _ => Self::Hidden,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRETS: [&str; 7] = [
        "user-data",
        "meta-data/iam/security-credentials/node",
        "meta-data/iam/security-credentials-extended/node",
        "meta-data/identity-credentials/ec2/security-credentials/ec2-instance",
        "meta-data/public-keys/0/openssh-key",
        "dynamic/instance-identity/pkcs7",
        "dynamic/instance-identity/signature",
    ];
    const SEPARATORS: [&str; 14] =
        ["/", "/", "/", "//", "/./", "%2f", "%252F", "\\", "%5c", "/x/../", ";/", "%00/", "%3f/", "%20/"];
    const TRAVERSALS: [&str; 9] =
        ["..", "%2e%2e", "%252e%252e", "..;", "...", ".%2E", "..%00", "..%20", "%c0%ae%c0%ae"];

    /// The path after the version, as the most lenient server imaginable would decode it.
    fn read_loosely(path: &str) -> String {
        let decode =
            |text: String| percent_encoding::percent_decode_str(&text).decode_utf8_lossy().into_owned();
        let text = decode(decode(decode(path.to_owned()))).to_lowercase().replace('\u{fffd}', ".");
        let mut segments = Vec::new();
        for segment in text.split(['/', '\\']) {
            match segment.split([';', '\0', '?', ' ']).next().unwrap() {
                "" | "." => {}
                dots if dots.bytes().all(|byte| byte == b'.') => drop(segments.pop()),
                name => segments.push(name.trim_end_matches('.')),
            }
        }
        segments.get(1..).unwrap_or_default().join("/")
    }

    /// A secret path, reached directly or by traversal from an allowed folder, with odd separators and encodings.
    fn spelling() -> impl Strategy<Value = String> {
        let start = select(&["", "meta-data/placement", "meta-data/network/interfaces", "dynamic"][..]);
        let separators = prop::collection::vec(prop_oneof![3 => Just("/"), 1 => select(&SEPARATORS[..])], 16);
        let letters = prop::collection::vec((0..60usize, 0..3u8), 0..3);
        let parts =
            (select(&["latest", "2021-07-15"][..]), start, select(&TRAVERSALS[..]), select(&SECRETS[..]));
        (parts, separators, letters).prop_map(|((version, start, traversal, secret), separators, letters)| {
            let respell = |(at, letter): (usize, char)| match letters.iter().find(|(place, _)| *place == at) {
                Some((_, 0)) => letter.to_uppercase().to_string(),
                Some((_, 1)) => format!("%{:x}", u32::from(letter)),
                Some(_) => format!("%25{:x}", u32::from(letter)),
                None => letter.to_string(),
            };
            let secret: String = secret.char_indices().map(respell).collect();
            let folders = start.split_terminator('/');
            let segments = [version].into_iter().chain(folders.clone()).chain(folders.map(|_| traversal));
            segments
                .chain(secret.split('/'))
                .zip(separators)
                .flat_map(|(segment, before)| [before, segment])
                .collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_spelling_of_a_hidden_path_is_forwarded(path in spelling()) {
            if let Route::Upstream(sent) = Route::of(&path, &[]) {
                prop_assert!(!SECRETS.contains(&read_loosely(&sent).as_str()), "{path} was sent as {sent}");
            }
        }

        #[test]
        fn no_allowed_path_reaches_the_nodes_role(path in spelling()) {
            if let Route::Upstream(sent) = Route::of(&path, &["meta-data/*".parse().unwrap()]) {
                prop_assert!(!read_loosely(&sent).starts_with("meta-data/iam"), "{path} was sent as {sent}");
            }
        }

        #[test]
        fn what_is_forwarded_has_only_one_reading(tail in "[a-c./%25eEfF;\\\\ ]{0,16}") {
            if let Route::Upstream(sent) = Route::of(&format!("/latest/meta-data/spot/{tail}"), &[]) {
                prop_assert!(sent.parse::<http::Uri>().is_ok() && !sent.contains(['%', ';']) && !sent.contains("//"));
                prop_assert_eq!(Route::of(&sent, &[]), Route::Upstream(sent));
            }
        }
    }

    #[test]
    fn allowed_paths_are_forwarded_in_canonical_form() {
        for (raw, sent) in [
            ("/latest//meta-data/./x/../%69nstance-id", "/latest/meta-data/instance-id"),
            ("/2021-07-15/meta-data/placement/", "/2021-07-15/meta-data/placement/"),
            (
                "/latest/meta-data/network/interfaces/macs/0a:1b",
                "/latest/meta-data/network/interfaces/macs/0a:1b",
            ),
            ("/../..", "/"),
        ] {
            assert_eq!(Route::of(raw, &[]), Route::Upstream(sent.to_owned()));
        }
    }

    #[test]
    fn allow_route_allows_what_it_names_and_no_more() {
        let allowed_paths = ["/latest/user-data", "meta-data/tags/*"].map(|text| text.parse().unwrap());
        let is_sent = |path| matches!(Route::of(&format!("/1.0/{path}"), &allowed_paths), Route::Upstream(_));
        assert_eq!(["user-data", "meta-data/tags", "meta-data/tags/instance/Name"].map(is_sent), [true; 3]);
        assert_eq!(["user-data/x", "meta-data/tagsx", "meta-data/public-keys"].map(is_sent), [false; 3]);
    }

    #[test]
    fn allow_route_refuses_wildcards_traversals_and_the_nodes_role() {
        for text in ["", "*", "/latest/*", "latest", "meta-data/IAM/*", "api/token", "user-.*", "a/../b"] {
            assert!(text.parse::<AllowedPath>().is_err(), "{text}");
        }
    }
}
