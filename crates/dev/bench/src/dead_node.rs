//! The `dead-node` part: a node dies, and Kubernetes has not noticed yet. All proxies see the same death at once.

use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use testbed::{Cluster, EndpointSlice, Family, Pod, Service};

use crate::contender::Contender;
use crate::options::{Options, Part};
use crate::table::Table;
use crate::unit::Unit;

const PORT: u16 = 8080;
const RATE: u32 = 30;
const SECONDS: u32 = 12;
const TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that takes this long has lost a SYN.
const SLOW: Duration = Duration::from_millis(900);
const SETTLING_TIME: Duration = Duration::from_secs(3);

struct Attempt {
    /// The time from the death until it began.
    start: Duration,
    /// `None` if it failed.
    duration: Option<Duration>,
}

pub fn run(options: &Options) -> Table {
    let peers = options.contenders(&[Contender::Nftables, Contender::IptablesLegacy]).into_iter().skip(1);
    let contenders = Vec::from_iter([Contender::Ejecting, Contender::Nodegate].into_iter().chain(peers));
    let title =
        format!("One of three endpoints is black-holed, under {RATE} connections a second for {SECONDS} s");
    let mut table = Table::new(title, &contenders);
    for _ in 0..options.repeats(Part::DeadNode) {
        for (contender, attempts) in contenders.iter().zip(measure(options, &contenders)) {
            let slow = || attempts.iter().filter(|it| it.duration.is_none_or(|duration| duration > SLOW));
            let counts = [
                ("Connections made", attempts.len()),
                ("Failed, after waiting for 5 s", attempts.iter().filter(|it| it.duration.is_none()).count()),
                ("Failed or slow", slow().count()),
                (
                    "Failed or slow, of those begun after 3 s",
                    slow().filter(|it| it.start > SETTLING_TIME).count(),
                ),
            ];
            counts.into_iter().for_each(|(row, count)| table.add(*contender, row, Unit::Count, count as f64));
            let last = slow().map(|it| it.start).max().unwrap_or_default();
            table.add(*contender, "From the death until the last of them began", Unit::Seconds, last);
        }
    }
    table.uncompared()
}

/// The attempts of each contender's clients, in a new cluster.
fn measure(options: &Options, contenders: &[Contender]) -> Vec<Vec<Attempt>> {
    let cluster = Cluster::start(1);
    let homes = [0, 1, 2].map(|number| cluster.add_node(&format!("home-{number}")));
    let pods = homes.each_ref().map(|node| node.add_pod("backend"));
    let _servers = pods.each_ref().map(|pod| pod.serve(PORT));
    let service = cluster.api().create(Service::new("web").tcp("http", 80));
    cluster
        .api()
        .create(EndpointSlice::new(&service, Family::V4, PORT).endpoints(pods.each_ref().map(Pod::endpoint)));
    let target = service.cluster_targets()[0];
    let start = |(number, contender): (usize, &Contender)| {
        let node = cluster.add_node(&format!("node-{number}"));
        let clients = ["first", "second"].map(|name| node.add_pod(name));
        let mut proxy = contender.prepare(&cluster, &node, &options.nodegate);
        proxy.start().wait_until_synced();
        clients
            .iter()
            .for_each(|client| (0..30).for_each(|_| _ = client.probe(target).expect("the Service answers")));
        (clients, proxy, node)
    };
    let nodes = Vec::from_iter(contenders.iter().enumerate().map(start));
    // The death falls at any point of the proxy's period.
    thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
    homes[0].exec(
        "nft",
        &["table inet dead { chain hole { type filter hook prerouting priority raw; policy drop; }; }"],
    );
    let death = Instant::now();
    thread::scope(|scope| {
        let loads = Vec::from_iter(
            nodes.iter().map(|(clients, ..)| scope.spawn(move || load(clients, target.address, death))),
        );
        loads.into_iter().map(|it| it.join().expect("a client does not panic")).collect()
    })
}

/// The clients take turns. No connection waits for an earlier one.
fn load(clients: &[Pod], frontend: SocketAddr, death: Instant) -> Vec<Attempt> {
    thread::scope(|scope| {
        let begin = |(number, client): (u32, &'_ Pod)| {
            let start = Duration::from_secs(1) * number / RATE;
            thread::sleep(start.saturating_sub(death.elapsed()));
            let client = testbed::Host::clone(client);
            scope.spawn(move || {
                let began = Instant::now();
                let outcome = client.run(|| TcpStream::connect_timeout(&frontend, TIMEOUT));
                Attempt { start, duration: outcome.ok().map(|_| began.elapsed()) }
            })
        };
        let attempts = Vec::from_iter((0..RATE * SECONDS).zip(clients.iter().cycle()).map(begin));
        attempts.into_iter().map(|it| it.join().expect("a client does not panic")).collect()
    })
}
