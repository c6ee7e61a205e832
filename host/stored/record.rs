//! A key's record: its value, its listed timers, and how far its messages have been applied.
//!
//! JetStream cannot commit across streams, or together with an ack. So one compare-and-set of the
//! record is the commit, and the record holds what is still to be published after it.
//!
//! A stored record is a version byte, a byte for its form, and postcard. The order of fields and
//! variants is therefore part of the format, also in the types that these hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::headers::EXPECTED_LAST_ON_SUBJECT;
use crate::model::{Header, Id, IdBuilder, Namespace, Position, Replayed, Route, TimerName, Write};

const VERSION: u8 = 1;
const WHOLE: u8 = 0;
const IN_PARTS: u8 = 1;
/// The API answers in base64, so a message this much below `max_payload` can be read in every way.
const SHARE_OF_MAX_PAYLOAD: usize = 2;
/// A key is stored in its record, and in a header of each of its timers.
pub const MAX_KEY_BYTES: usize = 1_024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub key: Arc<str>,
    pub value: Option<Bytes>,
    /// When the value was set, in milliseconds since the Unix epoch.
    pub set_at_ms: i64,
    pub applied: Option<Applied>,
    /// A timer that fires takes effect only if it is listed here, by its id.
    pub timers: Arc<BTreeMap<TimerName, Id>>,
    /// These follow the rest in the stored form.
    #[serde(skip)]
    pub turns: Vec<Turn>,
}

/// The key's messages up to here have had their turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applied {
    pub stream: Arc<str>,
    pub sequence: u64,
    /// The latest time of any of them, since a stream's clock can go back.
    pub stored_at_ns: u64,
}

/// A message whose verdict is committed, and what may still have to be stored for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turn {
    pub id: Id,
    pub replays: u32,
    pub origin: Origin,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// A replay or a timer. Its turn is taken out of the record when it is finished.
    Queue,
    /// Its turn is finished once a later message of the stream is applied.
    Stream,
    /// A replay or a timer whose host died. A later turn has a copy of its outputs.
    Overtaken,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Handled(Vec<Write>),
    DeadLetter { cause: String, code: String, reason: String },
}

/// What a record is stored under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    /// The key's hash.
    Key(Id),
    /// The id of a message that was applied although it has or had a dead letter. Its position is
    /// old, so only this keeps a replay from applying it again. It has a turn if outputs are owed.
    Receipt(Id),
}

impl Name {
    /// The receipt of one replay that has failed. Its ack may be lost, and it must not then run again
    /// ahead of later messages, which may owe outputs.
    pub fn of_failed(replay: &Replayed) -> Self {
        Self::Receipt(IdBuilder::default().bytes("failed").id(replay.delivery).finish())
    }
}

/// A record as it was read.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub record: Record,
    /// The sequence of its message, or 0 if there is none.
    pub revision: u64,
    pub has_parts: bool,
}

/// What the message under a record's own subject holds.
#[derive(Debug)]
pub enum Head {
    Whole(Record),
    InParts(Parts),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Parts {
    /// Of the content, so that two writers never mix their parts.
    pub hash: Id,
    pub count: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it has format version {0}; upgrade Caddis to read it")]
    Newer(u8),
    #[error("it is damaged, or Caddis did not write it")]
    Damaged,
}

/// The subjects of one pipeline's records.
#[derive(Clone, Debug)]
pub struct Subjects {
    prefix: String,
}

impl Subjects {
    pub fn new(namespace: &Namespace, pipeline: &str) -> Self {
        Self { prefix: namespace.state_subject(pipeline, "") }
    }

    pub fn head(&self, name: Name) -> String {
        let (kind, id) = match name {
            Name::Key(id) => ("key.", id),
            Name::Receipt(id) => ("receipt.", id),
        };
        [&self.prefix, kind, str::from_utf8(&id.hex()).unwrap_or_default()].concat()
    }

    pub fn part(&self, name: Name, hash: Id, index: u32) -> String {
        self.under_parts(name, &format!("{hash}.{index}"))
    }

    /// A filter for the parts of every version of the record.
    pub fn all_parts(&self, name: Name) -> String {
        self.under_parts(name, ">")
    }

    /// Filters for the parts of all records.
    pub fn parts_of_all(&self) -> [String; 2] {
        ["part", "receipt-part"].map(|kind| format!("{}{kind}.>", self.prefix))
    }

    /// The record whose own subject this is.
    pub fn name_in(&self, subject: &str) -> Option<Name> {
        match subject.strip_prefix(&self.prefix)?.split_once('.')? {
            ("key", id) => id.parse().ok().map(Name::Key),
            ("receipt", id) => id.parse().ok().map(Name::Receipt),
            _ => None,
        }
    }

