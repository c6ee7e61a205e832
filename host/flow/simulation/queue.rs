//! A model of the queue between a copier and the partitions, which checks each copy that it stores.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::account::{Invariant, Kind};
use super::broker::{Broker, DURABLE, MAX_PAYLOAD};
use crate::flow::{self, Census};
use crate::model::*;
use crate::stored::copy::{self, Content};
use crate::stored::ledger::ROW_BYTES;
use crate::stored::timer::Fired;

/// Replays and timers may take a quarter of the largest ledger.
const REMEMBERED: usize = (MAX_PAYLOAD / ROW_BYTES).div_ceil(4);

pub struct Queue {
    /// The subject and the payload at each sequence.
    pub stored: BTreeMap<u64, (String, Bytes)>,
    pub last_sequence: u64,
    pub max_messages: usize,
    /// When each item was last copied.
    pub copied: BTreeMap<usize, Duration>,
    /// How often each replay or timer has been queued, less its copies.
    pub spare: BTreeMap<usize, u32>,
    /// Where each key's messages have gone.
    pub homes: BTreeMap<u16, u16>,
    /// The replays and timers in the order of their copies.
    pub others: Vec<usize>,
    /// How many messages have come in packs.
    pub packed: usize,
    /// One in this many writes is lost, as in a change of leader, and as many answers.
    pub loses_one_in: Option<u8>,
    pub ignores_expectations: bool,
    /// Its messages are out of order then, but none may be lost or doubled.
    pub had_strangers: bool,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            stored: BTreeMap::new(),
            last_sequence: 0,
            max_messages: 1_000,
            copied: BTreeMap::new(),
            spare: BTreeMap::new(),
            homes: BTreeMap::new(),
            others: Vec::new(),
            packed: 0,
            loses_one_in: None,
            ignores_expectations: false,
            had_strangers: false,
        }
    }
}

/// `None` for a part.
pub fn partition(subject: &str) -> Option<u16> {
    let (partition, size) = subject.strip_prefix("caddis.queue.p.")?.split_once('.')?;
    size.parse::<u8>().ok().and(partition.parse().ok())
}

impl Queue {
    pub fn append(&mut self, subject: String, payload: Bytes) -> u64 {
        self.last_sequence += 1;
        self.stored.insert(self.last_sequence, (subject, payload));
        self.last_sequence
    }

    /// The copy as it is delivered.
    pub fn copy(&self, sequence: u64, attempt: u32) -> Option<Message> {
        let (subject, payload) = self.stored.get(&sequence)?;
        let position =
            Position { stream: "CADDIS_QUEUE_p".into(), sequence, stored_at_ns: sequence };
        Some(Message::decode(
            Some(position),
            attempt,
            subject.as_bytes(),
            Bytes::new(),
            payload.clone(),
        ))
    }

    /// The messages that it carries.
    pub fn open(&self, sequence: u64, attempt: u32) -> Vec<Message> {
        match self.copy(sequence, attempt).map(|copy| (copy::decode(&copy), copy)) {
            Some((Content::Pack(pack), copy)) => pack.messages(&copy).collect(),
            _ => Vec::from_iter(self.fetch(sequence, None, attempt)),
        }
    }

    pub fn fetch(&self, sequence: u64, member: Option<usize>, attempt: u32) -> Option<Message> {
        let copy = self.copy(sequence, attempt)?;
        match copy::decode(&copy) {
            Content::Whole(message) => Some(*message),
            Content::InParts(parts) => {
                let part =
                    |subject| Some(self.stored.values().find(|it| it.0 == subject)?.1.clone());
                Some(parts.join(&copy, &parts.subjects().map(part).collect::<Option<Vec<_>>>()?))
            }
            Content::Pack(pack) => pack.select(&copy, member),
            Content::Blank => None,
        }
    }

    pub fn purge(&mut self, filter: &str) {
        self.stored.retain(|_, (subject, _)| !subject::covers(filter, subject));
    }
}

impl Broker {
    pub fn loses(&mut self, write: &Write) -> bool {
        let one_in = self.queue.loses_one_in.filter(|_| write.subject.starts_with("caddis.queue"));
        one_in.is_some_and(|one_in| self.random.u8(..one_in) == 0)
    }

