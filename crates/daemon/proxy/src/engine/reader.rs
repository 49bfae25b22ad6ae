//! Reads the whole tables on another thread. That can take a minute, and the engine goes on meanwhile.

use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dataplane::{Coverage, TableSnapshot};
use netfilter::Family;
use netfilter::nft::Connection;

use crate::input::{Input, Inputs, Listing};
use crate::thread;

/// The pause after a read is as long as the read, up to this.
const MAX_PAUSE: Duration = Duration::from_secs(10);

/// The tables as they were at start-up, read while the first lists are loading.
pub enum ReadAhead {
    Blank(Vec<TableSnapshot>),
    Running(JoinHandle<Option<Vec<TableSnapshot>>>),
}

impl ReadAhead {
    /// `None` after any error. The first sync then repeats the read, and reports it.
    pub fn start(connection: &mut Connection, families: &[Family]) -> Option<Self> {
        if !dataplane::has_services(connection, families).ok()? {
            let tables = dataplane::read_tables(connection, families, Coverage::Slots).ok()?;
            return dataplane::are_blank(&tables).then_some(Self::Blank(tables));
        }
        let (mut connection, families) = (connection.open_sibling().ok()?, families.to_vec());
        let read = move || dataplane::read_tables(&mut connection, &families, Coverage::Slots).ok();
        std::thread::Builder::new().name("reader".to_owned()).spawn(read).map(Self::Running).ok()
    }

    pub fn wait(self) -> Option<Vec<TableSnapshot>> {
        match self {
            Self::Blank(tables) => Some(tables),
            Self::Running(thread) => thread.join().ok()?,
        }
    }
}

/// The thread that reads the tables when they may have changed unnoticed.
pub struct Reader(mpsc::Sender<(String, Coverage)>);

impl Reader {
    pub fn start(mut connection: Connection, families: Vec<Family>, engine: Inputs) -> std::io::Result<Self> {
        let (causes, inbox) = mpsc::channel::<(String, Coverage)>();
        thread::spawn("reader", move || {
            while let Ok((cause, least)) = inbox.recv() {
                // One read serves all requests that came before it.
                inbox.try_iter().for_each(drop);
                let start = Instant::now();
                for coverage in
                    [Coverage::Slots, Coverage::Everything].into_iter().skip_while(|it| *it != least)
                {
                    let started = Instant::now();
                    let tables = dataplane::read_tables(&mut connection, &families, coverage);
                    let may_hold_more = tables.as_deref().is_ok_and(dataplane::may_hold_more);
                    engine.send(Input::TablesRead(Listing { cause: cause.clone(), started, tables }));
                    if !may_hold_more {
                        break;
                    }
                }
                std::thread::sleep(start.elapsed().min(MAX_PAUSE));
            }
        })?;
        Ok(Self(causes))
    }

    /// Asks for an [`Input::TablesRead`] with at least this coverage, and for a second if that may have missed something.
    pub fn request(&self, cause: String, least: Coverage) {
        // The thread runs until the process exits.
        let _ = self.0.send((cause, least));
    }
}
