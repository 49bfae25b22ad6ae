//! `on-node traffic`: the part of the proxy's counts that a command asks for.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use netfilter::conntrack_events::{Change, Queue};
use netfilter::nft::Connection;
use routing::Frontend;
use routing::traffic::{Outcome, Traffic};

use super::frontends::{self, Frontends};
use super::output;
use crate::wire::{NodeTraffic, Spread};

/// How often the proxy reads its counters.
const PERIOD: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);
/// The most events that are counted in one period.
const MAX_EVENTS: usize = 20_000;
/// The most frontends in a line, and the most endpoints.
const MAX_ENTRIES: usize = 2000;

/// The arguments of `on-node traffic`.
#[derive(clap::Args)]
pub struct TrafficArguments {
    /// Where the proxy serves its metrics
    address: SocketAddr,
    /// Only the Services of this namespace
    #[arg(long)]
    namespace: Option<String>,
    /// Only this Service, as NAMESPACE/NAME, and also its idle frontends; repeatable
    #[arg(long = "service")]
    services: Vec<String>,
    /// Also count the connections to each endpoint through these frontends of the first Service
    #[arg(value_parser = frontends::parse, requires = "services")]
    frontends: Vec<Frontend>,
    /// Print a line every 5 s, while lines arrive on standard input
    #[arg(long)]
    follow: bool,
}

/// Prints the counts. `fetch` returns the body of the proxy's `/traffic`.
pub fn traffic(
    arguments: &TrafficArguments,
    fetch: impl Fn(SocketAddr) -> std::io::Result<String>,
) -> Result<()> {
    if arguments.follow {
        output::exit_without_heartbeats()?;
    }
    let watched = arguments.services.first().filter(|_| !arguments.frontends.is_empty());
    let mut connection = watched.map(|_| Connection::open()).transpose()?;
    let mut due = Instant::now() + if watched.is_some() { PERIOD } else { Duration::ZERO };
    let mut previous = None;
    loop {
        let latest = watched.zip(connection.as_mut()).and_then(|(service, connection)| {
            spread(&Frontends::read(connection, service, &arguments.frontends).ok()?, due).ok()
        });
        // Like the proxy's recent counts, it covers two periods.
        let earlier = std::mem::replace(&mut previous, latest.clone()).unwrap_or_default();
        let spread = latest.map(|it| Spread {
            seconds: it.seconds + earlier.seconds,
            endpoints: [it.endpoints, earlier.endpoints].concat(),
        });
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        let address = arguments.address;
        let body =
            fetch(address).map_err(|error| anyhow!("the proxy does not answer at {address}: {error}"))?;
        // Any other body is the proxy's reason.
        let traffic = serde_json::from_str(&body).map_err(|_| anyhow!("{:.200}", body.trim()))?;
        output::print(&NodeTraffic { spread, ..narrow(traffic, arguments) })?;
        if !arguments.follow {
            return Ok(());
        }
        due = Instant::now().max(due + PERIOD);
    }
}

fn narrow(
    mut traffic: Traffic,
    TrafficArguments { namespace, services, .. }: &TrafficArguments,
) -> NodeTraffic {
    let is_asked = |service: &String| {
        namespace.as_deref().is_none_or(|asked| service.split('/').next() == Some(asked))
            && (services.is_empty() || services.contains(service))
    };
    traffic.frontends.retain(|it| is_asked(&it.service) && !(services.is_empty() && it.recent.is_empty()));
    traffic.frontends.sort_by_key(|it| Reverse((it.recent.has_failures(), it.recent[Outcome::Forwarded])));
    let omitted = traffic.frontends.len().saturating_sub(MAX_ENTRIES);
    traffic.frontends.truncate(MAX_ENTRIES);
    traffic.endpoints.retain(|it| is_asked(&it.service));
    traffic.endpoints.truncate(MAX_ENTRIES);
    NodeTraffic { traffic, omitted, spread: None }
}

/// Counts the new connections to each endpoint until `deadline`, or for a shorter time if they are very many.
fn spread(frontends: &Frontends, deadline: Instant) -> Result<Spread> {
    let mut events = frontends::subscribe(&[Change::Created], &frontends.own)?;
    let (start, mut counts, mut seen) = (Instant::now(), HashMap::<_, u64>::new(), 0);
    while Instant::now() < deadline && seen < MAX_EVENTS {
        std::thread::sleep(POLL);
        let queue = events.take(MAX_EVENTS, |_, flow| {
            seen += 1;
            if frontends.has_flow(&flow) {
                *counts.entry(flow.server).or_default() += 1;
            }
        })?;
        anyhow::ensure!(queue != Queue::Overflowed, "events were lost");
    }
    Ok(Spread { seconds: start.elapsed().max(POLL).as_secs_f64(), endpoints: counts.into_iter().collect() })
}

#[cfg(test)]
mod tests {
    use routing::traffic::{Counts, FrontendTraffic};

    use super::*;

    #[test]
    fn past_the_limit_a_quiet_failure_stays_and_the_quietest_success_goes() {
        let entry = |service: String, outcome, count| {
            let counts = Counts::of(outcome, count);
            FrontendTraffic { service, frontend: String::new(), total: counts, recent: counts }
        };
        let busy = (1..=MAX_ENTRIES as u64).map(|it| entry(format!("shop/{it}"), Outcome::Forwarded, it));
        let others = [
            entry("shop/bad".into(), Outcome::NoEndpoints, 1),
            entry("shopping/a".into(), Outcome::Forwarded, 9),
        ];
        let traffic = Traffic {
            version: 1,
            seconds: 10.0,
            frontends: busy.chain(others).collect(),
            endpoints: Vec::new(),
        };
        let (address, namespace) = (([127, 0, 0, 1], 1).into(), Some("shop".to_owned()));
        let arguments = TrafficArguments {
            address,
            namespace,
            services: Vec::new(),
            frontends: Vec::new(),
            follow: false,
        };
        let NodeTraffic { traffic: Traffic { frontends, .. }, omitted, .. } = narrow(traffic, &arguments);
        assert_eq!(
            (&*frontends[0].service, &*frontends[MAX_ENTRIES - 1].service, omitted),
            ("shop/bad", "shop/2", 1)
        );
    }
}
