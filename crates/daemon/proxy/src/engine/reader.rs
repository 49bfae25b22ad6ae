//! The thread that reads the whole tables after events were lost. That can take a minute, and changes go on meanwhile.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use netfilter::Family;
use netfilter::nft::Connection;

use crate::input::{Input, Inputs};
use crate::thread;

/// The pause after a read is as long as the read, up to this.
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub struct Reader(mpsc::Sender<String>);

impl Reader {
    pub fn start(mut connection: Connection, families: Vec<Family>, engine: Inputs) -> std::io::Result<Self> {
        let (causes, inbox) = mpsc::channel();
        thread::spawn("reader", move || {
            while let Ok(cause) = inbox.recv() {
                // One read serves all requests that came before it.
                inbox.try_iter().for_each(drop);
                let start = Instant::now();
                engine.send(Input::TablesRead(cause, dataplane::read_tables(&mut connection, &families)));
                std::thread::sleep(start.elapsed().min(MAX_PAUSE));
            }
        })?;
        Ok(Self(causes))
    }

    /// Asks for an [`Input::TablesRead`].
    pub fn request(&self, cause: String) {
        // The thread runs until the process exits.
        let _ = self.0.send(cause);
    }
}
