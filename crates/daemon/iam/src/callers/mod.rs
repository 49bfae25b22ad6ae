//! Which pod a request comes from.
//!
//! The caller is the one pod whose status shows the source address, and whose sandbox has that address now. The watch
//! answers the first part and the kernel the second. So a pod's request causes no API request, and an outage of the
//! API servers takes no role from a running pod.

mod accounts;
mod bindings;
mod identify;
mod rollout_state;
mod state_file;
mod store;
mod watches;

pub use bindings::SandboxMatch;
pub use identify::{Caller, Callers, IdentifyError};
pub use rollout_state::RolloutState;
pub use state_file::{SavedState, StateFile};
pub use store::Store;
pub use watches::{check_staleness, is_older_than, start_store};
