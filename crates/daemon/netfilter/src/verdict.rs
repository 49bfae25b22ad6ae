//! The verdict of a rule that was read from nftables or iptables.

/// What a listed rule does with a packet that it matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// `accept`.
    Accept,
    /// `drop` or `reject`.
    Discard,
    /// `return`.
    Return,
    /// `jump` to this chain.
    Jump(Box<str>),
    /// `goto` this chain.
    Goto(Box<str>),
    /// A verdict map or a queue decides.
    Varies,
    /// No verdict: the rule only marks, translates, logs or the like.
    Other,
}

impl Verdict {
    /// The verdict of the iptables target extension with this name.
    pub(crate) fn of_target(name: &str) -> Self {
        match name {
            "REJECT" => Self::Discard,
            "NFQUEUE" => Self::Varies,
            _ => Self::Other,
        }
    }

    /// The target of a `jump` or `goto`.
    pub fn chain(&self) -> Option<&str> {
        if let Self::Jump(chain) | Self::Goto(chain) = self { Some(chain) } else { None }
    }
}
