//! The guest's side of a control plane that runs outside it. `server.rs` describes the protocol.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use super::forwarder::Forwarder;
use super::{LINK_NAMESPACE, RemoteProcess};
use crate::seal::scratch_folder;
use crate::{ApiServer, Authority, Host};

/// A control plane outside the guest. Dropping this stops it.
#[derive(Debug)]
pub(crate) struct RemoteControlPlane {
    _connection: Arc<Mutex<TcpStream>>,
    _forwarders: Vec<Forwarder>,
}

impl RemoteControlPlane {
    /// Starts a control plane, and forwards the API port of each of `hosts` to one of its servers. Also returns the
    /// servers, their CA, and the administrator's kubeconfig. The LANs inside and outside the guest assign the same
    /// addresses, so the certificates are valid in both.
    pub fn start(
        source: SocketAddr,
        hosts: Vec<Host>,
        admin: &Host,
    ) -> (Self, Vec<ApiServer>, Authority, PathBuf) {
        let mut connection = connect_outside(source).expect("reach the emulator");
        let count = u8::try_from(hosts.len()).expect("the LAN holds fewer hosts");
        let mut line = String::new();
        let asked =
            connection.write_all(&[count]).and_then(|()| BufReader::new(&connection).read_line(&mut line));
        asked.expect("ask the emulator for a control plane");
        let reply: Value = serde_json::from_str(&line).expect("the control plane outside the guest starts");

        let folder = scratch_folder("authority");
        for (name, content) in reply["files"].as_object().into_iter().flatten() {
            fs::write(folder.join(name), content.as_str().unwrap_or_default()).expect("write a file");
        }
        let kubeconfig = folder.join("admin.conf");
        let authority = Authority::from_folder(folder);
        let connection = Arc::new(Mutex::new(connection));
        let server = |(host, number)| {
            ApiServer::remote(
                host,
                admin,
                &authority,
                RemoteProcess { connection: Arc::clone(&connection), number },
            )
        };
        let servers: Vec<_> = hosts.into_iter().zip(0..count).map(server).collect();
        let ports: Vec<u16> = serde_json::from_value(reply["ports"].clone()).expect("a port for each server");
        let forward = |(server, port): (&ApiServer, u16)| {
            let everywhere = (Ipv4Addr::UNSPECIFIED, server.address().port());
            let listener =
                server.host().run(|| TcpListener::bind(everywhere)).expect("listen for an API server");
            Forwarder::start(listener, move || connect_outside((source.ip(), port).into()))
        };
        let _forwarders = servers.iter().zip(ports).map(forward).collect();
        (Self { _connection: connection, _forwarders }, servers, authority, kubeconfig)
    }
}

fn connect_outside(address: SocketAddr) -> io::Result<TcpStream> {
    let connect = move || {
        move_into_link_name_space(File::open(LINK_NAMESPACE)?.as_fd(), Some(LinkNameSpaceType::Network))?;
        TcpStream::connect(address)
    };
    thread::spawn(connect).join().expect("connecting does not panic")
}
