//! A legacy table as the kernel keeps it: a run of `ipt_entry` or `ip6t_entry`, each with its matches and target.
//!
//! The built-in chains come first, each ending in its policy. Every other chain starts with an `ERROR` entry that
//! holds its name, and ends in a `RETURN`. A jump is the offset of the entry after the name.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{BUILT_IN, Summary};
use crate::Family;
use crate::forward::c_text;
use crate::iptables::{Chain, Chains, Entry, Extension, Origin, Rule, Target};
use crate::nft::Verdict;

/// A match or target starts with its size, its name and a revision.
const PART_HEADER_LEN: usize = 32;
pub const INTERFACE_LEN: usize = 16;
const ERROR: &str = "ERROR";
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// Where the fields of an entry are.
pub struct Offsets {
    /// After the addresses and their masks: two interface names, their masks, and the protocol.
    pub interfaces: usize,
    /// The flags, and then the inversions.
    pub flags: usize,
    pub goto_flag: u8,
    /// The offset of the target, and then that of the next entry. The kernel's own fields follow.
    lengths: usize,
    matches: usize,
}

pub fn offsets(family: Family) -> Offsets {
    family.choose(
        Offsets { interfaces: 16, flags: 82, goto_flag: 2, lengths: 88, matches: 112 },
        Offsets { interfaces: 64, flags: 131, goto_flag: 4, lengths: 140, matches: 168 },
    )
}

pub struct Blob {
    pub family: Family,
    pub summary: Summary,
    pub bytes: Vec<u8>,
}

/// A match or a target.
pub struct Part<'a> {
    pub name: String,
    pub settings: &'a [u8],
}

pub struct RawEntry<'a> {
    family: Family,
    index: usize,
    pub bytes: &'a [u8],
    pub verdict: Verdict,
}

pub struct RawChain<'a> {
    /// The entry that names it, unless it is built in.
    label: Option<&'a [u8]>,
    pub rules: Vec<RawEntry<'a>>,
    /// The policy, or the closing `RETURN`.
    pub last: RawEntry<'a>,
}

pub type RawChains<'a> = BTreeMap<String, RawChain<'a>>;

impl<'a> RawEntry<'a> {
    fn target_offset(&self) -> Option<usize> {
        short(self.bytes, offsets(self.family).lengths)
    }

    pub fn target(&self) -> Option<Part<'a>> {
        Some(part(self.bytes.get(self.target_offset()?..)?)?.0)
    }

    pub fn matches(&self) -> impl Iterator<Item = Part<'a>> {
        let range = offsets(self.family).matches..self.target_offset().unwrap_or(0);
        let mut rest = self.bytes.get(range).unwrap_or_default();
        std::iter::from_fn(move || {
            let found;
            (found, rest) = part(rest)?;
            Some(found)
        })
    }

    /// The number in a standard target: a verdict if negative, and otherwise the offset at which to go on.
    fn code(&self) -> Option<i32> {
        let target = self.target().filter(|target| target.name.is_empty())?;
        Some(i32::from_ne_bytes(*target.settings.first_chunk()?))
    }

    /// Covers all but the kernel's own fields and the number in a standard target.
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.bytes[..offsets(self.family).flags + 2].hash(&mut hasher);
        for part in self.matches().chain(self.target().filter(|target| !target.name.is_empty())) {
            (part.name, part.settings).hash(&mut hasher);
        }
        hasher.finish()
    }
}

