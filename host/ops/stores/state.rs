//! Reads and changes the records of a pipeline's keys, beside its hosts.

use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;
use jiff::Timestamp;

use super::{StoreKind, Stores};
use crate::broker::provision::Pass;
use crate::broker::{Records, Scan, StoredMessage};
use crate::config::{ConfigError, Key, Size, StateSettings};
use crate::flow::key::hash_text;
use crate::model::{Blocker, BlockerKind, clock};
use crate::stored::record::{MAX_KEY_BYTES, Name, Record, Stored};

/// A busy key's owner may commit between every read and write of a command.
const CONTEND_FOR: Duration = Duration::from_secs(10);

/// Why a key or a value cannot be stored, if that is so.
pub(super) fn unfit(key: &str, value: Option<&Bytes>, settings: StateSettings) -> Option<String> {
    let size = Size(value.map_or(0, Bytes::len) as u64);
    if key.is_empty() || key.len() > MAX_KEY_BYTES {
        Some(format!("the key has {} bytes, and must have 1 to {MAX_KEY_BYTES}", key.len()))
    } else if size > settings.max_value {
        Some(format!("the value is over the {} that `state.max_value` allows", settings.max_value))
    } else {
        None
    }
}

impl<'a> Stores<'a> {
    pub(super) fn records(self) -> Records {
        Records::new(self.broker.clone(), &self.config.namespace, self.name)
    }

    pub(super) fn name_of(self, key: &str) -> Name {
        Name::Key(hash_text(self.pipeline.order_key().unwrap_or(&Key::Subject), key))
    }

    pub fn ttl(self) -> Option<Duration> {
        Some(self.pipeline.state?.ttl?.0)
    }

    pub async fn record(self, key: &str) -> Result<Option<Record>, Blocker> {
        if self.find(StoreKind::State).await?.is_none() {
            return Ok(None);
        }
        Ok(self.records().read(self.name_of(key)).await?.map(|stored| stored.record))
    }

    /// No value deletes the key's. Returns whether it had one.
    pub async fn set(self, key: &str, value: Option<Bytes>) -> anyhow::Result<bool> {
        if let Some(problem) = unfit(key, value.as_ref(), self.require_values()?) {
            bail!(ConfigError::plain(&problem, ""));
        }
        self.make(StoreKind::State, Pass::Repair).await?;
        let mut had_value = false;
        self.edit(self.name_of(key), |record| {
            let now = Timestamp::now();
            had_value = record.value_at(now, self.ttl()).is_some();
            if value.is_some() || record.value.is_some() {
                record.key = key.into();
                record.set_value(value.clone(), now);
            }
        })
        .await?;
        self.accept(StoreKind::State).await?;
        Ok(had_value)
    }

    /// Changes a record by compare-and-set, so that what `change` leaves alone is never put back.
    pub(super) async fn edit(
        self,
        name: Name,
        mut change: impl FnMut(&mut Record),
    ) -> Result<(), Blocker> {
        let (records, until) = (self.records(), clock::now() + CONTEND_FOR);
        loop {
            let old = records.read(name).await?.unwrap_or_default();
            let mut new = old.record.clone();
            change(&mut new);
            if new == old.record || self.commit(&records, name, &new, &old).await? {
                return Ok(());
            }
            if clock::now() > until {
                return Err(BlockerKind::Conflict.because(format!(
                    "a host keeps changing the key, so this write cannot get through; run `caddis \
                     pause {}` first",
                    self.name
                )));
            }
        }
    }

    /// Returns false if the record is no longer `old`.
    pub(super) async fn commit(
        self,
        records: &Records,
        name: Name,
        new: &Record,
        old: &Stored,
    ) -> Result<bool, Blocker> {
        let (revision, max_payload) = (Some(old.revision), self.broker.max_payload());
        let mut first = None;
        for write in records.subjects.writes(name, new.encode(), revision, max_payload) {
            let Some(sequence) = self.store(&write).await? else { return Ok(false) };
            first.get_or_insert(sequence);
        }
        if let Some(first) = first.filter(|_| old.has_parts) {
            // If this fails, a sweep takes them.
            records.free_parts(name, first).await.ok();
        }
        Ok(true)
    }

    /// Every record, in the order of their last changes.
    pub async fn walk(self) -> Result<Walk<'a>, Blocker> {
        let state = self.find(StoreKind::State).await?.map(|it| it.state).unwrap_or_default();
        // A record that changes meanwhile moves to the end.
        let range = (state.first_seq, if state.messages == 0 { 0 } else { u64::MAX });
        let scan = self.broker.scan(&self.stream(StoreKind::State), ">", range, false);
        let scan = scan.until_caught_up(state.last_seq);
        Ok(Walk { records: self.records(), scan, length: state.messages })
    }
}

/// It misses no record, and may show again one that changes while it runs.
pub struct Walk<'a> {
    records: Records,
    scan: Scan<'a>,
    /// About how many there are.
    pub length: u64,
}

impl Walk<'_> {
    pub async fn next(&mut self) -> Result<Option<(Name, Record)>, Blocker> {
        while let Some(message) = self.scan.next().await? {
            let Some(name) = self.records.subjects.name_in(&message.subject) else { continue };
            if let Some(stored) = self.open(name, &message).await? {
                return Ok(Some((name, stored.record)));
            }
        }
        Ok(None)
    }

    async fn open(&self, name: Name, head: &StoredMessage) -> Result<Option<Stored>, Blocker> {
        match self.records.open(name, head).await? {
            None => self.records.read(name).await,
            stored => Ok(stored),
        }
    }

    /// For a caller that stops early.
    pub async fn close(mut self) {
        self.scan.close().await;
    }
}
