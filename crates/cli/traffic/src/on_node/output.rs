//! Prints lines for as long as someone reads them.

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;

/// The client sends a heartbeat every 2 s.
const PATIENCE: Duration = Duration::from_secs(15);

/// Ends the process when its standard input closes or falls silent. The container runtime would let it run for ever
/// after its client has gone. Another thread does that, since this one may be blocked in a write.
pub fn exit_without_heartbeats() -> Result<()> {
    let (heard, heartbeats) = mpsc::channel();
    let listen =
        move || while matches!(std::io::stdin().read(&mut [0; 64]), Ok(1..)) && heard.send(()).is_ok() {};
    std::thread::Builder::new().spawn(listen)?;
    std::thread::Builder::new().spawn(move || {
        while heartbeats.recv_timeout(PATIENCE).is_ok() {}
        std::process::exit(0)
    })?;
    Ok(())
}

pub fn print(line: &impl serde::Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(line)?)?)
}
