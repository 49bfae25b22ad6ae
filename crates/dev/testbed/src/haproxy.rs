//! A real haproxy: as a load balancer, a TLS-terminating proxy, or a server with the wrong certificate.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use crate::seal::scratch_folder;
use crate::{Daemon, Host, scratch_file};

impl Host {
    /// Starts haproxy with these `listen` sections, and waits until it serves. Its log holds their traffic.
    #[track_caller]
    pub fn haproxy(&self, sections: &str) -> Daemon {
        let socket = scratch_folder("haproxy").join("socket");
        let config = scratch_file(&format!(
            "global
               log stdout format raw daemon
               maxconn 200
               nbthread 1
               stats socket {}
             defaults
               log global
               timeout connect 5s
               timeout client 1h
               timeout server 1h
             {sections}\n",
            socket.display()
        ));
        let mut daemon = self.start("haproxy", Command::new("haproxy").arg("-db").arg("-f").arg(config));
        daemon.wait_until("serving", || ping(&socket).map_err(|error| error.to_string()));
        daemon
    }
}

/// haproxy answers on its stats socket only once every port is bound.
fn ping(socket: &Path) -> io::Result<()> {
    let mut stream = UnixStream::connect(socket)?;
    stream.write_all(b"show info\n")?;
    stream.read_exact(&mut [0])
}
