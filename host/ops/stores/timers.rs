//! Finds and cancels the timers that wait.

use std::sync::Arc;

use super::{StoreKind, Stores};
use crate::broker::{Lookup, Scan, StoredMessage};
use crate::model::{Blocker, Id, TimerName};
use crate::stored::record::{Name, Record};
use crate::stored::timer::{Scheduled, Subjects};

/// A timer in its store.
pub struct Found {
    pub scheduled: Scheduled,
    /// It has fired, and no host has dealt with it yet.
    pub is_due: bool,
}

/// `None` for the empty message that a cancellation leaves for a moment.
pub(super) fn decode(stored: StoredMessage) -> Option<Scheduled> {
    Scheduled::decode(&stored.into_message("", 1)).ok()
}

pub struct Timers<'a> {
    stores: Stores<'a>,
    /// A key's own, which its record names. They spare a reading of all that wait.
    listed: std::vec::IntoIter<Id>,
    scan: Scan<'a>,
    key: Option<&'a str>,
    name: Option<&'a str>,
}

impl Timers<'_> {
    pub async fn next(&mut self) -> Result<Option<Found>, Blocker> {
        for id in self.listed.by_ref() {
            if let Some(scheduled) = self.stores.timer(id).await? {
                return Ok(Some(Found { scheduled, is_due: false }));
            }
        }
        let (due, key, name) = (self.stores.timer_subjects().due(), self.key, self.name);
        let is_meant = |it: &Scheduled| {
            key.is_none_or(|_| it.key.as_deref() == key)
                && name.is_none_or(|_| it.timer.name.as_deref() == name)
        };
        while let Some(stored) = self.scan.next().await? {
            let is_due = stored.subject == due;
            if let Some(scheduled) = decode(stored).filter(is_meant) {
                return Ok(Some(Found { scheduled, is_due }));
            }
        }
        Ok(None)
    }
}

impl<'a> Stores<'a> {
    pub(super) fn timer_subjects(self) -> Subjects {
        Subjects::new(&self.config.namespace, self.name)
    }

    pub async fn timers(
        self,
        key: Option<&'a str>,
        name: Option<&'a str>,
    ) -> Result<Timers<'a>, Blocker> {
        let state = self.find(StoreKind::Timers).await?.map(|it| it.state).unwrap_or_default();
        let (stream, range) = (self.stream(StoreKind::Timers), (state.first_seq, state.last_seq));
        let (listed, filter) = match key.filter(|_| state.messages > 0) {
            Some(key) => (self.timers_of(key, name).await?, self.timer_subjects().due()),
            None => (Vec::new(), ">".into()),
        };
        let scan = self.broker.scan(&stream, &filter, range, false);
        Ok(Timers { stores: self, listed: listed.into_iter(), scan, key, name })
    }

    /// `None` if it has fired or was cancelled.
    pub async fn timer(self, id: Id) -> Result<Option<Scheduled>, Blocker> {
        let (stream, subject) =
            (self.stream(StoreKind::Timers), &self.timer_subjects().waiting(id));
        Ok(self.broker.stored_message(&stream, Lookup::Last { subject }).await?.and_then(decode))
    }

    /// The ids of a key's named timers and reminders, or of the one with this name.
    pub async fn timers_of(self, key: &str, name: Option<&str>) -> Result<Vec<Id>, Blocker> {
        let listed = self.record(key).await?.unwrap_or_default().timers;
        let is_meant = |it: &TimerName| {
            name.is_none_or(|name| matches!(it, TimerName::Named(it) if it == name))
        };
        Ok(listed.iter().filter(|(it, _)| is_meant(it)).map(|(_, id)| *id).collect())
    }

    /// Returns how many it was in time for. The record comes first: a timer that it does not list
    /// has no effect, even if it has fired already.
    pub async fn cancel(self, key: Option<&str>, ids: &[Id]) -> Result<usize, Blocker> {
        let mut cancelled = ids.len();
        if let Some(key) = key.filter(|_| self.pipeline.has_records()) {
            let unlist = |record: &mut Record| {
                let before = record.timers.len();
                Arc::make_mut(&mut record.timers).retain(|_, id| !ids.contains(id));
                cancelled = before - record.timers.len();
            };
            self.edit(self.name_of(key), unlist).await?;
            self.announce();
        }
        for id in ids {
            // Unlike a write, this works where the storage is full.
            let subject = self.timer_subjects().waiting(id);
            let purged = self.broker.purge_count(&self.stream(StoreKind::Timers), &subject).await?;
            cancelled -= usize::from(key.is_none() && purged == 0);
        }
        Ok(cancelled)
    }

    /// Without this, keys would list for ever timers that will never fire.
    pub(super) async fn unlist_all_timers(self) -> Result<(), Blocker> {
        let has_records = self.pipeline.has_records()
            && self.broker.stream(&self.stream(StoreKind::State)).await?.is_some();
        if !has_records {
            return Ok(());
        }
        let mut walk = self.walk().await?;
        while let Some((name, record)) = walk.next().await? {
            if matches!(name, Name::Key(_)) && !record.timers.is_empty() {
                self.edit(name, |record| record.timers = Arc::default()).await?;
            }
        }
        Ok(())
    }
}
