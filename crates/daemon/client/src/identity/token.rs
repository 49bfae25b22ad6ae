//! Bearer tokens, and which one to send while the token file is being replaced.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use http::HeaderValue;
use jiff::Timestamp;

use super::source::Source;

/// The value of an `Authorization` header. `Debug` prints it as `Sensitive`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token(HeaderValue);

/// The one claim of a JWT that is read.
#[derive(serde::Deserialize)]
struct Claims {
    exp: i64,
}

impl Token {
    pub fn read(source: &Source) -> Result<Self> {
        let bytes = source.read()?;
        let token = bytes.trim_ascii();
        let is_token = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
        let token = Self::new("Bearer ", token).filter(|_| is_token);
        token.with_context(|| format!("{source} holds no token; it should hold one, on one line of ASCII"))
    }

    /// Basic authentication, from `user:password`.
    pub fn basic(user_and_password: &[u8]) -> Option<Self> {
        Self::new("Basic ", BASE64_STANDARD.encode(user_and_password).as_bytes())
    }

    fn new(scheme: &str, secret: &[u8]) -> Option<Self> {
        let mut header = HeaderValue::from_bytes(&[scheme.as_bytes(), secret].concat()).ok()?;
        header.set_sensitive(true);
        Some(Self(header))
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    /// The expiry time, if this is a JWT that has expired.
    pub fn expired_at(&self) -> Option<Timestamp> {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(self.0.to_str().ok()?.split('.').nth(1)?).ok()?;
        let seconds = serde_json::from_slice::<Claims>(&claims).ok()?.exp;
        Timestamp::from_second(seconds).ok().filter(|expiry| *expiry <= Timestamp::now())
    }
}

/// The last tokens that the server accepted and refused. A token from a half-written file looks like any other, so
/// only the server's response reveals it.
#[derive(Default)]
pub struct TokenHistory {
    accepted: Option<Token>,
    refused: Option<Token>,
}

impl TokenHistory {
    /// The token to send: the one just read, unless the server refused it and accepted an earlier one.
    pub fn choose(&self, read: Token) -> Token {
        self.accepted.clone().filter(|_| self.refused.as_ref() == Some(&read)).unwrap_or(read)
    }

    /// Records the server's response to `sent`. A fallback token that is refused is forgotten.
    pub fn record(&mut self, sent: &Token, was_accepted: bool) {
        if was_accepted {
            self.accepted = Some(sent.clone());
        } else if self.accepted.take_if(|accepted| accepted == sent).is_none() {
            self.refused = Some(sent.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token(text: &str) -> Token {
        Token::read(&Source::Text("token", text.to_owned())).unwrap()
    }

    #[test]
    fn the_last_accepted_token_replaces_a_refused_one_until_it_is_refused_too() {
        let (old, truncated, new) = (token("old"), token("ne"), token("new\n"));
        let mut history = TokenHistory::default();
        history.record(&old, true);
        assert_eq!(history.choose(truncated.clone()), truncated);
        history.record(&truncated, false);
        assert_eq!(history.choose(truncated.clone()), old);
        assert_eq!(history.choose(new.clone()), new);
        history.record(&old, false);
        assert_eq!(history.choose(truncated.clone()), truncated);
    }

    #[test]
    fn debug_does_not_show_a_token() {
        assert_eq!(format!("{:?}", token("hunter2")), "Token(Sensitive)");
    }

    #[test]
    fn an_expired_jwt_gives_its_expiry() {
        let jwt = |expiry: i64| {
            token(&format!("h.{}.s", BASE64_URL_SAFE_NO_PAD.encode(format!("{{\"exp\":{expiry}}}"))))
        };
        assert_eq!(jwt(86_400).expired_at().unwrap().to_string(), "1970-01-02T00:00:00Z");
        assert_eq!(jwt(99_999_999_999).expired_at(), None);
    }
}
