//! kubectl's flags for choosing a cluster.

use std::path::PathBuf;
use std::time::Duration;

use client::{Identity, OperatorSources};
use duration::GoDuration;

use crate::{Api, Error};

/// Which cluster to talk to, and as whom.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Access {
    /// The kubeconfig [default: $KUBECONFIG, else ~/.kube/config, else the pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// A user to act as
    #[arg(long = "as", value_name = "USER")]
    pub as_user: Option<String>,
    /// A group to act in; repeatable
    #[arg(long = "as-group", value_name = "GROUP", requires = "as_user")]
    pub as_groups: Vec<String>,
    /// How long to wait for each answer [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub request_timeout: Option<Duration>,
}

impl Access {
    /// Finds the credentials, and checks that the server answers and accepts them.
    pub fn connect(&self) -> Result<Api, Error> {
        let sources = OperatorSources {
            kubeconfig: self.kubeconfig.clone(),
            context: self.context.clone(),
            as_user: self.as_user.clone(),
            as_groups: self.as_groups.clone(),
        };
        let (identity, context) =
            Identity::for_operator(&sources).map_err(|it| Error::Kubeconfig(it.into()))?;
        Api::connect(identity, context, self.request_timeout.unwrap_or(Duration::from_secs(60)))
    }
}

/// Reads a flag that says how long to wait: a Go duration or a number of seconds, up to a day.
pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = text.parse().ok().map(Duration::from_secs).or_else(|| GoDuration::parse(text)?.to_std());
    let timeout = timeout.filter(|timeout| !timeout.is_zero() && timeout.as_secs() <= 24 * 3600);
    timeout.ok_or("write a time such as 30s or 5m, above zero and up to 24h")
}
