//! Backends that say who they are and whom they saw.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::thread::{self, JoinHandle};

use rustix::net::{RecvFlags, Shutdown, SocketFlags, bind, listen, recvfrom, shutdown, sockopt};

use super::LARGEST_MESSAGE;
use crate::{Host, Protocol, Target};

const BACKLOG: i32 = 4096;

/// Echo servers on threads of the test. Dropping it closes their ports; open connections live on.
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
        let listen = |target| {
            self.listen(target)
                .unwrap_or_else(|error| panic!("{} cannot serve {target}: {error}", self.name()))
        };
        Echo(targets.into_iter().map(listen).collect())
    }

    fn listen(
        &self,
        target @ Target { protocol, address }: Target,
    ) -> std::io::Result<(OwnedFd, JoinHandle<()>)> {
        let identity = format!("{} {}", self.name(), address.port());
        Ok(match protocol {
            Protocol::Tcp | Protocol::Sctp => {
                let listener = TcpListener::from(self.run(|| target.socket(SocketFlags::empty()))?);
                sockopt::set_socket_reuseaddr(&listener, true)?;
                bind(&listener, &address)?;
                listen(&listener, BACKLOG)?;
                (listener.try_clone()?.into(), thread::spawn(move || accept(&listener, &identity)))
            }
            Protocol::Udp => {
                let socket = self.run(|| UdpSocket::bind(address))?;
                (socket.try_clone()?.into(), thread::spawn(move || answer_datagrams(&socket, &identity)))
            }
        })
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        for (socket, thread) in self.0.drain(..) {
            // An SCTP socket stops listening only when its backlog is zero.
            let _ = listen(&socket, 0);
            // This wakes the thread even for UDP, where the call itself reports an error.
            let _ = shutdown(socket, Shutdown::Read);
            let _ = thread.join();
        }
    }
}

fn accept(listener: &TcpListener, identity: &str) {
    while let Ok((stream, peer)) = listener.accept() {
        let identity = identity.to_owned();
        thread::spawn(move || answer_lines(&stream, &identity, peer));
    }
}

fn answer_lines(mut stream: &TcpStream, identity: &str, peer: SocketAddr) {
    for request in BufReader::new(stream).lines().map_while(Result::ok) {
        let _ = stream.write_all(format!("{identity} {peer} {request}\n").as_bytes());
    }
}

fn answer_datagrams(socket: &UdpSocket, identity: &str) {
    let mut request = vec![0; LARGEST_MESSAGE];
    // After a shutdown the kernel returns no sender, which the standard library does not expect.
    while let Ok((length, _, Some(peer))) = recvfrom(socket, &mut request[..], RecvFlags::empty()) {
        let Ok(peer) = SocketAddr::try_from(peer) else { return };
        let preamble = format!("{identity} {peer} ");
        let _ = socket.send_to(&[preamble.as_bytes(), &request[..length]].concat(), peer);
    }
}
