//! Clients that tell an answer, a refusal and a drop apart.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SocketFlags, bind, connect, sockopt};

use super::barrier;
use super::target::LARGEST_MESSAGE;
use crate::guest::scaled;
use crate::{Answer, Failure, Host, Protocol, Target};

/// Timeout for an answer that is expected. It is long because the machine may be busy.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for an answer before checking for a drop. Most answers take under a millisecond.
const FIRST_WAIT: Duration = Duration::from_millis(100);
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

/// When a client stops waiting.
#[derive(Clone, Copy, Debug)]
enum Wait {
    /// After this long, with [`Failure::TimedOut`].
    Timeout(Duration),
    /// Once its first packet is known to be lost, with [`Failure::Dropped`].
    UntilDropped,
}

impl Host {
    /// Makes one request on a new flow, and waits long enough for TCP to retransmit a lost packet.
    pub fn probe(&self, target: Target) -> Result<Answer, Failure> {
        self.probe_within(target, ANSWER_TIMEOUT)
    }

    /// A [`probe`](Self::probe) that does not wait for a retransmission. Use it to check for a drop, and to poll.
    ///
    /// It reports [`Failure::Dropped`] when the SYN or the datagram has been processed by every kernel and
    /// [`Echo`](crate::Echo) server on its way, and nothing has come back. A busy machine or a slow server only
    /// makes it take longer. A UDP server of another kind is not waited for.
    pub fn probe_once(&self, target: Target) -> Result<Answer, Failure> {
        self.open_flow(target, Wait::UntilDropped)?.ask_once()
    }

    /// A [`probe`](Self::probe) that waits `timeout` to connect, and as long again for the answer.
    pub fn probe_within(&self, target: Target, timeout: Duration) -> Result<Answer, Failure> {
        let wait = Wait::Timeout(timeout);
        self.open_flow(target, wait)?.exchange("", wait)
    }

    /// Opens a flow for several requests. For UDP nothing is sent yet.
    pub fn open(&self, target: Target) -> Result<Flow, Failure> {
        self.open_flow(target, Wait::Timeout(ANSWER_TIMEOUT))
    }

    pub(crate) fn connect_tcp(&self, target: Target) -> io::Result<TcpStream> {
        let socket = self.start_connecting(target)?;
        wait_for_handshake(&socket, scaled(ANSWER_TIMEOUT))?;
        let stream = TcpStream::from(socket);
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(scaled(ANSWER_TIMEOUT)))?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    fn open_flow(&self, target: Target, wait: Wait) -> Result<Flow, Failure> {
        let socket = self.start_connecting(target)?;
        wait.run(barrier::wait_for_kernel, |timeout| Ok(wait_for_handshake(&socket, timeout)?))?;
        rustix::io::ioctl_fionbio(&socket, false).map_err(io::Error::from)?;
        let socket = match target.protocol {
            Protocol::Tcp | Protocol::Sctp => Socket::Stream(BufReader::new(socket.into())),
            Protocol::Udp => Socket::Udp(socket.into()),
        };
        Ok(Flow { socket, requests_sent: 0 })
    }

    /// Returns a non-blocking socket whose handshake, if it has one, has begun.
    fn start_connecting(&self, target: Target) -> io::Result<OwnedFd> {
        let socket = self.bound_socket(target)?;
        // Closing with a reset leaves no socket in TIME_WAIT, so the source port can be used again.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match connect(&socket, &target.address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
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

/// Over a veth an ICMP error arrives while `connect` still holds the socket. The kernel then records a soft
/// error and wakes nobody until it retransmits the SYN a second later, so this polls `SO_ERROR`.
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
    /// The flow's source port.
    pub fn source_port(&self) -> u16 {
        let address = match &self.socket {
            Socket::Stream(stream) => stream.get_ref().local_addr(),
            Socket::Udp(socket) => socket.local_addr(),
        };
        address.expect("the socket is bound").port()
    }

    /// Makes a request, and waits as long as [`Host::probe`].
    pub fn ask(&mut self) -> Result<Answer, Failure> {
        self.exchange("", Wait::Timeout(ANSWER_TIMEOUT))
    }

    /// Makes a request, and on a UDP flow detects a drop as [`Host::probe_once`] does. On an established
    /// connection it is the same as [`ask`](Self::ask), because silence there may be a slow server.
    pub fn ask_once(&mut self) -> Result<Answer, Failure> {
        match self.socket {
            Socket::Stream(_) => self.ask(),
            Socket::Udp(_) => self.exchange("", Wait::UntilDropped),
        }
    }

    /// Makes a request of about `size` bytes, which must all come back.
    pub fn ask_large(&mut self, size: usize) -> Result<Answer, Failure> {
        self.exchange(&"x".repeat(size), Wait::Timeout(ANSWER_TIMEOUT))
    }

    fn exchange(&mut self, padding: &str, wait: Wait) -> Result<Answer, Failure> {
        self.requests_sent += 1;
        let request = format!("{}{padding}\n", self.requests_sent);
        self.socket.send(&request)?;
        wait.run(barrier::wait_for_udp_replies, |timeout| self.receive_answer(&request, timeout))
    }

    fn receive_answer(&mut self, request: &str, timeout: Duration) -> Result<Answer, Failure> {
        loop {
            let reply = match self.socket.receive(timeout) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                other => other?,
            };
            let (answer, echoed) = parse(&reply).ok_or(Failure::Other(ErrorKind::InvalidData))?;
            // Any other reply is a late answer to an earlier request.
            if echoed == request {
                return Ok(answer);
            }
        }
    }
}

impl Wait {
    /// Calls `receive` with a timeout. `barrier` must return only when no reply can still be on its way.
    fn run<T>(
        self,
        barrier: fn(),
        mut receive: impl FnMut(Duration) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if let Self::Timeout(timeout) = self {
            return receive(scaled(timeout));
        }
        match receive(scaled(FIRST_WAIT)) {
            Err(Failure::TimedOut) => barrier(),
            outcome => return outcome,
        }
        // A socket's timeout cannot be zero.
        match receive(Duration::from_micros(1)) {
            Err(Failure::TimedOut) => Err(Failure::Dropped),
            outcome => outcome,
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
                    // The sender's own rules dropped or rejected the datagram. The next receive shows which.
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
