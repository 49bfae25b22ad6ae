//! Pods come and go on reused addresses while rules are flushed, and the agent, the API server and STS fail.
//!
//! `NODEGATE_SEED` and `NODEGATE_ROUNDS` choose other faults, and more of them.

use std::collections::{BTreeSet, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use testbed::iam::{self, BASE_ARN, running_at};
use testbed::{Family, Object, Pod, eventually};

use crate::api_proxy::{ApiProxy, Mode};
use crate::clients::poll;
use crate::fixture::{Fixture, WAIT, annotations, started};

tests! {
    no_pod_gets_anothers_role_or_loses_its_own,
}

const ROUNDS: u64 = 80;
const ADDRESSES: usize = 6;
/// Times in a status are whole seconds. A pod must live this long for the agent to tell its sandbox from the next one
/// by time alone, which is needed when the agent was down for both.
const SHORTEST_LIFE: Duration = Duration::from_millis(2100);

/// A change that the kubelet has yet to report.
enum Report {
    Running(String, serde_json::Value),
    Gone(String),
}

struct Run<'a> {
    fixture: &'a mut Fixture,
    api_proxy: ApiProxy,
    random: fastrand::Rng,
    pods: &'a [Mutex<(Pod, Instant)>],
    reports: Vec<Report>,
    is_agent_up: bool,
    is_api_up: bool,
    is_sts_up: bool,
    /// The pods whose status has been posted.
    reported: HashSet<String>,
    /// The pods that are in the agent's state file.
    known: HashSet<String>,
    /// The pods whose credentials the running agent has cached.
    cached: HashSet<String>,
}

fn no_pod_gets_anothers_role_or_loses_its_own(fixture: &mut Fixture) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect("a number"));
    let (seed, rounds, aws) = (setting("NODEGATE_SEED", 1), setting("NODEGATE_ROUNDS", ROUNDS), fixture.aws);
    let add = |number| match number % 2 {
        0 => fixture.node.add_pod(&format!("first-{number}")),
        _ => fixture.node.add_bridged_pod(&format!("first-{number}")),
    };
    let pods: Vec<_> = (0..ADDRESSES).map(|number| Mutex::new((add(number), Instant::now()))).collect();
    let mut run = Run::start(fixture, &pods, seed);
    let (is_over, keys) = (AtomicBool::new(false), Mutex::new(BTreeSet::new()));
    thread::scope(|scope| {
        for slot in &pods {
            scope.spawn(|| {
                for family in
                    Family::BOTH.into_iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed))
                {
                    let pod = current(slot);
                    keys.lock()
                        .expect("no earlier panic")
                        .extend(poll(&pod, family).map(|it| (pod.name().to_owned(), it.1)));
                    thread::sleep(Duration::from_millis(10));
                }
            });
        }
        let faults = scope.spawn(|| (0..rounds).for_each(|round| run.round(round)));
        let outcome = faults.join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|_| panic!("with NODEGATE_SEED={seed}"));
    });
    let keys = keys.into_inner().expect("no earlier panic");
    for (name, key) in &keys {
        assert_eq!(aws.owner(key), format!("{BASE_ARN}{name}"), "with NODEGATE_SEED={seed}");
    }
    let served = BTreeSet::from_iter(keys.iter().map(|(name, _)| name));
    assert!(served.iter().any(|name| !name.starts_with("first")), "no successor was served: {served:?}");
    pods.iter().for_each(|slot| assert_eq!(aws.metadata_requests(&current(slot)), [""; 0]));
    eprintln!("{rounds} rounds: {} pods got {} sets of keys, all their own", served.len(), keys.len());
}

fn current(slot: &Mutex<(Pod, Instant)>) -> Pod {
    slot.lock().expect("no earlier panic").0.clone()
}

