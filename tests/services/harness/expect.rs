//! Assertions on the outcome of new flows. Each also checks that `nodegate explain` says the same.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use testbed::{Answer, Echo, Failure, Host, Target, eventually};

use super::explain::{Seen, Witness};
use super::{Fixture, TestNode};

/// With this many probes, one unexpected backend among three goes unnoticed less than once in 10,000 times.
const FEWEST_PROBES: usize = 24;
/// With this many probes, one backend in four is missed by chance less than once in 10^49 times.
const MOST_PROBES: usize = 400;

/// What a proxy does with a new flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// Sends it to an endpoint.
    Served,
    /// Answers with a reset or an ICMP error.
    Refused,
    /// Discards it.
    Dropped,
    /// Lets it pass to its original destination.
    Ignored,
}

/// Flows from one client to each of some targets.
#[must_use]
pub struct Flows<'s> {
    fixture: &'s Fixture<'s>,
    client: &'s Host,
    targets: Vec<Target>,
    retries: bool,
    witness: OnceCell<Witness<'s>>,
    /// Where explain cannot be right: the start of the message with which the comparison must fail.
    expected_mismatch: Option<&'static str>,
}

/// The answers that a check has seen, for further checks.
pub struct Answers<'s> {
    client: &'s Host,
    all: Vec<(Target, Answer)>,
}

impl Fixture<'_> {
    /// Waits for the proxies to sync, and begins a check.
    #[track_caller]
    pub fn flows<'s>(&'s self, client: &'s Host, targets: impl AsRef<[Target]>) -> Flows<'s> {
        assert!(!targets.as_ref().is_empty(), "a check without a target would always pass");
        self.wait_for_sync();
        Flows {
            fixture: self,
            client,
            targets: targets.as_ref().to_vec(),
            retries: false,
            witness: OnceCell::new(),
            expected_mismatch: None,
        }
    }

    /// Starts a server where a packet for `target` arrives if no proxy touches it. Without that server, a
    /// packet that the proxy ignored would look refused.
    pub fn serve_original_destination(&self, target: Target) -> Echo {
        let ip = target.address.ip();
        let owns = |test_node: &&TestNode| {
            ip.is_loopback()
                || test_node.node.ips().into_iter().chain(test_node.spare_ips).any(|own| own == ip)
        };
        let owner = [self.a, self.b]
            .into_iter()
            .find(owns)
            .map_or(self.cluster.gateway(), |test_node| &test_node.node);
        owner.serve_at([target])
    }
}

impl<'s> Flows<'s> {
    /// Repeats the check until it holds: for changes to objects that [`Fixture::wait_for_sync`] does not cover.
    pub fn eventually(self) -> Self {
        Self { retries: true, ..self }
    }

    /// The rules do not follow from the cluster's objects, so the comparison with explain must fail with a message
    /// that starts with `mismatch`.
    pub fn unlike_explain(self, mismatch: &'static str) -> Self {
        Self { expected_mismatch: Some(mismatch), ..self }
    }

