//! What goes into a flow, and what comes out.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use smallvec::SmallVec;

use super::copier::{Question, Queue};
use super::held::Slot;
use crate::config::Pipeline;
use crate::dead_letter::Report;
use crate::model::{
    AckCommand, AckPrefix, Amount, Blocker, ConsumerName, ConsumerSnapshot, Failure, Id, KvEntry,
    KvExpect, LinkEvent, Mask, Message, MessageKey, Namespace, Outcomes, Position, Probe, Pull,
    SizeLimits, Snapshot, Source, State, Undelivered, Write, WriteId, WriterEvent,
};
use crate::stored::record;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// By a clock that also counts the time for which the machine was suspended.
    pub instant: Instant,
    pub wall: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub role: Role,
    pub namespace: Namespace,
    pub pipeline: Pipeline,
    pub handler_digest: String,
    pub canary: Option<super::Canary>,
    /// Hides the handler's secrets in the subjects that it chooses.
    pub mask: Mask,
    /// The subjects of the streams that the file declares.
    pub declared_subjects: Vec<String>,
    pub drain_timeout: Duration,
    /// How long the parts of a dead letter are safe from a sweep while the letter is not stored.
    pub parts_grace: Duration,
    /// What a pipeline may hold, unless its settings or large messages need more.
    pub budget: Amount,
}

/// A flow's share of its pipeline's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// All of it, in a pipeline with no partitions.
    Whole,
    /// It reads the pipeline's sources, and copies each message to its partition.
    Copier,
    /// It runs the copies in one partition, which are its [`Source::Stream`].
    Partition(u16),
}

#[derive(Debug)]
pub enum Input {
    /// Only time has passed.
    Tick,
    Link(LinkEvent),
    /// Messages beyond the outcomes were never started.
    Returned(Call, Outcomes),
    Writer(WriterEvent),
    /// Every [`Output::Lookup`] gets exactly one of these.
    Found(LookupId, Result<Found, Blocker>),
    Announced(Announcement),
    /// The new settings must be such that [`Pipeline::can_hot_swap`]. `has_new_handler` is whether
    /// a call might now end in another way.
    Reload {
        settings: Box<Settings>,
        has_new_handler: bool,
    },
    Stop(Stop),
}

/// What the broker or a command tells all who listen. Any of these may be missed.
#[derive(Clone, Copy, Debug)]
pub enum Announcement {
    /// The stream deleted the pending message with this sequence.
    MessageDeleted(u64),
    StreamDeleted(Timestamp),
    /// The pause was set or lifted, a command changed a record, or the connection for lookups came or went.
    Changed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Shutdown,
    /// A reload has removed the pipeline, or starts it anew.
    Reload,
}

#[derive(Debug)]
pub enum Output {
    /// Open the pipeline's own connection, and keep it open.
    Connect,
    Pull(Pull),
    /// Join the queue group, in core mode.
    Listen,
    /// End every pull and subscription.
    Unsubscribe,
    /// The same for the pulls of one flow among several.
    UnsubscribeLane(usize),
    Ack(AckCommand),
    /// Ack these sequences, which the stream has deleted, as if they had come in the delivery with this
    /// number. No real one can give a handle for them.
    AckDeleted {
        prefix: AckPrefix,
        sequences: Vec<u64>,
        number: u64,
    },
    /// Send acks that settle nothing where others were denied, to see whether they still are.
    TryDeniedAcks,
    /// Show the server that the consumer is in use, and take no message. It needs no `Connect`.
    KeepAlive {
        consumer: Arc<ConsumerName>,
    },
    /// Answer with [`LinkEvent::Flushed`].
    Flush,
    /// Queue it for a worker. When a call meets an outage, those in the queue come back unstarted.
    Call(Call),
    /// Return the queued calls unstarted.
    Recall,
    /// Abort every call. None need come back.
    EndCalls,
    /// Calls may start, and reach outside their sandbox, only until then. `None` is not at all.
    Fence(Option<Instant>),
    /// What calls must check their outputs against.
    Sizes(Arc<SizeLimits>),
    Write(WriteId, Arc<Write>),
    Lookup(LookupId, Lookup),
    Report(Event),
    Log(Change),
    Status(Status),
}