impl Blob {
    /// `None` if it is malformed.
    pub fn parse(&self) -> Option<RawChains<'_>> {
        let (layout, mut offset) = (offsets(self.family), 0);
        let mut names: HashMap<_, _> = self
            .hooks()
            .map(|hook| (self.summary.starts[hook] as usize, BUILT_IN[hook].to_owned()))
            .collect();
        let (mut entries, mut labels) = (Vec::new(), HashMap::new());
        for index in 0.. {
            if offset == self.bytes.len() {
                break;
            }
            let len = short(&self.bytes, offset + layout.lengths + 2).filter(|len| *len > layout.matches)?;
            let bytes = self.bytes.get(offset..offset + len)?;
            let entry = RawEntry { family: self.family, index, bytes, verdict: Verdict::Other };
            match entry.target()? {
                Part { name, settings } if name == ERROR => {
                    names.insert(offset + len, c_text(settings));
                    // Two names that are not UTF-8 may read alike, and their chains must not become one.
                    if labels.insert(c_text(settings), bytes).is_some() && offset + len < self.bytes.len() {
                        return None;
                    }
                }
                _ => entries.push((offset, entry)),
            }
            offset += len;
        }
        let (mut chains, mut current) = (BTreeMap::<&String, Vec<_>>::new(), None);
        for (offset, mut entry) in entries {
            current = names.get(&offset).or(current);
            entry.verdict = match entry.code() {
                None if entry.target()?.name == "REJECT" => Verdict::Discard,
                Some(DROP) => Verdict::Discard,
                Some(ACCEPT) => Verdict::Accept,
                Some(RETURN) => Verdict::Return,
                None | Some(..0) => Verdict::Other,
                // A rule without a target.
                Some(next) if next as usize == offset + entry.bytes.len() => Verdict::Other,
                Some(start) if entry.bytes[layout.flags] & layout.goto_flag != 0 => {
                    Verdict::Goto(names.get(&(start as usize))?.as_str().into())
                }
                Some(start) => Verdict::Jump(names.get(&(start as usize))?.as_str().into()),
            };
            chains.entry(current?).or_default().push(entry);
        }
        let chain = |(name, mut rules): (&String, Vec<_>)| {
            Some((name.clone(), RawChain { label: labels.get(name).copied(), last: rules.pop()?, rules }))
        };
        chains.into_iter().map(chain).collect()
    }

    fn hooks(&self) -> impl Iterator<Item = usize> {
        (0..BUILT_IN.len()).filter(|hook| self.summary.hooks & 1 << hook != 0)
    }

    /// The table that holds `chains`, with each entry's index in `old`. `None` if a rule leads to no chain.
    pub fn assemble(
        old: &Self,
        parsed: &RawChains<'_>,
        chains: &Chains,
    ) -> Option<(Self, Vec<Option<usize>>)> {
        let family = old.family;
        let listed: HashMap<_, _> =
            parsed.values().flat_map(|chain| &chain.rules).map(|entry| (entry.index as u64, entry)).collect();
        let mut writer = Writer::default();
        let mut summary = Summary { hooks: old.summary.hooks, ..Summary::default() };
        let mut starts = HashMap::new();
        let built_in = old.hooks().map(|hook| (BUILT_IN[hook], Some(hook)));
        let others = chains.keys().filter(|name| old.hooks().all(|hook| BUILT_IN[hook] != *name));
        for (name, hook) in built_in.chain(others.map(|name| (name.as_str(), None))) {
            if hook.is_none() {
                let listed = parsed.get(name).and_then(|chain| chain.label);
                writer.push(listed.unwrap_or(&label(family, name)), None);
            }
            starts.insert(name, writer.bytes.len());
            for entry in &chains.get(name)?.rules {
                let (origin, is_standard) = match &entry.origin {
                    Origin::Listed { id, .. } => {
                        let raw = listed.get(id)?;
                        (writer.push(raw.bytes, Some(raw.index)), raw.code().is_some_and(|code| code >= 0))
                    }
                    Origin::New(rule) => {
                        (writer.push(&encode(family, rule), None), matches!(rule.target, Target::Jump(_)))
                    }
                };
                writer.jumps.extend(is_standard.then_some((origin, entry.verdict.chain())));
            }
            if let Some(hook) = hook {
                summary.starts[hook] = starts[name] as u32;
                summary.policies[hook] = writer.bytes.len() as u32;
            }
            match parsed.get(name) {
                Some(RawChain { last, .. }) => writer.push(last.bytes, Some(last.index)),
                None => writer.push(&encode(family, &Rule::new([], Target::Return)), None),
            };
        }
        writer.push(&label(family, ERROR), None);
        for (end, chain) in writer.jumps {
            let destination = chain.map_or(Some(end), |chain| starts.get(chain).copied())?;
            // A standard target ends the entry: its number, and four bytes of padding.
            writer.bytes[end - 8..end - 4].copy_from_slice(&u32::try_from(destination).ok()?.to_ne_bytes());
        }
        (summary.entries, summary.size) = (writer.origins.len() as u32, writer.bytes.len() as u32);
        Some((Self { family, summary, bytes: writer.bytes }, writer.origins))
    }
}

