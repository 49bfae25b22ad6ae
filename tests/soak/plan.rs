//! The schedule of faults. It depends only on the duration and the seed.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use fastrand::Rng;
use testbed::Program;

/// Each round has every kind of fault, apart from the killing of the proxy.
const ROUND: Duration = Duration::from_secs(90);

/// A long run has more Services, and a strict limit on the time that a repair takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Short,
    Long,
}

pub struct Plan {
    length: Length,
    pub duration: Duration,
    pub seed: u64,
    pub program: Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillProxy,
    FlushRules,
    KillServer,
    BlackHoleServer,
    ExpireWatches,
    RotateToken,
    StallLog,
    BusyNeighbour,
    ThrottleServer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Fault(Fault),
    /// Compares the node's rules with a rebuild from scratch.
    Compare,
}

impl Plan {
    pub fn from_environment(length: Length) -> Self {
        let number = |name, default| match env::var(name) {
            Ok(text) => {
                text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
            }
            Err(_) => default,
        };
        let binary = env::var_os("SOAK_BINARY").unwrap_or(env!("CARGO_BIN_EXE_nodegate").into());
        Self {
            length,
            duration: Duration::from_secs(number(
                "SOAK_SECONDS",
                if length == Length::Long { 300 } else { 20 },
            )),
            seed: number("SOAK_SEED", 1),
            program: Program::Nodegate(PathBuf::from(binary)),
        }
    }

    /// How long after a flush connections may fail, even if the repair is still in progress.
    pub fn flush_allowance(&self) -> Duration {
        Duration::from_secs(if self.length == Length::Long { 1 } else { 20 })
    }

    /// How many ordinary Services there are, to give a repair something to do.
    pub fn plain_services(&self) -> usize {
        if self.length == Length::Long { 100 } else { 1 }
    }

    /// Whether a run that has fallen behind should end, rather than begin another round.
    pub fn is_over(&self, elapsed: Duration) -> bool {
        elapsed + ROUND / 2 > self.duration
    }

    /// Each step with its earliest time. A slow machine falls behind.
    pub fn steps(&self, random: &mut Rng) -> Vec<(Duration, Step)> {
        let rounds = (self.duration.as_secs() / ROUND.as_secs()).max(1);
        let mut steps = Vec::new();
        for round in 0..rounds {
            // These come first, because they make the proxy rewrite its rules, which would hide a wrong update
            // from the comparison.
            let mut faults = vec![Fault::FlushRules];
            // One process lives through the last three quarters, so that a leak has time to show.
            faults.extend((round <= (rounds - 1) / 4).then_some(Fault::KillProxy));
            random.shuffle(&mut faults);
            let mut others = [
                Fault::KillServer,
                Fault::BlackHoleServer,
                Fault::ExpireWatches,
                Fault::RotateToken,
                Fault::StallLog,
                Fault::BusyNeighbour,
                Fault::ThrottleServer,
            ];
            random.shuffle(&mut others);
            steps.extend(faults.into_iter().chain(others).map(Step::Fault).chain([Step::Compare]));
        }
        let gap = self.duration.div_f64(steps.len() as f64);
        (1..).map(|number| gap * number).zip(steps).collect()
    }
}
