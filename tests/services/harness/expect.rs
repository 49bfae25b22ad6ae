//! Assertions on what becomes of new flows. Each also checks that `nodegate explain` says the same.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use testbed::{Answer, Echo, Failure, Host, Target, eventually};

use super::explain::{Seen, Witness};
use super::{Scene, Site};

/// Enough for one backend too many among three to show itself all but once in 10,000 times.
const FEWEST_PROBES: usize = 24;
/// So many that one backend in four is missed by chance less than once in 10^49 times.
const MOST_PROBES: usize = 400;

/// What a proxy does with a new flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Sends it to an endpoint.
    Served,
    Refused,
    Dropped,
    /// Lets it go on to where it was addressed.
    Ignored,
}

/// Flows from one client to each of some targets.
#[must_use]
pub struct Flows<'s> {
    scene: &'s Scene<'s>,
    client: &'s Host,
    targets: Vec<Target>,
    patient: bool,
    witness: OnceCell<Witness<'s>>,
    /// How explain must be found wrong, where it cannot be right.
    explain_errs: Option<&'static str>,
}

/// The answers that a check has seen, for further checks.
pub struct Answers<'s> {
    client: &'s Host,
    all: Vec<(Target, Answer)>,
}

impl Scene<'_> {
    /// Settles the scene, and begins a check.
    #[track_caller]
    pub fn flows<'s>(&'s self, client: &'s Host, targets: impl AsRef<[Target]>) -> Flows<'s> {
        assert!(!targets.as_ref().is_empty(), "a check without a target would always pass");
        self.settle();
        Flows {
            scene: self,
            client,
            targets: targets.as_ref().to_vec(),
            patient: false,
            witness: OnceCell::new(),
            explain_errs: None,
        }
    }

    /// Starts a server where a packet for `target` arrives if no proxy touches it. Without one, being left
    /// alone would look like being refused.
    pub fn decoy(&self, target: Target) -> Echo {
        let ip = target.address.ip();
        let owns = |site: &&Site| {
            ip.is_loopback() || site.node.ips().into_iter().chain(site.spare_ips).any(|own| own == ip)
        };
        let owner = [self.a, self.b].into_iter().find(owns).map_or(self.cluster.gateway(), |site| &site.node);
        owner.serve_at([target])
    }
}

impl<'s> Flows<'s> {
    /// Repeats the check until it holds: for changes to objects that [`Scene::settle`] does not cover.
    pub fn soon(self) -> Self {
        Self { patient: true, ..self }
    }

    /// The rules do not follow from the cluster's objects, so explain must be caught out with this `complaint`.
    pub fn unlike_explain(self, complaint: &'static str) -> Self {
        Self { explain_errs: Some(complaint), ..self }
    }

    /// At each target, every one of `backends` answers and nobody else does.
    #[track_caller]
    pub fn reach(self, backends: &[&Host]) -> Answers<'s> {
        let expected: BTreeSet<_> = backends.iter().map(|backend| backend.name().to_owned()).collect();
        let mut all = Vec::new();
        for &target in &self.targets {
            let answers =
                self.check(target, &format!("reach {expected:?}"), || self.sample(target, &expected));
            self.hold_explain_to(target, Seen::All(&answers));
            all.extend(answers.into_iter().map(|answer| (target, answer)));
        }
        Answers { client: self.client, all }
    }

    /// Each target meets with `expected`.
    #[track_caller]
    pub fn are(self, expected: Verdict) {
        for &target in &self.targets {
            let _decoy = self.scene.decoy(target);
            self.check(target, &format!("be {expected:?}"), || match self.verdict(target, expected) {
                Ok(verdict) if verdict == expected => Ok(()),
                other => Err(format!("{other:?}")),
            });
            self.hold_explain_to(target, Seen::Verdict(expected));
        }
    }

    /// Who answers each of `count` flows to each target.
    #[track_caller]
    pub fn answerers(self, count: usize) -> Vec<String> {
        let mut names = Vec::new();
        for &target in &self.targets {
            let answers: Vec<_> =
                (0..count).map(|_| self.check(target, "be answered", || self.probe(target))).collect();
            let seen = BTreeSet::from_iter(answers.iter().map(|it| (&it.backend, it.port, it.source)));
            if self.scene.is_news(format!("{} {target} {seen:?}", self.client.name())) {
                self.hold_explain_to(target, Seen::Some(&answers));
            }
            names.extend(answers.into_iter().map(|answer| answer.backend));
        }
        names
    }

    #[track_caller]
    fn hold_explain_to(&self, target: Target, seen: Seen<'_>) {
        let outcome =
            self.witness.get_or_init(|| Witness::new(self.scene)).compare(self.client, target, seen);
        match (outcome, self.explain_errs) {
            (Ok(()), None) => {}
            (Err(problem), Some(complaint)) if problem.starts_with(complaint) => {}
            (outcome, _) => {
                let problem = outcome.err().unwrap_or_else(|| "it should have been wrong".to_owned());
                panic!("explain, from {} to {target}: {problem}", self.client.name())
            }
        }
    }

    #[track_caller]
    fn check<T>(&self, target: Target, wanted: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
        let expectation = format!("flows from {} to {target} should {wanted}", self.client.name());
        if self.patient {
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

    fn verdict(&self, target: Target, expected: Verdict) -> Result<Verdict, Failure> {
        let may_be_dropped = expected == Verdict::Dropped || self.patient;
        match if may_be_dropped { self.client.probe_once(target) } else { self.client.probe(target) } {
            // Only the decoy listens on the very port that was asked for.
            Ok(answer) if answer.port == target.address.port() => Ok(Verdict::Ignored),
            Ok(_) => Ok(Verdict::Served),
            Err(Failure::Refused) => Ok(Verdict::Refused),
            Err(Failure::Dropped) => Ok(Verdict::Dropped),
            Err(other) => Err(other),
        }
    }
}

impl Answers<'_> {
    /// Keeps only the answers of `backend`.
    pub fn at(mut self, backend: &Host) -> Self {
        self.all.retain(|(_, answer)| answer.backend == backend.name());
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

    /// The backends saw the address that the node of `site` has on its link towards them.
    #[track_caller]
    pub fn masqueraded_by(self, site: &Site) {
        for (target, answer) in &self.all {
            let is_local = [site.one.name(), site.two.name()].contains(&answer.backend.as_str());
            let node = if is_local { site.node.router_ips() } else { site.node.ips() }[target.family()];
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
