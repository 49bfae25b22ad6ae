//! The names that nearly every check uses.

pub use std::collections::BTreeMap;

pub use model::daemon::{Identity, Launch, Program};
pub use model::roles::{Enforcement, Migration, RoleRules, RoleUse};
pub use model::{Component, ObjectRef};
pub use serde_json::{Value, json};
pub use terminal::{Command, counted, short_list};

pub use crate::finding::Severity::{self, Critical, Note, Warning};
pub use crate::finding::{Findings, Fix, Target};
pub use crate::input::{Cluster, Host, NodeDaemon, WorkloadSummary, is_same_namespace};
