//! A timer as the broker holds it: a message schedule, whose headers say what to do when it fires.
//!
//! Every timer has a subject of its own. With one for each name, a deposed host's late write could
//! replace a newer timer.

use jiff::Timestamp;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::model::headers::{self, HOPS};
use crate::model::{
    Cause, Failure, Header, Id, Message, Namespace, Route, Stamp, Timer, TimerName, Write,
};

const SCHEDULE: &str = "Nats-Schedule";
const SCHEDULE_TARGET: &str = "Nats-Schedule-Target";
const VERSION: (&str, &str) = ("Caddis-Timer-Version", "1");
const ID: &str = "Caddis-Timer";
const DUE_AT: &str = "Caddis-Due-At";
const NAME: &str = "Caddis-Timer-Name";
/// Only a timer that its key's record lists has this.
const KEY: &str = "Caddis-Key";
/// A reminder has none of these three.
const SUBJECT: &str = "Caddis-Output-Subject";
const OUTPUT_ID: &str = "Caddis-Output-Id";
const IS_CORE: &str = "Caddis-Output-Core";

fn escaped(name: &str, text: &str) -> Header {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b'%').add(b' ');
    Header::new(name, utf8_percent_encode(text, UNSAFE).to_string())
}

fn unescaped(headers: &[Header], name: &str) -> Option<String> {
    Some(percent_decode_str(headers::find(headers, name)?).decode_utf8_lossy().into())
}

/// A timer that waits or has fired.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheduled {
    pub timer: Timer,
    /// The key whose record lists it.
    pub key: Option<String>,
}

/// The subjects of one pipeline's timers.
#[derive(Clone, Debug)]
pub struct Subjects {
    prefix: String,
}

impl Subjects {
    pub fn new(namespace: &Namespace, pipeline: &str) -> Self {
        Self { prefix: namespace.timer_subject(pipeline, "") }
    }

    /// `id` may be a wildcard.
    pub fn waiting(&self, id: impl std::fmt::Display) -> String {
        format!("{}at.{id}", self.prefix)
    }

    pub fn due(&self) -> String {
        format!("{}due", self.prefix)
    }

    /// It has no message id. Sent again, it replaces itself or fires again, and either is harmless.
    pub fn schedule(&self, scheduled: &Scheduled) -> Write {
        let Timer { id, due, output, .. } = &scheduled.timer;
        let mut headers = vec![
            Header::new(SCHEDULE, format!("@at {due}")),
            Header::new(SCHEDULE_TARGET, self.due()),
        ];
        headers.extend(scheduled.headers());
        Write::new(self.waiting(id), headers, output.payload.clone(), Route::Stored)
    }

    /// Replaces a schedule with an empty message, which soon expires.
    pub fn unschedule(&self, id: Id) -> Write {
        let headers = vec![Header::new("Nats-Rollup", "sub"), Header::new("Nats-TTL", "1")];
        Write::new(self.waiting(id), headers, Default::default(), Route::Stored)
    }

    pub fn is_schedule(&self, write: &Write) -> bool {
        self.has(write) && write.headers.first().is_some_and(|header| header.name == SCHEDULE)
    }

    pub fn has(&self, write: &Write) -> bool {
        write.stamp.is_none() && write.subject.starts_with(&self.prefix)
    }
}

impl Scheduled {
    fn headers(&self) -> Vec<Header> {
        let Timer { id, due, name, output } = &self.timer;
        let mut headers = vec![
            Header::new(VERSION.0, VERSION.1),
            Header::new(ID, id.to_string()),
            Header::new(DUE_AT, due.to_string()),
        ];
        headers.extend(name.as_ref().map(|name| escaped(NAME, name)));
        headers.extend(self.key.as_ref().map(|key| escaped(KEY, key)));
        headers.extend(output.stamp.map(|stamp| Header::new(HOPS, stamp.hops.to_string())));
        if !self.timer.is_reminder() {
            headers.push(escaped(SUBJECT, &output.subject));
            headers.extend(output.stamp.map(|stamp| Header::new(OUTPUT_ID, stamp.id.to_string())));
            headers.extend((output.route == Route::Core).then(|| Header::new(IS_CORE, "true")));
        }
        headers.extend_from_slice(&output.headers);
        headers
    }

