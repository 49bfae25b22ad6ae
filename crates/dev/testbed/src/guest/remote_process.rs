//! Starting and stopping, from inside the guest, an API server that runs outside it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

/// What a guest can do to an API server's process.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Start,
    Stop,
    Kill,
}

/// The guest's handle on one API server's process.
#[derive(Debug)]
pub(crate) struct RemoteProcess {
    pub(super) connection: Arc<Mutex<TcpStream>>,
    /// The server's index in its cluster.
    pub(super) number: u8,
}

impl RemoteProcess {
    /// Returns once the action is complete.
    pub fn perform(&self, action: Action) {
        let mut connection = self.connection.lock().expect("no earlier panic");
        let done =
            connection.write_all(&[action as u8, self.number]).and_then(|()| connection.read_exact(&mut [0]));
        done.expect("control the API server outside the guest");
    }
}
