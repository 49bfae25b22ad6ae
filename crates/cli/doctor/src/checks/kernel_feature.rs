//! `kernel-feature`: a kernel that is too old, or lacks an option that the proxy needs.

use crate::prelude::*;

const OLDEST_KERNEL: [u32; 2] = [5, 13];

pub fn check(host: &Host, out: &mut Findings) {
    let release = &host.report.kernel;
    if release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).lt(OLDEST_KERNEL) {
        let impact = "Unless its vendor has added them, it lacks parts of nftables that the proxy uses.";
        let fix = Fix::advice("Upgrade the kernel.");
        out.add(Warning, format!("Linux {release} is older than 5.13."), impact, fix);
    }
    for (name, family) in host.families_in_use() {
        let Some(support) = host.require(&family.support, out) else { continue };
        let (severity, option, impact) = match &support.lacks {
            Some(option) => (Critical, &**option, "The proxy cannot serve that family's Services here."),
            None if support.can_reject => continue,
            None => (Note, "CONFIG_NFT_REJECT", "Connections that should be refused time out instead."),
        };
        // The report names the modules after the option: `CONFIG_NFT_NAT (modules nft_nat and nft_chain_nat)`.
        let text = support.lacks.as_deref().unwrap_or("nft_reject_ipv4 nft_reject_ipv6");
        let modules = text.split([' ', '(', ')']).filter(|word| word.starts_with("nf"));
        let load = modules.fold(Command::new("modprobe -a"), Command::arg);
        let fix = Fix::new("Load the module, or use a kernel that has it.", [load]);
        out.add(severity, format!("For {name}, the kernel lacks {option}."), impact, fix);
    }
}

#[cfg(test)]
mod tests {
    use host::report::{Fact, Support};

    use super::*;
    use crate::fixtures::check_host;

    const ID: &str = "kernel-feature";

    #[test]
    fn linux_5_13_with_every_option_passes() {
        check_host(ID, |_| {}).assert_passes();
    }

    #[test]
    fn an_old_kernel_is_a_warning() {
        check_host(ID, |host| host.report.kernel = "5.4.0".into()).assert_finds(Warning, "5.4.0");
    }

    #[test]
    fn a_missing_module_is_critical() {
        let lacks = Some("CONFIG_NFT_NAT (modules nft_nat and nft_chain_nat)".into());
        let outcome = check_host(ID, |host| {
            host.report.ipv6.support = Fact::Known(Support { lacks, can_reject: true, lacks_hash: false })
        });
        let fix = &outcome.assert_finds(Critical, "For IPv6").fix;
        assert_eq!(fix.commands[0].to_string(), "modprobe -a nft_nat nft_chain_nat");
    }
}
