//! The latency and throughput of requests for cached credentials.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};
use testbed::iam::metadata_address;
use testbed::{Family, Pod, WAIT_TIMEOUT};

use super::pods::credentials_path;
use crate::contender::Contender;
use crate::reading::{Reading, percentile};
use crate::table::Table;
use crate::unit::Unit;
use crate::usage::{cpu_time, resident_bytes};

const TIMED_ROUNDS: usize = 100;
const CONNECTING_ROUNDS: usize = 10;
const FULL_LOAD: Duration = Duration::from_secs(5);

pub fn measure(table: &mut Table, contender: Contender, server: u32, pods: &[Pod]) {
    let mut clients: Vec<_> = pods.iter().map(Client::prepare).map(|connect| connect()).collect();
    let mut kept = Vec::new();
    for _ in 0..TIMED_ROUNDS {
        kept.extend(clients.iter_mut().map(|client| timed(|| client.ask())));
    }

    let (started, cpu_before, mut answers) = (Instant::now(), cpu_time(server), 0);
    while started.elapsed() < FULL_LOAD {
        clients.iter_mut().for_each(Client::send);
        clients.iter_mut().for_each(Client::receive);
        answers += clients.len() as u32;
    }
    let (rate, cpu) = (f64::from(answers) / started.elapsed().as_secs_f64(), cpu_time(server) - cpu_before);
    let memory = resident_bytes(server);
    drop(clients);

    let mut fresh = Vec::new();
    for _ in 0..CONNECTING_ROUNDS {
        let prepared: Vec<_> = pods.iter().map(Client::prepare).collect();
        fresh.extend(prepared.into_iter().map(|connect| timed(|| connect().ask())));
    }
    for (label, times) in [("Cached answer", kept), ("With a new connection", fresh)] {
        for percent in [50, 99] {
            table.add(contender, &format!("{label}, p{percent}"), Unit::Seconds, percentile(&times, percent));
        }
    }
    table.add(contender, "Answers a second", Unit::PerSecond, rate);
    table.add(contender, "CPU for each answer", Unit::Seconds, cpu / answers);
    table.add(contender, "Resident memory", Unit::Bytes, memory);
}

fn timed(work: impl FnOnce()) -> Reading {
    let started = Instant::now();
    work();
    started.elapsed().into()
}

/// One pod's connection.
struct Client {
    stream: BufReader<TcpStream>,
    request: String,
    line: String,
}

impl Client {
    /// Opens a socket in the pod, and returns a function that connects it. Entering the pod's namespace takes longer
    /// than a request, so it must happen before the timing starts.
    fn prepare(pod: &Pod) -> impl FnOnce() -> Self + use<> {
        let address = metadata_address(Family::V4);
        let socket = pod.run(|| Socket::new(Domain::IPV4, Type::STREAM, None)).expect("open a socket");
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).expect("limit a read");
        let request = format!("GET {} HTTP/1.1\r\nHost: {}\r\n\r\n", credentials_path(pod), address.ip());
        move || {
            socket.connect(&address.into()).expect("connect to the metadata address");
            Self { stream: BufReader::new(socket.into()), request, line: String::new() }
        }
    }

    fn ask(&mut self) {
        self.send();
        self.receive();
    }

    fn send(&mut self) {
        self.stream.get_mut().write_all(self.request.as_bytes()).expect("send a request");
    }

    fn receive(&mut self) {
        assert!(self.next_line().starts_with("HTTP/1.1 200 "), "the answer is {:?}", self.line);
        let mut body_len = 0;
        while !self.next_line().is_empty() {
            if let Some(len) = self.line.strip_prefix("Content-Length: ") {
                body_len = len.trim().parse().expect("a length is a number");
            }
        }
        let read = std::io::copy(&mut self.stream.by_ref().take(body_len), &mut std::io::sink());
        assert!(body_len > 0 && read.is_ok_and(|len| len == body_len), "the answer lacks its body");
    }

    fn next_line(&mut self) -> &str {
        self.line.clear();
        self.stream.read_line(&mut self.line).expect("read an answer");
        self.line.trim_end()
    }
}
