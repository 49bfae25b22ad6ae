//! A steady stream of new flows in the background.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Failure, Host, Target, eventually};

const PAUSE: Duration = Duration::from_millis(2);

/// Probes its targets in turn until it is stopped or dropped. TCP hides a short gap by sending its SYN
/// again, so include a UDP target to notice every lost packet.
#[derive(Debug)]
pub struct Traffic {
    report: Arc<Mutex<Report>>,
    keep_going: Sender<()>,
    thread: JoinHandle<()>,
}

/// The outcomes of the probes.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The number of answers from each backend.
    pub answers: BTreeMap<String, usize>,
    /// The probes that failed, each with the time that it began.
    pub failures: Vec<(Instant, Target, Failure)>,
}

impl Traffic {
    /// Starts probing from `client`.
    pub fn start(client: &Host, targets: impl IntoIterator<Item = Target>) -> Self {
        let (client, targets) = (client.clone(), Vec::from_iter(targets));
        assert!(!targets.is_empty(), "traffic needs a target");
        let report = Arc::new(Mutex::new(Report::default()));
        let (keep_going, stopped) = mpsc::channel();
        let shared = Arc::clone(&report);
        let thread = thread::spawn(move || {
            for target in targets.into_iter().cycle() {
                let began = Instant::now();
                let outcome = client.probe(target);
                let mut report = shared.lock().expect("no earlier panic");
                match outcome {
                    Ok(answer) => *report.answers.entry(answer.backend).or_default() += 1,
                    Err(failure) => report.failures.push((began, target, failure)),
                }
                drop(report);
                if stopped.recv_timeout(PAUSE) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        Self { report, keep_going, thread }
    }

    /// The outcomes so far.
    pub fn report(&self) -> Report {
        self.report.lock().expect("no earlier panic").clone()
    }

    /// Waits for `count` more probes, so that the current rules have been exercised.
    /// A failed probe ends the wait early, because each can take a whole timeout.
    #[track_caller]
    pub fn let_run(&self, count: usize) {
        let before = self.report();
        eventually("traffic flows", || match self.report() {
            now if now.answered() >= before.answered() + count => Ok(()),
            now if now.failures.len() > before.failures.len() => Ok(()),
            now => Err(now),
        });
    }

    /// Lets the probe in flight finish, and returns all the outcomes.
    pub fn stop(self) -> Report {
        drop(self.keep_going);
        self.thread.join().expect("the traffic thread does not panic");
        self.report.lock().expect("no earlier panic").clone()
    }
}

impl Report {
    /// How many probes were answered.
    pub fn answered(&self) -> usize {
        self.answers.values().sum()
    }
}
