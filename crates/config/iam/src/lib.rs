//! The flags of `nodegate iam`, which include kube2iam's, and of `nodegate iam-server`; and the [`Policy`] that decides a
//! pod's role.
//!
//! Both daemons and the operator's commands use this crate, so that they judge flags and annotations alike. It does
//! no I/O. [`Options`] is the command line as typed, and [`Settings`] is the result of validating it.

mod arn;
mod assume_report;
mod boot_report;
mod error;
mod interfaces;
pub mod metadata_path;
mod names;
mod options;
mod policy;
mod restriction;
mod session;
mod settings;
mod validate;
mod values;

pub use arn::{Base, InvalidBase, is_role_arn, role_name};
pub use assume_report::AssumeReport;
pub use boot_report::BootReport;
pub use error::{Error, Problem, Problems};
pub use interfaces::{InterfacePattern, Interfaces, InvalidInterfaces};
pub use names::*;
pub use options::{Action, Options, ServerOptions};
pub use policy::{Account, NoRole, Policy, RoleSource};
pub use restriction::{AllowedRoles, NamespaceAnnotations, Objection, PatternFormat};
pub use session::{
    PodFacts, RoleRequest, Scope, SessionNaming, SessionSettings, kiam_session_name, short_hash,
};
pub use settings::*;
pub use validate::{has_flag, parse, parse_server};
pub use values::parse_endpoint;
