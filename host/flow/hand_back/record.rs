//! The stored record of a pipeline's hand-backs. `docs/architecture.md` describes its format.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{ConsumerSnapshot, MessageKey, Source};
use crate::stored::progress::Progress;

const VERSION: u32 = 1;
const MAX_NOTES: usize = 200_000;
const MAX_WRITERS: usize = 32;

/// What the broker does not know about a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// Its delivery count less its attempt. Retries in a host's memory make it negative.
    pub refund: i32,
    /// It needs only its ack.
    pub is_finished: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Names the latest hand-backs, so that one whose answer was lost is not added twice.
    writers: Vec<u64>,
    consumers: BTreeMap<Source, Notes>,
    /// For a partition.
    pub progress: Option<Progress>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Notes {
    /// These two keep the notes from applying to a consumer or a stream that was made again.
    created: Timestamp,
    latest_stored_at_ns: u64,
    by_sequence: BTreeMap<u64, Note>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    writers: Vec<u64>,
    consumers: BTreeMap<Source, StoredNotes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    progress: Option<Progress>,
}

#[derive(Serialize, Deserialize)]
struct StoredNotes {
    created: Timestamp,
    latest_stored_at_ns: u64,
    runs: Vec<Run>,
}

/// The sequences skipped since the run before, its length, its refund, and 1 if it is finished.
type Run = (u64, u64, i32, u8);

impl Record {
    pub fn note(&self, key: MessageKey, consumer: &ConsumerSnapshot) -> Note {
        let notes = self.consumers.get(&key.source).filter(|notes| {
            consumer.was_created_at(notes.created) && key.stored_at_ns <= notes.latest_stored_at_ns
        });
        notes.and_then(|notes| notes.by_sequence.get(&key.sequence)).copied().unwrap_or_default()
    }

    pub fn has_writer(&self, writer: u64) -> bool {
        self.writers.contains(&writer)
    }

    pub fn add_writer(&mut self, writer: u64) {
        self.writers.insert(0, writer);
        self.writers.truncate(MAX_WRITERS);
    }

    /// Adds to what is noted of each message, and forgets those that are settled.
    pub fn add(
        &mut self,
        source: Source,
        consumer: &ConsumerSnapshot,
        changes: impl IntoIterator<Item = (MessageKey, Note)>,
    ) {
        let notes = self.consumers.entry(source).or_default();
        if !consumer.was_created_at(notes.created) {
            *notes = Notes { created: consumer.created, ..Notes::default() };
        }
        notes.by_sequence.retain(|sequence, _| *sequence > consumer.floor);
        for (key, change) in changes {
            notes.latest_stored_at_ns = notes.latest_stored_at_ns.max(key.stored_at_ns);
            let note = notes.by_sequence.entry(key.sequence).or_default();
            note.refund = note.refund.saturating_add(change.refund);
            note.is_finished |= change.is_finished;
        }
    }

    /// Leaves out the lowest sequences if they would not fit.
    pub fn encode(&self, max_bytes: usize) -> Vec<u8> {
        let mut most = MAX_NOTES;
        loop {
            let consumers =
                self.consumers.iter().map(|(source, notes)| (*source, notes.store(most)));
            let (writers, consumers) = (self.writers.clone(), consumers.collect());
            let progress = self.progress.clone();
            let bytes =
                serde_json::to_vec(&Stored { version: VERSION, writers, consumers, progress });
            match bytes.unwrap_or_default() {
                bytes if bytes.len() <= max_bytes || most == 0 => return bytes,
                _ => most /= 2,
            }
        }
    }

    /// What cannot be read counts as no record, which costs attempts and loses nothing.
    pub fn decode(bytes: &[u8]) -> Self {
        let Ok(Stored { version: VERSION, writers, consumers, progress }) =
            serde_json::from_slice(bytes)
        else {
            return Self::default();
        };
        let consumers = consumers.into_iter().map(|(source, notes)| (source, notes.load()));
        Self { writers, consumers: consumers.collect(), progress }
    }
}

