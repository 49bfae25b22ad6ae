//! Bearer tokens, and which to send while a file is being replaced.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use http::HeaderValue;
use jiff::Timestamp;

use super::profile::Source;

/// The value of an `Authorization` header. It prints as `Sensitive`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token(HeaderValue);

impl Token {
    pub fn read(source: &Source) -> Result<Self, String> {
        let bytes = source.read()?;
        let token = bytes.trim_ascii();
        let is_token = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
        let token = Self::new("Bearer ", token).filter(|_| is_token);
        token.ok_or_else(|| format!("{source} holds no token; it should hold one, on one line"))
    }

    pub fn basic(user_and_password: &str) -> Option<Self> {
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

    /// When it expired, if it is a JWT and has.
    pub fn expired_at(&self) -> Option<Timestamp> {
        let claims = BASE64_URL_SAFE_NO_PAD.decode(self.0.to_str().ok()?.split('.').nth(1)?).ok()?;
        let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?.get("exp")?.as_i64()?;
        Timestamp::from_second(seconds).ok().filter(|expiry| *expiry <= Timestamp::now())
    }
}

/// A token that is cut short looks like any other, so only the server can tell. This remembers what it said.
#[derive(Default)]
pub struct Verdicts {
    accepted: Option<Token>,
    refused: Option<Token>,
}

impl Verdicts {
    /// The token to send, given the one last read.
    pub fn choose(&self, read: Token) -> Token {
        self.accepted.clone().filter(|_| self.refused.as_ref() == Some(&read)).unwrap_or(read)
    }

    pub fn note(&mut self, sent: &Token, was_accepted: bool) {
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
    fn the_last_accepted_token_stands_in_for_a_refused_one_while_it_works() {
        let (old, cut_short, new) = (token("old"), token("ne"), token("new\n"));
        let mut verdicts = Verdicts::default();
        verdicts.note(&old, true);
        assert_eq!(verdicts.choose(cut_short.clone()), cut_short);
        verdicts.note(&cut_short, false);
        assert_eq!(verdicts.choose(cut_short.clone()), old);
        assert_eq!(verdicts.choose(new.clone()), new);
        verdicts.note(&old, false);
        assert_eq!(verdicts.choose(cut_short.clone()), cut_short);
    }

    #[test]
    fn a_token_never_prints_and_tells_when_it_expired() {
        let jwt = |expiry: i64| {
            token(&format!("h.{}.s", BASE64_URL_SAFE_NO_PAD.encode(format!("{{\"exp\":{expiry}}}"))))
        };
        assert_eq!(jwt(86_400).expired_at().unwrap().to_string(), "1970-01-02T00:00:00Z");
        assert_eq!(jwt(99_999_999_999).expired_at(), None);
        assert_eq!(format!("{:?}", token("hunter2")), "Token(Sensitive)");
    }
}
