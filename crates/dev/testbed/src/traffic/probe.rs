//! Clients that tell an answer, a refusal and silence apart.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SocketFlags, bind, connect, sockopt};

use super::LARGEST_MESSAGE;
use crate::guest::scaled;
use crate::{Answer, Failure, Host, Protocol, Target};

/// So long that silence means a lost packet, not a busy machine.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Nearly always enough for an answer, which takes well under a millisecond of work.
const GLANCE: Duration = Duration::from_millis(100);
const ERROR_CHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// One TCP connection or SCTP association, or one UDP socket with a fixed source port.
#[derive(Debug)]
pub struct Flow {
    socket: Socket,
    requests_sent: u64,
}

#[derive(Debug)]
enum Socket {
    Stream(BufReader<TcpStream>),
    Udp(UdpSocket),
}

impl Host {
    /// Makes one request on a new flow, and waits long enough for [`Failure::TimedOut`] to be certain.
    pub fn probe(&self, target: Target) -> Result<Answer, Failure> {
        self.probe_within(target, ANSWER_TIMEOUT)
    }

    /// A [`probe`](Self::probe) that soon gives up: for polling, and for where silence is expected.
    pub fn glance(&self, target: Target) -> Result<Answer, Failure> {
        self.probe_within(target, GLANCE)
    }

    /// A [`probe`](Self::probe) that waits `timeout` to connect, and as long again for the answer.
    pub fn probe_within(&self, target: Target, timeout: Duration) -> Result<Answer, Failure> {
        self.open_within(target, timeout)?.exchange("", timeout)
    }

    /// Opens a flow to ask on more than once. For UDP nothing is sent yet.
    pub fn open(&self, target: Target) -> Result<Flow, Failure> {
        self.open_within(target, ANSWER_TIMEOUT)
    }

    pub(crate) fn connect_tcp(&self, target: Target) -> io::Result<TcpStream> {
        let stream = TcpStream::from(self.connect(target, ANSWER_TIMEOUT)?);
        stream.set_read_timeout(Some(scaled(ANSWER_TIMEOUT)))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn open_within(&self, target: Target, timeout: Duration) -> Result<Flow, Failure> {
        let socket = self.connect(target, timeout)?;
        let socket = match target.protocol {
            Protocol::Tcp | Protocol::Sctp => Socket::Stream(BufReader::new(socket.into())),
            Protocol::Udp => Socket::Udp(socket.into()),
        };
        Ok(Flow { socket, requests_sent: 0 })
    }

    fn connect(&self, target: Target, timeout: Duration) -> io::Result<OwnedFd> {
        let socket = self.bound_socket(target)?;
        // Closing with a reset leaves nothing in TIME_WAIT, so the port can be used again in its turn.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match connect(&socket, &target.address) {
            Err(Errno::INPROGRESS) => wait_for_handshake(&socket, scaled(timeout))?,
            other => other?,
        }
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(socket)
    }

    fn bound_socket(&self, target: Target) -> io::Result<OwnedFd> {
        let socket = self.run(|| target.socket(SocketFlags::NONBLOCK))?;
        // SCTP would offer the server all the host's addresses, which no proxy translates.
        let source = if target.protocol == Protocol::Sctp {
            self.ip(target.family())
        } else {
            target.family().unspecified()
        };
        loop {
            match bind(&socket, &SocketAddr::new(source, self.next_source_port())) {
                Err(Errno::ADDRINUSE) => {}
                other => return Ok(other.map(|()| socket)?),
            }
        }
    }
}

/// Over a veth an ICMP error arrives while `connect` still holds the socket. The kernel then only notes
/// it and wakes nobody until the SYN is sent again a second later, so the note has to be looked for.
fn wait_for_handshake(socket: &OwnedFd, timeout: Duration) -> io::Result<()> {
    let start = Instant::now();
    loop {
        let expired = start.elapsed() > timeout;
        sockopt::socket_error(socket)??;
        let writable = || poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&ERROR_CHECK_INTERVAL));
        if retry_on_intr(writable)? > 0 {
            return Ok(sockopt::socket_error(socket)??);
        }
        if expired {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

impl Flow {
    /// The port that its packets leave from.
    pub fn source_port(&self) -> u16 {
        let address = match &self.socket {
            Socket::Stream(stream) => stream.get_ref().local_addr(),
            Socket::Udp(socket) => socket.local_addr(),
        };
        address.expect("the socket is bound").port()
    }

    /// Makes a request, and waits as long as [`Host::probe`].
    pub fn ask(&mut self) -> Result<Answer, Failure> {
        self.exchange("", ANSWER_TIMEOUT)
    }

    /// Makes a request, and waits as briefly as [`Host::glance`].
    pub fn glance(&mut self) -> Result<Answer, Failure> {
        self.exchange("", GLANCE)
    }

    /// Makes a request of about `size` bytes, which must all come back.
    pub fn ask_large(&mut self, size: usize) -> Result<Answer, Failure> {
        self.exchange(&"x".repeat(size), ANSWER_TIMEOUT)
    }

    fn exchange(&mut self, padding: &str, timeout: Duration) -> Result<Answer, Failure> {
        self.requests_sent += 1;
        let request = format!("{}{padding}\n", self.requests_sent);
        self.socket.send(&request)?;
        loop {
            let reply = match self.socket.receive(scaled(timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                other => other?,
            };
            let (answer, echoed) = parse(&reply).ok_or(Failure::Other(ErrorKind::InvalidData))?;
            // Anything else is the late answer to a request that was given up on.
            if echoed == request {
                return Ok(answer);
            }
        }
    }
}

impl Socket {
    fn send(&mut self, request: &str) -> io::Result<()> {
        match self {
            Self::Stream(stream) => stream.get_mut().write_all(request.as_bytes()),
            Self::Udp(socket) => {
                // An error still pending belongs to an earlier request.
                socket.take_error()?;
                match socket.send(request.as_bytes()) {
                    // The sender's own rules stopped it. Whether they dropped or rejected it shows next.
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
                    other => other.map(drop),
                }
            }
        }
    }

    fn receive(&mut self, timeout: Duration) -> io::Result<String> {
        match self {
            Self::Stream(stream) => {
                stream.get_ref().set_read_timeout(Some(timeout))?;
                stream.lines().next().ok_or(ErrorKind::UnexpectedEof)?.map(|line| line + "\n")
            }
            Self::Udp(socket) => {
                socket.set_read_timeout(Some(timeout))?;
                let mut reply = vec![0; LARGEST_MESSAGE];
                let length = socket.recv(&mut reply)?;
                Ok(String::from_utf8_lossy(&reply[..length]).into_owned())
            }
        }
    }
}

fn parse(reply: &str) -> Option<(Answer, &str)> {
    let mut fields = reply.splitn(4, ' ');
    let backend = fields.next()?.to_owned();
    let port = fields.next()?.parse().ok()?;
    let source: SocketAddr = fields.next()?.parse().ok()?;
    Some((Answer { backend, port, source: source.ip(), source_port: source.port() }, fields.next()?))
}
