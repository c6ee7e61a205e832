//! What goes into a flow, and what comes out.

mod lookup;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use smallvec::SmallVec;

pub(super) use lookup::Asker;
pub use lookup::{Claimant, ControlKey, Depth, Found, Holder, Lookup, LookupId, Mark};

use super::held::Slot;
use crate::config::Pipeline;
use crate::model::{
    AckCommand, AckPrefix, Amount, Blocker, ConsumerName, Failure, Id, LinkEvent, Mask, Message,
    MessageKey, Namespace, Outcomes, Pull, SizeLimits, State, Undelivered, Write, WriteId,
    WriterEvent,
};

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