    /// The record that a part's subject belongs to, and the hash of its version.
    pub fn owner_of(&self, subject: &str) -> Option<(Name, Id)> {
        let mut tokens = subject.strip_prefix(&self.prefix)?.split('.');
        let name = match tokens.next()? {
            "part" => Name::Key,
            "receipt-part" => Name::Receipt,
            _ => return None,
        };
        Some((name(tokens.next()?.parse().ok()?), tokens.next()?.parse().ok()?))
    }

    fn under_parts(&self, name: Name, rest: &str) -> String {
        match name {
            Name::Key(id) => format!("{}part.{id}.{rest}", self.prefix),
            Name::Receipt(id) => format!("{}receipt-part.{id}.{rest}", self.prefix),
        }
    }

    /// The writes that store `encoded`, one after the other. The last is the commit, which fails
    /// unless the record is at `revision`, where that is given.
    pub fn writes(
        &self,
        name: Name,
        encoded: Vec<u8>,
        revision: Option<u64>,
        max_payload: usize,
    ) -> Vec<Write> {
        let (mut content, most) = (Bytes::from(encoded), max_payload / SHARE_OF_MAX_PAYLOAD);
        let mut writes = Vec::with_capacity(1);
        if content.len() > most {
            let hash = IdBuilder::default().bytes(&content).finish();
            for (part, index) in content.chunks(most.max(1)).zip(0..) {
                let subject = self.part(name, hash, index);
                writes.push(Write::new(subject, vec![], content.slice_ref(part), Route::Stored));
            }
            content = encode(IN_PARTS, &Parts { hash, count: writes.len() as u32 }, 32).into();
        }
        let expected = revision.map(|it| Header::new(EXPECTED_LAST_ON_SUBJECT, it.to_string()));
        writes.push(Write::new(self.head(name), Vec::from_iter(expected), content, Route::Stored));
        writes
    }
}

fn encode(form: u8, content: &impl Serialize, bytes: usize) -> Vec<u8> {
    let mut encoded = Vec::with_capacity(bytes);
    encoded.extend([VERSION, form]);
    // It fails only on types that postcard cannot take, which these are not.
    postcard::to_extend(content, encoded).unwrap_or_default()
}

impl Head {
    pub fn decode(payload: &[u8]) -> Result<Self, Unreadable> {
        fn whole<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Unreadable> {
            match postcard::take_from_bytes(bytes) {
                Ok((content, [])) => Ok(content),
                _ => Err(Unreadable::Damaged),
            }
        }
        match payload {
            [VERSION, WHOLE, rest @ ..] => {
                whole(rest).map(|(record, turns)| Self::Whole(Record { turns, ..record }))
            }
            [VERSION, IN_PARTS, rest @ ..] => whole(rest).map(Self::InParts),
            // Text begins with a higher byte.
            [version @ 2..32, ..] => Err(Unreadable::Newer(*version)),
            _ => Err(Unreadable::Damaged),
        }
    }
}

impl Parts {
    /// `content` is all the parts, joined.
    pub fn decode(&self, content: &[u8]) -> Result<Record, Unreadable> {
        match Head::decode(content)? {
            Head::Whole(record) if IdBuilder::default().bytes(content).finish() == self.hash => {
                Ok(record)
            }
            _ => Err(Unreadable::Damaged),
        }
    }
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        self.encode_with([])
    }

    /// With more turns after its own.
    pub fn encode_with<'a>(&'a self, more: impl IntoIterator<Item = &'a Turn>) -> Vec<u8> {
        let turns = Vec::from_iter(self.turns.iter().chain(more));
        let value = self.value.as_ref().map_or(0, Bytes::len);
        let in_turns: usize = turns.iter().map(|turn| turn.weight()).sum();
        encode(WHOLE, &(self, turns), 64 + self.key.len() + value + in_turns)
    }

    /// The value, unless it has expired.
    pub fn value_at(&self, now: Timestamp, ttl: Option<Duration>) -> Option<&Bytes> {
        let age_ms = i128::from(now.as_millisecond()) - i128::from(self.set_at_ms);
        self.value.as_ref().filter(|_| ttl.is_none_or(|ttl| age_ms < ttl.as_millis() as i128))
    }

    pub fn set_value(&mut self, value: Option<Bytes>, now: Timestamp) {
        self.value = value;
        self.set_at_ms = now.as_millisecond();
    }

    /// In a stream that was made again the sequences begin anew, and the times are later.
    pub fn covers(&self, position: &Position) -> bool {
        self.applied.as_ref().is_some_and(|applied| {
            position.sequence <= applied.sequence
                && position.stored_at_ns <= applied.stored_at_ns
                && position.stream == applied.stream
        })
    }

    pub fn cover(&mut self, Position { stream, sequence, stored_at_ns }: &Position) {
        match self.applied.as_mut().filter(|applied| applied.stream == *stream) {
            Some(applied) => {
                applied.sequence = *sequence;
                applied.stored_at_ns = applied.stored_at_ns.max(*stored_at_ns);
            }
            None => {
                let (stream, sequence, stored_at_ns) = (stream.clone(), *sequence, *stored_at_ns);
                self.applied = Some(Applied { stream, sequence, stored_at_ns });
            }
        }
    }

    /// The memory that holding it takes.
    pub fn weight(&self) -> usize {
        // A tree's node has room for eleven entries, and is at least half full.
        const TIMER: usize = 2 * size_of::<(TimerName, Id)>();
        let name = |name: &TimerName| if let TimerName::Named(it) = name { it.len() } else { 0 };
        let timers = match self.timers.len() {
            0 => 0,
            count => count.max(6) * TIMER + self.timers.keys().map(name).sum::<usize>(),
        };
        // The second term is what the allocations around its fields take.
        size_of::<Self>()
            + 160
            + self.key.len()
            + self.value.as_ref().map_or(0, Bytes::len)
            + timers
            + self.turns.iter().map(Turn::weight).sum::<usize>()
    }
}

