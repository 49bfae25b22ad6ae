//! The resource versions from which the rules were built, stored beside them.
//!
//! A restarted proxy asks for lists that are at least this recent. An API server can answer that from its cache, and the
//! answer cannot be older than the rules.

use netfilter::nft::{Connection, Element, Key, Operation, Transaction, Value};
use netfilter::{Error, Family};

use crate::batcher::Kernel;
use crate::sets::{self, RESOURCE_VERSIONS};

/// No rule was built from objects that are newer than this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    /// The resource version of Services.
    pub services: u64,
    /// The resource version of EndpointSlices.
    pub slices: u64,
}

impl Versions {
    /// The versions in the table of `family`, which must be the first family that the proxy serves.
    pub fn read(connection: &mut Connection, family: Family) -> Result<Option<Self>, Error> {
        let mut keys = Vec::new();
        connection.elements(&sets::table(family), &RESOURCE_VERSIONS, |element| keys.push(element.key))?;
        Ok(if let [key] = keys[..] { Self::from_key(&key) } else { None })
    }

    pub(crate) fn key(self) -> Key {
        Key::default().long_number(self.services).long_number(self.slices)
    }

    fn from_key(key: &Key) -> Option<Self> {
        let mut fields = key.read();
        Some(Self { services: fields.long_number()?, slices: fields.long_number()? })
    }
}

/// The stored versions, and those that the next change of rules must store.
#[derive(Default)]
pub(crate) struct VersionRecord {
    /// The family whose table stores them.
    pub family: Option<Family>,
    pub stored: Vec<Key>,
    pub wanted: Option<Key>,
}

/// A kernel that updates the stored versions in the first transaction that it commits. So they are never behind the
/// rules, and cost no transaction of their own.
pub(crate) struct Versioned<'a, K>(pub &'a mut K, pub &'a mut VersionRecord);

impl<K: Kernel> Kernel for Versioned<'_, K> {
    fn commit(&mut self, transaction: &Transaction) -> Result<(), Error> {
        let Self(kernel, VersionRecord { family, stored, wanted }) = self;
        let Some(family) = family.filter(|_| stored != wanted.as_slice()) else {
            return kernel.commit(transaction);
        };
        let deletions = stored.iter().map(|key| Operation::DeleteElement(&RESOURCE_VERSIONS, *key));
        let addition =
            wanted.map(|key| Operation::AddElement(&RESOURCE_VERSIONS, Element::new(key, Value::None)));
        let mut both = transaction.clone();
        both.append(Transaction::on(&sets::table(family), deletions.chain(addition)));
        kernel.commit(&both)?;
        *stored = wanted.as_slice().to_vec();
        Ok(())
    }

    fn has_table(&mut self, family: Family) -> bool {
        self.0.has_table(family)
    }
}
