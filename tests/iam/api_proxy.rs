//! A proxy between the agent and the real API server that records requests, and can shorten or cut watches.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use testbed::{Daemon, eventually};

use crate::fixture::Fixture;

const KUBECTL_PORT: u16 = 8001;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Requests pass unchanged.
    Open,
    /// The server is asked to end each new watch after two seconds, as it otherwise does after minutes.
    Renewing,
    /// Watches are closed, and every request is refused.
    Closed,
    /// The next watch of pods gets 410 Gone, and then the mode becomes `Open`.
    Expired,
}

pub struct ApiProxy {
    mode: Arc<Mutex<Mode>>,
    requests: Arc<Mutex<Vec<String>>>,
    _kubectl: Daemon,
}

impl ApiProxy {
    /// Points the fixture's agent at a new proxy. `kubectl proxy` behind it adds TLS and credentials.
    pub fn new(fixture: &mut Fixture) -> Self {
        let mut command = Command::new("kubectl");
        command.arg("proxy").arg("--kubeconfig").arg(fixture.cluster.admin_kubeconfig());
        let kubectl = fixture.node.start("kubectl", command.env("HOME", "/run"));
        eventually("kubectl listens", || {
            fixture.node.http_get((Ipv4Addr::LOCALHOST, KUBECTL_PORT), "/readyz")
        });
        let (mode, requests) = (Arc::new(Mutex::new(Mode::Open)), Arc::default());
        let address = fixture.node.run(|| {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("listen");
            let (address, mode) = (listener.local_addr().expect("it is bound"), Arc::clone(&mode));
            let requests = Arc::clone(&requests);
            thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    let (mode, requests) = (Arc::clone(&mode), Arc::clone(&requests));
                    thread::spawn(move || forward(client, &mode, &requests));
                }
            });
            address
        });
        fixture.agent.set("api-server", format!("http://{address}")).set("api-token", "unused");
        Self { mode, requests, _kubectl: kubectl }
    }

    /// How many watches of pods there have been, or with `false` how many lists.
    pub fn count_for_pods(&self, are_watches: bool) -> usize {
        let is_counted =
            |line: &&String| line.contains("/pods?") && line.contains("watch=true") == are_watches;
        self.requests.lock().expect("no earlier panic").iter().filter(is_counted).count()
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.lock().expect("no earlier panic") = mode;
    }
}

/// Handles one connection. Over HTTP/1.1 the agent makes only one request on each.
fn forward(mut client: TcpStream, shared: &Mutex<Mode>, requests: &Mutex<Vec<String>>) -> io::Result<()> {
    let mode = || shared.lock().expect("no earlier panic");
    let (mut request, mut line) = (BufReader::new(client.try_clone()?), String::new());
    request.read_line(&mut line)?;
    let is_watch = line.contains("watch=true");
    requests.lock().expect("no earlier panic").push(line.clone());
    if *mode() == Mode::Renewing {
        line = line.replace("timeoutSeconds=", "timeoutSeconds=2&asked=");
    }
    if *mode() == Mode::Closed {
        return client.write_all(b"HTTP/1.1 503 Closed\r\nContent-Length: 0\r\n\r\n");
    }
    if is_watch && line.contains("/pods?") && *mode() == Mode::Expired {
        *mode() = Mode::Open;
        return client.write_all(&expired_watch());
    }
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, KUBECTL_PORT))?;
    server.write_all(line.as_bytes())?;
    server.set_read_timeout(Some(Duration::from_millis(20)))?;
    let mut upload = server.try_clone()?;
    thread::spawn(move || io::copy(&mut request, &mut upload).and(upload.shutdown(Shutdown::Both)));
    let mut buffer = [0; 16 << 10];
    loop {
        let len = match server.read(&mut buffer) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            Ok(0) | Err(_) => break,
            Ok(len) => len,
        };
        if *mode() == Mode::Closed {
            break;
        }
        client.write_all(&buffer[..len])?;
    }
    client.shutdown(Shutdown::Both)
}

/// A watch that opens, and then ends with the status 410. It is faked, because a new cluster has compacted nothing.
fn expired_watch() -> Vec<u8> {
    let field = |number: u8, value: &[u8]| [&[number << 3 | 2, value.len() as u8], value].concat();
    let status = [b"k8s\0".to_vec(), field(2, &[6 << 3, 0x9a, 0x03])].concat();
    let event = [field(1, b"ERROR"), field(2, &field(1, &status))].concat();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", 4 + event.len());
    [head.as_bytes(), &(event.len() as u32).to_be_bytes(), &event].concat()
}
