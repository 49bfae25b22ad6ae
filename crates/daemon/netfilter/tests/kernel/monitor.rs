//! The socket filter of the monitor of nftables.

use std::process::Command;

use netfilter::nft::{Change, Connection, Monitor};
use netns::Namespace;

/// The names of the tables that the monitor hears of when `nft` runs `script`.
fn heard(node: &Namespace, monitor: &mut Monitor, script: &str) -> Vec<String> {
    assert!(node.spawn(Command::new("nft").arg(script)).unwrap().wait().unwrap().success());
    let Change::Committed { tables, .. } = monitor.wait().unwrap() else { panic!("an overflow") };
    let mut names = Vec::from_iter(tables.iter().map(|table| table.name.to_string()));
    names.sort();
    names
}

#[test]
fn events_about_the_elements_of_other_tables_are_discarded_but_not_those_that_follow_them() {
    testbed::sealed(|| {
        for (flags, ending) in [("", "1"), ("flags interval;", "0/25")] {
            let node = Namespace::new().unwrap();
            // As many authors and tables as the proxy has, since the filter's size is limited.
            let open =
                || Monitor::open(&[Connection::open().unwrap().author(); 3], &["watched", "kube-proxy"]);
            let mut monitor = node.run(open).unwrap().unwrap();
            let create =
                |table| format!("add table ip {table}; add set ip {table} s {{ type ipv4_addr; {flags} }};");
            heard(&node, &mut monitor, &(create("other") + &create("watched")));
            let add = |table: &str, range: std::ops::Range<u8>| {
                let elements = Vec::from_iter(range.map(|number| format!("198.18.{number}.{ending}")));
                format!("add element ip {table} s {{ {} }};", elements.join(", "))
            };
            // The first element of an interval set comes with an extra one.
            heard(&node, &mut monitor, &add("other", 0..1));
            assert_eq!(heard(&node, &mut monitor, &add("other", 1..200)), [""; 0], "{flags}");
            let both = add("other", 200..210) + &add("watched", 0..1);
            assert_eq!(heard(&node, &mut monitor, &both), ["other", "watched"], "{flags}");
        }
    });
}
