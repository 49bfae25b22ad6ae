//! Test traffic: a backend pod that replies with the address at which it was reached, and a client pod that checks it.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::time::ClockId;
use socket2::{Domain, Socket, Type};
use testbed::{Family, Node, Pod, ranges};

use crate::reading::{Reading, Stopwatch};
use crate::workload::{ENDPOINT_NETWORKS, Expectation, TARGET_PORT};

const SOURCE_PORTS: std::ops::Range<u16> = 1024..u16::MAX;
/// The shortest time for which a polling connection waits for an answer.
const MIN_POLL_TIMEOUT: Duration = Duration::from_millis(5);
/// The timeout of a connection that must succeed. It ends just before TCP's first retransmission, so a lost SYN fails.
const WAIT_TIMEOUT: Duration = Duration::from_millis(950);

/// Adds a pod that answers at every endpoint's address, until the benchmark ends.
pub fn add_backend(node: &Node) {
    let pod = node.add_pod("backend");
    for network in ENDPOINT_NETWORKS {
        pod.exec("ip", &["route", "add", "local", network, "dev", "lo"]);
        node.exec("ip", &["route", "add", network, "via", &pod.ip(Family::V4).to_string()]);
    }
    let listener = pod.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, TARGET_PORT))).expect("open a port");
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            if let Ok(SocketAddr::V4(own)) = stream.local_addr() {
                // The client may have given up.
                let _ = stream.write_all(&own.ip().octets());
            }
        }
    });
}

/// The time at which the node can connect through the `kubernetes` Service.
pub fn time_until_api_answers(node: &Node, stopwatch: Stopwatch) -> Reading {
    let frontend = SocketAddr::new(ranges::SERVICES.nth(1).v4, 443);
    let connects =
        || TcpStream::connect_timeout(&frontend, stopwatch.resolution().max(MIN_POLL_TIMEOUT)).is_ok();
    node.run(|| stopwatch.until(connects))
}

pub struct Client {
    pod: Pod,
    connections_made: AtomicUsize,
}

struct Answer {
    endpoint: IpAddr,
    connect_time: Duration,
    connect_cpu_time: Duration,
}

impl Client {
    pub fn new(node: &Node) -> Self {
        Self { pod: node.add_pod("client"), connections_made: AtomicUsize::new(0) }
    }

    pub fn pod(&self) -> &Pod {
        &self.pod
    }

    /// Returns the time by which every one of the Services has answered from an expected endpoint.
    pub fn time_until(&self, stopwatch: Stopwatch, expectations: &[Expectation]) -> Reading {
        let mut pending = expectations.iter().peekable();
        self.pod.run(|| {
            stopwatch.until(|| {
                while pending
                    .next_if(|it| self.sees(it, stopwatch.resolution().max(MIN_POLL_TIMEOUT)))
                    .is_some()
                {}
                pending.peek().is_none()
            })
        })
    }

    /// Counts the Services that do not answer, or that answer from an unexpected endpoint.
    pub fn count_unmet(&self, expectations: &[Expectation]) -> usize {
        self.pod.run(|| expectations.iter().filter(|it| !self.sees(it, WAIT_TIMEOUT)).count())
    }

    /// The time that a connection to each frontend takes to open, or `None` where it fails.
    pub fn connect(&self, frontends: impl Iterator<Item = SocketAddr> + Send) -> Vec<Option<Duration>> {
        self.pod
            .run(|| frontends.map(|it| self.ask(it, WAIT_TIMEOUT).ok().map(|it| it.connect_time)).collect())
    }

    /// The CPU time of `connect` to each frontend. It includes the kernel's work on the whole handshake, which runs on
    /// the caller's thread.
    pub fn connect_cpu_times(&self, frontends: impl Iterator<Item = SocketAddr> + Send) -> Vec<Duration> {
        let time = |frontend| self.ask(frontend, WAIT_TIMEOUT).expect("no connection fails").connect_cpu_time;
        self.pod.run(|| frontends.map(time).collect())
    }

    fn sees(&self, expectation: &Expectation, timeout: Duration) -> bool {
        let answers = (0..expectation.tries).map_while(|_| self.ask(expectation.frontend, timeout).ok());
        answers.map(|it| it.endpoint).any(|endpoint| expectation.endpoints.contains(&endpoint))
    }

    /// Opens one connection and reads which endpoint answered. The caller must be in the pod's network namespace.
    fn ask(&self, frontend: SocketAddr, timeout: Duration) -> io::Result<Answer> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        // Rotate the source ports: a recently used port would follow its old conntrack entry instead of the rules.
        let turn = self.connections_made.fetch_add(1, Ordering::Relaxed) % SOURCE_PORTS.len();
        socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, SOURCE_PORTS.start + turn as u16)).into())?;
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(timeout))?;
        // The write timeout also limits a blocking `connect`, so the figure covers just that one system call.
        socket.set_write_timeout(Some(timeout))?;
        let cpu_time = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
        let (cpu_before, start) = (cpu_time()?, Instant::now());
        socket.connect(&frontend.into())?;
        let (connect_time, connect_cpu_time, mut octets) =
            (start.elapsed(), cpu_time()? - cpu_before, [0; 4]);
        (&socket).read_exact(&mut octets)?;
        Ok(Answer { endpoint: octets.into(), connect_time, connect_cpu_time })
    }
}