impl Turn {
    /// The memory that holding it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match &self.verdict {
                Verdict::Handled(writes) => writes.iter().map(Write::weight).sum(),
                Verdict::DeadLetter { cause, code, reason } => {
                    cause.len() + code.len() + reason.len()
                }
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Stamp;

    fn at(stream: &str, sequence: u64, stored_at_ns: u64) -> Position {
        Position { stream: stream.into(), sequence, stored_at_ns }
    }

    fn sample() -> Record {
        let id = |number| IdBuilder::default().number(number).finish();
        let output = Write {
            stamp: Some(Stamp { id: id(1), hops: 2 }),
            ..Write::new("out".into(), vec![Header::new("A", "1")], "x".into(), Route::Stored)
        };
        let (cause, code, reason) = ("reject".into(), "late".into(), "too late".into());
        let verdicts =
            [Verdict::Handled(vec![output]), Verdict::DeadLetter { cause, code, reason }];
        let turn = |verdict| Turn { id: id(2), replays: 0, origin: Origin::Stream, verdict };
        let timers = [(TimerName::Named("é".into()), id(3)), (TimerName::Unnamed(id(4)), id(4))];
        let mut record = Record {
            key: "a b".into(),
            timers: Arc::new(timers.into()),
            turns: verdicts.map(turn).into(),
            ..Record::default()
        };
        record.set_value(Some(vec![0xff; 300].into()), Timestamp::from_second(60).unwrap());
        record.cover(&at("IN", 7, 70));
        record
    }

    #[test]
    fn a_large_record_goes_in_parts_that_are_checked() {
        let (subjects, name) = (Subjects::new(&Namespace::default(), "p"), Name::Key(Id::random()));
        let writes = subjects.writes(name, sample().encode(), Some(4), 200);
        let (head, parts) = writes.split_last().unwrap();
        assert_eq!(head.headers, [Header::new(EXPECTED_LAST_ON_SUBJECT, "4")]);
        assert!(writes.iter().all(|write| write.payload.len() <= 100));
        let Ok(Head::InParts(listed)) = Head::decode(&head.payload) else { panic!() };
        assert_eq!(parts[1].subject, subjects.part(name, listed.hash, 1));
        let mut content: Vec<u8> = parts.iter().flat_map(|part| part.payload.to_vec()).collect();
        assert_eq!(
            (listed.count as usize, listed.decode(&content).unwrap()),
            (parts.len(), sample())
        );
        content[100] = 0;
        assert!(listed.decode(&content).is_err());
    }

    #[test]
    fn covers_what_was_applied_and_nothing_of_another_stream() {
        let mut record = sample();
        // The stream's clock has gone back.
        record.cover(&at("IN", 8, 60));
        assert!(record.covers(&at("IN", 7, 70)) && record.covers(&at("IN", 8, 60)));
        for later in [at("IN", 9, 61), at("IN", 1, 71), at("OTHER", 1, 1)] {
            assert!(!record.covers(&later), "{later:?}");
        }
        record.cover(&at("IN", 1, 71));
        assert!(record.covers(&at("IN", 1, 71)) && !record.covers(&at("IN", 2, 71)));
    }

    #[test]
    fn a_value_expires_after_its_ttl() {
        let is_live = |second, ttl: Option<u64>| {
            let now = Timestamp::from_second(second).unwrap();
            sample().value_at(now, ttl.map(Duration::from_secs)).is_some()
        };
        assert!(is_live(69, Some(10)) && is_live(1 << 30, None) && !is_live(70, Some(10)));
    }

    #[test]
    fn fuzz_what_decodes_is_encoded_and_read_again_unchanged() {
        crate::fuzz::bytes(&[sample().encode(), Record::default().encode()], |payload| {
            let Ok(Head::Whole(record)) = Head::decode(payload) else { return };
            assert!(matches!(Head::decode(&record.encode()), Ok(Head::Whole(it)) if it == record));
        });
        assert!(matches!(Head::decode(&[2, 0]), Err(Unreadable::Newer(2))));
    }
}
