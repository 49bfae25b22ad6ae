//! The half of a check that runs on a node, as `nodegate on-node`.
//!
//! The command and the image may be of different releases, so the arguments and the JSON must stay compatible.

mod api_server;
mod credentials;
pub(crate) mod echo;
pub(crate) mod probe;

pub use api_server::reach_api_servers;
pub use credentials::fetch_credentials;
pub use echo::serve;
pub use probe::probe;
