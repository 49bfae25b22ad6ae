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
//! | `roles` | Chooses the pod's role, and checks that its namespace allows it |
//! | `credentials` | Gets credentials for the role from STS, and caches them |
//!
//! `daemon` wires them together. The flags are in the crate `iam_config`. Everything runs on one async thread, apart
//! from two threads in `redirect` that wait for netlink notifications.

mod agent;
mod callers;
mod credentials;
mod daemon;
mod denials;
mod error;
mod hash;
mod health;
mod metadata;
mod metrics;
mod node;
mod pod;
mod prefetch;
mod rate_limit;
mod redirect;
mod roles;
mod rollout;
mod sandbox;
mod version;
mod web;

pub use daemon::run;
pub use error::Error;
pub use iam_config::{Action, Options, Settings};
pub use redirect::{cleanup, guard_boot, hand_back, init_only, rules_text, user_data};
pub use version::version_line;
