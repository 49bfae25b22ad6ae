//! Reads the X.509 extensions that Go treats differently from webpki.

use der::asn1::AnyRef;
use der::{Decode, SliceReader, Tagged};
use rustls::pki_types::CertificateDer;

// Object identifiers under 2.5.29, in DER.
const SUBJECT_ALT_NAME: &[u8] = &[85, 29, 17];
const BASIC_CONSTRAINTS: &[u8] = &[85, 29, 19];
const CERTIFICATE_POLICIES: &[u8] = &[85, 29, 32];
const ANY_POLICY: &[u8] = &[85, 29, 32, 0];
const POLICY_MAPPINGS: &[u8] = &[85, 29, 33];
const POLICY_CONSTRAINTS: &[u8] = &[85, 29, 36];
const INHIBIT_ANY_POLICY: &[u8] = &[85, 29, 54];

// The DER tags of fields.
const BOOLEAN: u8 = 0x01;
const REQUIRE_EXPLICIT_POLICY: u8 = 0x80;
const DNS_NAME: u8 = 0x82;
const EXTENSIONS: u8 = 0xa3;

const DER_TRUE: u8 = 0xff;

struct Extension<'a> {
    id: &'a [u8],
    /// The byte that marks the extension as critical, if it has one.
    critical: Option<&'a u8>,
    /// The elements of its value, which is a sequence in most extensions.
    elements: Vec<(u8, &'a [u8])>,
}

/// The tag and content of each DER element in `bytes`, up to the first malformed one.
fn elements(bytes: &[u8]) -> Vec<(u8, &[u8])> {
    let Ok(mut reader) = SliceReader::new(bytes) else { return Vec::new() };
    std::iter::from_fn(|| AnyRef::decode(&mut reader).ok()).map(|it| (it.tag().octet(), it.value())).collect()
}

/// The elements inside the sequence that `bytes` starts with.
fn sequence(bytes: &[u8]) -> Vec<(u8, &[u8])> {
    elements(bytes).first().map(|(_, content)| elements(content)).unwrap_or_default()
}

/// A certificate's extensions. A malformed certificate gives fewer, and webpki then refuses it.
fn extensions(certificate: &[u8]) -> Vec<Extension<'_>> {
    let signed_fields =
        sequence(certificate).first().map(|(_, content)| elements(content)).unwrap_or_default();
    let list =
        signed_fields.iter().filter(|(tag, _)| *tag == EXTENSIONS).flat_map(|(_, list)| sequence(list));
    list.filter_map(|(_, extension)| match elements(extension)[..] {
        [(_, id), (_, value)] => Some(Extension { id, critical: None, elements: sequence(value) }),
        [(_, id), (_, flag), (_, value)] => {
            Some(Extension { id, critical: flag.first(), elements: sequence(value) })
        }
        _ => None,
    })
    .collect()
}

/// A copy of the certificate, of the same length, in which the policy extensions are not critical.
///
/// webpki refuses critical policy extensions. Go processes them, but client-go asks for no policy, so they can only
/// invalidate a chain through `requireExplicitPolicy` or a mapping of `anyPolicy`. Those two stay critical, and so
/// does an extension that Go could not parse.
pub fn without_critical_policies(certificate: &[u8]) -> CertificateDer<'static> {
    let maps_any_policy = |mapping: &(u8, &[u8])| elements(mapping.1).iter().any(|(_, id)| *id == ANY_POLICY);
    with_flags_cleared(certificate, |Extension { id, critical, elements }| match id {
        INHIBIT_ANY_POLICY => critical,
        _ if elements.is_empty() => None,
        CERTIFICATE_POLICIES if has_distinct_policies(&elements) => critical,
        POLICY_MAPPINGS if !elements.iter().any(maps_any_policy) => critical,
        POLICY_CONSTRAINTS if elements.iter().all(|(tag, _)| *tag != REQUIRE_EXPLICIT_POLICY) => critical,
        _ => None,
    })
}

fn has_distinct_policies(policies: &[(u8, &[u8])]) -> bool {
    let ids = policies.iter().filter_map(|(_, policy)| elements(policy).into_iter().next());
    std::collections::HashSet::<_>::from_iter(ids).len() == policies.len()
}

/// A copy of the certificate, of the same length, in which `CA:TRUE` reads `CA:FALSE`.
pub fn without_ca_flag(certificate: &[u8]) -> CertificateDer<'static> {
    with_flags_cleared(certificate, |extension| match (extension.id, &extension.elements[..]) {
        (BASIC_CONSTRAINTS, [(BOOLEAN, flag), ..]) => flag.first(),
        _ => None,
    })
}

/// Copies the certificate, and zeroes the byte that `flag` selects in each extension.
fn with_flags_cleared(
    certificate: &[u8],
    flag: impl Fn(Extension<'_>) -> Option<&u8>,
) -> CertificateDer<'static> {
    let mut copy = certificate.to_vec();
    for index in extensions(certificate).into_iter().filter_map(|it| certificate.element_offset(flag(it)?)) {
        // Any other encoding of true is invalid DER, and must stay so.
        if copy[index] == DER_TRUE {
            copy[index] = 0;
        }
    }
    copy.into()
}

/// Whether a wildcard of the certificate matches `host`. Unlike webpki, Go allows one such as `*.example`.
pub fn has_wildcard_for(certificate: &[u8], host: &str) -> bool {
    let Some((_, parent)) = host.trim_end_matches('.').split_once('.') else { return false };
    let wildcard = format!("*.{parent}");
    let mut names =
        extensions(certificate).into_iter().filter(|it| it.id == SUBJECT_ALT_NAME).flat_map(|it| it.elements);
    names.any(|(tag, name)| tag == DNS_NAME && name.eq_ignore_ascii_case(wildcard.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn der(tag: u8, content: &[u8]) -> Vec<u8> {
        [&[tag, content.len() as u8], content].concat()
    }

    /// Whether a certificate with nothing but these certificate policies has them made non-critical.
    fn is_relaxed(critical: u8, policies: &[u8]) -> bool {
        let extension = [der(6, CERTIFICATE_POLICIES), der(BOOLEAN, &[critical]), der(4, policies)].concat();
        let certificate =
            [0x30, 0x30, EXTENSIONS, 0x30, 0x30].into_iter().fold(extension, |it, tag| der(tag, &it));
        *without_critical_policies(&certificate) != certificate
    }

    fn any_policy(count: usize) -> Vec<u8> {
        der(0x30, &der(0x30, &der(6, ANY_POLICY)).repeat(count))
    }

    #[test]
    fn valid_critical_policies_are_accepted() {
        assert!(is_relaxed(DER_TRUE, &any_policy(1)));
    }

    #[test]
    fn a_malformed_boolean_is_not_repaired() {
        assert!(!is_relaxed(1, &any_policy(1)));
    }

    #[test]
    fn empty_or_repeated_policies_stay_critical() {
        assert!(!is_relaxed(DER_TRUE, &any_policy(0)) && !is_relaxed(DER_TRUE, &any_policy(2)));
    }
}
