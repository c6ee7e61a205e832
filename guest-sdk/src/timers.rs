use std::time::{Duration, SystemTime, UNIX_EPOCH};

use percent_encoding::percent_decode_str;

use crate::bindings::caddis::handler::timers::Error as HostError;
#[cfg(not(target_arch = "wasm32"))]
use crate::testing::timers::now;
use crate::{Error, ErrorKind, Message, Output, host};

pub(crate) const KEY: &str = "Caddis-Key";
pub(crate) const NAME: &str = "Caddis-Timer-Name";
pub(crate) const DUE_AT: &str = "Caddis-Due-At";

/// When something is due, for [`Message::schedule`] and [`Message::remind`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timer {
    since_epoch: Duration,
    name: Option<String>,
}

impl Timer {
    /// Due at this time. A time that has passed is due at once.
    pub fn at(time: SystemTime) -> Self {
        Self { since_epoch: time.duration_since(UNIX_EPOCH).unwrap_or_default(), name: None }
    }

    /// Due this long after the present, which under a backlog is later than
    /// [`Message::stored_at`].
    pub fn after(delay: Duration) -> Self {
        Self { since_epoch: Self::at(now()).since_epoch.saturating_add(delay), name: None }
    }

    /// Replaces the key's timer of this name, and lets a later message cancel it.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Rounded up, so that it is never early.
    fn due_ms(&self) -> u64 {
        self.since_epoch.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
    }
}

/// What [`Message::reminder`] says of a reminder that has come due.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reminder {
    /// The order key of the message that set it.
    pub key: String,
    /// What [`Timer::named`] was given.
    pub name: Option<String>,
    /// When it was due, which may be long ago.
    pub due: SystemTime,
}

/// Timers, in a pipeline with `timers`. They are set and cancelled only if the message succeeds.
///
/// ```
/// use caddis_sdk::{Message, Output, Timer, testing};
/// use std::time::Duration;
///
/// let message = Message::new("orders.placed", "").with_key("A-1");
/// message.schedule(Timer::after(Duration::from_secs(86_400)), Output::new("surveys", "A-1"))?;
/// message.remind(Timer::after(Duration::from_secs(1_800)).named("unpaid"), "")?;
///
/// let later = testing::timers::next_reminder().unwrap();
/// assert_eq!(later.reminder().unwrap().key, "A-1");
/// # Ok::<(), caddis_sdk::Error>(())
/// ```
impl Message {
    /// Publishes `output` when the timer is due. With an empty subject it is a reminder.
    pub fn schedule(&self, timer: Timer, output: Output) -> Result<(), Error> {
        host::timers::set(&self.id, &output, timer.due_ms(), timer.name.as_deref()).map_err(error)
    }

    /// Has this pipeline called with `payload` when the timer is due, under this message's key.
    pub fn remind(&self, timer: Timer, payload: impl Into<Vec<u8>>) -> Result<(), Error> {
        self.schedule(timer, Output::new("", payload))
    }

    /// Cancels the key's timer of this name, if there is one.
    pub fn cancel_timer(&self, name: &str) -> Result<(), Error> {
        host::timers::cancel(&self.id, name).map_err(error)
    }

    /// `None` unless this message is a reminder.
    pub fn reminder(&self) -> Option<Reminder> {
        // Any publisher can set the headers, but none can leave the subject empty.
        if !self.subject.is_empty() {
            return None;
        }
        let text = |name| Some(percent_decode_str(self.header(name)?).decode_utf8_lossy().into());
        let due = humantime::parse_rfc3339(self.header(DUE_AT)?).ok()?;
        Some(Reminder { key: text(KEY).unwrap_or_default(), name: text(NAME), due })
    }
}

#[cfg(target_arch = "wasm32")]
fn now() -> SystemTime {
    SystemTime::now()
}

fn error(error: HostError) -> Error {
    let (kind, code, detail) = match error {
        HostError::Denied(detail) => (ErrorKind::Denied, "timers-denied", detail),
        HostError::Invalid(detail) => (ErrorKind::Invalid, "timers-invalid", detail),
        HostError::Other(detail) => (ErrorKind::Other, "timers-other", detail),
    };
    Error::new(kind, code, format!("a timer: {detail}"))
}
