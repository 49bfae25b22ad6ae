//! Forwarding TCP connections from one network namespace to another.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

/// A listening port whose connections are forwarded. Dropping it closes the port.
/// Open connections last until either end closes them.
#[derive(Debug)]
pub(super) struct Forwarder(TcpListener);

impl Forwarder {
    /// Forwards each connection that `listener` accepts over a new one from `connect`.
    pub fn start(
        listener: TcpListener,
        connect: impl Fn() -> io::Result<TcpStream> + Send + 'static,
    ) -> Self {
        let forwarder = Self(listener.try_clone().expect("duplicate a listener"));
        thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok) {
                // If `connect` fails, the client sees its connection close, as if the server had failed.
                let _ = connect().and_then(|far| copy(&near, &far).and(copy(&far, &near)));
            }
        });
        forwarder
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Read);
    }
}

fn copy(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
    to.set_nodelay(true)?;
    thread::spawn(move || {
        let ended = if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both };
        let _ = to.shutdown(ended);
    });
    Ok(())
}
