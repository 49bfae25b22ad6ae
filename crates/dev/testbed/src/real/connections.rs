//! Connections from inside real pods' networks, one after another.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use crate::{Host, eventually};

/// The pause between connections, which leaves CPU time for the cluster. Any longer outage is sure to be noticed.
const PAUSE: Duration = Duration::from_millis(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The least delay that a lost SYN causes: one second, minus the timer's rounding.
const SYN_TIMEOUT: Duration = Duration::from_millis(950);
/// Long, because the backend's cgroup gets the smallest CPU share on a busy machine.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// Enough connections for the current rules to have chosen each backend.
const FRESH_ATTEMPTS: usize = 30;

/// The network namespace of a running pod, or of a machine outside the cluster.
#[derive(Clone, Debug)]
pub(super) struct Client {
    pub(super) node: String,
    namespace: Arc<File>,
}

/// A thread in each client's network namespace, which opens a new connection as soon as the last has ended.
#[derive(Debug)]
pub struct Connections(Vec<Arc<Mutex<Tally>>>);

/// The outcomes of one client's connections.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// The client's node.
    pub node: String,
    /// The number of connections that the client has tried.
    pub attempts: usize,
    /// The names of the backends that have answered.
    pub backends: BTreeSet<String>,
    /// When each failure began, and what it was. A SYN that was lost and sent again is a failure too.
    pub failures: Vec<String>,
}

impl Client {
    pub(super) fn new(pod: &Value) -> Self {
        let text = |value: &Value| value.as_str().expect("the pod runs").to_owned();
        let group = format!("/pod{}/", text(&pod["metadata"]["uid"]));
        let mut processes = fs::read_dir("/proc").expect("read /proc").flatten().map(|entry| entry.path());
        let process = processes
            .find(|process| {
                fs::read_to_string(process.join("cgroup")).is_ok_and(|groups| groups.contains(&group))
            })
            .expect("the pod has a process");
        let namespace = File::open(process.join("ns/net")).expect("open a pod's network namespace");
        Self { node: text(&pod["spec"]["nodeName"]), namespace: Arc::new(namespace) }
    }

    pub(super) fn outside(host: &Host) -> Self {
        let namespace =
            host.run(|| File::open("/proc/thread-self/ns/net")).expect("open a network namespace");
        Self { node: host.name().to_owned(), namespace: Arc::new(namespace) }
    }

    pub(super) fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))
                .expect("enter a pod");
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join()).expect("work in a pod")
    }

    /// Asks a backend for its name, from the calling thread's network namespace.
    pub(super) fn ask(address: SocketAddr, connect_timeout: Duration) -> io::Result<String> {
        let mut stream = TcpStream::connect_timeout(&address, connect_timeout)?;
        // Closing with a reset leaves no socket in TIME_WAIT at the backend. Such a socket discards a later SYN
        // from the same port, under any proxy, and the SYN is sent again as if it had been lost.
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        stream.write_all(b"GET /hostname HTTP/1.0\r\n\r\n")?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        match reply.split_once("\r\n\r\n") {
            Some((_, name)) if name.starts_with("backend-") => Ok(name.trim().to_owned()),
            _ => Err(io::Error::other(format!("the reply was {reply:?}"))),
        }
    }
}

impl Connections {
    pub(super) fn start<'a>(routes: impl Iterator<Item = (&'a Client, SocketAddr)>) -> Self {
        let start = |(client, address): (&Client, SocketAddr)| {
            let tally = Arc::new(Mutex::new(Tally { node: client.node.clone(), ..Tally::default() }));
            let shared = Arc::downgrade(&tally);
            client.inside(|| thread::spawn(move || keep_connecting(address, &shared)));
            tally
        };
        Self(routes.map(start).collect())
    }

    /// Waits until each client has exercised the current rules, and returns all its outcomes so far.
    #[track_caller]
    pub fn tallies(&self) -> Vec<Tally> {
        let wait = |tally: &Arc<Mutex<Tally>>| {
            let read = || tally.lock().expect("no earlier panic").clone();
            let before = read();
            eventually("connections go on", || match read() {
                now if now.attempts > before.attempts + FRESH_ATTEMPTS => Ok(now),
                // A failure ends the wait early, because each can take a whole timeout.
                now if now.failures.len() > before.failures.len() => Ok(now),
                now => Err(now),
            })
        };
        self.0.iter().map(wait).collect()
    }

    /// Prints the [`tallies`](Self::tallies), and panics if any connection so far has failed.
    #[track_caller]
    pub fn assert_none_failed(&self, during: &str) {
        let tallies = self.tallies();
        println!("after {during}: {tallies:?}");
        assert!(tallies.iter().all(|tally| tally.failures.is_empty()), "connections failed during {during}");
    }

    /// Panics unless each client has had all its answers from one backend, and none has failed.
    #[track_caller]
    pub fn assert_affinity_kept(&self, during: &str) {
        self.assert_none_failed(during);
        assert!(
            self.tallies().iter().all(|tally| tally.backends.len() == 1),
            "affinity was lost during {during}"
        );
    }
}

fn keep_connecting(address: SocketAddr, tally: &Weak<Mutex<Tally>>) {
    let (start, mut resent) = (Instant::now(), syns_resent());
    loop {
        let began = start.elapsed();
        let outcome = Client::ask(address, CONNECT_TIMEOUT);
        let took = start.elapsed() - began;
        let resent_before = std::mem::replace(&mut resent, syns_resent());
        // Both signs are needed: the counter also covers the pod's other connections, and a busy machine alone
        // can make a connection slow.
        let lost = resent > resent_before && took >= SYN_TIMEOUT;
        let Some(tally) = tally.upgrade() else { return };
        let mut tally = tally.lock().expect("no earlier panic");
        tally.attempts += 1;
        match outcome {
            Err(error) => tally.failures.push(format!("at {began:.2?}: {error}")),
            Ok(_) if lost => tally.failures.push(format!("at {began:.2?}, for {took:.2?}: a SYN was lost")),
            Ok(backend) => drop(tally.backends.insert(backend)),
        }
        drop(tally);
        thread::sleep(PAUSE);
    }
}

/// `TCPSynRetrans` of the calling thread's network namespace.
fn syns_resent() -> u64 {
    let table = fs::read_to_string("/proc/thread-self/net/netstat").expect("read /proc");
    let mut rows = table.lines().filter(|line| line.starts_with("TcpExt:")).map(|line| line.split(' '));
    let columns = rows.next().zip(rows.next());
    let count =
        columns.and_then(|(names, counts)| names.zip(counts).find(|(name, _)| *name == "TCPSynRetrans"));
    count.and_then(|(_, count)| count.parse().ok()).expect("the kernel counts resent SYNs")
}
