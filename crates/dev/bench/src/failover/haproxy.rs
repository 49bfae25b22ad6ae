//! The usual cure for kube-proxy's one server: a balancer on each node.

use std::net::Ipv4Addr;

use testbed::{ApiServer, Daemon, Host};

const CONFIG: &str = include_str!("haproxy.cfg");
/// As in the configuration.
pub const URL: &str = "https://127.0.0.1:8443";
const STATISTICS_PORT: u16 = 8404;

pub struct Haproxy {
    node: Host,
    _daemon: Daemon,
}

impl Haproxy {
    /// Its first connection goes to the server numbered `first`.
    pub fn start(node: &Host, servers: &[ApiServer], first: usize) -> Self {
        let numbers = (0..servers.len()).map(|offset| (first + offset) % servers.len());
        let lines: String = numbers.map(|it| format!("  server {it} {}\n", servers[it].address())).collect();
        Self { node: node.clone(), _daemon: node.haproxy(&format!("{CONFIG}{lines}")) }
    }

    /// The server that holds all its open connections, if one does.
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
