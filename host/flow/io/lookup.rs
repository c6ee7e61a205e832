//! What a flow asks of the broker, who has asked, and what the answer can be.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use jiff::Timestamp;

use crate::dead_letter::Report;
use crate::flow::copier::{Question, Queue};
use crate::flow::held::Slot;
use crate::model::{
    ConsumerName, ConsumerSnapshot, Id, KvEntry, KvExpect, Message, Position, Probe, Snapshot,
    Source,
};
use crate::stored::record;

/// A request to the broker, to be tried once.
#[derive(Debug)]
pub enum Lookup {
    /// Gives [`Found::Snapshot`]. A busy pipeline's includes its output streams now and then.
    Snapshot {
        depth: Depth,
        is_busy: bool,
    },
    /// A snapshot with the queue and these partitions' consumers: [`Found::Partitions`].
    Partitions {
        partitions: Vec<u16>,
        depth: Depth,
        is_busy: bool,
    },
    /// Gives [`Found::Value`] or [`Found::Nothing`].
    Read(ControlKey),
    /// Gives [`Found::Timed`].
    ReadTimed(ControlKey),
    /// Gives [`Found::Done`] or [`Found::Conflict`]. No value deletes the key.
    Write(ControlKey, Option<Bytes>, KvExpect),
    /// The same with a value, but gives [`Found::Revision`] or [`Found::Conflict`].
    Swap(ControlKey, Bytes, KvExpect),
    /// Gives [`Found::Queue`].
    Queue {
        has_census: bool,
    },
    /// The whole message that this stub, replay or advisory stands for, or [`Found::Nothing`].
    /// With the weight that a stub had when it was whole.
    Fetch(Source, Arc<Message>, usize),
    /// The message that the copy at this position carries, or [`Found::Nothing`]. Of a pack it is
    /// this member, or else the pack itself.
    FetchCopy {
        position: Position,
        member: Option<usize>,
        attempt: u32,
    },
    /// Whether this stream still has the copy with this sequence: [`Found::Done`] or [`Found::Nothing`].
    CopyExists(Arc<str>, u64),
    /// Deletes a copy's parts, which match the filter, from this stream.
    FreeCopy(Arc<str>, String),
    /// Whether the source's stream still has this message: [`Found::Done`] or [`Found::Nothing`].
    Exists(Claimant),
    /// Gives [`Found::Gaps`].
    Gaps(Arc<str>, RangeInclusive<u64>),
    /// The first message after a sequence that any filter matches, as the stream's leader knows it:
    /// [`Found::Sequence`] or [`Found::Nothing`].
    NextMessage {
        stream: Arc<str>,
        filters: Arc<[String]>,
        after: u64,
    },
    /// Takes a dedupe key that is free, the claimant's own, or at the revision `replacing`. Gives
    /// [`Found::Done`] or [`Found::Taken`].
    Claim {
        key: Id,
        claimant: Claimant,
        replacing: Option<u64>,
    },
    Mark {
        key: Id,
        claimant: Claimant,
        mark: Mark,
    },
    /// Gives [`Found::Record`].
    Record(record::Name),
    /// Deletes a record's parts that lie before this sequence.
    FreeRecordParts(record::Name, u64),
    /// Tells the run with this id how one of its replays ended.
    Report(Id, Report),
    /// Deletes the stored parts of a dead letter.
    FreeParts(Id),
    Parking(crate::flow::Errand),
    /// Gives [`Found::Route`].
    Route {
        subject: String,
        grants: Vec<String>,
    },
    /// Whether dead letters, and the acks for these consumers, reach their own stream or consumer and
    /// no other: [`Found::Probe`].
    Probe(Vec<Arc<ConsumerName>>),
    DeleteConsumer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The consumer and the pause.
    Quick,
    /// All that the pipeline uses, making again what is missing.
    Full,
}

/// A pipeline's keys in the control bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ControlKey {
    LeaderLease,
    Ledger,
    HandBacks,
    Rate,
    /// Which host has which partitions.
    Partitions,
    PartitionHandBacks(u16),
}

/// A message, and where it is pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claimant {
    pub id: Id,
    pub source: Source,
    pub sequence: u64,
}

/// A change to a dedupe key. All but `Done` do nothing unless the claimant holds the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// A host still has the message. This does nothing to a key that is `Waiting`.
    Running,
    /// No host has it until its retry.
    Waiting,
    Done,
    Free,
}

#[derive(Debug)]
pub enum Found {
    Done,
    Nothing,
    Conflict,
    Probe(Box<Probe>),
    Snapshot(Box<Snapshot>),
    Partitions(Box<crate::model::PartitionsSnapshot>),
    Value(KvEntry),
    Revision(u64),
    Sequence(u64),
    Queue(Box<Queue>),
    /// A key, and the broker's time.
    Timed(Option<KvEntry>, Timestamp),
    /// Those of the sequences that are missing from the middle of the stream.
    Gaps(Vec<u64>),
    Message(Box<Message>),
    /// One that is absent is empty, at revision 0.
    Record(record::Name, Box<record::Stored>),
    Parked(Box<crate::flow::Parked>),
    /// The dedupe key is another message's, or with `None` its work is done.
    Taken(Option<Holder>),
    Route {
        is_stored: bool,
        /// Whether a stream stores any subject of the grants.
        is_grant_stored: bool,
    },
}

/// The unfinished message that has a dedupe key.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub revision: u64,
    /// Absent from a claim that names only an id.
    pub claimant: Option<Claimant>,
    pub is_waiting: bool,
}

#[derive(Debug)]
pub struct LookupId(pub(in crate::flow) Asker);

#[derive(Debug)]
pub(in crate::flow) enum Asker {
    /// The serial tells the answer from a late one to an earlier lookup for the same message.
    Message(Slot, u64),
    Refresher,
    Copier(Question),
    /// With the time at which it asked.
    Gate(Instant),
    Probe,
    Lease,
    Record,
    Rate(u64),
    Parking(u64),
    Route(String),
    Audit(Slot),
    Gaps(Box<ConsumerSnapshot>),
    End(Box<crate::flow::end::Moment>),
    Leaving,
    /// One of the flows of a pipeline with partitions, and its own asker.
    Lane(Box<(crate::flow::partitions::Ticket, Asker)>),
    Renewal(Slot),
    /// For a clean-up that a sweep would do otherwise.
    Nobody,
}
