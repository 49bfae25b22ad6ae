//! Commits changes in transactions of bounded size, without splitting a Service that fits in one.

use netfilter::nft::{Connection, Operation, Transaction};
use netfilter::{Error, Family};
use routing::ServiceName;

use super::sets::table;

/// A transaction is closed at the next Service past this weight: about 2,500 elements, and within the socket
/// buffer that a user namespace gets by default.
const USUAL_WEIGHT: usize = 128 << 10;
/// A Service heavier than this is split between frontends, since a transaction blocks everyone else's.
pub const MAX_WEIGHT: usize = 1 << 20;

/// Where transactions go.
pub trait Kernel {
    /// Applies all of `transaction`, or none of it.
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error>;

    /// Whether our table of this family is still there.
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

/// What a change to the kernel came to.
#[derive(Debug, Default)]
pub struct Written {
    /// How many steps were committed.
    pub steps: usize,
    /// The longest that one transaction took.
    pub longest: std::time::Duration,
    /// The Services that the kernel refused, with its reason.
    pub refused: Vec<(ServiceName, Error)>,
}

pub struct Batcher<'a, K> {
    kernel: &'a mut K,
    batch: Transaction,
    /// The batch's parts, kept only while a refusal is to be traced to its Service.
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
        if self.batch.weight() + part.weight() > USUAL_WEIGHT {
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

    pub fn flush(&mut self) -> Result<(), Error> {
        let (batch, parts) = (std::mem::take(&mut self.batch), self.parts.as_mut().map(std::mem::take));
        let Err(refusal) = self.send(&batch) else { return Ok(()) };
        for (service, part) in parts.ok_or(refusal)? {
            match (self.send(&part), service) {
                (Ok(()), _) => {}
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
