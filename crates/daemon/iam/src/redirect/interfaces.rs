//! The meaning of `--host-interface`.

use netfilter::nft::Interface;

/// The interfaces whose traffic is redirected, and those whose traffic is left alone.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    /// If there is none, all that are not exempt.
    pub named: Vec<Interface>,
    pub exempt: Vec<Interface>,
}

impl Interfaces {
    /// Reads entries such as `cni0`, `cali+` and `!eth0`. A lone `+` is every interface.
    pub fn parse<'a>(entries: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let (mut interfaces, mut has_all) = (Self::default(), false);
        for entry in entries {
            let (list, pattern) = match entry.strip_prefix('!') {
                Some(pattern) => (&mut interfaces.exempt, pattern.trim_start()),
                None if entry == "+" => {
                    has_all = true;
                    continue;
                }
                None => (&mut interfaces.named, entry),
            };
            let name = pattern.strip_suffix('+').unwrap_or(pattern);
            let interface = Interface::new(name, name != pattern).filter(|_| !name.contains(['+', '!']));
            list.push(interface.ok_or_else(|| {
                format!("{entry:?} names no interface; write up to 15 characters, as in cni0, cali+ or !eth0")
            })?);
        }
        if has_all {
            interfaces.named.clear();
        } else if interfaces.named.is_empty() && interfaces.exempt.is_empty() {
            return Err(
                "it is empty; leave the flag out, or name the interfaces that pods are behind, as in cali+"
                    .to_owned(),
            );
        }
        Ok(interfaces)
    }

    pub fn are_all(&self) -> bool {
        self.named.is_empty() && self.exempt.is_empty()
    }

    pub fn exempts(&self, name: &str) -> bool {
        self.exempt.iter().any(|interface| interface.matches(name))
    }

    /// Whether requests that come by this interface are redirected.
    pub fn covers(&self, name: &str) -> bool {
        !self.exempts(name) && (self.named.is_empty() || self.named.iter().any(|it| it.matches(name)))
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