impl Notes {
    fn store(&self, most: usize) -> StoredNotes {
        let (mut runs, mut next): (Vec<Run>, u64) = (Vec::new(), 0);
        let kept = self.by_sequence.iter().skip(self.by_sequence.len().saturating_sub(most));
        for (sequence, note) in kept {
            let (skipped, content) = (sequence - next, (note.refund, u8::from(note.is_finished)));
            match runs.last_mut() {
                Some(run) if skipped == 0 && (run.2, run.3) == content => run.1 += 1,
                _ => runs.push((skipped, 1, content.0, content.1)),
            }
            next = sequence.saturating_add(1);
        }
        StoredNotes { created: self.created, latest_stored_at_ns: self.latest_stored_at_ns, runs }
    }
}

impl StoredNotes {
    fn load(self) -> Notes {
        let mut next = 0_u64;
        let notes = self.runs.into_iter().flat_map(|(skipped, length, refund, finished)| {
            let first = next.saturating_add(skipped);
            next = first.saturating_add(length);
            (first..next)
                .map(move |sequence| (sequence, Note { refund, is_finished: finished == 1 }))
        });
        Notes {
            created: self.created,
            latest_stored_at_ns: self.latest_stored_at_ns,
            by_sequence: notes.take(MAX_NOTES).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"version":1,"writers":[7],"consumers":{"stream":{"created":"1970-01-01T00:00:00Z","latest_stored_at_ns":90,"runs":[[4,2,1,0],[0,1,-2,0],[2,1,1,1]]}}}"#;

    fn key(sequence: u64) -> MessageKey {
        MessageKey { source: Source::Stream, sequence, stored_at_ns: 10 * sequence }
    }

    fn note(refund: i32, is_finished: bool) -> Note {
        Note { refund, is_finished }
    }

    #[test]
    fn the_format_is_fixed() {
        let mut record = Record::default();
        let notes = [(4, 1, false), (5, 1, false), (6, -2, false), (9, 1, true)];
        let notes = notes.map(|(sequence, refund, done)| (key(sequence), note(refund, done)));
        record.add(Source::Stream, &ConsumerSnapshot::default(), notes);
        record.add_writer(7);
        assert_eq!(str::from_utf8(&record.encode(1_000)), Ok(FORMAT_1));
        assert_eq!(Record::decode(FORMAT_1.as_bytes()), record);
    }

    #[test]
    fn notes_are_for_one_consumer_of_one_stream() {
        let (record, same) = (Record::decode(FORMAT_1.as_bytes()), ConsumerSnapshot::default());
        let remade = ConsumerSnapshot { created: Timestamp::constant(5, 0), ..same.clone() };
        assert_eq!(record.note(key(9), &same), note(1, true));
        assert_eq!(record.note(key(9), &remade), Note::default());
        assert_eq!(record.note(MessageKey { stored_at_ns: 91, ..key(9) }, &same), Note::default());
    }

    #[test]
    fn a_record_that_is_too_large_keeps_its_newest_notes() {
        let (mut record, consumer) = (Record::default(), ConsumerSnapshot::default());
        record.add(Source::Stream, &consumer, (1..5_000).map(|n| (key(2 * n), note(1, false))));
        let bytes = record.encode(10_000);
        assert!((2_500..=10_000).contains(&bytes.len()), "{}", bytes.len());
        let notes = [2, 9_998].map(|n| Record::decode(&bytes).note(key(n), &consumer).refund);
        assert_eq!(notes, [0, 1]);
    }

    #[test]
    fn fuzz_any_record_is_bounded_and_stores_as_it_reads() {
        crate::fuzz::bytes(&[FORMAT_1], |bytes| {
            let record = Record::decode(bytes);
            let notes = record.consumers.values().map(|notes| notes.by_sequence.len());
            assert!(notes.max().unwrap_or(0) <= MAX_NOTES);
            assert_eq!(Record::decode(&record.encode(usize::MAX)), record);
        });
    }
}
