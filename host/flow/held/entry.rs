//! One held message, and how far it has come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use strum::{EnumCount, EnumDiscriminants};

use crate::dead_letter::{Ending, Report};
use crate::flow::canary::Trial;
use crate::flow::dedupe::Claim;
use crate::flow::io::CallNumber;
use crate::flow::records::Tie;
use crate::flow::shard::Place;
use crate::flow::steps::{Step, Steps};
use crate::flow::unpack::Wrapper;
use crate::flow::verdict::Blame;
use crate::flow::writes::Writes;
use crate::model::{AckHandle, Failure, Id, Message, MessageKey, Settlement};

pub struct Entry {
    pub key: MessageKey,
    pub message: Arc<Message>,
    /// `None` where nothing is acked, or once the consumer that gave it out is gone.
    pub ack: Option<AckHandle>,
    pub renewed_at: Instant,
    pub custody: Custody,
    /// What is left to do.
    pub steps: Steps,
    pub fate: Fate,
    pub writes: Writes,
    /// Its place in its key's queue, for as long as it holds up those behind it.
    pub place: Option<Box<Place>>,
    /// Under `per_key` it has this instead, for as long as it is held.
    pub seat: Option<Box<crate::flow::keys::Seat>>,
    pub claim: Option<Box<Claim>>,
    /// Present while it uses its key's record.
    pub tie: Option<Tie>,
    /// A replay whose change is committed already, and which only owes outputs.
    pub has_receipt: bool,
    /// A replay that has let the stream's backlog go first, which it does only once.
    pub has_given_way: bool,
    pub trial: Trial,
    /// Present if it came as a copy.
    pub wrapper: Option<Box<Wrapper>>,
    /// The deliveries that were no attempt, once the record of hand-backs has been read for it.
    pub refund: Option<i32>,
    /// Its waits since its last attempt, which make the next one longer.
    pub waits: u32,
    /// What to set aside before fetching it.
    pub whole_bytes: usize,
    /// What it counts for in the budget.
    pub(super) bytes: usize,
    pub(super) state: State,
    pub(super) is_failing: bool,
}

/// What a message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumDiscriminants)]
#[strum_discriminants(name(Kind), derive(EnumCount))]
pub enum State {
    /// Nothing: it is between two steps.
    Moving,
    /// Its turn in its key's queue.
    Queued,
    Delayed(Instant, Wait),
    /// Earlier messages that are in no queue: the backlog before a timer or a replay, or those that run again
    /// after a conflict.
    Behind,
    /// It is a pack, and waits for its members.
    Opened,
    /// Room in the budget to be fetched, or for its record.
    Unfetched,
    /// The lookup with this serial, before its call.
    Preparing(u64),
    /// The dispatcher, since then.
    Ready(Instant),
    /// The end of its call, which may still be in the workers' queue.
    Dispatched(CallNumber),
    /// A reading of the record of hand-backs, since then.
    Counting(Instant),
    /// The commit of its verdict, and the end of those before it.
    Committing,
    /// The confirmation of its writes.
    Writing,
    /// The lookup with this serial, after its verdict.
    Finishing(u64),
    /// The connection for its ack, or with `ack = "all"` every earlier message.
    Unacked,
    /// The record of its hand-back, after which it is nak'd with this delay.
    HandingBack(Duration),
}

/// Why a message is delayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Retry,
    /// Its handler met an outage.
    Outage,
    /// The same, and the handler named the delay.
    RetryAfter,
    /// Another message has its dedupe key.
    Twin,
    /// A lookup failed.
    Lookup,
    /// Its dead letter would reach another domain too.
    Astray,
    /// It is a timer, and has fired early by this host's clock.
    Early,
    /// Room in the stream of timers.
    Room,
}

/// Whether the broker would deliver a message again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Custody {
    Broker,
    /// The stream evicted it, or is gone, so the host has the last copy.
    Host {
        was_announced: bool,
    },
    /// Someone deleted it, so it must not start.
    Deleted {
        was_announced: bool,
    },
}

impl Custody {
    pub fn was_announced(self) -> bool {
        matches!(self, Self::Host { was_announced: true } | Self::Deleted { was_announced: true })
    }
}

#[derive(Clone, Debug, Default)]
pub enum Fate {
    #[default]
    Open,
    /// It failed, and the verdict waits for the true number of attempts.
    Failed(Arc<Failure>, Blame),
    Retry(Duration),
    Handled,
    Skipped,
    Gone,
    /// The sequence is the letter's, once that is stored.
    DeadLetter(Arc<Failure>, u64),
    /// Its copy goes on in its place.
    Copied,
    /// It was finished before a hand-back, and needs only its ack.
    FinishedBefore,
}

impl Fate {
    pub fn settlement(&self) -> Settlement {
        match self {
            Self::Handled | Self::Skipped | Self::Gone | Self::Copied | Self::FinishedBefore => {
                Settlement::Ack
            }
            Self::DeadLetter(..) => Settlement::Term,
            Self::Retry(delay) => Settlement::Nak(*delay),
            Self::Open | Self::Failed(..) => Settlement::Nak(Duration::ZERO),
        }
    }
}

impl Entry {
    pub fn state(&self) -> State {
        self.state
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether its next call is still to be handed out.
    pub fn awaits_call(&self) -> bool {
        self.steps.has(Step::Call) || matches!(self.state, State::Ready(_))
    }

    /// Whether it needs only its ack.
    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Unacked | State::HandingBack(_))
            && !matches!(self.fate.settlement(), Settlement::Nak(_))
    }

    /// Whether an outage, a failed lookup or a twin has held it up.
    pub fn has_waited(&self) -> bool {
        self.waits > 0 || self.claim.as_ref().is_some_and(|claim| claim.is_twin())
    }

    /// The hash of its key, while it is in that key's queue and has one.
    pub fn queue_key(&self) -> Option<Id> {
        self.place.as_ref().map_or_else(|| self.seat.as_ref()?.key, |place| place.key)
    }

    pub fn is_in_a_queue(&self) -> bool {
        self.place.is_some() || self.seat.as_ref().is_some_and(|seat| seat.holds_up_others())
    }

    /// Whether the host has only its position.
    pub fn is_stub(&self) -> bool {
        self.steps.has(Step::Fetch)
    }

    /// Whether a nak would bring it again.
    pub fn can_hand_back(&self) -> bool {
        self.custody == Custody::Broker && self.ack.is_some()
    }

    /// For a replay that has ended: the run that queued it, and what to tell that.
    pub fn report(&self) -> Option<(Id, Report)> {
        let replayed = self.message.replayed.as_ref()?;
        let ending = match self.fate {
            Fate::Handled => Ending::Handled,
            Fate::Skipped => Ending::Skipped,
            Fate::DeadLetter(_, sequence) => Ending::DeadLetter(sequence),
            _ => return None,
        };
        Report::of(replayed, ending)
    }

    /// The message is shared with calls and reports, so this copies it if need be.
    /// Its record of hand-backs no longer applies. If that was never read, every delivery may have
    /// been untried.
    pub fn forget_hand_backs(&mut self) {
        if self.refund.replace(0).is_none() {
            self.set_attempt(1);
        }
    }

    pub fn set_attempt(&mut self, attempt: u32) {
        Arc::make_mut(&mut self.message).attempt = attempt;
    }
}
