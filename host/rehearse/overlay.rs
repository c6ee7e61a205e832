//! Buckets that can be written without changing the real ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::model::{CapabilityError, KeyValue, KvEntry, KvExpect};

/// For what one call writes, and as much again for what it reads.
const MAX_BYTES: usize = 64 << 20;
/// What a server takes by default.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// By bucket and key. `None` is a deletion.
pub type KvWrites = BTreeMap<(String, String), Option<Vec<u8>>>;

#[derive(Default)]
struct Entries {
    by_key: BTreeMap<(String, String), Option<KvEntry>>,
    bytes: usize,
}

impl Entries {
    fn get(&self, bucket: &str, key: &str) -> Option<Option<KvEntry>> {
        self.by_key.get(&(bucket.into(), key.into())).cloned()
    }

    fn set(
        &mut self,
        bucket: &str,
        key: &str,
        entry: Option<KvEntry>,
    ) -> Result<(), CapabilityError> {
        let size = |entry: &Option<KvEntry>| entry.as_ref().map_or(0, |entry| entry.value.len());
        let key = (bucket.into(), key.into());
        let bytes = self.bytes + size(&entry) - self.by_key.get(&key).map_or(0, size);
        if bytes > MAX_BYTES {
            return Err(CapabilityError::Other("a test run keeps at most 64 MiB of values".into()));
        }
        self.bytes = bytes;
        self.by_key.insert(key, entry);
        Ok(())
    }
}

/// What buckets hold before a call. It reads each real key once, so that two versions of a handler
/// see the same.
#[derive(Default)]
pub struct Snapshot {
    real: Option<Arc<dyn KeyValue>>,
    known: Mutex<Entries>,
    outage: Mutex<Option<String>>,
}

impl Snapshot {
    pub fn of(real: impl KeyValue + 'static) -> Self {
        Self { real: Some(Arc::new(real)), ..Self::default() }
    }

    pub fn put(&self, bucket: &str, key: &str, value: Vec<u8>) -> Result<(), CapabilityError> {
        self.known.lock().set(bucket, key, Some(KvEntry { value, revision: 1 }))
    }

    /// Why a real bucket could not be read, if one could not.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    async fn get(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, CapabilityError> {
        let known = self.known.lock().get(bucket, key);
        let (None, Some(real)) = (&known, &self.real) else { return Ok(known.flatten()) };
        let entry = real.get(bucket, key).await;
        let entry = entry.inspect_err(|error| *self.outage.lock() = Some(error.to_string()))?;
        self.known.lock().set(bucket, key, entry.clone())?;
        Ok(entry)
    }
}

/// The writes of one call or one case, over a snapshot.
pub struct Overlay {
    under: Arc<Snapshot>,
    written: Mutex<Entries>,
    revision: Mutex<u64>,
}

impl Overlay {
    pub fn new(under: Arc<Snapshot>) -> Self {
        Self { under, written: Mutex::default(), revision: Mutex::default() }
    }

    pub fn writes(&self) -> KvWrites {
        let written = self.written.lock().by_key.clone();
        written.into_iter().map(|(key, entry)| (key, entry.map(|entry| entry.value))).collect()
    }
}

#[async_trait]
impl KeyValue for Overlay {
    async fn get(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, CapabilityError> {
        let written = self.written.lock().get(bucket, key);
        match written {
            Some(entry) => Ok(entry),
            None => self.under.get(bucket, key).await,
        }
    }

    async fn write(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<u64, CapabilityError> {
        if value.as_ref().is_some_and(|value| value.len() > MAX_VALUE_BYTES) {
            return Err(CapabilityError::Invalid(
                "the value is over the 1 MiB that a broker takes by default".into(),
            ));
        }
        let current = self.get(bucket, key).await?.map_or(0, |entry| entry.revision);
        match expect {
            KvExpect::Absent if current != 0 => return Err(CapabilityError::Conflict),
            KvExpect::Revision(wanted) if wanted != current => {
                return Err(CapabilityError::Conflict);
            }
            _ => {}
        }
        let revision = &mut *self.revision.lock();
        *revision = current.max(*revision).saturating_add(1);
        let entry = value.map(|value| KvEntry { value: value.into(), revision: *revision });
        self.written.lock().set(bucket, key, entry).map(|()| *revision)
    }
}
