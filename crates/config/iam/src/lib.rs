//! The flags of `nodegate iam`, which include kube2iam's, and the rules for which roles a namespace allows.
//!
//! The agent and the operator's commands both use this crate, so that they judge flags and annotations alike. It does
//! no I/O. [`Options`] is the command line as typed, and [`Settings`] is the result of validating it.

mod arn;
mod boot_report;
mod error;
mod interfaces;
pub mod metadata_path;
mod names;
mod options;
mod restriction;
mod settings;
mod validate;
mod values;

pub use arn::{Base, InvalidBase, is_role_arn, role_name};
pub use boot_report::BootReport;
pub use error::{Error, Problem, Problems};
pub use interfaces::{InterfacePattern, Interfaces, InvalidInterfaces};
pub use names::*;
pub use options::{Action, Options};
pub use restriction::{AllowedRoles, NamespaceAnnotations, Objection, PatternFormat};
pub use settings::*;
pub use validate::parse;
pub use values::parse_endpoint;
