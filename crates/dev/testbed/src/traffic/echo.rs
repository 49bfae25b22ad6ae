//! Servers that answer with their own name and the client's address.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::io::ioctl_fionread;
use rustix::net::{RecvFlags, Shutdown, SocketFlags, bind, listen, recv, recvfrom, shutdown, sockopt};

use super::target::LARGEST_MESSAGE;
use crate::{Host, Protocol, Target, eventually};

const BACKLOG: i32 = 4096;

/// The socket of every running UDP echo server, by the descriptor that its [`Echo`] holds.
static UDP_SERVERS: Mutex<BTreeMap<RawFd, UdpSocket>> = Mutex::new(BTreeMap::new());

/// Echo servers on threads of the test. Dropping it closes their ports; open connections stay open.
#[derive(Debug)]
#[must_use = "the servers stop when this is dropped"]
pub struct Echo(Vec<(OwnedFd, JoinHandle<()>)>);

impl Host {
    /// Answers TCP and UDP on `port` of both the host's addresses.
    pub fn serve(&self, port: u16) -> Echo {
        self.serve_at(self.ips().into_iter().flat_map(|ip| [Target::tcp(ip, port), Target::udp(ip, port)]))
    }

    /// Answers at exactly `targets`.
    pub fn serve_at(&self, targets: impl IntoIterator<Item = Target>) -> Echo {
        self.serve_slowly_at(targets, Duration::ZERO)
    }

    /// Like [`serve_at`](Self::serve_at), but waits for `delay` before each answer.
    pub fn serve_slowly_at(&self, targets: impl IntoIterator<Item = Target>, delay: Duration) -> Echo {
        let listen = |target| {
            self.listen(target, delay)
                .unwrap_or_else(|error| panic!("{} cannot serve {target}: {error}", self.name()))
        };
        Echo(targets.into_iter().map(listen).collect())
    }

    fn listen(
        &self,
        target @ Target { protocol, address }: Target,
        delay: Duration,
    ) -> io::Result<(OwnedFd, JoinHandle<()>)> {
        let identity = format!("{} {}", self.name(), address.port());
        Ok(match protocol {
            Protocol::Tcp | Protocol::Sctp => {
                let listener = TcpListener::from(self.run(|| target.socket(SocketFlags::empty()))?);
                sockopt::set_socket_reuseaddr(&listener, true)?;
                bind(&listener, &address)?;
                listen(&listener, BACKLOG)?;
                (listener.try_clone()?.into(), thread::spawn(move || accept(&listener, &identity, delay)))
            }
            Protocol::Udp => {
                let socket = self.run(|| UdpSocket::bind(address))?;
                let handle = OwnedFd::from(socket.try_clone()?);
                udp_servers().insert(handle.as_raw_fd(), socket.try_clone()?);
                (handle, thread::spawn(move || answer_datagrams(&socket, &identity, delay)))
            }
        })
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        for (socket, thread) in self.0.drain(..) {
            udp_servers().remove(&socket.as_raw_fd());
            // An SCTP socket stops listening only when its backlog is zero.
            let _ = listen(&socket, 0);
            // This wakes the thread even for UDP, where the call itself reports an error.
            let _ = shutdown(socket, Shutdown::Read);
            let _ = thread.join();
        }
    }
}

/// Returns once the UDP echo servers have sent a reply to every datagram that they had received before the call.
pub(super) fn wait_until_datagrams_are_answered() {
    let mut busy: Vec<RawFd> = udp_servers().keys().copied().collect();
    eventually("the UDP echo servers have answered", || {
        let servers = udp_servers();
        let has_datagram = |socket| ioctl_fionread(socket).expect("look at a receive queue") > 0;
        busy.retain(|key| servers.get(key).is_some_and(has_datagram));
        if busy.is_empty() { Ok(()) } else { Err(format!("{} are busy", busy.len())) }
    });
}

fn udp_servers() -> MutexGuard<'static, BTreeMap<RawFd, UdpSocket>> {
    UDP_SERVERS.lock().expect("no earlier panic")
}

fn accept(listener: &TcpListener, identity: &str, delay: Duration) {
    while let Ok((stream, peer)) = listener.accept() {
        let identity = identity.to_owned();
        thread::spawn(move || answer_lines(&stream, &identity, peer, delay));
    }
}

fn answer_lines(mut stream: &TcpStream, identity: &str, peer: SocketAddr, delay: Duration) {
    for request in BufReader::new(stream).lines().map_while(Result::ok) {
        thread::sleep(delay);
        let _ = stream.write_all(format!("{identity} {peer} {request}\n").as_bytes());
    }
}

/// A datagram stays in the receive queue until its reply is sent, so an empty queue means that no reply is pending.
fn answer_datagrams(socket: &UdpSocket, identity: &str, delay: Duration) {
    let mut request = vec![0; LARGEST_MESSAGE];
    // After a shutdown the kernel returns no sender, which the standard library does not expect.
    while let Ok((length, _, Some(peer))) = recvfrom(socket, &mut request[..], RecvFlags::PEEK) {
        let Ok(peer) = SocketAddr::try_from(peer) else { return };
        let preamble = format!("{identity} {peer} ");
        thread::sleep(delay);
        let _ = socket.send_to(&[preamble.as_bytes(), &request[..length]].concat(), peer);
        let _ = recv(socket, &mut [0; 0], RecvFlags::DONTWAIT);
    }
}