    pub fn store_copy(&mut self, write: &Write) -> Answer {
        let queue = &mut self.queue;
        let expected = headers::find(&write.headers, "Nats-Expected-Last-Sequence").unwrap();
        if expected != queue.last_sequence.to_string() && !queue.ignores_expectations {
            return Answer::Conflict;
        }
        if queue.stored.len() >= queue.max_messages {
            return Answer::Refused(Scope::Room, "maximum messages exceeded".into());
        }
        assert!(write.size() <= MAX_PAYLOAD, "a copy is too large for the broker");
        let sequence = queue.append(write.subject.clone(), write.payload.clone());
        if let Some(partition) = partition(&write.subject) {
            let messages = queue.open(sequence, 1);
            // Without the expectation, a copy can be stored though its parts were lost.
            let is_counted = write.subject.ends_with(&format!(".{}", messages.len()));
            assert!(is_counted || queue.ignores_expectations, "a copy is miscounted");
            queue.packed += if messages.len() > 1 { messages.len() } else { 0 };
            messages.iter().for_each(|message| self.check_copy(message, partition));
            self.add_copy(partition, sequence);
        }
        Answer::Stored(sequence, Keeper::new("CADDIS_QUEUE_p", self.domain))
    }

    fn check_copy(&mut self, message: &Message, partition: u16) {
        let (index, queue, account) = (self.ids[&message.id], &mut self.queue, &mut self.account);
        let item = &account.items[index];
        // A consumer that is made again brings what it had not seen acked, and a host may take a
        // while to notice.
        let remade_at = self.consumers[DURABLE].created;
        let before = queue.copied.insert(index, self.now);
        let may_repeat = !remade_at.is_zero() && !item.is_replay && item.published_at <= remade_at;
        let spare = queue.spare.entry(index).or_default();
        let may_repeat = may_repeat || *spare > 0 || item.alarm.is_some();
        *spare = spare.saturating_sub(1);
        // The ledger has room for only so many replays whose acks may have been lost.
        let is_forgotten = !queue.others.iter().rev().take(REMEMBERED).any(|it| *it == index);
        let may_repeat = may_repeat || item.is_replay && item.is_disturbed && is_forgotten;
        queue.others.extend((item.is_replay || item.alarm.is_some()).then_some(index));
        let is_at_home = *queue.homes.entry(item.key).or_insert(partition) == partition;
        let is_missing = |earlier: usize| {
            let other = &account.items[earlier];
            let is_exempt = other.is_replay || other.is_excused || other.kind == Kind::Marker;
            let is_elsewhere = queue.homes.get(&other.key) != Some(&partition);
            !is_exempt && !is_elsewhere && !queue.copied.contains_key(&earlier)
        };
        let is_in_turn = match &item.alarm {
            Some(alarm) if message.replayed.is_none() => {
                let is_earlier = |it: &usize| account.items[*it].published_at < alarm.due;
                !(0..account.items.len()).filter(is_earlier).any(is_missing)
            }
            _ => item.is_replay || queue.had_strangers || !(0..index).any(is_missing),
        };
        let is_whole = item.kind == Kind::Marker || message.payload.len() == item.bytes;
        let is_whole = is_whole && message.replayed.is_some() == item.is_replay;
        let is_timer = item.alarm.is_some();
        let is_whole = if is_timer { Fired::of(message).is_some() } else { is_whole };
        for (invariant, holds, what) in [
            (Invariant::NoRerun, before.is_none() || may_repeat, "was copied twice"),
            (Invariant::InOrder, is_in_turn, "was copied before an earlier one"),
            (Invariant::InOrder, is_at_home, "went to another partition than its key"),
            (Invariant::NothingLost, is_whole, "was copied in part"),
        ] {
            account.check(invariant, holds, |it| {
                format!("message {index} {what}: {:?}", it.items[index])
            });
        }
        account.progress_at = self.now;
    }

    pub fn describe_queue(&self, has_census: bool) -> flow::Queue {
        let stored = &self.queue.stored;
        let mut sequences = BTreeMap::<u16, Vec<u64>>::new();
        for (sequence, (subject, _)) in stored {
            partition(subject)
                .into_iter()
                .for_each(|it| sequences.entry(it).or_default().push(*sequence));
        }
        let census =
            sequences.into_iter().max_by_key(|(_, all)| all.len()).map(|(partition, all)| Census {
                partition,
                messages: all.len(),
                oldest: self.queue.fetch(all[0], Some(0), 1),
            });
        flow::Queue {
            created: Default::default(),
            last_sequence: self.queue.last_sequence,
            held: Amount {
                messages: stored.len(),
                bytes: stored.values().map(|it| it.1.len()).sum(),
            },
            limit: Amount { messages: self.queue.max_messages, bytes: usize::MAX },
            census: has_census.then(|| census.unwrap_or_default()),
        }
    }
}