    /// Reads a schedule, the message that the broker makes of it, or that of [`Self::message`].
    pub fn decode(message: &Message) -> Result<Self, String> {
        match message.header(VERSION.0) {
            Some(version) if version == VERSION.1 => {}
            Some(_) => return Err("the timer has a newer format; upgrade Caddis".into()),
            None => return Err("Caddis did not write this timer".into()),
        }
        let (all, damaged) = (&message.headers, || "the timer's headers are damaged".to_owned());
        let id: Id = message.header(ID).and_then(|id| id.parse().ok()).ok_or_else(damaged)?;
        let due = message.header(DUE_AT).and_then(|due| due.parse().ok()).ok_or_else(damaged)?;
        let output = Write {
            subject: unescaped(all, SUBJECT).unwrap_or_default(),
            headers: all.iter().filter(|it| !headers::is_hosts(&it.name)).cloned().collect(),
            stamp: Some(Stamp {
                id: message.header(OUTPUT_ID).and_then(|id| id.parse().ok()).unwrap_or(id),
                hops: message.header(HOPS).and_then(|hops| hops.parse().ok()).unwrap_or(0),
            }),
            payload: message.payload.clone(),
            route: if message.header(IS_CORE).is_some() { Route::Core } else { Route::Stored },
        };
        let timer = Timer { id, due, name: unescaped(all, NAME), output };
        Ok(Self { timer, key: unescaped(all, KEY) })
    }

    /// What goes through the pipeline when it is due, and what a handler sees of a reminder. No
    /// publisher can forge that, since its subject is empty.
    pub fn message(&self) -> Message {
        let block = headers::block(&self.headers());
        let message = Message::decode(None, 1, b"", block, self.timer.output.payload.clone());
        Message { id: self.timer.id, ..message }
    }
}

/// Turns what the broker delivers into [`Scheduled::message`], or marks it as flawed.
pub fn open(delivered: &Message) -> Message {
    match Scheduled::decode(delivered) {
        Ok(scheduled) => {
            let (position, attempt) = (delivered.position.clone(), delivered.attempt);
            Message { position, attempt, ..scheduled.message() }
        }
        Err(reason) => delivered.clone().with_flaw(Failure::new(Cause::Malformed, "", reason)),
    }
}

/// A message that is a timer which has fired, also as a copy or a replay.
#[derive(Clone, Copy)]
pub struct Fired<'a>(&'a Message);

impl<'a> Fired<'a> {
    pub fn of(message: &'a Message) -> Option<Self> {
        (message.subject.is_empty() && message.header(ID).is_some()).then_some(Self(message))
    }

    pub fn key(self) -> Option<String> {
        unescaped(&self.0.headers, KEY)
    }

    pub fn due(self) -> Option<Timestamp> {
        self.0.header(DUE_AT)?.parse().ok()
    }

    pub fn listed_as(self) -> TimerName {
        unescaped(&self.0.headers, NAME).map_or(TimerName::Unnamed(self.0.id), TimerName::Named)
    }

    /// What to publish, unless it is a reminder.
    pub fn output(self) -> Option<Write> {
        self.0.header(SUBJECT)?;
        Some(Scheduled::decode(self.0).ok()?.timer.output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(subject: &str) -> Scheduled {
        let id = Id::random();
        let stamp_id = if subject.is_empty() { id } else { Id::random() };
        let output = Write {
            stamp: Some(Stamp { id: stamp_id, hops: 3 }),
            ..Write::new(subject.into(), vec![Header::new("A", "1")], "x".into(), Route::Stored)
        };
        let (due, name) = ("2030-01-02T03:04:05.678Z".parse().unwrap(), Some(" 50% é ".into()));
        Scheduled { timer: Timer { id, due, name, output }, key: Some("a\r\nB: c".into()) }
    }

    fn delivered(write: &Write) -> Message {
        let block = headers::block(&write.headers);
        Message::decode(None, 2, write.subject.as_bytes(), block, write.payload.clone())
    }

    #[test]
    fn a_timer_comes_back_whole() {
        let subjects = Subjects::new(&Namespace::default(), "p");
        for scheduled in [sample(""), sample("out.é")] {
            let write = subjects.schedule(&scheduled);
            assert!(subjects.is_schedule(&write));
            assert!(Fired::of(&delivered(&write)).is_none());
            let message = open(&delivered(&write));
            assert_eq!(Scheduled::decode(&message).as_ref(), Ok(&scheduled));
            assert_eq!((message.id, message.attempt), (scheduled.timer.id, 2));
            assert_eq!(message.header(SCHEDULE), None);
            let (fired, timer) = (Fired::of(&message).unwrap(), &scheduled.timer);
            assert_eq!((fired.key(), fired.due()), (scheduled.key.clone(), Some(timer.due)));
            assert_eq!(Some(fired.listed_as()), timer.listed_as());
            assert_eq!(fired.output(), Some(timer.output.clone()).filter(|_| !timer.is_reminder()));
        }
    }

    #[test]
    fn what_is_no_timer_is_flawed() {
        let write = Subjects::new(&Namespace::default(), "p").unschedule(Id::random());
        assert!(open(&delivered(&write)).flaw.is_some());
    }
}
