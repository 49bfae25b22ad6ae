//! Tries to reach some targets, from the network that this process is in.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// How long one connection or datagram is waited for. The next attempt has a new source port.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(100);
const MAX_ANSWER_LEN: usize = 100;
/// The search list of every pod completes this name, whatever the cluster's domain is.
const DNS_NAME: &str = "kubernetes.default.svc";

/// Probes to make at the same time.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// For how long each probe is repeated until it succeeds.
    pub timeout_millis: u64,
    pub probes: Vec<Probe>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    pub protocol: Protocol,
    pub target: SocketAddr,
    /// The right answers.
    pub expected: Vec<String>,
    /// Whether, once the target has failed, its port is tried on the machine's other addresses.
    pub tries_local_addresses: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Protocol {
    Tcp,
    Udp,
    /// A look-up through the resolver, which ignores the target and the expected answers.
    Dns,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Answered,
    /// Only this other address of the machine answered.
    AnsweredAt(IpAddr),
    /// What the last attempt saw instead.
    Failed(String),
}

/// Makes the probes in the JSON of `request`, and returns a JSON list of what came of each.
pub fn probe(request: &str) -> serde_json::Result<String> {
    let Request { timeout_millis, probes } = serde_json::from_str(request)?;
    serde_json::to_string(&model::parallel(&probes, |it| it.repeat(Duration::from_millis(timeout_millis))))
}

impl Probe {
    fn repeat(&self, timeout: Duration) -> Reply {
        let (start, mut symptom) = (Instant::now(), String::new());
        while start.elapsed() < timeout {
            match self.attempt(self.target) {
                Ok(()) => return Reply::Answered,
                Err(error) => symptom = describe(&error),
            }
            std::thread::sleep(PAUSE);
        }
        self.other_local_address().map_or(Reply::Failed(symptom), Reply::AnsweredAt)
    }

    fn other_local_address(&self) -> Option<IpAddr> {
        let target = Some(self.target).filter(|_| self.tries_local_addresses)?;
        let mut others = client::local_addresses();
        others.retain(|ip| ip.is_ipv4() == target.is_ipv4() && *ip != target.ip() && !ip.is_loopback());
        let answered =
            model::parallel(&others, |ip| self.attempt((*ip, target.port()).into()).ok().map(|()| *ip));
        answered.into_iter().flatten().next()
    }

    fn attempt(&self, target: SocketAddr) -> io::Result<()> {
        let mut answer = Vec::new();
        match self.protocol {
            Protocol::Dns => return (DNS_NAME, 0).to_socket_addrs().map(drop),
            Protocol::Tcp => {
                let stream = TcpStream::connect_timeout(&target, ATTEMPT_TIMEOUT)?;
                stream.set_read_timeout(Some(ATTEMPT_TIMEOUT))?;
                stream.take(MAX_ANSWER_LEN as u64).read_to_end(&mut answer)?;
            }
            Protocol::Udp => {
                let any = if target.is_ipv4() {
                    IpAddr::from(Ipv4Addr::UNSPECIFIED)
                } else {
                    Ipv6Addr::UNSPECIFIED.into()
                };
                let (socket, mut buffer) = (UdpSocket::bind((any, 0))?, [0; MAX_ANSWER_LEN]);
                // A connected socket takes only an answer whose source was translated back, as a real client does.
                socket.connect(target)?;
                socket.set_read_timeout(Some(ATTEMPT_TIMEOUT))?;
                let length = socket.send(b"?").and_then(|_| socket.recv(&mut buffer))?;
                answer.extend(&buffer[..length]);
            }
        }
        let is_expected = self.expected.iter().any(|it| it.as_bytes() == answer);
        is_expected.then_some(()).ok_or_else(|| io::Error::other("the wrong endpoint answered"))
    }
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => "no answer".to_owned(),
        ErrorKind::ConnectionRefused => "refused".to_owned(),
        _ => error.to_string(),
    }
}
