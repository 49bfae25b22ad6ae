//! Restarting every API server in turn, as an upgrade does, while endpoints change.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use testbed::ApiServer;

use super::scenario::{ENDPOINTS, SERVERS, Scenario, in_parallel};
use crate::comparison::Target;
use crate::reading::Stopwatch;
use crate::unit::Unit;
use crate::workload::Workload;

const CHANGE_PAUSE: Duration = Duration::from_millis(250);
const CONNECTION_PAUSE: Duration = Duration::from_millis(5);

impl Scenario<'_> {
    pub(super) fn restart_all_under_churn(&mut self) {
        self.start_on_one_server("");
        let frontends =
            Vec::from_iter((0..self.workload.len()).map(|it| self.workload.expectation(it).frontend));
        let (changed, connections) = thread::scope(|scope| {
            let upgrade = scope.spawn(|| restart_in_turn(self.servers, &mut self.workload));
            let connections = in_parallel(&self.workers, |proxy_node| {
                let paced = frontends.iter().copied().cycle().inspect(|_| thread::sleep(CONNECTION_PAUSE));
                proxy_node.client.connect(paced.take_while(|_| !upgrade.is_finished()))
            });
            (upgrade.join().expect("the servers restart"), connections)
        });

        let expectations = Vec::from_iter(changed.iter().map(|service| self.workload.expectation(*service)));
        let stopwatch = Stopwatch::start(self.cut_off);
        let losses = in_parallel(&self.workers, |proxy_node| {
            proxy_node.client.time_until(stopwatch, &expectations);
            proxy_node.client.count_unmet(&expectations)
        });
        for ((contender, connections), (_, lost)) in connections.into_iter().zip(losses) {
            let failed = connections.iter().filter(|time| time.is_none()).count();
            for (measure, count, target) in [
                ("connections made", connections.len(), Target::NotJudged),
                ("connections failed", failed, Target::AtMost(0.0)),
                ("updates made", expectations.len(), Target::NotJudged),
                ("updates lost", lost, Target::AtMost(0.0)),
            ] {
                let measure = format!("All restarted in turn: {measure}");
                self.table.add(contender, &measure, Unit::Count, count);
                self.table.set_target(&measure, target);
            }
        }
    }
}

/// Returns the Services that were changed meanwhile. Each update goes to the next Service, so that a later
/// update cannot hide a lost one.
fn restart_in_turn(servers: &[ApiServer], workload: &mut Workload) -> BTreeSet<usize> {
    let (mut changed, mut turns) = (BTreeSet::new(), (0..workload.len()).cycle());
    for (number, server) in servers.iter().enumerate() {
        thread::scope(|scope| {
            let restart = scope.spawn(|| {
                server.stop();
                server.start();
            });
            while !restart.is_finished()
                && let Some(service) = turns.next()
            {
                workload.replace_all(service, ENDPOINTS).write(servers[(number + 1) % SERVERS].api());
                changed.insert(service);
                thread::sleep(CHANGE_PAUSE);
            }
        });
    }
    changed
}
