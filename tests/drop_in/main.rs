//! What an operator who replaces kube-proxy with nodegate relies on: modes, metrics, repairs, upgrades, and the
//! handover in both directions.
#![allow(clippy::unwrap_used)]

mod claims;
mod command_line;
mod fixture;
mod flows;
mod ipvs;
mod modes;
mod reload;
mod repair;
mod service_cidrs;
mod stalls;
mod start_up;
mod status_ports;
mod takeover;
mod upgrade;
