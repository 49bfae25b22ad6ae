//! The same histories against the real kernel, as `nft` reads it.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use dataplane::{self, Coverage, Dataplane, Kernel, Layout, OnRefusal, Suspects, Versions};
use netfilter::nft::{Change, Connection, Monitor, Operation, Table, Transaction};
use netfilter::{Error, Family};
use netns::Namespace;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use routing::Router;

use crate::history::{Cluster, Event, histories, seeded};
use crate::objects::{Put, load, pods, web};

/// The nftables of a new network namespace.
pub struct RealKernel {
    pub namespace: Namespace,
    pub connection: Connection,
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
        let found = dataplane::read_tables(&mut self.connection, &Family::ALL, Coverage::Slots).unwrap();
        let found = dataplane::adopt_copies(&mut self.connection, found).unwrap();
        Dataplane::reconcile(self, found, layout.clone(), None, router.updates(), OnRefusal::Fail)
            .unwrap()
            .1
            .steps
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
            // All at once, since nft 1.0.6 refuses a `dnat` through a map whose type it has read from the kernel.
            from_our_text.nft(&["-f", "-"], &kernel.transcript.concat());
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
        let open = || (Connection::open().unwrap(), Monitor::open(&[], &[]).unwrap());
        let (mut connection, mut monitor) = kernel.namespace.run(open).unwrap();
        let own = Transaction::on(&Table::new(Family::Ipv4, "own"), [Operation::AddTable("own")]);
        let (sender, reports) = std::sync::mpsc::channel();
        let mute = monitor.mute(move || sender.send(()).unwrap());
        assert!(!mute.during(&mut connection, |it| it.commit(&own)).unwrap().1);
        assert!(mute.during(&mut connection, |_| Ok(kernel.nft(&["add table ip unheard"], ""))).unwrap().1);
        let fail_after_a_flush = |connection: &mut Connection| {
            kernel.nft(&["flush ruleset"], "");
            let step = Operation::AddSet(&dataplane::sets::CLUSTER_IPS);
            connection.commit(&Transaction::on(&Table::new(Family::Ipv4, "own"), [step]))
        };
        assert!(mute.during(&mut connection, fail_after_a_flush).is_err());
        assert_eq!(reports.try_iter().count(), 2);

        kernel.nft(&["add table ip heard"], "");
        let Change::Committed { tables, .. } = monitor.wait().unwrap() else { panic!("an overflow") };
        assert_eq!(tables, [Table::new(Family::Ipv4, "heard")].into());
    });
}

