//! A key's state as a call finds it, and what the call does to it and to timers.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Id, Write};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyState {
    pub key: Arc<str>,
    pub value: Option<Bytes>,
    /// The key's named timers and its reminders.
    pub timers: Arc<BTreeMap<TimerName, Id>>,
}

/// What a timer is listed under in its key's record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TimerName {
    Named(String),
    /// A reminder that has no name.
    Unnamed(Id),
}

/// A timer that has passed the checks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timer {
    pub id: Id,
    pub due: Timestamp,
    pub name: Option<String>,
    /// It has its stamp. An empty subject makes the timer a reminder.
    pub output: Write,
}

/// The net effect of a call for one message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// `Some(None)` clears the value.
    pub value: Option<Option<Bytes>>,
    /// These apply before `timers`.
    pub cancelled: Vec<String>,
    /// At most one for each name.
    pub timers: Vec<Timer>,
}

impl KeyState {
    /// The most named timers and reminders that a key may have.
    pub const MAX_TIMERS: usize = 1_000;

    /// The memory that it takes, without the timers, which it shares with the key's record.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.key.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

impl Timer {
    pub fn is_reminder(&self) -> bool {
        self.output.subject.is_empty()
    }

    /// `None` for a timer that its key's record does not list.
    pub fn listed_as(&self) -> Option<TimerName> {
        let named = self.name.clone().map(TimerName::Named);
        named.or_else(|| self.is_reminder().then_some(TimerName::Unnamed(self.id)))
    }

    /// The memory that holding it takes.
    pub fn weight(&self) -> usize {
        let own = size_of::<Self>() - size_of::<Write>();
        own + self.name.as_ref().map_or(0, String::len) + self.output.weight()
    }
}

impl Changes {
    /// The memory that holding them takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.value.iter().flatten().map(Bytes::len).sum::<usize>()
            + size_of_val(&*self.cancelled)
            + self.cancelled.iter().map(String::len).sum::<usize>()
            + self.timers.iter().map(Timer::weight).sum::<usize>()
    }
}
