//! Fake timers, which never fire by themselves. Their keys are those of the fake [`state`].

use std::cell::RefCell;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::state;
use crate::bindings::caddis::handler::timers::Error;
use crate::timers::{DUE_AT, KEY, NAME};
use crate::{Message, Output};

/// The year 10000, which RFC 3339 cannot write.
const END_OF_TIME_MS: u64 = 253_402_300_800_000;

/// A timer that waits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pending {
    /// The order key of the message that set it.
    pub key: String,
    /// Its name, if it has one.
    pub name: Option<String>,
    /// When it is due.
    pub due: SystemTime,
    /// A reminder's has an empty subject.
    pub output: Output,
}

#[derive(Clone, Default)]
pub(super) struct Store {
    pending: Vec<Pending>,
    cancelled: Vec<String>,
    now: Option<SystemTime>,
    is_denied: bool,
}

thread_local! {
    pub(super) static STORE: RefCell<Store> = RefCell::default();
}

/// Sets the time from which [`Timer::after`](crate::Timer::after) counts.
pub fn set_now(time: SystemTime) {
    STORE.with_borrow_mut(|store| store.now = Some(time));
}

/// The timers that were set and not replaced or cancelled, the soonest first.
pub fn pending() -> Vec<Pending> {
    STORE.with_borrow(|store| store.pending.clone())
}

/// Every name that a handler has cancelled, oldest first.
pub fn cancelled() -> Vec<String> {
    STORE.with_borrow(|store| store.cancelled.clone())
}

/// Takes the soonest pending reminder, as the message that the handler would get.
pub fn next_reminder() -> Option<Message> {
    let Pending { key, name, due, output } = STORE.with_borrow_mut(|store| {
        let index = store.pending.iter().position(|timer| timer.output.subject.is_empty())?;
        Some(store.pending.remove(index))
    })?;
    let mut message = reminder(&key, name.as_deref(), due, output.payload);
    message.headers.extend(output.headers);
    Some(message)
}

/// A reminder that no handler has set.
pub fn reminder(
    key: &str,
    name: Option<&str>,
    due: SystemTime,
    payload: impl Into<Vec<u8>>,
) -> Message {
    let encoded = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    let message = Message::new("", payload).with_key(key);
    let id = message.id.clone();
    let message = message
        .with_header("Caddis-Timer", id)
        .with_header(KEY, encoded(key))
        .with_header(DUE_AT, humantime::format_rfc3339(due).to_string());
    match name {
        Some(name) => message.with_header(NAME, encoded(name)),
        None => message,
    }
}

/// Refuses every call, as in a pipeline without `timers`.
pub fn deny() {
    STORE.with_borrow_mut(|store| store.is_denied = true);
}

pub(crate) fn now() -> SystemTime {
    STORE.with_borrow(|store| store.now).unwrap_or_else(SystemTime::now)
}

pub(crate) fn set(
    message_id: &str,
    output: &Output,
    due_ms: u64,
    name: Option<&str>,
) -> Result<(), Error> {
    if due_ms >= END_OF_TIME_MS {
        return Err(Error::Invalid("the due time is too far ahead".to_owned()));
    }
    let (key, due) = (state::key_of(message_id), UNIX_EPOCH + Duration::from_millis(due_ms));
    STORE.with_borrow_mut(|store| {
        store.remove(&key, name)?;
        let index = store.pending.partition_point(|timer| timer.due <= due);
        let timer = Pending { key, name: name.map(str::to_owned), due, output: output.clone() };
        store.pending.insert(index, timer);
        Ok(())
    })
}

pub(crate) fn cancel(message_id: &str, name: &str) -> Result<(), Error> {
    STORE.with_borrow_mut(|store| {
        store.remove(&state::key_of(message_id), Some(name))?;
        store.cancelled.push(name.to_owned());
        Ok(())
    })
}

impl Store {
    fn remove(&mut self, key: &str, name: Option<&str>) -> Result<(), Error> {
        if self.is_denied {
            return Err(Error::Denied("the pipeline has no `timers`".to_owned()));
        }
        if name.is_some() {
            self.pending.retain(|timer| timer.key != key || timer.name.as_deref() != name);
        }
        Ok(())
    }
}