/// Edits by another program.
const EDITS: &[&str] = &[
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

#[test]
fn any_edit_by_someone_else_is_undone() {
    testbed::sealed(|| {
        let serves_something = |(_, kernel): &(_, RealKernel)| {
            kernel.contents().iter().any(|it| it.starts_with(r#""ip" "address-endpoints-1" "#))
        };
        let (cluster, mut kernel) = sample(12).map(follow).find(serves_something).unwrap();
        let reference = rebuild(&cluster);
        for edit in EDITS {
            kernel.nft(&["--json", edit], "");
            assert!(kernel.restart(cluster.fresh_router(), &cluster.layout) > 0, "{edit}");
            kernel.assert_same(&reference);
        }
    });
}

/// Services with and without session affinity.
fn two_services() -> Router {
    let (mut router, mut sticky) = (Router::default(), web("sticky", "198.19.0.3"));
    sticky.spec.session_affinity = "ClientIP".into();
    router.put_service(&sticky).put_slice(&pods("sticky", 1..=2));
    router.put_service(&web("web", "198.19.0.1")).put_slice(&pods("web", 1..=3));
    router
}

#[test]
fn an_edit_is_undone_from_its_events_alone_and_from_a_comparison() {
    let more = [
        "flush chain ip nodegate affinity/198.19.0.3/tcp/80",
        "flush map ip nodegate address-affinity; delete chain ip nodegate affinity/198.19.0.3/tcp/80",
        "delete element ip nodegate cluster-ips { 198.19.0.1 }",
    ];
    testbed::sealed(|| {
        let (mut reference, mut reconciled) = (RealKernel::new(), Vec::new());
        load(&mut reference, &mut two_services(), Layout::default());
        for (edit, from_events) in EDITS.iter().chain(&more).flat_map(|edit| [(edit, true), (edit, false)]) {
            let mut kernel = RealKernel::new();
            let mut dataplane = load(&mut kernel, &mut two_services(), Layout::default());
            let mut monitor = kernel.namespace.run(|| Monitor::open(&[], &["nodegate"])).unwrap().unwrap();
            kernel.nft(&["--json", edit], "");
            let mut suspects = Suspects::default();
            if from_events {
                let Change::Committed { details, .. } = monitor.wait().unwrap() else {
                    panic!("an overflow")
                };
                details
                    .unwrap()
                    .into_iter()
                    .for_each(|(it, parts)| suspects.merge(Suspects::of(it.family, parts)));
            } else {
                suspects = dataplane.compare(
                    dataplane::read_tables(&mut kernel.connection, &Family::ALL, Coverage::Slots).unwrap(),
                );
            }
            if suspects.need_reconciliation() {
                reconciled.push(edit);
                continue;
            }
            let written = dataplane.repair(&mut kernel.connection, &suspects);
            assert!(
                written.as_ref().is_ok_and(|it| it.as_ref().is_some_and(|it| it.steps > 0)),
                "{edit}: {written:?}"
            );
            kernel.assert_same(&reference);
        }
        let replaces_a_table_or_set =
            |edit: &&&str| ["ruleset", "dormant", "add set", "add table"].iter().any(|it| edit.contains(it));
        assert!(reconciled.iter().all(replaces_a_table_or_set), "{reconciled:#?}");
    });
}

#[test]
fn versions_are_stored_with_a_change_and_never_alone() {
    testbed::sealed(|| {
        let (mut kernel, mut router) = (RealKernel::new(), two_services());
        let mut dataplane = load(&mut kernel, &mut router, Layout::default());
        let version = |slices| Some(Versions { services: u64::MAX - 1, slices });
        let mut stored_after = |versions, pod_count| {
            dataplane.set_versions(versions);
            dataplane.apply(&mut kernel, router.put_slice(&pods("web", 1..=pod_count)).updates()).unwrap();
            (Versions::read(&mut kernel.connection, Family::Ipv4).unwrap(), kernel.transcript.len())
        };
        let (_, commits) = stored_after(None, 3);
        assert_eq!(stored_after(version(7), 4), (version(7), commits + 1));
        assert_eq!(stored_after(version(8), 4), (version(7), commits + 1));
        assert_eq!(stored_after(version(1 << 40), 5), (version(1 << 40), commits + 2));
        assert_eq!(stored_after(None, 6), (None, commits + 3));
        stored_after(version(9), 3);

        let restored = RealKernel::new();
        restored.nft(&["-f", "-"], &kernel.nft(&["list", "ruleset"], ""));
        restored.assert_same(&kernel);
    });
}

#[test]
fn a_load_after_init_only_writes_affinity_chains_before_anything_jumps_to_them() {
    testbed::sealed(|| {
        let (mut kernel, mut router) = (RealKernel::new(), Router::default());
        let guard = [
            Operation::AddTable(dataplane::sets::FORMAT),
            Operation::WriteChain(dataplane::layout::loopback_guard()),
        ];
        kernel.commit(&Transaction::on(&dataplane::sets::table(Family::Ipv4), guard)).unwrap();
        for number in 100..250 {
            let mut service = web(&format!("web-{number}"), &format!("198.19.0.{number}"));
            service.spec.session_affinity = "ClientIP".into();
            router.put_service(&service).put_slice(&pods(&format!("web-{number}"), 1..=5));
        }
        kernel.restart(router, &Layout::default());
        let text = kernel.transcript.concat();
        let (last_chain, a_jump) =
            ("add chain ip nodegate affinity/198.19.0.249/", "jump affinity/198.19.0.120/");
        assert!(text.find(last_chain).unwrap() < text.find(a_jump).unwrap());
    });
}

#[test]
fn service_networks_are_read_back_from_the_rules() {
    testbed::sealed(|| {
        let networks =
            ["198.19.0.0/16", "198.18.0.16/28", "203.0.113.9/32", "2001:db8:3::/108", "2001:db8:4::/112"];
        let service_networks = Vec::from(networks.map(|it| it.parse().unwrap()));
        let layout = Layout { service_networks, drops_unallocated: true, ..Layout::default() };
        let mut kernel = RealKernel::new();
        load(&mut kernel, &mut Router::default(), layout.clone());
        let found = dataplane::read_service_networks(&mut kernel.connection, &Family::ALL);
        assert_eq!(found.unwrap(), layout.service_networks);
    });
}
