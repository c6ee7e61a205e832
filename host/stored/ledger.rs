//! What a pipeline's copiers have agreed: its layout, and which message gets which sequence of the
//! queue. It is JSON in the control bucket, and this is version 1.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::copy::{MAX_PACKED, MAX_PARTS};
use crate::config::Layout;
use crate::model::{MessageKey, Source};

const VERSION: u32 = 1;
/// The most that one message adds to a stored ledger.
pub const ROW_BYTES: usize = 64;

/// In the control bucket.
pub fn key(pipeline: &str) -> String {
    format!("copied.{pipeline}")
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    pub head: Head,
    /// For the sequences from [`Head::next`] on, with no gap.
    pub bookings: Vec<Booking>,
    /// Replays and timers that are copied, and whose acks may have been lost.
    pub copied: Vec<MessageKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub layout: Layout,
    /// The copier that stored it.
    pub writer: String,
    pub queue_created: Timestamp,
    /// The queue has had every sequence before this one.
    pub next: u64,
    pub through: Option<Through>,
}

/// Each message of the pipeline's stream up to this one is copied, or has a booking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Through {
    pub sequence: u64,
    /// A message that was stored later is from a stream that was made again.
    pub stored_at_ns: u64,
    /// Another consumer is meant to bring its messages again.
    pub consumer_created: Timestamp,
}

/// One sequence for each of a message's parts, and then one for its copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Booking {
    /// Several for a pack. With none, its messages are gone and its sequences get blanks.
    pub keys: Vec<MessageKey>,
    pub parts: u64,
}

/// The source, or none for a blank; the sequence and the time, each less that of the row before;
/// and the number of parts.
type Row = (Option<char>, i64, i64, u64);
/// In place of the source: a message of the stream that is in one pack with the row before.
const JOINS: char = '+';

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    head: Head,
    bookings: Vec<Row>,
    copied: Vec<Row>,
}

fn initial(source: Source) -> char {
    match source {
        Source::Stream => 's',
        Source::Replay => 'r',
        Source::Timer => 't',
        Source::Advisory => 'a',
        Source::Core => 'c',
        Source::Parked => 'p',
    }
}

fn to_rows(bookings: impl Iterator<Item = Booking>) -> Vec<Row> {
    let (mut rows, mut before) = (Vec::new(), (0, 0));
    for Booking { keys, parts } in bookings {
        rows.extend(keys.is_empty().then_some((None, 0, 0, parts)));
        for (index, key) in keys.into_iter().enumerate() {
            let now = (key.sequence as i64, key.stored_at_ns as i64);
            let (sequence, time) = std::mem::replace(&mut before, now);
            let letter = if index == 0 { initial(key.source) } else { JOINS };
            rows.push((
                Some(letter),
                now.0.wrapping_sub(sequence),
                now.1.wrapping_sub(time),
                parts,
            ));
        }
    }
    rows
}

fn from_rows(rows: Vec<Row>) -> Vec<Booking> {
    let (mut bookings, mut sequence, mut stored_at_ns) = (Vec::<Booking>::new(), 0_u64, 0_u64);
    for (letter, step, pause, parts) in rows {
        sequence = sequence.wrapping_add_signed(step);
        stored_at_ns = stored_at_ns.wrapping_add_signed(pause);
        let key = |source| MessageKey { source, sequence, stored_at_ns };
        let source = Source::ALL.into_iter().find(|source| Some(initial(*source)) == letter);
        match bookings.last_mut().filter(|_| letter == Some(JOINS)) {
            Some(pack) => pack.keys.push(key(Source::Stream)),
            None => bookings.push(Booking { keys: Vec::from_iter(source.map(key)), parts }),
        }
    }
    bookings
}

impl Ledger {
    /// At most how many messages a consumer has delivered that a queue with this last sequence
    /// has not had. `None` if the ledger is about another consumer, or is ahead of this one.
    pub fn uncopied(&self, created: Timestamp, delivered: u64, last_in_queue: u64) -> Option<u64> {
        let is_its_own = |it: &Through| it.consumer_created.duration_since(created).as_secs() == 0;
        let through = self.head.through.filter(is_its_own)?;
        let (mut count, mut end) = (delivered.checked_sub(through.sequence)?, self.head.next);
        for Booking { keys, parts } in &self.bookings {
            end += parts + 1;
            if end - 1 > last_in_queue {
                count += keys.iter().filter(|key| key.source == Source::Stream).count() as u64;
            }
        }
        Some(count)
    }

    pub fn encode(self) -> Vec<u8> {
        let copied = self.copied.into_iter().map(|key| Booking { keys: vec![key], parts: 0 });
        let (bookings, copied) = (to_rows(self.bookings.into_iter()), to_rows(copied));
        serde_json::to_vec(&Stored { version: VERSION, head: self.head, bookings, copied })
            .unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        let open = |Stored { version, head, bookings, copied }| {
            let copied = from_rows(copied).into_iter().flat_map(|booking| booking.keys).collect();
            (version == VERSION).then(|| Self { head, bookings: from_rows(bookings), copied })
        };
        let is_possible = |Booking { keys, parts }: &Booking| match keys.len() {
            0 | 1 => *parts <= MAX_PARTS as u64,
            members => members <= MAX_PACKED && *parts == 0,
        };
        let is_sound = |it: &Self| {
            it.head.next < u64::MAX / 2
                && it.head.layout.is_valid()
                && it.bookings.iter().all(is_possible)
        };
        serde_json::from_slice(bytes).ok().and_then(open).filter(is_sound).ok_or(
            "the ledger of the pipeline's partitions, in the control bucket, is damaged or from \
             a newer version of Caddis; run that version",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../tests/stored/ledger-v1.json");

    #[test]
    fn the_stored_sample_opens() {
        let Ledger { head, bookings, copied } = Ledger::decode(SAMPLE.as_bytes()).unwrap();
        let key = |source, sequence, stored_at_ns| MessageKey { source, sequence, stored_at_ns };
        let booked = [
            (vec![key(Source::Stream, 40, 1_000)], 0),
            (vec![], 0),
            (vec![key(Source::Replay, 3, 900)], 2),
            (vec![key(Source::Stream, 41, 1_003), key(Source::Stream, 42, 1_007)], 0),
        ];
        assert_eq!(bookings, booked.map(|(keys, parts)| Booking { keys, parts }));
        assert_eq!(copied, [key(Source::Timer, 9, 800)]);
        assert_eq!((head.next, head.through.unwrap().sequence), (31, 42));
        assert_eq!(head.layout.to_string(), "16 partitions by `json:/account`");
    }

    #[test]
    fn what_is_unbooked_or_booked_beyond_the_queues_end_is_uncopied() {
        let ledger = Ledger::decode(SAMPLE.as_bytes()).unwrap();
        let created = ledger.head.through.unwrap().consumer_created;
        let counts = [30, 31, 35, 36].map(|last| ledger.uncopied(created, 45, last).unwrap());
        assert_eq!(counts, [6, 5, 5, 3]);
        assert_eq!(ledger.uncopied(created, 41, 36), None);
        assert_eq!(ledger.uncopied(Timestamp::MAX, 45, 36), None);
    }

    #[test]
    fn fuzz_what_opens_is_written_and_read_again_unchanged() {
        crate::fuzz::bytes(&[SAMPLE], |bytes| {
            let Ok(ledger) = Ledger::decode(bytes) else { return };
            assert_eq!(Ledger::decode(&ledger.clone().encode()), Ok(ledger));
        });
    }
}
