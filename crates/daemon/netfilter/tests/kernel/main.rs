//! What only the real kernel can show.

#![allow(clippy::unwrap_used)]

mod local_addresses;
mod monitor;
