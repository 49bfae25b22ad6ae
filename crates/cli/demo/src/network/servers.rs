//! What runs in the pods: each port answers with its own address and the source that it saw.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

enum Server {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

#[derive(Default)]
pub struct Servers(Vec<Server>);

impl Servers {
    /// Opens a TCP and a UDP port in the calling thread's namespace.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<()> {
        let (tcp, udp) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
        tcp.set_nonblocking(true)?;
        udp.set_nonblocking(true)?;
        self.0.extend([Server::Tcp(tcp), Server::Udp(udp)]);
        Ok(())
    }

    /// Answers on all the ports from one thread, until the process ends.
    pub fn start(self) -> io::Result<()> {
        let poller = epoll::create(CreateFlags::CLOEXEC)?;
        for (index, server) in (0..).zip(&self.0) {
            let socket = match server {
                Server::Tcp(listener) => listener.as_fd(),
                Server::Udp(socket) => socket.as_fd(),
            };
            epoll::add(&poller, socket, EventData::new_u64(index), EventFlags::IN)?;
        }
        let serve = move || {
            let mut events = Vec::with_capacity(16);
            while let Ok(_) | Err(Errno::INTR) = epoll::wait(&poller, spare_capacity(&mut events), None) {
                for event in events.drain(..) {
                    // The client notices a failure as a missing answer.
                    let _ = self.0[event.data.u64() as usize].answer();
                }
            }
        };
        thread::Builder::new().name("pods".to_owned()).spawn(serve).map(drop)
    }
}

impl Server {
    fn answer(&self) -> io::Result<()> {
        let text = |own: SocketAddr, peer: SocketAddr| format!("{own} {}", peer.ip());
        match self {
            Self::Tcp(listener) => {
                let (mut stream, peer) = listener.accept()?;
                stream.write_all(text(listener.local_addr()?, peer).as_bytes())
            }
            Self::Udp(socket) => {
                let (_, peer) = socket.recv_from(&mut [0])?;
                socket.send_to(text(socket.local_addr()?, peer).as_bytes(), peer).map(drop)
            }
        }
    }
}
