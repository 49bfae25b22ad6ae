//! Finds sets among all that a table can have, including those that exist only while they are in use.

use netfilter::nft::Set;
use routing::{Frontend, FrontendAddress};

use crate::round_robin;
use crate::sets::{self, ALLOWED_SOURCES, CLUSTER_IPS, RESTRICTED};
use crate::support::Support;

/// Every set that a table can have.
pub fn list() -> Vec<&'static Set> {
    Support::FULL.sets()
}

/// The set that has this name in the kernel.
pub fn named(name: &str) -> Option<&'static Set> {
    list().into_iter().find(|set| name.starts_with(set.name) && set.kernel_name() == name)
}

/// The sets in which a frontend can have elements.
pub fn of_frontend(frontend: Frontend) -> Vec<&'static Set> {
    let Frontend::Port(address, ..) = frontend else { return vec![&CLUSTER_IPS] };
    let own = sets::for_address(address);
    let mut sets = own.all(|pool| std::slice::from_ref(pool.endpoints(address)));
    for pool in [&own.any, &own.local] {
        sets.extend([&pool.hashed, pool.positions(address), &pool.ejections]);
    }
    sets.extend([round_robin::map(frontend), &own.remaining]);
    if matches!(address, FrontendAddress::Address(_)) {
        sets.extend([&RESTRICTED, &ALLOWED_SOURCES]);
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_sets_have_the_same_name() {
        let names: std::collections::HashSet<_> = list().iter().map(|set| set.name).collect();
        assert_eq!(names.len(), list().len());
    }
}
