//! The difference between two lists of chains.

use netfilter::nft::{Chain, Operation};

/// The steps that turn one list of chains into another.
pub fn chain_steps(old: &[Chain], new: Vec<Chain>) -> Vec<Operation> {
    let gone = old.iter().filter(|old| new.iter().all(|new| new.name != old.name));
    let mut steps: Vec<_> = gone.map(|chain| Operation::DeleteChain(chain.name.clone())).collect();
    for chain in new.into_iter().filter(|chain| !old.contains(chain)) {
        if old.iter().any(|old| old.name == chain.name && old.hook != chain.hook) {
            steps.push(Operation::DeleteBaseChain(chain.name.clone()));
        }
        steps.push(Operation::WriteChain(chain));
    }
    steps
}

#[cfg(test)]
mod tests {
    use netfilter::nft::{ChainKind, Hook, HookPoint, Statement};

    use super::*;

    fn chain(name: &str, priority: i32, verdict: Statement) -> Chain {
        let hook = Hook { kind: ChainKind::Filter, point: HookPoint::Input, priority };
        Chain { name: name.to_owned(), hook: Some(hook), rules: vec![[verdict].into()] }
    }

    #[test]
    fn only_the_chains_that_differ_are_written_or_deleted() {
        let [same, changed, gone] = ["same", "changed", "gone"].map(|name| chain(name, 0, Statement::Accept));
        let new = chain("changed", 0, Statement::Drop);
        assert_eq!(
            chain_steps(&[same.clone(), changed, gone], vec![same, new.clone()]),
            [Operation::DeleteChain("gone".into()), Operation::WriteChain(new)]
        );
    }

    #[test]
    fn a_chain_whose_hook_changes_is_deleted_first() {
        let [old, new] = [0, 1].map(|priority| chain("input", priority, Statement::Accept));
        assert_eq!(
            chain_steps(&[old], vec![new.clone()]),
            [Operation::DeleteBaseChain("input".into()), Operation::WriteChain(new)]
        );
    }
}
