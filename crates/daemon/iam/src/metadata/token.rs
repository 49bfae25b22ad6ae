//! IMDSv2 tokens that are valid for one pod only. They are signed rather than stored, so no pod can exhaust memory.

use std::io;
use std::path::Path;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderName;
use jiff::Timestamp;

pub const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-aws-ec2-metadata-token");
pub const TOKEN_TTL_HEADER: HeaderName = HeaderName::from_static("x-aws-ec2-metadata-token-ttl-seconds");
/// EC2's limit on a token's lifetime.
pub const MAX_TOKEN_SECONDS: u16 = 21_600;
/// The file holds only the raw key, so its name carries the format's version.
const KEY_FILE: &str = "token-key-v1";

type Secret = [u8; 32];

pub struct Tokens(hmac::Key);

impl Tokens {
    /// Loads or creates the signing key. It is saved in `state_dir` if possible, because SDKs keep a token for hours.
    pub fn open(state_dir: &Path) -> io::Result<Self> {
        let path = state_dir.join(KEY_FILE);
        let mut secret = Secret::default();
        if let Some(saved) = std::fs::read(&path).ok().and_then(|bytes| Secret::try_from(bytes).ok()) {
            secret = saved;
        } else {
            aws_lc_rs::rand::fill(&mut secret).map_err(|_| io::Error::other("no source of randomness"))?;
            if let Err(error) = atomic_file::replace(&path, &secret, 0o600) {
                tracing::warn!(
                    "Pods' IMDSv2 tokens will not outlast a restart: cannot write {}: {error}; mount a writable host \
                     folder there, or set --state-dir",
                    path.display()
                );
            }
        }
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, &secret)))
    }

    /// A token is its expiry in milliseconds, followed by an HMAC of that expiry and the pod's UID, in Base64.
    pub fn issue(&self, uid: &str, seconds: u16, now: Timestamp) -> String {
        let expiry = (now.as_millisecond() + 1000 * i64::from(seconds)).to_be_bytes();
        let signature = hmac::sign(&self.0, &[&expiry, uid.as_bytes()].concat());
        BASE64_URL_SAFE_NO_PAD.encode([&expiry, signature.as_ref()].concat())
    }

    pub fn is_valid(&self, token: &[u8], uid: &str, now: Timestamp) -> bool {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).unwrap_or_default();
        bytes.split_first_chunk().is_some_and(|(expiry, signature)| {
            hmac::verify(&self.0, &[expiry, uid.as_bytes()].concat(), signature).is_ok()
                && now.as_millisecond() < i64::from_be_bytes(*expiry)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::time::Duration;

    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    /// A state folder, its key, and a token that is valid for the pod `a` for a minute from [`NOW`].
    fn issue() -> (tempfile::TempDir, Tokens, Vec<u8>) {
        let folder = tempfile::tempdir().unwrap();
        let tokens = Tokens::open(folder.path()).unwrap();
        let token = tokens.issue("a", 60, NOW).into_bytes();
        assert!(tokens.is_valid(&token, "a", NOW));
        (folder, tokens, token)
    }

    #[test]
    fn a_token_expires() {
        let (_, tokens, token) = issue();
        let is_valid_after = |seconds| tokens.is_valid(&token, "a", NOW + Duration::from_secs(seconds));
        assert_eq!([59, 60].map(is_valid_after), [true, false]);
    }

    #[test]
    fn a_token_survives_a_restart() {
        let (folder, _, token) = issue();
        assert!(Tokens::open(folder.path()).unwrap().is_valid(&token, "a", NOW));
    }

    #[test]
    fn a_token_is_invalid_for_another_pod() {
        let (_, tokens, token) = issue();
        assert!(!tokens.is_valid(&token, "b", NOW));
    }

    #[test]
    fn a_token_is_invalid_on_another_node() {
        let ((_, _, token), (_, other_node, _)) = (issue(), issue());
        assert!(!other_node.is_valid(&token, "a", NOW));
    }

    #[test]
    fn an_altered_or_truncated_token_is_invalid() {
        let (_, tokens, token) = issue();
        for at in 0..token.len() {
            let mut altered = token.clone();
            altered[at] = if token[at] == b'A' { b'Q' } else { b'A' };
            assert!(!tokens.is_valid(&altered, "a", NOW) && !tokens.is_valid(&token[..at], "a", NOW));
        }
    }

    #[test]
    fn only_the_owner_can_read_the_key() {
        let (folder, ..) = issue();
        assert_eq!(folder.path().join(KEY_FILE).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}
