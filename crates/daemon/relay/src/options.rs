//! The flags of `nodegate relay`.

use std::net::SocketAddr;
use std::path::PathBuf;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/nodegate";

/// The relay's flags.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// An API server; repeat it or separate with commas
    #[arg(long = "api-server", value_name = "URL", value_delimiter = ',')]
    #[arg(required_unless_present = "kubeconfig")]
    pub api_servers: Vec<String>,
    /// Where clients connect
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7443")]
    pub listen: SocketAddr,
    /// Credentials with which to discover further API servers
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Use only the API servers that are named
    #[arg(long)]
    pub no_api_discovery: bool,
    /// Where discovered API servers are remembered
    #[arg(long, value_name = "DIR", default_value = DEFAULT_STATE_DIR)]
    pub state_dir: PathBuf,
    /// Serve /livez, /readyz and /metrics here
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub status_address: Option<SocketAddr>,
    /// How much to log; 2 adds each request
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    pub verbosity: u32,
}
