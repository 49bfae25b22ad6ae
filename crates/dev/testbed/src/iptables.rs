//! The `iptables` programs of either back end.

use std::sync::OnceLock;

use crate::seal::scratch_folder;
use crate::{Family, Host};

/// A back end of iptables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Iptables {
    Nft,
    Legacy,
}

impl Iptables {
    fn name(self) -> &'static str {
        if self == Self::Nft { "nft" } else { "legacy" }
    }

    /// A `PATH` on which `iptables` and its relatives are those of this back end.
    pub fn path(self) -> &'static str {
        static PATHS: [OnceLock<String>; 2] = [const { OnceLock::new() }; 2];
        PATHS[self as usize].get_or_init(|| {
            let (folder, program) =
                (scratch_folder("iptables"), format!("/usr/sbin/xtables-{}-multi", self.name()));
            for name in ["iptables", "ip6tables"] {
                for ending in ["", "-save", "-restore"] {
                    std::os::unix::fs::symlink(&program, folder.join(format!("{name}{ending}")))
                        .expect("link to iptables");
                }
            }
            format!("{}:{}", folder.display(), std::env::var("PATH").unwrap_or_default())
        })
    }

    /// The program of this back end for `family`. `ending` may be empty, `-save` or `-restore`.
    pub fn program(self, family: Family, ending: &str) -> String {
        format!("{}tables-{}{ending}", if family == Family::V4 { "ip" } else { "ip6" }, self.name())
    }

    /// Runs iptables on `host` with these arguments, which are split at spaces.
    #[track_caller]
    pub fn run(self, host: &Host, family: Family, arguments: &str) -> String {
        let arguments: Vec<_> = ["--wait"].into_iter().chain(arguments.split_whitespace()).collect();
        host.exec(&self.program(family, ""), &arguments)
    }

    /// What `iptables-save` prints for both families, without its own comments.
    #[track_caller]
    pub fn save(self, host: &Host) -> String {
        let saved = Family::BOTH.map(|family| host.exec(&self.program(family, "-save"), &[])).concat();
        saved.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect()
    }

    /// Creates `KUBE-IPTABLES-HINT`, the chain by which the kubelet shows which back end the machine uses.
    #[track_caller]
    pub fn hint(self, host: &Host) {
        for family in Family::BOTH {
            self.run(host, family, "-t mangle -N KUBE-IPTABLES-HINT");
        }
    }
}
