//! The command line.

use std::env;
use std::fmt::{self, Display, Formatter};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use clap::{ValueEnum, value_parser};

use crate::contender::Contender;

pub const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/reference/performance.md");
pub const README: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../README.md");

/// Measures nodegate beside kube-proxy in sealed clusters
#[derive(clap::Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
pub struct Options {
    /// What to measure
    #[arg(value_enum, default_values_t = Part::value_variants().to_vec())]
    pub parts: Vec<Part>,
    /// What to compare with; the flag alone means none [default: none for growth, else all but iptables-nft]
    #[arg(long, value_enum, num_args = 0..=1, value_delimiter = ',')]
    peers: Option<Vec<Contender>>,
    /// How often to repeat each measurement [default: 1 for growth, else 3]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10))]
    repeats: Option<u32>,
    /// When to stop waiting for a proxy [default: 30 for failover, 300 for scale and iam-server, 120 for growth and schedulers, 15 for neighbours]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    cut_off: Option<Duration>,
    /// The binary to measure
    #[arg(long, value_name = "FILE", default_value_os_t = built("nodegate"), value_parser = |text: &str| path::absolute(text))]
    pub nodegate: PathBuf,
    /// The binary of an earlier release, for neighbours and iam-server to compare with
    #[arg(long, value_name = "FILE", value_parser = |text: &str| path::absolute(text))]
    pub previous: Option<PathBuf>,
    /// Where to write results.json, results.md and the charts
    #[arg(long, value_name = "FOLDER", default_value_os_t = built("bench"))]
    pub output: PathBuf,
    /// Also write the results into docs/reference/performance.md and README.md, or only into another page
    #[arg(long, value_name = "PAGE", num_args = 0..=1, require_equals = true, default_missing_value = PAGE)]
    pub publish: Option<PathBuf>,
    /// Measure nothing, and take the results from this results.json
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Scale")]
    pub scale: Scale,
    #[command(flatten, next_help_heading = "Growth")]
    pub growth: Growth,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// Losing one of three API servers
    Failover,
    /// Speed and memory with many Services
    Scale,
    /// Speed and memory in clusters of other sizes and shapes
    Growth,
    /// The CPU time of opening a connection through Services of several sizes
    Connect,
    /// What the counts of connections cost
    Counting,
    /// What each scheduler costs
    Schedulers,
    /// Connections to a Service while one of its nodes is dead
    DeadNode,
    /// Requests during a rolling update of pods without a readiness probe
    Rollout,
    /// How long nft and iptables take while the proxy applies changes
    Neighbours,
    /// Serving AWS credentials to 250 pods
    Iam,
    /// One credentials server for 500 agents and 15,000 pods
    IamServer,
    /// Auditing 5,000 Nodes
    Doctor,
}

impl Display for Part {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no part is hidden").get_name())
    }
}

#[derive(clap::Args)]
pub struct Scale {
    /// The number of Services; a list gives a table for each
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "10000")]
    #[arg(value_parser = value_parser!(u32).range(1..=65_000))]
    pub services: Vec<u32>,
    /// The number of endpoints of each Service
    #[arg(long, value_name = "M", default_value_t = 5, value_parser = value_parser!(u32).range(1..=99))]
    pub endpoints: u32,
    /// How many EndpointSlice changes are timed one by one [default: 300, or 100 for growth and schedulers]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    timed_changes: Option<u32>,
    /// Over how many EndpointSlice changes CPU time is counted [default: 1000, or 250 for growth and schedulers]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    churn: Option<u32>,
    /// For how long idle CPU time is counted. An idle kube-proxy collects its garbage only every two minutes
    #[arg(long, value_name = "SECONDS", default_value = "160", value_parser = seconds)]
    pub idle: Duration,
    /// When to stop waiting for a repair
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    repair_cut_off: Duration,
}

#[derive(clap::Args)]
pub struct Growth {
    /// The clusters to measure in
    #[arg(long, value_name = "LIST", value_enum, value_delimiter = ',')]
    #[arg(default_values_t = Case::value_variants().to_vec())]
    pub shapes: Vec<Case>,
    /// Divide the clusters' sizes by this, for a quick trial
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100))]
    pub shrink: u32,
}

