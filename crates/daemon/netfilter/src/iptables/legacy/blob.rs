//! A legacy table as the kernel keeps it: a run of `ipt_entry` or `ip6t_entry`, each with its matches and target.
//!
//! The built-in chains come first, each ending in its policy. Every other chain starts with an `ERROR` entry that
//! holds its name, and ends in a `RETURN`. A jump is the offset of the entry after the name.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use netlink::wire::c_string;

use crate::Family;
use crate::iptables::chain::{Chain, Chains, Entry, Origin};
use crate::iptables::rule::{Rule, Target};
use crate::iptables::table::BUILT_IN;
use crate::verdict::Verdict;
use crate::xt::Extension;

/// A match or target starts with its size, its name and a revision.
const EXTENSION_HEADER_LEN: usize = 32;
pub const INTERFACE_LEN: usize = 16;
const ERROR: &str = "ERROR";
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

/// The byte offsets of the fields of an `ipt_entry` or `ip6t_entry`.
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

/// `struct ipt_getinfo`: a table's size, and the offsets of its built-in chains.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableInfo {
    /// A bit for each hook that has a chain.
    pub(crate) hooks: u32,
    /// By hook, the offset of the chain's first entry.
    pub(super) starts: [u32; 5],
    /// By hook, the offset of its last, which holds the policy.
    pub(super) policies: [u32; 5],
    pub(super) entries: u32,
    pub(super) size: u32,
}

pub struct Blob {
    pub family: Family,
    pub info: TableInfo,
    pub bytes: Vec<u8>,
}