#[derive(Debug)]
pub struct Status {
    pub state: State,
    pub blocker: Option<Blocker>,
    pub held: Amount,
    /// Present under `per_key`.
    pub keys: Option<Arc<crate::model::KeysStatus>>,
    /// No call may start once those that have returned since made this many bytes of output.
    pub room_for_outputs: usize,
}

/// Calls are numbered from 1 as they are handed out.
pub type CallNumber = u64;

/// One message is a batch of one.
#[derive(Debug)]
pub struct Call {
    pub(super) number: CallNumber,
    pub(super) slots: SmallVec<[Slot; 1]>,
    pub messages: SmallVec<[Arc<Message>; 1]>,
    /// Without a canary, the live version takes every call.
    pub version: super::Version,
    /// Since when the first of them has been ready.
    pub ready_at: Instant,
}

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
    Parking(super::Errand),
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
    Parked(Box<super::Parked>),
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
pub struct LookupId(pub(super) Asker);

#[derive(Debug)]
pub(super) enum Asker {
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
    End(Box<super::end::Moment>),
    Leaving,
    /// One of the flows of a pipeline with partitions, and its own asker.
    Lane(Box<(super::partitions::Ticket, Asker)>),
    Renewal(Slot),
    /// For a clean-up that a sweep would do otherwise.
    Nobody,
}

/// What happened to a message, for people to read.
#[derive(Debug)]
pub enum Event {
    Published(Arc<Write>),
    Handled(Arc<Message>),
    /// Acked without running, since the work of its dedupe key is done, or it is a delete marker or
    /// on a subject that the pipeline does not read.
    Skipped(Arc<Message>),
    Retrying {
        message: Arc<Message>,
        failure: Arc<Failure>,
        delay: Duration,
    },
    DeadLettered {
        message: Arc<Message>,
        failure: Arc<Failure>,
        sequence: u64,
    },
    /// How a message ended its first call, while the canary with this id ran.
    Trial(Id, crate::stored::tally::Seen),
    /// A core message for which there was no room.
    Shed,
    /// The stream deleted these from the backlog.
    Undelivered(Undelivered),
    /// It was deleted before it ran. If the broker announced that, it has been counted.
    Gone {
        key: MessageKey,
        was_announced: bool,
    },
}

/// What happened to the pipeline, for the log.
#[derive(Debug)]
pub enum Change {
    Active,
    Deposed,
    /// This host now copies messages to their partitions.
    Copying,
    /// This host now has these partitions.
    Partitions(Vec<u16>),
    /// It could not renew its lease on them.
    LeaseEnded,
    GivingWay(Blocker),
    Paused,
    Resumed,
    ConsumerDeleted(String),
    /// The time to drain is over, with this many messages left.
    OutOfTime(usize),
    /// These messages go back to the broker with no record, so each loses an attempt.
    Unrecorded(usize),
    /// The latest progress of this many parked keys is not stored, so some of their messages run again.
    Unsaved(usize),
}

/// The time, and the outputs that have not been taken yet.
pub(super) struct Port {
    pub now: Instant,
    pub wall: Timestamp,
    outputs: VecDeque<Output>,
    serial: u64,
}

impl Port {
    pub fn new(now: Now) -> Self {
        Self { now: now.instant, wall: now.wall, outputs: VecDeque::new(), serial: 0 }
    }

    /// Returns whether time has passed.
    pub fn set_time(&mut self, now: Now) -> bool {
        let has_passed = now.instant > self.now;
        if has_passed {
            self.now = now.instant;
            self.wall = now.wall;
        }
        has_passed
    }

    pub fn push(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub fn next(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn look_up(&mut self, asker: Asker, lookup: Lookup) {
        self.push(Output::Lookup(LookupId(asker), lookup));
    }

    /// A number that was not given before.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Takes back what only the active host may do.
    pub fn withdraw_work(&mut self) {
        self.outputs.retain(|output| {
            !matches!(
                output,
                Output::Call(_)
                    | Output::Write(..)
                    | Output::Ack(_)
                    | Output::Pull(_)
                    | Output::Lookup(LookupId(Asker::Message(..) | Asker::Parking(_)), _)
            )
        });
    }
}
