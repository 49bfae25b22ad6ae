//! A server that answers each TCP connection and UDP datagram with its name and port.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::thread;

/// A Service's endpoints are changed by moving them from one of these ports to the other.
pub const PORTS: [u16; 2] = [8080, 8081];

/// What the server of this name answers on `port`.
pub fn answer(name: &str, port: u16) -> String {
    format!("{name} {port}")
}

/// Serves for ever. Without a name it opens no port, and only keeps its pod running.
pub fn serve(name: Option<&str>) -> io::Result<Infallible> {
    for (name, port) in name.into_iter().flat_map(|name| PORTS.map(|port| (name, port))) {
        // An IPv6 socket takes both families, unless the kernel has no IPv6.
        let any =
            [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()].map(|ip| (ip, port).into());
        let (tcp, udp) = (TcpListener::bind(&any[..])?, UdpSocket::bind(&any[..])?);
        let [over_tcp, over_udp] = [(); 2].map(|()| answer(name, port));
        thread::spawn(move || {
            tcp.incoming().flatten().for_each(|mut it| drop(it.write_all(over_tcp.as_bytes())))
        });
        thread::spawn(move || {
            loop {
                let _ =
                    udp.recv_from(&mut [0]).and_then(|(_, client)| udp.send_to(over_udp.as_bytes(), client));
            }
        });
    }
    loop {
        thread::park();
    }
}
