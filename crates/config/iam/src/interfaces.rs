//! The meaning of `--host-interface`.

/// The kernel's limit on the length of an interface name.
const MAX_NAME_LEN: usize = 15;

/// An interface name, or a prefix of names.
#[derive(Clone, Debug)]
pub struct InterfacePattern {
    /// The name, without any final `+`. It holds nothing that `nft` would read as syntax.
    pub name: String,
    /// Whether the pattern matches every name that starts with `name`.
    pub is_prefix: bool,
}

impl InterfacePattern {
    fn parse(text: &str) -> Option<Self> {
        let name = text.strip_suffix('+').unwrap_or(text);
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\*/:+!".contains(&byte);
        ((1..=MAX_NAME_LEN).contains(&name.len()) && name.bytes().all(is_plain))
            .then(|| Self { name: name.to_owned(), is_prefix: name != text && name.len() < MAX_NAME_LEN })
    }

    fn matches(&self, name: &str) -> bool {
        if self.is_prefix { name.starts_with(&self.name) } else { name == self.name }
    }
}

/// The interfaces whose traffic is redirected, and those whose traffic is left alone.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    /// The interfaces to redirect. Empty means all that are not exempt.
    pub included: Vec<InterfacePattern>,
    /// The interfaces that may reach the real metadata service.
    pub exempt: Vec<InterfacePattern>,
}

/// Why `--host-interface` cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum InvalidInterfaces {
    /// One entry is not a name or a prefix.
    #[error("{0:?} names no interface; write up to 15 characters, as in cni0, cali+ or !eth0")]
    Entry(String),
    /// There is no entry.
    #[error("it is empty; leave the flag out, or name the interfaces that pods are behind, as in cali+")]
    Empty,
}

impl Interfaces {
    /// Parses entries such as `cni0`, `cali+` and `!eth0`. A lone `+` is every interface.
    pub fn parse<'a>(entries: impl Iterator<Item = &'a str>) -> Result<Self, InvalidInterfaces> {
        let (mut interfaces, mut has_all) = (Self::default(), false);
        for entry in entries {
            let parse =
                |text| InterfacePattern::parse(text).ok_or_else(|| InvalidInterfaces::Entry(entry.into()));
            match entry.strip_prefix('!') {
                Some(pattern) => interfaces.exempt.push(parse(pattern.trim_start())?),
                None if entry == "+" => has_all = true,
                None => interfaces.included.push(parse(entry)?),
            }
        }
        if has_all {
            interfaces.included.clear();
        } else if interfaces.are_all() {
            return Err(InvalidInterfaces::Empty);
        }
        Ok(interfaces)
    }

    /// Whether every interface is redirected.
    pub fn are_all(&self) -> bool {
        self.included.is_empty() && self.exempt.is_empty()
    }

    /// Whether the interface is exempt.
    pub fn exempts(&self, name: &str) -> bool {
        self.exempt.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether any exemption is a prefix, which a routing rule cannot match.
    pub fn exempts_a_prefix(&self) -> bool {
        self.exempt.iter().any(|pattern| pattern.is_prefix)
    }

    /// Whether requests that arrive on the interface are redirected.
    pub fn covers(&self, name: &str) -> bool {
        !self.exempts(name) && (self.included.is_empty() || self.included.iter().any(|it| it.matches(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_prefixes_and_exemptions_combine() {
        for (list, expected) in [
            ("cni0", "cni0"),
            ("cali+,cni0", "cali1 cali2 cni0"),
            ("!eth0", "cali1 cali2 cni0 cni00"),
            ("cali+,! cali2", "cali1"),
            ("+,cni0,!c+", "eth0"),
        ] {
            let interfaces = Interfaces::parse(list.split(',')).unwrap();
            let all = ["cali1", "cali2", "cni0", "cni00", "eth0"];
            let covered: Vec<_> = all.into_iter().filter(|name| interfaces.covers(name)).collect();
            assert_eq!(covered.join(" "), expected, "{list}");
        }
    }

    #[test]
    fn text_that_would_change_a_rule_is_refused() {
        for entry in ["a\" accept", "a b", "cali*", "!", "!+", "a+b", "!!a", "sixteen-letters-"] {
            assert!(Interfaces::parse([entry].into_iter()).is_err(), "{entry}");
        }
    }
}