    /// At each target, every one of `backends` answers and no other does.
    #[track_caller]
    pub fn reach(self, backends: &[&Host]) -> Answers<'s> {
        let expected: BTreeSet<_> = backends.iter().map(|backend| backend.name().to_owned()).collect();
        let mut all = Vec::new();
        for &target in &self.targets {
            let answers =
                self.check(target, &format!("reach {expected:?}"), || self.sample(target, &expected));
            self.compare_with_explain(target, Seen::All(&answers));
            all.extend(answers.into_iter().map(|answer| (target, answer)));
        }
        Answers { client: self.client, all }
    }

    /// A flow to each target has the outcome `expected`.
    #[track_caller]
    pub fn are(self, expected: Outcome) {
        for &target in &self.targets {
            let _server = self.fixture.serve_original_destination(target);
            self.check(target, &format!("be {expected:?}"), || match self.outcome(target, expected) {
                Ok(outcome) if outcome == expected => Ok(()),
                other => Err(format!("{other:?}")),
            });
            self.compare_with_explain(target, Seen::Outcome(expected));
        }
    }

    /// The backend that answers each of `count` flows to each target.
    #[track_caller]
    pub fn backends(self, count: usize) -> Vec<String> {
        assert!(count > 0, "a check without a flow would always pass");
        let mut names = Vec::new();
        for &target in &self.targets {
            let answers: Vec<_> =
                (0..count).map(|_| self.check(target, "be answered", || self.probe(target))).collect();
            let seen = BTreeSet::from_iter(answers.iter().map(|it| (&it.backend, it.port, it.source)));
            if self.fixture.is_first_observation(format!("{} {target} {seen:?}", self.client.name())) {
                self.compare_with_explain(target, Seen::Some(&answers));
            }
            names.extend(answers.into_iter().map(|answer| answer.backend));
        }
        names
    }

    #[track_caller]
    fn compare_with_explain(&self, target: Target, seen: Seen<'_>) {
        let outcome =
            self.witness.get_or_init(|| Witness::new(self.fixture)).compare(self.client, target, seen);
        match (outcome, self.expected_mismatch) {
            (Ok(()), None) => {}
            (Err(problem), Some(mismatch)) if problem.starts_with(mismatch) => {}
            (outcome, _) => {
                let problem = outcome.err().unwrap_or_else(|| "it should have been wrong".to_owned());
                panic!("explain, from {} to {target}: {problem}", self.client.name())
            }
        }
    }

    #[track_caller]
    fn check<T>(&self, target: Target, wanted: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
        let expectation = format!("flows from {} to {target} should {wanted}", self.client.name());
        if self.retries {
            return eventually(&expectation, attempt);
        }
        match attempt() {
            Ok(value) => value,
            Err(seen) => panic!("{expectation}, but: {seen}"),
        }
    }

    fn probe(&self, target: Target) -> Result<Answer, String> {
        self.client.probe(target).map_err(|failure| format!("{failure:?}"))
    }

    fn sample(&self, target: Target, expected: &BTreeSet<String>) -> Result<Vec<Answer>, String> {
        let (mut answers, mut missing) = (Vec::new(), expected.clone());
        while answers.len() < FEWEST_PROBES || !missing.is_empty() {
            let answer = self.probe(target)?;
            if !expected.contains(&answer.backend) {
                return Err(format!("{} answered", answer.backend));
            }
            if answers.len() == MOST_PROBES {
                return Err(format!("{missing:?} never answered"));
            }
            missing.remove(&answer.backend);
            answers.push(answer);
        }
        Ok(answers)
    }

    fn outcome(&self, target: Target, expected: Outcome) -> Result<Outcome, Failure> {
        let may_be_dropped = expected == Outcome::Dropped || self.retries;
        match if may_be_dropped { self.client.probe_once(target) } else { self.client.probe(target) } {
            // Only the server at the original destination listens on the port that the client asked for.
            Ok(answer) if answer.port == target.address.port() => Ok(Outcome::Ignored),
            Ok(_) => Ok(Outcome::Served),
            Err(Failure::Refused) => Ok(Outcome::Refused),
            Err(Failure::Dropped) => Ok(Outcome::Dropped),
            Err(other) => Err(other),
        }
    }
}

impl Answers<'_> {
    /// Keeps only the answers of `backend`.
    pub fn at(mut self, backend: &Host) -> Self {
        self.all.retain(|(_, answer)| answer.backend == backend.name());
        assert!(!self.all.is_empty(), "{} gave no answer to check", backend.name());
        self
    }

    /// The backends saw the client's own address.
    #[track_caller]
    pub fn unmasqueraded(self) {
        for (target, answer) in &self.all {
            let own = self.client.ip(target.family());
            assert_eq!(
                answer.source,
                own,
                "{} should reach {target} as itself: {answer:?}",
                self.client.name()
            );
        }
    }

    /// The backends saw the address that `test_node` has on its link towards them.
    #[track_caller]
    pub fn masqueraded_by(self, test_node: &TestNode) {
        for (target, answer) in &self.all {
            let is_local = [test_node.one.name(), test_node.two.name()].contains(&answer.backend.as_str());
            let node =
                if is_local { test_node.node.router_ips() } else { test_node.node.ips() }[target.family()];
            assert_eq!(
                answer.source,
                node,
                "{} should be masqueraded at {target}: {answer:?}",
                self.client.name()
            );
        }
    }

    /// The backends were reached on `port`.
    #[track_caller]
    pub fn on_port(self, port: u16) {
        for (target, answer) in &self.all {
            assert_eq!(answer.port, port, "the target port of {target}");
        }
    }
}