/// The clusters that the `growth` part can measure.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Case {
    /// 1,000 Services of 5 endpoints
    Small,
    /// 10,000 Services of 5 endpoints
    Medium,
    /// 30,000 Services of 5 endpoints
    Large,
    /// 100,000 Services of 5 endpoints
    Huge,
    /// 5,000 Services of 50 endpoints
    Deep,
    /// 44,000 Services of 1 endpoint
    Wide,
    /// One Service of 5,000 endpoints, in a rolling update
    Giant,
    /// 5,000 Services of 5 endpoints, with session affinity
    Affinity,
    /// 5,000 LoadBalancers of 5 endpoints, with source ranges
    Balancers,
    /// 1,000 NodePort Services of 500 endpoints
    HalfMillion,
    /// 2,000 NodePort Services of 500 endpoints
    Million,
    /// Cleaning up after a UDP endpoint, among 200,000 flows
    Udp,
}

/// How many changes are measured for one proxy, and for how long.
pub struct Limits {
    pub timed_changes: u32,
    /// No further change is timed after this long.
    pub timing_budget: Duration,
    pub churn: u32,
    pub repair_cut_off: Duration,
}

impl Options {
    /// Returns nodegate, followed by each of a part's possible `peers` that the command line selects.
    pub fn contenders(&self, peers: &[Contender]) -> Vec<Contender> {
        let wanted = self.peers.as_deref().unwrap_or(&Contender::USUAL_PEERS);
        let chosen = peers.iter().copied().filter(|peer| wanted.contains(peer));
        [Contender::Nodegate].into_iter().chain(chosen).collect()
    }

    /// The README to publish in. Its figures follow the manual's own page, so publishing in another leaves it alone.
    pub fn readme(&self) -> Option<&Path> {
        let page = self.publish.as_ref()?.canonicalize().ok()?;
        (page == Path::new(PAGE).canonicalize().ok()?).then_some(Path::new(README))
    }

    pub fn has_peers_flag(&self) -> bool {
        self.peers.is_some()
    }

    pub fn limits(&self, part: Part) -> Limits {
        let (timed_changes, seconds, churn) =
            if matches!(part, Part::Growth | Part::Schedulers) { (100, 30, 250) } else { (300, 45, 1000) };
        Limits {
            timed_changes: self.scale.timed_changes.unwrap_or(timed_changes),
            timing_budget: Duration::from_secs(seconds),
            churn: self.scale.churn.unwrap_or(churn),
            repair_cut_off: self.scale.repair_cut_off,
        }
    }

    pub fn repeats(&self, part: Part) -> u32 {
        self.repeats.unwrap_or(match part {
            Part::Growth => 1,
            _ => 3,
        })
    }

    pub fn cut_off(&self, part: Part) -> Duration {
        self.cut_off.unwrap_or(Duration::from_secs(match part {
            Part::Failover
            | Part::Connect
            | Part::Counting
            | Part::DeadNode
            | Part::Rollout
            | Part::Iam
            | Part::Doctor => 30,
            Part::Neighbours => 15,
            Part::Scale | Part::IamServer => 300,
            Part::Growth | Part::Schedulers => 120,
        }))
    }
}

/// The path of `name` in Cargo's output folder. This program is an example, so it runs from a subfolder of that.
fn built(name: &str) -> PathBuf {
    let program = env::current_exe().unwrap_or_default();
    program.parent().unwrap_or(&program).with_file_name(name)
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (1..=86_400).contains(seconds));
    seconds.map(Duration::from_secs).ok_or("use a whole number from 1 to 86400")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn publishing_in_the_manual_also_selects_the_readme() {
        assert_eq!(Options::parse_from(["bench", "--publish"]).readme(), Some(Path::new(README)));
    }

    #[test]
    fn publishing_in_another_page_leaves_the_readme_alone() {
        let other_page = concat!("--publish=", env!("CARGO_MANIFEST_DIR"), "/../../../CHANGELOG.md");
        assert_eq!(Options::parse_from(["bench", other_page]).readme(), None);
    }
}
