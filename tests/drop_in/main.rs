//! What an operator who swaps kube-proxy for nodegate relies on: its modes, its metrics, its repairs, and the way
//! there and back.
#![allow(clippy::unwrap_used)]

mod claims;
mod command_line;
mod flows;
mod modes;
mod reload;
mod repair;
mod service_cidrs;
mod site;
mod start_up;
mod status_ports;
mod takeover;
mod upgrade;
