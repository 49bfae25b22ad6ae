//! Prints the transactions that the kernel accepted.

use netfilter::nft::{Operation, Table, Transaction};
use terminal::{Page, counted};

/// Prints a transaction as `nft -f` reads it, with each statement on one line.
pub fn show_all(transaction: &Transaction, indent: usize, page: &mut Page) {
    transaction.to_string().lines().for_each(|line| page.verbatim(indent, line));
}

/// Prints the Services' elements set by set, and only counts the rules of chains.
pub fn summarise(fixed: &Transaction, services: &Transaction, page: &mut Page) {
    for (table, mut steps) in services.steps() {
        steps.sort_by_key(|step| match step {
            Operation::AddElement(set, element) => Ok((set.name, element.key)),
            _ => Err(()),
        });
        page.line(2, format_args!("table {table}"));
        let mut current_set = "";
        for step in steps {
            match step {
                Operation::AddElement(set, _) => {
                    if std::mem::replace(&mut current_set, set.name) != set.name {
                        page.line(4, set.name);
                    }
                    page.verbatim(6, element_text(table, step));
                }
                // The chains of `source-hash` are the same for all Services.
                Operation::WriteChain(chain) if chain.name.contains('/') => {
                    let rules = counted(chain.rules.len(), "rule");
                    page.line(4, format_args!("chain {} ({rules})", chain.name));
                }
                _ => {}
            }
        }
    }
    let chains = fixed.steps().flat_map(|(_, steps)| steps).filter_map(|step| match step {
        Operation::WriteChain(chain) => Some(chain.rules.len()),
        _ => None,
    });
    let (chains, rules) = chains.fold((0, 0), |(chains, rules), len| (chains + 1, rules + len));
    page.blank();
    page.line(2, format!("{rules} fixed rules in {chains} chains look packets up in these sets and maps."));
    page.line(2, "They are the same for 1 Service as for 10,000. --all-rules prints them.");
}

/// The text between the braces of an `add element` statement.
fn element_text(table: &Table, step: &Operation) -> String {
    let line = Transaction::on(table, [step.clone()]).to_string();
    let inside = line.split_once("{ ").and_then(|(_, rest)| rest.rsplit_once(" }"));
    inside.map_or(line.trim_end(), |(inside, _)| inside).to_owned()
}