/// A match or a target.
pub struct RawExtension<'a> {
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
    /// The `ERROR` entry that holds the chain's name. Built-in chains have none.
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

    pub fn target(&self) -> Option<RawExtension<'a>> {
        Some(part(self.bytes.get(self.target_offset()?..)?)?.0)
    }

    pub fn matches(&self) -> impl Iterator<Item = RawExtension<'a>> {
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

    /// A hash of the entry, without the kernel's own fields (such as counters) and the number in a standard target.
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
    /// Splits the table into chains. `None` if it is malformed.
    pub fn parse(&self) -> Option<RawChains<'_>> {
        let (layout, mut offset) = (offsets(self.family), 0);
        let mut names: HashMap<_, _> =
            self.hooks().map(|hook| (self.info.starts[hook] as usize, BUILT_IN[hook].to_owned())).collect();
        let (mut entries, mut labels) = (Vec::new(), HashMap::new());
        for index in 0.. {
            if offset == self.bytes.len() {
                break;
            }
            let len = short(&self.bytes, offset + layout.lengths + 2).filter(|len| *len > layout.matches)?;
            let bytes = self.bytes.get(offset..offset + len)?;
            let entry = RawEntry { family: self.family, index, bytes, verdict: Verdict::Other };
            match entry.target()? {
                RawExtension { name, settings } if name == ERROR => {
                    names.insert(offset + len, c_string(settings));
                    // Two names that are not UTF-8 may decode to the same string. Refuse the table instead of
                    // merging those chains.
                    if labels.insert(c_string(settings), bytes).is_some() && offset + len < self.bytes.len() {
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
                None => Verdict::of_target(&entry.target()?.name),
                Some(DROP) => Verdict::Discard,
                Some(ACCEPT) => Verdict::Accept,
                Some(RETURN) => Verdict::Return,
                Some(..0) => Verdict::Other,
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
        (0..BUILT_IN.len()).filter(|hook| self.info.hooks & 1 << hook != 0)
    }

    /// Builds the table that holds `chains`, and returns it with each entry's index in `old`. Existing entries are
    /// copied byte for byte. `None` if a rule jumps to a chain that does not exist.
    pub fn assemble(
        old: &Self,
        parsed: &RawChains<'_>,
        chains: &Chains,
    ) -> Option<(Self, Vec<Option<usize>>)> {
        let family = old.family;
        let listed: HashMap<_, _> =
            parsed.values().flat_map(|chain| &chain.rules).map(|entry| (entry.index as u64, entry)).collect();
        let mut writer = Writer::default();
        let mut info = TableInfo { hooks: old.info.hooks, ..TableInfo::default() };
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
                info.starts[hook] = starts[name] as u32;
                info.policies[hook] = writer.bytes.len() as u32;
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
        (info.entries, info.size) = (writer.origins.len() as u32, writer.bytes.len() as u32);
        Some((Self { family, info, bytes: writer.bytes }, writer.origins))
    }
}

#[derive(Default)]
struct Writer<'a> {
    bytes: Vec<u8>,
    origins: Vec<Option<usize>>,
    /// The entries whose standard target holds an offset that must be filled in: where the entry ends, and the
    /// chain that it jumps to, or `None` if it continues with the next entry.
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
        comment: raw.matches().find(|it| it.name == "comment").map(|it| c_string(it.settings).into()),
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

/// Encodes a rule. A jump's offset is filled in later, by [`Blob::assemble`].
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
        bytes.extend(((EXTENSION_HEADER_LEN + settings.len()) as u16).to_ne_bytes());
        bytes.extend(name.as_bytes());
        bytes.resize(start + EXTENSION_HEADER_LEN - 1, 0);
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
fn part(bytes: &[u8]) -> Option<(RawExtension<'_>, &[u8])> {
    let (part, rest) = bytes.split_at_checked(short(bytes, 0)?)?;
    let (header, settings) = part.split_at_checked(EXTENSION_HEADER_LEN)?;
    Some((RawExtension { name: c_string(&header[2..EXTENSION_HEADER_LEN - 1]), settings }, rest))
}

pub fn short(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::iptables::Match;

    /// A table with only an empty `FORWARD` chain, whose policy is `ACCEPT`.
    fn empty(family: Family) -> Blob {
        let bytes = [encode(family, &Rule::new([], Target::Accept)), label(family, ERROR)].concat();
        Blob { family, info: TableInfo { hooks: 1 << 2, ..TableInfo::default() }, bytes }
    }

    fn edit(blob: &Blob, change: impl FnOnce(&mut Chains)) -> Option<(Blob, Vec<Option<usize>>)> {
        let parsed = blob.parse().unwrap();
        let mut chains = listing(&parsed);
        change(&mut chains);
        Blob::assemble(blob, &parsed, &chains)
    }

    fn prepend(chains: &mut Chains, chain: &str, rule: Rule) {
        chains.entry(chain.to_owned()).or_default().rules.insert(0, rule.into());
    }

    fn reject() -> Rule {
        Rule::new([Match::Comment("why"), Match::TcpPort(80)], Target::Reject)
    }

    /// `FORWARD` jumps to the chain `other`, which holds [`reject`].
    pub fn sample(family: Family) -> Blob {
        let fill = |chains: &mut Chains| {
            prepend(chains, "FORWARD", Rule::new([], Target::Jump("other")));
            prepend(chains, "other", reject());
        };
        edit(&empty(family), fill).unwrap().0
    }

    #[test]
    fn entries_have_the_sizes_of_the_kernels_structures() {
        // `ipt_standard` and `ipt_error`; `ip6t_standard` and `ip6t_error`.
        assert_eq!(Family::ALL.map(|family| empty(family).bytes.len()), [152 + 176, 208 + 232]);
    }

    #[test]
    fn written_rules_are_read_back() {
        for family in Family::ALL {
            let chains = listing(&sample(family).parse().unwrap());
            assert_eq!(chains["FORWARD"].rules[0].verdict, Verdict::Jump("other".into()));
            let rule = &chains["other"].rules[0];
            assert_eq!((&rule.verdict, rule.comment.as_deref()), (&Verdict::Discard, Some("why")));
            assert_eq!(rule.fingerprint(), Some(fingerprint(family, &reject())));
        }
    }

    #[test]
    fn an_unchanged_table_is_assembled_byte_for_byte() {
        let blob = sample(Family::Ipv6);
        let (again, _) = edit(&blob, |_| {}).unwrap();
        assert_eq!((again.info, again.bytes), (blob.info, blob.bytes));
    }

    #[test]
    fn jumps_and_counters_follow_the_entries_that_an_insertion_moves() {
        let (blob, origins) = edit(&sample(Family::Ipv4), |it| prepend(it, "FORWARD", reject())).unwrap();
        assert_eq!(listing(&blob.parse().unwrap())["FORWARD"].rules[1].verdict.chain(), Some("other"));
        assert_eq!(origins, [None, Some(0), Some(1), None, Some(3), Some(4), None]);
    }

    #[test]
    fn a_jump_to_a_removed_chain_is_refused() {
        assert!(edit(&sample(Family::Ipv4), |chains| _ = chains.remove("other")).is_none());
    }

    #[test]
    fn a_truncated_table_is_malformed() {
        let mut blob = sample(Family::Ipv4);
        blob.bytes.pop();
        assert!(blob.parse().is_none());
    }
}
