//! The socket filter of the monitor of nftables.

use std::ops::Range;
use std::process::Command;

use netfilter::nft::{Change, Connection, Monitor};
use netns::Namespace;

/// The names of the tables that the monitor hears of when `nft` runs `script`.
fn heard(node: &Namespace, monitor: &mut Monitor, script: &str) -> Vec<String> {
    let file = testbed::scratch_file(&format!("{script}\n"));
    assert!(node.spawn(Command::new("nft").arg("-f").arg(file)).unwrap().wait().unwrap().success());
    let Change::Committed { tables, .. } = monitor.wait().unwrap() else { panic!("an overflow") };
    let mut names = Vec::from_iter(tables.iter().map(|table| table.name.to_string()));
    names.sort();
    names
}

#[test]
fn events_about_the_elements_of_other_tables_are_discarded_but_not_those_that_follow_them() {
    testbed::sealed(|| {
        for (flags, ending) in [("", ""), ("flags interval;", "/31")] {
            let node = Namespace::new().unwrap();
            // Kernels that cannot set this for one namespace have it as their default.
            let _ = node.set_sysctl("core/optmem_max", "20480");
            // As many authors and tables as the proxy has, since the filter's size is limited.
            let open =
                || Monitor::open(&[Connection::open().unwrap().author(); 3], &["watched", "kube-proxy"]);
            let mut monitor = node.run(open).unwrap().unwrap();
            let create =
                |table| format!("add table ip {table}; add set ip {table} s {{ type ipv4_addr; {flags} }};");
            heard(&node, &mut monitor, &(create("other") + &create("watched")));
            let element = |number: u16| format!("198.18.{}.{}{ending}", number / 64, number % 64 * 4);
            let add = |table: &str, numbers: Range<u16>| {
                format!("add element ip {table} s {{ {} }};", Vec::from_iter(numbers.map(element)).join(", "))
            };
            let mut heard = |script: String| heard(&node, &mut monitor, &script);
            // The first element of an interval set comes with an extra one.
            heard(add("other", 0..1));
            assert_eq!(heard(add("other", 5000..7000)), [""; 0], "{flags}");
            // The event that matters comes at each position in a datagram.
            for count in 1..=70 {
                let both = add("other", count * 70..count * 71) + &add("watched", count..count + 1);
                assert!(heard(both).contains(&"watched".to_owned()), "{flags} after {count}");
            }
            let longer =
                format!("add element ip other s {{ {} comment \"{}\" }};", element(1), "x".repeat(120));
            assert_eq!(heard(longer + &add("other", 2..3) + &add("watched", 99..100)), ["other", "watched"]);
        }
    });
}

#[test]
#[ignore = "needs a machine of at most 2 GiB; run scripts/test-kernels -- --test kernel"]
fn a_transaction_whose_events_would_not_fit_in_memory_does_no_harm() {
    testbed::sealed(|| {
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
        assert!(memory.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() <= 2 << 20, "{memory}");
        let node = Namespace::new().unwrap();
        let marks = Vec::from_iter((0..300_000).map(|mark: u32| mark.to_string())).join(",");
        let script = format!("table ip other {{ set s {{ type mark; elements = {{ {marks} }}; }}; }}\n");
        let script = testbed::scratch_file(&script);
        let load = |text: &str| node.spawn(Command::new("nft").arg(text)).unwrap().wait().unwrap().success();
        let include = format!("include \"{}\"", script.display());
        assert!(load(&include));

        let mut monitor = node.run(|| Monitor::open(&[], &["watched"])).unwrap().unwrap();
        let listener = std::thread::spawn(move || {
            let (mut overflows, watched) =
                (0, netfilter::nft::Table::new(netfilter::Family::Ipv4, "watched"));
            loop {
                match monitor.wait().unwrap() {
                    Change::Overflow(cause) => overflows += usize::from(cause.contains("memory")),
                    Change::Committed { tables, .. } if tables.contains(&watched) => return overflows,
                    Change::Committed { .. } => {}
                }
            }
        });
        // Its 600,000 events would take at least 2.3 GiB.
        assert!(load(&format!("flush set ip other s; {include}")));
        testbed::eventually("the monitor hears again", || {
            assert!(load("add table ip watched; delete table ip watched"));
            listener.is_finished().then_some(()).ok_or(())
        });
        assert!(listener.join().unwrap() > 0, "the missed events were not reported");
    });
}
