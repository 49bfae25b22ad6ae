//! Lets only one daemon of a kind on a node write rules. Two would undo each other's changes.
//!
//! The owner listens on an abstract Unix socket. That belongs to the network namespace, like the rules, and the kernel
//! frees it however the owner ends. The owner tells each caller its health port, and then keeps the connection open.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::server::Connections;

/// The most callers that the owner keeps waiting.
const MAX_WAITING: usize = 16;
/// How often, and at what interval, to call a holder of the socket that does not answer.
const ATTEMPTS: u32 = 20;
const RETRY: Duration = Duration::from_millis(50);

/// Another process that owns the rules.
pub struct Owner(UnixStream);

impl Owner {
    /// The port on which it answers probes. `None` if it has stopped.
    pub async fn health_port(&mut self) -> Option<u16> {
        self.0.read_u16().await.ok()
    }

    /// Waits until it has stopped.
    pub async fn stopped(mut self) {
        drop(tokio::io::copy(&mut self.0, &mut tokio::io::sink()).await);
        // It may only have hung up, having too many callers.
        tokio::time::sleep(RETRY).await;
    }
}

/// Makes this process the owner of the socket `@nodegate/DAEMON` until it exits, or returns the process that is.
pub async fn try_acquire(daemon: &str, health_port: u16) -> Result<(), Owner> {
    let (socket, mut failures) = (format!("\0nodegate/{daemon}"), 0);
    loop {
        let owner = match UnixListener::bind(&socket) {
            Ok(listener) => {
                // Other threads write rules until the process exits, which is after its tasks have ended.
                std::mem::forget(listener.as_fd().try_clone_to_owned());
                tokio::spawn(answer_callers(listener, health_port));
                return Ok(());
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => call_owner(&socket).await,
            Err(error) => Err(error),
        };
        match owner {
            Ok(owner) => return Err(owner),
            // Anyone may bind an abstract socket, and must not be able to stop the daemon by that.
            Err(error) if failures == ATTEMPTS => {
                tracing::warn!(
                    "A second nodegate {daemon} on this node would go unnoticed: cannot use the socket \
                     @nodegate/{daemon}: {error}; find its holder with `ss -xlp`"
                );
                return Ok(());
            }
            Err(_) => failures += 1,
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn call_owner(socket: &str) -> io::Result<Owner> {
    let owner = UnixStream::connect(socket).await?;
    let user = owner.peer_cred()?.uid();
    if user != 0 && user != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("a process of user {user} holds it")));
    }
    Ok(Owner(owner))
}

async fn answer_callers(listener: UnixListener, health_port: u16) {
    let waiting = Connections::default();
    loop {
        let Ok((mut caller, _)) = listener.accept().await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let task =
            tokio::spawn(async move { caller.write_u16(health_port).await.and(caller.read_u8().await) });
        waiting.admit(task.abort_handle(), MAX_WAITING);
    }
}
