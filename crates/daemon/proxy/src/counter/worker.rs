//! The counter's loop.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dataplane::{Dataplane, counters, sets};
use netfilter::nft::Connection;
use netfilter::{Error, Family};
use routing::traffic::Counts;
use routing::{Frontend, ServiceName};
use tokio::sync::watch;

use super::ledger::{EndpointFailure, Ledger};
use super::series::Series;
use crate::input::{Inputs, Routes};
use crate::thread;

const PERIOD: Duration = Duration::from_secs(5);
/// The pause after a reading is at least this many times as long as the listing, which is slow for a large set.
const PAUSE_FACTOR: u32 = 10;
/// How many look-ups the engine is asked for at once, since changes wait meanwhile.
const QUESTIONS_AT_ONCE: usize = 500;

/// What the counter works with.
pub struct Parts {
    pub connection: Connection,
    pub families: Vec<Family>,
    pub is_on: bool,
    pub max_series: usize,
    pub engine: Inputs,
    pub pages: watch::Sender<Pages>,
}

/// The counts as text, which is empty until the first reading.
#[derive(Clone, Default)]
pub struct Pages {
    /// Their part of `/metrics`.
    pub metrics: Bytes,
    /// The body of `/traffic`.
    pub traffic: Bytes,
}

enum Note {
    /// A full sync has ended, and had to create the tables of these families.
    FullSync(Vec<Family>),
    Retired(Vec<(Frontend, ServiceName)>),
    Failure(EndpointFailure),
}

/// A handle for sending to the thread. Nothing listens if counting is off.
#[derive(Clone)]
pub struct Counter(Sender<Note>);

impl Counter {
    pub fn start(mut parts: Parts) -> Result<Self, crate::Error> {
        let (sender, inbox) = mpsc::channel();
        let Some(&family) = parts.families.first() else { return Ok(Self(sender)) };
        let mut worker = Worker {
            ledger: Ledger::new(counters::read_earlier(&mut parts.connection, family)?),
            series: Series::new(parts.max_series),
            parts,
            family,
            inbox,
            next_reading: None,
            last_reading: None,
            handles: Handles::new(),
            disturbed: Disturbed::default(),
            stored: None,
            is_page_stale: true,
            has_warned: false,
        };
        thread::spawn("counter", move || if worker.parts.is_on { worker.run() } else { worker.clear() })?;
        Ok(Self(sender))
    }

    /// The engine calls this after each sync.
    pub fn note_sync(&self, dataplane: &mut Dataplane, is_full: bool) {
        if is_full {
            let _ = self.0.send(Note::FullSync(dataplane.new_tables().to_vec()));
        }
        if let Some(retired) = Some(dataplane.take_retired()).filter(|it| !it.is_empty()) {
            let _ = self.0.send(Note::Retired(retired));
        }
    }

    pub fn note_failure(&self, failure: EndpointFailure) {
        let _ = self.0.send(Note::Failure(failure));
    }
}

/// What has happened to the counters since a listing began, and makes it out of date.
#[derive(Default)]
struct Disturbed {
    has_new_tables: bool,
    deleted: HashSet<Frontend>,
}

type Handles = HashMap<Family, u64>;

struct Worker {
    parts: Parts,
    /// The family whose table holds the earlier counts.
    family: Family,
    inbox: Receiver<Note>,
    ledger: Ledger,
    series: Series,
    /// `None` until the first sync, since the counters may belong to Services that have gone.
    next_reading: Option<Instant>,
    last_reading: Option<Instant>,
    /// The tables that were read last, unless the proxy has created others since.
    handles: Handles,
    disturbed: Disturbed,
    /// The earlier counts that the kernel is known to hold.
    stored: Option<HashMap<ServiceName, Counts>>,
    is_page_stale: bool,
    has_warned: bool,
}

