//! The same histories against the real kernel, as `nft` reads it.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use dataplane::{self, Dataplane, Kernel, Layout, OnRefusal};
use netfilter::nft::{Change, Connection, Monitor, Operation, Table, Transaction};
use netfilter::{Error, Family};
use netns::Namespace;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use routing::Router;

use crate::history::{Cluster, Event, histories, seeded};
use crate::objects::load;

/// The nftables of a new network namespace.
pub struct RealKernel {
    pub namespace: Namespace,
    connection: Connection,
    /// The text of each transaction so far.
    pub transcript: Vec<String>,
}

impl Kernel for RealKernel {
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error> {
        self.transcript.push(transaction.to_string());
        self.connection.commit(transaction)
    }

    fn has_table(&mut self, family: Family) -> bool {
        Kernel::has_table(&mut self.connection, family)
    }
}

impl RealKernel {
    pub fn new() -> Self {
        let namespace = Namespace::new().unwrap();
        Self {
            connection: namespace.run(Connection::open).unwrap().unwrap(),
            namespace,
            transcript: Vec::new(),
        }
    }

    /// Reconciles the existing tables, as a restarted proxy does, and returns how many operations that took.
    pub fn restart(&mut self, mut router: Router, layout: &Layout) -> usize {
        let found = dataplane::read_tables(&mut self.connection, &Family::ALL).unwrap();
        let found = dataplane::adopt_copies(&mut self.connection, found).unwrap();
        Dataplane::reconcile(self, found, layout.clone(), router.updates(), OnRefusal::Fail).unwrap().1.steps
    }

    pub fn nft(&self, arguments: &[&str], input: &str) -> String {
        let mut command = Command::new("nft");
        let mut child = self
            .namespace
            .spawn(command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()))
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "nft {arguments:?} failed");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn contents(&self) -> BTreeSet<String> {
        testbed::ruleset_contents(&self.nft(&["--json", "list", "ruleset"], ""))
    }

    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        let (ours, theirs) = (self.contents(), other.contents());
        assert!(ours.len() > 1000, "the listing was not understood");
        assert_eq!(ours.symmetric_difference(&theirs).take(10).collect::<Vec<_>>(), Vec::<&String>::new());
    }
}

fn sample(count: usize) -> impl Iterator<Item = Vec<Vec<Event>>> {
    let mut runner = TestRunner::new(seeded(0));
    (0..count).map(move |_| histories().new_tree(&mut runner).unwrap().current())
}

fn follow(history: Vec<Vec<Event>>) -> (Cluster, RealKernel) {
    let (mut cluster, mut kernel) = (Cluster::default(), RealKernel::new());
    let mut dataplane = load(&mut kernel, &mut cluster.router, Layout::default());
    for burst in history {
        cluster.apply(burst);
        dataplane.set_layout(&mut kernel, &cluster.layout).unwrap();
        dataplane.apply(&mut kernel, cluster.router.updates()).unwrap();
    }
    (cluster, kernel)
}

fn rebuild(cluster: &Cluster) -> RealKernel {
    let mut kernel = RealKernel::new();
    kernel.restart(cluster.fresh_router(), &cluster.layout);
    kernel
}

#[test]
fn after_any_events_the_kernel_equals_a_rebuild_and_a_restart_writes_nothing() {
    testbed::sealed(|| {
        for (cluster, mut kernel) in sample(12).map(follow) {
            kernel.assert_same(&rebuild(&cluster));
            assert_eq!(
                kernel.restart(cluster.fresh_router(), &cluster.layout),
                0,
                "{:?}",
                kernel.transcript.last()
            );
        }
    });
}

#[test]
fn a_restart_catches_up_with_any_events_that_it_missed() {
    testbed::sealed(|| {
        let mut kernel = RealKernel::new();
        for history in sample(12) {
            let mut cluster = Cluster::default();
            cluster.apply(history.concat());
            kernel.restart(cluster.fresh_router(), &cluster.layout);
            kernel.assert_same(&rebuild(&cluster));
        }
    });
}

