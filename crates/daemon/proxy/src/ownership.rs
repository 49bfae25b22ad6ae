//! Lets only one nodegate proxy on a node write rules. Two would undo each other's changes.
//!
//! The owner listens on an abstract Unix socket. That belongs to the network namespace, like the rules, and the kernel
//! frees it however the owner ends. The owner tells each caller its health port, and then keeps the connection open.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Duration;

use proxy_config::Config;
use runtime::server::{self, Connections};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::events::Recorder;
use crate::web::Port;

const SOCKET: &str = "\0nodegate/proxy";
/// The most callers that the owner keeps waiting.
const MAX_WAITING: usize = 16;
/// How often, and at what interval, to call a holder of the socket that does not answer.
const ATTEMPTS: u32 = 20;
const RETRY: Duration = Duration::from_millis(50);

/// Returns once this process is the owner. Until then it writes nothing and lists nothing, so what it then writes is no
/// older than what the last owner wrote.
pub async fn acquire(config: &Config, events: &Recorder) {
    let (mut failures, mut has_waited) = (0, false);
    loop {
        let owner = match UnixListener::bind(SOCKET) {
            Ok(listener) => {
                if has_waited {
                    tracing::info!("The other nodegate proxy has stopped, so this one takes over");
                }
                // Other threads write rules until the process exits, which is after its tasks have ended.
                std::mem::forget(listener.as_fd().try_clone_to_owned());
                return drop(tokio::spawn(answer_callers(listener, config.health_address().port())));
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => call_owner().await,
            Err(error) => Err(error),
        };
        match owner {
            Ok(owner) => {
                if !std::mem::replace(&mut has_waited, true) {
                    let note = "Another nodegate proxy is running on this node, so this one waits until it stops. A node \
                                needs only one: delete one of their DaemonSets or units";
                    events.warn_of_node("RivalProxy", note);
                }
                wait_for_exit(owner, config).await;
                failures = 0;
            }
            // Anyone may bind an abstract socket, and must not be able to stop the proxy by that.
            Err(error) if failures == ATTEMPTS => {
                return tracing::warn!(
                    "A second nodegate proxy on this node would go unnoticed: cannot use the socket @{}: {error}; \
                     find its holder with `ss -xlp`",
                    &SOCKET[1..]
                );
            }
            Err(_) => failures += 1,
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn call_owner() -> io::Result<UnixStream> {
    let owner = UnixStream::connect(SOCKET).await?;
    let user = owner.peer_cred()?.uid();
    if user != 0 && user != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!("a process of user {user} holds it")));
    }
    Ok(owner)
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

/// Meanwhile this answers probes as live and not ready, unless that would take the owner's port.
async fn wait_for_exit(mut owner: UnixStream, config: &Config) {
    let Ok(owners_port) = owner.read_u16().await else { return };
    let listener = (owners_port != config.health_address().port()).then(|| Port::Health.listen(config).ok());
    let body = json!({ "ready": false, "waitingFor": ["another nodegate proxy to stop"] });
    let probes = async {
        let Some(listener) = listener.flatten() else { return std::future::pending().await };
        let answer = move |path: &str| server::health_response(path == "/livez", body.to_string());
        server::serve(listener, Connections::default(), answer).await
    };
    let mut sink = tokio::io::sink();
    tokio::select! {
        _ = tokio::io::copy(&mut owner, &mut sink) => {}
        () = probes => {}
    }
}
