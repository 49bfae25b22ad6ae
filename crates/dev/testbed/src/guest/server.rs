//! Runs control planes outside the guest, at its request.
//!
//! The guest connects and sends the number of API servers, as one byte. The reply is one line of JSON, with a port
//! for each server and the cluster's files. Each further request is two bytes, an [`Action`] and a server's
//! number, and gets a one-byte reply when it is done.
//!
//! The control plane runs until the guest closes that connection.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::{fs, thread};

use serde_json::json;

use super::Action;
use super::forwarder::Forwarder;
use crate::{ApiServer, Cluster};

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
        let [action, number] = request.map(usize::from);
        let server = &cluster.servers()[number];
        match [Action::Start, Action::Stop, Action::Kill][action] {
            Action::Start => server.start(),
            Action::Stop => server.stop(),
            Action::Kill => server.kill(),
        }
        guest.write_all(&[0])?;
    }
    Ok(())
}
