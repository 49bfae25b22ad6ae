//! Commits changes in transactions of bounded size, without splitting a Service that fits in one.

use netfilter::nft::{Connection, Operation, Transaction};
use netfilter::{Error, Family};
use routing::ServiceName;

use super::sets::table;

/// A transaction is committed before a Service would take it past this many bytes. That is about 2,500 elements,
/// and fits the default socket buffer in a user namespace.
const TARGET_SIZE: usize = 128 << 10;
/// A Service whose changes exceed this many bytes is split over several transactions, at frontend boundaries,
/// because a transaction blocks every other user of nftables while it runs.
pub const MAX_SIZE: usize = 1 << 20;

/// The target of transactions: nftables, or a model of it in tests.
pub trait Kernel {
    /// Applies all of `transaction`, or none of it.
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error>;

    /// Whether nodegate's table of this family exists.
    fn has_table(&mut self, family: Family) -> bool;
}

impl Kernel for Connection {
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error> {
        tracing::trace!("Committing:\n{transaction}");
        Self::commit(self, transaction)
    }

    fn has_table(&mut self, family: Family) -> bool {
        Self::has_table(self, &table(family)).unwrap_or(false)
    }
}

/// The result of a sync.
#[derive(Debug, Default)]
pub struct Written {
    /// How many operations were committed.
    pub steps: usize,
    /// The longest that one transaction took.
    pub longest: std::time::Duration,
    /// The Services that the kernel refused, with its reason.
    pub refused: Vec<(ServiceName, Error)>,
}

/// Collects operations into transactions and commits them.
pub struct Batcher<'a, K> {
    kernel: &'a mut K,
    batch: Transaction,
    /// Each Service's share of `batch`, kept only if a refused batch is to be retried one Service at a time.
    parts: Option<Vec<(Option<ServiceName>, Transaction)>>,
    written: Written,
}

impl<'a, K: Kernel> Batcher<'a, K> {
    pub fn new(kernel: &'a mut K, isolates_refusals: bool) -> Self {
        Self {
            kernel,
            batch: Transaction::default(),
            parts: isolates_refusals.then(Vec::new),
            written: Written::default(),
        }
    }

    /// Queues steps that must be committed together.
    pub fn push(&mut self, service: Option<&ServiceName>, part: Transaction) -> Result<(), Error> {
        if part.is_empty() {
            return Ok(());
        }
        if self.batch.size() + part.size() > TARGET_SIZE {
            self.flush()?;
        }
        if let Some(parts) = &mut self.parts {
            parts.push((service.cloned(), part.clone()));
        }
        self.batch.append(part);
        Ok(())
    }

    /// Commits steps that belong to no Service, after all that was queued before.
    pub fn commit(
        &mut self,
        family: Family,
        steps: impl IntoIterator<Item = Operation>,
    ) -> Result<(), Error> {
        self.flush()?;
        self.push(None, Transaction::on(&table(family), steps))?;
        self.flush()
    }

    /// Commits the queued operations. If the kernel refuses them and `parts` is kept, retries each part alone.
    pub fn flush(&mut self) -> Result<(), Error> {
        let (batch, parts) = (std::mem::take(&mut self.batch), self.parts.as_mut().map(std::mem::take));
        let Err(refusal) = self.send(&batch) else { return Ok(()) };
        for (service, part) in parts.ok_or(refusal)? {
            match (self.send(&part), service) {
                (Ok(()), _) => {}
                // If a table is gone, someone flushed the ruleset, and the Service is not at fault.
                (Err(error), Some(service))
                    if part.steps().all(|(table, _)| self.kernel.has_table(table.family)) =>
                {
                    self.written.refused.push((service, error));
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(())
    }

    /// Notes that the kernel refused something that a Service needs. That is an error unless refusals are isolated.
    pub fn set_aside(&mut self, service: ServiceName, error: Error) -> Result<(), Error> {
        if self.parts.is_none() {
            return Err(error);
        }
        self.written.refused.push((service, error));
        Ok(())
    }

    fn send(&mut self, transaction: &Transaction) -> Result<(), Error> {
        if !transaction.is_empty() {
            let start = std::time::Instant::now();
            self.kernel.commit(transaction)?;
            self.written.longest = self.written.longest.max(start.elapsed());
            self.written.steps += transaction.len();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Written, Error> {
        self.flush()?;
        Ok(self.written)
    }
}