impl<'a> Run<'a> {
    fn start(fixture: &'a mut Fixture, pods: &'a [Mutex<(Pod, Instant)>], seed: u64) -> Self {
        let api_proxy = ApiProxy::new(fixture);
        let other = format!("{}-other", fixture.node.name());
        iam::add_namespace(fixture.api, &other);
        let allow_all = annotations(json!({"iam.amazonaws.com/allowed-roles": r#"["*"]"#}));
        for name in [fixture.node.name(), &other] {
            fixture
                .api
                .request("PATCH", &format!("/api/v1/namespaces/{name}"), Some(&allow_all))
                .expect("it answers");
        }
        fixture.agent.unset("namespace-restrictions").set(WAIT, "200ms").start();
        let [reported, known, cached] = Default::default();
        let (random, reports) = (fastrand::Rng::with_seed(seed), Vec::new());
        let (is_agent_up, is_api_up, is_sts_up) = (true, true, true);
        let mut run = Self {
            fixture,
            api_proxy,
            random,
            pods,
            reports,
            is_agent_up,
            is_api_up,
            is_sts_up,
            reported,
            known,
            cached,
        };
        for slot in pods {
            let mut slot = slot.lock().expect("no earlier panic");
            run.schedule(&slot.0);
            slot.1 = Instant::now();
        }
        run
    }

    /// Pods alternate between two namespaces.
    fn namespace(&self, name: &str) -> String {
        let is_odd = name.bytes().last().is_some_and(|digit| digit % 2 == 1);
        format!("{}{}", self.fixture.node.name(), if is_odd { "-other" } else { "" })
    }

    fn schedule(&mut self, pod: &Pod) {
        let name = pod.name();
        self.reports.push(Report::Running(name.to_owned(), running_at(pod).with(started(0))));
        self.fixture.api.create(self.fixture.object(name, Some(name)).in_namespace(&self.namespace(name)));
    }

    fn round(&mut self, round: u64) {
        match self.random.u8(..12) {
            0..3 => self.replace_a_pod(round),
            3..7 => (0..2).for_each(|_| self.report_one()),
            7 => drop(self.fixture.nft("flush ruleset")),
            8 if self.is_agent_up => {
                self.fixture.agent.daemon().kill();
                self.is_agent_up = false;
                self.cached.clear();
            }
            9 if self.is_api_up => {
                self.api_proxy.set(Mode::Closed);
                self.is_api_up = false;
            }
            10 if self.is_sts_up => {
                self.fixture.aws.set_sts(&self.fixture.node, "down");
                self.is_sts_up = false;
            }
            _ => {}
        }
        self.check_that_no_role_is_lost();
        self.recover_some();
    }

    fn replace_a_pod(&mut self, round: u64) {
        let slot = &self.pods[self.random.usize(..ADDRESSES)];
        let (old, since) = slot.lock().expect("no earlier panic").clone();
        thread::sleep(SHORTEST_LIFE.saturating_sub(since.elapsed()));
        let new = self.fixture.node.replace_pod(&old, &format!("pod-{round}"));
        self.schedule(&new);
        *slot.lock().expect("no earlier panic") = (new, Instant::now());
        self.reports.push(Report::Gone(old.name().to_owned()));
    }

    /// The kubelet's reports come late, and in any order.
    fn report_one(&mut self) {
        if self.reports.is_empty() {
            return;
        }
        let (method, name, below, body) =
            match self.reports.swap_remove(self.random.usize(..self.reports.len())) {
                Report::Running(name, status) => ("PATCH", name, "/status", status),
                Report::Gone(name) => ("DELETE", name, "", json!({"gracePeriodSeconds": 0})),
            };
        let path = format!("/api/v1/namespaces/{}/pods/{name}{below}", self.namespace(&name));
        let answer = self.fixture.api.request(method, &path, Some(&body)).expect("the API server answers");
        assert!([200, 404].contains(&answer.status), "{answer:?}");
        self.reported.insert(name);
    }

    fn recover_some(&mut self) {
        if !self.is_agent_up && self.random.bool() {
            self.fixture.agent.launch();
            self.is_agent_up = true;
        }
        if !self.is_api_up && self.random.u8(..4) == 0 {
            self.api_proxy.set(if self.random.bool() { Mode::Open } else { Mode::Expired });
            self.is_api_up = true;
        }
        if !self.is_sts_up && self.random.u8(..4) == 0 {
            self.fixture.aws.set_sts(&self.fixture.node, "up");
            self.is_sts_up = true;
        }
    }

    /// With the current faults still in place, waits until each pod that the agent can serve has been served.
    fn check_that_no_role_is_lost(&mut self) {
        for pod in self.pods.iter().map(current).filter(|_| self.is_agent_up) {
            let name = pod.name().to_owned();
            let is_known = self.known.contains(&name) || self.is_api_up && self.reported.contains(&name);
            if is_known && (self.is_sts_up || self.cached.contains(&name)) {
                let (role, _) =
                    eventually(&format!("{name} is served"), || poll(&pod, Family::V4).ok_or("no"));
                assert_eq!(role, name);
                self.fixture.wait_until_saved(&format!(r#""name":"{name}""#));
                self.known.insert(name.clone());
                self.cached.insert(name);
            }
        }
    }
}
