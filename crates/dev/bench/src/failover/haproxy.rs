//! haproxy on the node, which is the usual way to give kube-proxy more than one API server.

use std::net::Ipv4Addr;

use testbed::{ApiServer, Daemon, Host};

const CONFIG: &str = include_str!("haproxy.cfg");
/// This address and the statistics port must match `haproxy.cfg`.
pub const URL: &str = "https://127.0.0.1:8443";
const STATISTICS_PORT: u16 = 8404;

pub struct Haproxy {
    node: Host,
    _daemon: Daemon,
}

impl Haproxy {
    /// Starts haproxy so that its first connection goes to the server numbered `first`.
    pub fn start(node: &Host, servers: &[ApiServer], first: usize) -> Self {
        let numbers = (0..servers.len()).map(|offset| (first + offset) % servers.len());
        let lines: String = numbers.map(|it| format!("  server {it} {}\n", servers[it].address())).collect();
        Self { node: node.clone(), _daemon: node.haproxy(&format!("{CONFIG}{lines}")) }
    }

    /// The number of the server that holds all of haproxy's open connections, if there is just one.
    pub fn server_in_use(&self) -> Option<usize> {
        let statistics = self.statistics().ok()?;
        let mut busy = statistics.lines().filter_map(|line| match Vec::from_iter(line.split(','))[..] {
            ["api", server, _, _, sessions, ..] if sessions != "0" => server.parse().ok(),
            _ => None,
        });
        busy.next().filter(|_| busy.next().is_none())
    }

    fn statistics(&self) -> Result<String, testbed::Failure> {
        Ok(self.node.http_get((Ipv4Addr::LOCALHOST, STATISTICS_PORT), "/;csv")?.body)
    }
}