#[derive(Default)]
struct Writer<'a> {
    bytes: Vec<u8>,
    origins: Vec<Option<usize>>,
    /// The end of each entry that holds an offset, with the chain that it leads to, if it does not just go on.
    jumps: Vec<(usize, Option<&'a str>)>,
}

impl Writer<'_> {
    /// Returns where the entry ends.
    fn push(&mut self, entry: &[u8], origin: Option<usize>) -> usize {
        self.bytes.extend(entry);
        self.origins.push(origin);
        self.bytes.len()
    }
}

pub fn listing(parsed: &RawChains<'_>) -> Chains {
    let entry = |raw: &RawEntry<'_>| Entry {
        verdict: raw.verdict.clone(),
        comment: raw.matches().find(|it| it.name == "comment").map(|it| c_text(it.settings).into()),
        origin: Origin::Listed { id: raw.index as u64, fingerprint: raw.fingerprint() },
    };
    let chain = |raw: &RawChain<'_>| Chain {
        drops_by_default: raw.last.verdict == Verdict::Discard,
        rules: raw.rules.iter().map(entry).collect(),
    };
    parsed.iter().map(|(name, raw)| (name.clone(), chain(raw))).collect()
}

pub fn fingerprint(family: Family, rule: &Rule) -> u64 {
    RawEntry { family, index: 0, bytes: &encode(family, rule), verdict: Verdict::Other }.fingerprint()
}

/// The offset of a jump is left to be filled in.
fn encode(family: Family, rule: &Rule) -> Vec<u8> {
    let code = if rule.target == Target::Accept { ACCEPT } else { RETURN };
    let standard = || Extension { name: "", revision: 0, settings: [code.to_ne_bytes(), [0; 4]].concat() };
    let matches: Vec<_> = rule.matches.iter().map(|it| it.extension()).collect();
    let mut bytes = entry(family, &matches, &rule.target.extension(family).unwrap_or_else(standard));
    if let Some(protocol) = rule.protocol() {
        let layout = offsets(family);
        bytes[layout.interfaces + 4 * INTERFACE_LEN..][..2].copy_from_slice(&(protocol as u16).to_ne_bytes());
        // IPv6 has a flag to say that the protocol counts.
        bytes[layout.flags] = family.choose(0, 1);
    }
    bytes
}

/// The entry that names a chain, or ends the table.
fn label(family: Family, name: &str) -> Vec<u8> {
    let mut settings = name.as_bytes().to_vec();
    settings.resize(32, 0);
    entry(family, &[], &Extension { name: ERROR, revision: 0, settings })
}

fn entry(family: Family, matches: &[Extension], target: &Extension) -> Vec<u8> {
    let layout = offsets(family);
    let mut bytes = vec![0; layout.matches];
    let mut append = |Extension { name, revision, settings }: &Extension| {
        let start = bytes.len();
        bytes.extend(((PART_HEADER_LEN + settings.len()) as u16).to_ne_bytes());
        bytes.extend(name.as_bytes());
        bytes.resize(start + PART_HEADER_LEN - 1, 0);
        bytes.push(*revision);
        bytes.extend(settings);
        [start as u16, bytes.len() as u16]
    };
    for extension in matches {
        append(extension);
    }
    let lengths = append(target).map(u16::to_ne_bytes);
    bytes[layout.lengths..][..4].copy_from_slice(lengths.as_flattened());
    bytes
}

/// The match or target at the start, and what follows it.
fn part(bytes: &[u8]) -> Option<(Part<'_>, &[u8])> {
    let (part, rest) = bytes.split_at_checked(short(bytes, 0)?)?;
    let (header, settings) = part.split_at_checked(PART_HEADER_LEN)?;
    Some((Part { name: c_text(&header[2..PART_HEADER_LEN - 1]), settings }, rest))
}

pub fn short(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}