impl Worker {
    fn run(&mut self) {
        while let Some(notes) = thread::receive_all(&self.inbox, self.next_reading).map(Vec::from_iter) {
            let mut outcome = self.take(notes);
            if self.next_reading.is_some_and(|due| due <= Instant::now()) {
                self.next_reading = Some(Instant::now() + PERIOD);
                outcome = outcome.and(self.read());
            }
            // That happens when someone changes the tables, and the repair ends with another reading.
            if let Err(error) = outcome {
                tracing::debug!("Will read the counts of connections again: {error}");
            }
        }
    }

    /// Deletes what an earlier process has counted, since nobody follows its Services any more.
    fn clear(&mut self) {
        let Parts { connection, families, .. } = &mut self.parts;
        if self.inbox.iter().any(|note| matches!(note, Note::FullSync(_))) {
            let listed = counters::list(connection, families);
            if let Err(error) =
                listed.and_then(|it| counters::store(connection, &it.counts, self.family, &HashMap::new()))
            {
                tracing::debug!("The counts of an earlier process stay in the tables: {error}");
            }
        }
    }

    fn take(&mut self, notes: Vec<Note>) -> Result<(), Error> {
        let mut retired = Vec::new();
        for note in notes {
            match note {
                Note::FullSync(new_tables) => {
                    self.ledger.note_reset(|frontend| new_tables.contains(&sets::family(frontend)));
                    self.handles.retain(|family, _| !new_tables.contains(family));
                    self.disturbed.has_new_tables |= !new_tables.is_empty();
                    (self.stored, self.next_reading) = (None, Some(Instant::now()));
                }
                Note::Retired(more) => {
                    retired.extend(more.into_iter().map(|(it, service)| (it, Some(service))))
                }
                Note::Failure(failure) => self.ledger.note_failure(failure),
            }
        }
        self.retire(retired)
    }

    /// Credits each frontend's counters to the Service that had it, if one is known, and deletes them. So the next
    /// Service starts at zero.
    fn retire(&mut self, retired: Vec<(Frontend, Option<ServiceName>)>) -> Result<(), Error> {
        let mut read = HashMap::new();
        for (frontend, service) in retired {
            // It may have changed hands twice. The first Service had it for longer.
            if read.contains_key(&frontend) {
                continue;
            }
            let reading = counters::read(&mut self.parts.connection, frontend)?;
            if reading.is_empty() && self.ledger.service(frontend).is_none() {
                continue;
            }
            if let Some(service) = self.ledger.service(frontend).cloned().or(service) {
                let handles = self.read_handles()?;
                if self.is_restored(frontend, &handles) {
                    self.ledger.note_baseline(frontend, &service, reading);
                }
                self.ledger.close(frontend, &service, reading);
            }
            read.insert(frontend, reading);
        }
        if read.is_empty() {
            return Ok(());
        }
        self.disturbed.deleted.extend(read.keys());
        self.is_page_stale = true;
        self.store(&read)
    }

    fn read(&mut self) -> Result<(), Error> {
        let start = Instant::now();
        self.disturbed = Disturbed::default();
        let handles = self.read_handles()?;
        let counters::Listing { mut counts, full_set } =
            counters::list(&mut self.parts.connection, &self.parts.families)?;
        self.next_reading = Some(start + PERIOD.max(start.elapsed() * PAUSE_FACTOR));
        full_set.inspect(|set| self.warn_of_full(set));
        // The listing may have missed a counter that is still there.
        for (frontend, _, last) in self.ledger.accounts() {
            let listed = counts.entry(frontend).or_default();
            if !last.above(*listed).is_empty() {
                *listed = counters::read(&mut self.parts.connection, frontend)?;
            }
        }
        let frontends = Vec::from_iter(counts.keys().copied());
        let services = match self.ask(&frontends, |routes, it| routes.dataplane.service(*it).cloned()) {
            Some(services) => Vec::from_iter(frontends.into_iter().zip(services)),
            // While syncs fail, the old rules go on counting.
            None => self
                .ledger
                .accounts()
                .map(|(frontend, service, _)| (frontend, Some(service.clone())))
                .collect(),
        };
        // The engine sent these before its answer.
        self.take(self.inbox.try_iter().collect())?;
        if self.disturbed.has_new_tables || self.read_handles()? != handles {
            return Ok(());
        }
        let mut retired = Vec::new();
        for (frontend, service) in services {
            match service {
                _ if self.disturbed.deleted.contains(&frontend) => {}
                Some(service) if !self.ledger.has_readings_of_another(frontend, &service) => {
                    let note = if self.is_restored(frontend, &handles) {
                        Ledger::note_baseline
                    } else {
                        Ledger::note_reading
                    };
                    note(&mut self.ledger, frontend, &service, counts[&frontend]);
                }
                _ => retired.push((frontend, None)),
            }
        }
        let outcome = self.retire(retired);
        self.forget_deleted_services();
        let outcome = outcome.and_then(|()| self.store(&HashMap::new()));
        self.handles.extend(handles);
        self.publish(start);
        outcome
    }