#[test]
fn nft_prints_the_rules_truthfully_and_reads_our_text_and_its_own() {
    testbed::sealed(|| {
        for (cluster, kernel) in sample(4).map(follow) {
            let (from_our_text, mut from_its_listing) = (RealKernel::new(), RealKernel::new());
            for transaction in &kernel.transcript {
                from_our_text.nft(&["-f", "-"], transaction);
            }
            kernel.assert_same(&from_our_text);
            from_its_listing.nft(&["-f", "-"], &kernel.nft(&["list", "ruleset"], ""));
            kernel.assert_same(&from_its_listing);
            from_its_listing.restart(cluster.fresh_router(), &cluster.layout);
            assert!(
                !from_its_listing.transcript.concat().contains("element"),
                "a restored table was rebuilt"
            );
            kernel.assert_same(&from_its_listing);
        }
    });
}

#[test]
fn a_muted_monitor_reports_what_it_missed_and_then_hears_again() {
    testbed::sealed(|| {
        let kernel = RealKernel::new();
        let open = || (Connection::open().unwrap(), Monitor::open(&[]).unwrap());
        let (mut connection, mut monitor) = kernel.namespace.run(open).unwrap();
        let own = Transaction::on(&Table::new(Family::Ipv4, "own"), [Operation::AddTable("own")]);
        assert!(!monitor.mute().during(&mut connection, |it| it.commit(&own)).unwrap().1);
        assert!(
            monitor
                .mute()
                .during(&mut connection, |_| Ok(kernel.nft(&["add table ip unheard"], "")))
                .unwrap()
                .1
        );

        kernel.nft(&["add table ip heard"], "");
        let Change::Committed { tables, .. } = monitor.wait().unwrap() else { panic!("an overflow") };
        assert_eq!(tables, [Table::new(Family::Ipv4, "heard")].into());
    });
}

#[test]
fn any_edit_by_someone_else_is_undone() {
    let edits = [
        "flush ruleset",
        "flush table ip nodegate",
        r#"{"nftables": [{"flush": {"map": {"family": "ip", "table": "nodegate", "name": "address-endpoints-1 "}}}]}"#,
        r#"{"nftables": [{"add": {"element": {"family": "ip", "table": "nodegate", "name": "address-endpoints-2 ",
            "elem": [[{"concat": ["198.19.0.1", "tcp", 80, 0]}, {"concat": ["198.18.9.9", 1]}]]}}}]}"#,
        r#"{"nftables": [{"flush": {"set": {"family": "ip6", "table": "nodegate", "name": "same-byte "}}}]}"#,
        "flush chain ip nodegate services",
        "delete chain ip nodegate check-input",
        "add table ip nodegate { flags dormant; }",
        "add chain ip nodegate check-forward { policy drop; }",
        "insert rule ip nodegate services tcp dport { 1, 2 } counter drop",
        "add element ip nodegate address-refused { 198.19.9.9 . icmp . 1 }",
        r#"{"nftables": [{"add": {"element": {"family": "ip", "table": "nodegate", "name": "nodeport-endpoints ",
            "elem": [[{"concat": ["tcp", 30000, 77]}, {"concat": ["198.18.9.9", 1]}]]}}}]}"#,
        "add element ip nodegate cluster-ips { * }",
        "add chain ip nodegate in { type filter hook input priority 0; policy drop; }; add chain ip nodegate a; \
         add map ip nodegate m { type ipv4_addr : verdict; elements = { 198.18.0.1 : jump a } }; \
         add rule ip nodegate in ip saddr vmap @m; add rule ip nodegate a jump refuse",
        "flush table ip nodegate; delete set ip nodegate cluster-ips; add set ip nodegate cluster-ips { type mark; }",
        "delete table ip6 nodegate; add table ip6 nodegate { comment \"nodegate format 99\"; }",
    ];
    testbed::sealed(|| {
        let serves_something = |(_, kernel): &(_, RealKernel)| {
            kernel.contents().iter().any(|it| it.starts_with(r#""ip" "address-endpoints-1" "#))
        };
        let (cluster, mut kernel) = sample(12).map(follow).find(serves_something).unwrap();
        let reference = rebuild(&cluster);
        for edit in edits {
            kernel.nft(&["--json", edit], "");
            assert!(kernel.restart(cluster.fresh_router(), &cluster.layout) > 0, "{edit}");
            kernel.assert_same(&reference);
        }
    });
}
