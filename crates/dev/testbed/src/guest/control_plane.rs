//! A control plane outside the guest, from both sides.
//!
//! The guest connects and sends the number of API servers, as one byte. The answer is one line of JSON, with a port
//! for each server and the cluster's files. Each further request is two bytes, an [`Order`] and a server's
//! number, and is answered by one once it is done.
//!
//! The control plane lasts until the guest closes that connection.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};

use super::LINK_NAMESPACE;
use super::forwarder::Forwarder;
use crate::seal::scratch_folder;
use crate::{ApiServer, Authority, Cluster, Host};

/// The guest's hold on a control plane.
#[derive(Debug)]
pub(crate) struct Outside {
    _connection: Arc<Mutex<TcpStream>>,
    _forwarders: Vec<Forwarder>,
}

/// What a guest can have done to an API server's process.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Order {
    Start,
    Stop,
    Kill,
}

/// The guest's handle on one API server's process.
#[derive(Debug)]
pub(crate) struct Remote {
    connection: Arc<Mutex<TcpStream>>,
    number: u8,
}

impl Remote {
    /// Returns once it is done.
    pub fn order(&self, order: Order) {
        let mut connection = self.connection.lock().expect("no earlier panic");
        let done =
            connection.write_all(&[order as u8, self.number]).and_then(|()| connection.read_exact(&mut [0]));
        done.expect("the API server outside the guest obeys");
    }
}

impl Outside {
    /// Has an API server answer on each of `hosts`. Also returns them, their authority, and the administrator's
    /// kubeconfig. Both LANs number their hosts alike, so certificates and advertised addresses fit.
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
        let authority = Authority::kept_in(folder);
        let connection = Arc::new(Mutex::new(connection));
        let server = |(host, number)| {
            ApiServer::elsewhere(
                host,
                admin,
                &authority,
                Remote { connection: Arc::clone(&connection), number },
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

/// Gives each connection to `listener` a control plane.
pub(super) fn serve(listener: &TcpListener) {
    for guest in listener.incoming().map_while(Result::ok) {
        thread::spawn(move || run_for(guest));
    }
}

fn run_for(mut guest: TcpStream) -> io::Result<()> {
    let mut count = [0];
    guest.read_exact(&mut count)?;
    let cluster = Cluster::start(count[0].into());
    let (mut ports, mut forwarders) = (Vec::new(), Vec::new());
    for address in cluster.servers().iter().map(ApiServer::address) {
        let (listener, gateway) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, cluster.gateway().clone());
        ports.push(listener.local_addr()?.port());
        forwarders.push(Forwarder::start(listener, move || gateway.run(|| TcpStream::connect(address))));
    }
    let files = json!({
        "ca.crt": cluster.authority().certificate(),
        "ca.key": fs::read_to_string(cluster.authority().folder().join("ca.key"))?,
        "admin.conf": fs::read_to_string(cluster.admin_kubeconfig())?,
    });
    guest.write_all(format!("{}\n", json!({"ports": ports, "files": files})).as_bytes())?;
    let mut request = [0; 2];
    while guest.read_exact(&mut request).is_ok() {
        let [order, number] = request.map(usize::from);
        let server = &cluster.servers()[number];
        match [Order::Start, Order::Stop, Order::Kill][order] {
            Order::Start => server.start(),
            Order::Stop => server.stop(),
            Order::Kill => server.kill(),
        }
        guest.write_all(&[0])?;
    }
    Ok(())
}
