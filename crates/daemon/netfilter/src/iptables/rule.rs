//! The iptables rules that this crate can write, and the kernel's structures for their matches and targets.

use crate::verdict::Verdict;
use crate::xt::Extension;
use crate::{Family, Protocol};

/// Matches, and what to do if all of them hold.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Rule {
    pub matches: Vec<Match>,
    pub target: Target,
}

/// An iptables match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Match {
    /// `-m comment`, of at most 255 bytes.
    Comment(&'static str),
    /// `-m mark`: these bits of the packet mark are set.
    Marked(u32),
    /// `-m mark !`: these bits of the packet mark are not all set.
    NotMarked(u32),
    /// `-m connmark --mark VALUE/MASK`.
    #[allow(missing_docs)]
    ConnectionMark { value: u32, mask: u32 },
    /// `-m conntrack --ctstate NEW`.
    New,
    /// `-m conntrack --ctstate RELATED,ESTABLISHED`.
    Established,
    /// `-m conntrack --ctstate DNAT --ctstatus CONFIRMED`: a translated flow whose first packet has passed.
    TranslatedEarlier,
    /// `-p tcp --dport`.
    TcpPort(u16),
}

/// An iptables target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `ACCEPT`.
    Accept,
    /// `RETURN`.
    Return,
    /// A jump to this chain.
    Jump(&'static str),
    /// `MARK --or-mark`.
    SetMark(u32),
    /// `MARK --xor-mark`.
    FlipMark(u32),
    /// `CONNMARK --set-xmark VALUE/MASK`.
    #[allow(missing_docs)]
    SetConnectionMark { value: u32, mask: u32 },
    /// `MASQUERADE --random-fully`.
    Masquerade,
    /// `REJECT`, with ICMP port-unreachable.
    Reject,
    /// `-p tcp -j REJECT --reject-with tcp-reset`.
    ResetTcp,
}

impl Match {
    pub(super) fn extension(&self) -> Extension {
        // `xt_mark_mtinfo1` and `xt_connmark_mtinfo1`.
        let mark = |name, value: u32, mask: u32, is_inverted: bool| {
            let fields: [(_, &[u8]); 3] =
                [(0, &value.to_ne_bytes()), (4, &mask.to_ne_bytes()), (8, &[is_inverted.into()])];
            Extension::new(name, 1, 12, &fields)
        };
        // `xt_conntrack_mtinfo3`, whose flags say whether the state and the status count.
        let conntrack = |states: u16, status: u16| {
            let flags: u16 = if status == 0 { 0x1 } else { 0x41 };
            let fields = [flags, 0, states, status].map(u16::to_ne_bytes);
            Extension::new("conntrack", 3, 164, &[(146, fields.as_flattened())])
        };
        match self {
            Self::Comment(text) => Extension::new("comment", 0, 256, &[(0, text.as_bytes())]),
            Self::Marked(bits) => mark("mark", *bits, *bits, false),
            Self::NotMarked(bits) => mark("mark", *bits, *bits, true),
            Self::ConnectionMark { value, mask } => mark("connmark", *value, *mask, false),
            Self::New => conntrack(0x8, 0),
            Self::Established => conntrack(0x6, 0),
            Self::TranslatedEarlier => conntrack(0x80, 0x8),
            Self::TcpPort(port) => {
                let bounds = [0, u16::MAX, *port, *port].map(u16::to_ne_bytes);
                Extension::new("tcp", 0, 12, &[(0, bounds.as_flattened())])
            }
        }
    }
}

impl Target {
    /// The target's extension, or `None` for a standard target, which is a plain verdict.
    pub(super) fn extension(&self, family: Family) -> Option<Extension> {
        let fully_random = 0x10;
        Some(match self {
            Self::Accept | Self::Return | Self::Jump(_) => return None,
            Self::SetMark(bits) => Extension::of_numbers("MARK", 2, &[*bits, *bits]),
            Self::FlipMark(bits) => Extension::of_numbers("MARK", 2, &[*bits, 0]),
            Self::SetConnectionMark { value, mask } => {
                Extension::of_numbers("CONNMARK", 2, &[*value, *mask, u32::MAX, 0])
            }
            Self::Masquerade => Extension::of_numbers(
                "MASQUERADE",
                0,
                family.choose(&[1, fully_random, 0, 0, 0][..], &[fully_random, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            ),
            Self::Reject => Extension::of_numbers("REJECT", 0, &[family.choose(3, 4)]),
            Self::ResetTcp => Extension::of_numbers("REJECT", 0, &[family.choose(7, 6)]),
        })
    }
}

impl Rule {
    /// A rule.
    pub fn new(matches: impl Into<Vec<Match>>, target: Target) -> Self {
        Self { matches: matches.into(), target }
    }

    /// The protocol that the rule needs as its `-p`.
    pub(super) fn protocol(&self) -> Option<Protocol> {
        let has_ports = self.matches.iter().any(|it| matches!(it, Match::TcpPort(_)));
        (has_ports || self.target == Target::ResetTcp).then_some(Protocol::Tcp)
    }

    pub(super) fn comment(&self) -> Option<&'static str> {
        self.matches.iter().find_map(|it| if let Match::Comment(text) = it { Some(*text) } else { None })
    }

    pub(super) fn verdict(&self) -> Verdict {
        match self.target {
            Target::Accept => Verdict::Accept,
            Target::Return => Verdict::Return,
            Target::Jump(chain) => Verdict::Jump(chain.into()),
            Target::Reject | Target::ResetTcp => Verdict::Discard,
            _ => Verdict::Other,
        }
    }
}
