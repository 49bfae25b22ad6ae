//! The IAM agent, which gives each pod its own AWS role by standing in for the EC2 metadata service.
//!
//! A request passes through these modules, and any of them refuses it when in doubt:
//!
//! | Module | What it does |
//! |---|---|
//! | `redirect` | Makes the kernel send the request to the agent, and never to the real metadata service |
//! | `web` | Accepts the connection, applies rate limits, and calls the modules below |
//! | `callers` | Finds the pod by the source address, and confirms it with `sandbox` |
//! | `metadata` | Classifies the path, checks IMDSv2 tokens, and forwards harmless requests |
//! | `service` | Chooses the pod's role, and checks that its namespace allows it |
//! | `credentials` | Caches credentials for the role. They come from STS, or through `remote` from a server |
//!
//! A pod may instead send a token of its own, by the container-credentials protocol. `bound_token` then takes the place
//! of `callers` and `metadata`. The `server` is a third front end of the same `service`, whose callers are agents.
//!
//! `daemon` wires the agent together. The flags are in the crate `iam_config`. Everything runs on one async thread,
//! apart from two threads in `redirect` that wait for netlink notifications.

mod agent;
mod assume_probe;
mod bound_token;
mod callers;
mod credentials;
mod daemon;
mod denials;
mod error;
mod health;
mod metadata;
mod metrics;
mod node;
mod pod;
mod prefetch;
mod rate_limit;
mod redirect;
mod remote;
mod roles;
mod rollout;
mod sandbox;
mod saved;
mod server;
mod service;
mod source;
mod start_up;
mod status;
mod version;
mod web;

pub use assume_probe::try_roles;
pub use daemon::run;
pub use error::Error;
pub use iam_config::{Action, Options, ServerOptions, ServerSettings, Settings};
pub use redirect::{cleanup, guard_boot, hand_back, init_only, rules_text, user_data};
pub use remote::simulation;
pub use server::run_server;
pub use version::version_line;