    fn read_handles(&mut self) -> Result<Handles, Error> {
        let mut handles = Handles::new();
        for &family in &self.parts.families {
            handles.extend(self.parts.connection.table_handle(&sets::table(family))?.map(|it| (family, it)));
        }
        Ok(handles)
    }

    /// Whether another program has replaced the frontend's table, as by loading a saved ruleset with its old counters.
    fn is_restored(&self, frontend: Frontend, now: &Handles) -> bool {
        let family = sets::family(frontend);
        self.handles.get(&family).is_some_and(|last| now.get(&family) != Some(last))
    }

    fn forget_deleted_services(&mut self) {
        let closed = self.ledger.closed_services();
        let exist = self.ask(&closed, |routes, service| routes.router.service(service).is_some());
        for (service, _) in closed.iter().zip(exist.unwrap_or_default()).filter(|(_, exists)| !exists) {
            self.ledger.forget(service);
            self.is_page_stale = true;
        }
    }

    /// Deletes the counters that gave `retired`, and stores what the remaining ones lack of each total.
    fn store(&mut self, retired: &HashMap<Frontend, Counts>) -> Result<(), Error> {
        let earlier = self.ledger.earlier();
        if self.stored.take().is_none_or(|stored| stored != earlier) || !retired.is_empty() {
            counters::store(&mut self.parts.connection, retired, self.family, &earlier)?;
        }
        self.stored = Some(earlier);
        Ok(())
    }

    fn publish(&mut self, read_at: Instant) {
        let length = self.last_reading.replace(read_at).map(|last| read_at - last);
        let rises = self.ledger.end_interval(length);
        // The first page covers no time, so another must follow.
        let is_busy = !self.ledger.is_idle() || length.is_none();
        if std::mem::replace(&mut self.is_page_stale, is_busy) || is_busy {
            let metrics = self.series.update(&self.ledger.totals(), &rises).into();
            let traffic = serde_json::to_vec(&self.ledger.report()).unwrap_or_default().into();
            self.parts.pages.send_replace(Pages { metrics, traffic });
        }
    }

    /// The engine's answer for each of `items`. `None` while it has no routes.
    fn ask<T: Clone + Send + 'static, A: Send + 'static>(
        &self,
        items: &[T],
        question: fn(&Routes<'_>, &T) -> A,
    ) -> Option<Vec<A>> {
        let mut answers = Vec::new();
        for part in items.chunks(QUESTIONS_AT_ONCE).map(<[T]>::to_vec) {
            answers.extend(
                self.parts
                    .engine
                    .ask(move |routes| Vec::from_iter(part.iter().map(|it| question(&routes, it))))?,
            );
        }
        Some(answers)
    }

    fn warn_of_full(&mut self, set: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "The set {set} is full, so the connections to further addresses and ports are not counted. They are \
                 served as usual"
            );
        }
    }
}
