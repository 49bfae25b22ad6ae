//! Logic that several checks use.

mod daemon_fixes;
pub mod identity;
pub mod overlap;
pub mod placement;
pub mod rbac;
pub mod restrictions;
pub mod role_annotations;
pub mod rollout;
pub mod servers;
