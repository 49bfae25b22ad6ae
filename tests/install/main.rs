//! `install` and `uninstall` with a real API server and the real DaemonSet controller. Kubelets are stood in for,
//! so that there can be many nodes, odd machines, and a kill after any request. `real_nodes` has the real ones.

mod access;
mod first_release;
mod helm;
mod history;
mod iam_servers;
mod interruptions;
mod kubelets;
mod planning;
mod roles;
mod rollouts;
mod settings;
mod world;
