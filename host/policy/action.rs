//! What the ledger asks its driver to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outage::CallNumber;
use crate::model::{Failure, Id, Message, Signal, Ticket, Write, WriteId};

#[derive(Debug)]
pub enum Action {
    Call(Call),
    Write(WriteId, Arc<Write>),
    /// Encode this dead letter, and pass it to [`super::Ledger::store_dead_letter`].
    DeadLetter(Ticket, Arc<Message>, Arc<Failure>),
    /// Try it until it works, and pass the result to [`super::Ledger::found`].
    Errand(Ticket, Errand),
    Signal(Signal),
    Report(Event),
}

/// One message is a batch of one.
#[derive(Debug)]
pub struct Call {
    pub(super) number: CallNumber,
    pub(super) tickets: Vec<Ticket>,
    pub messages: Vec<Arc<Message>>,
    /// Since when the first of them has been ready.
    pub ready_at: Instant,
}

#[derive(Debug)]
pub enum Errand {
    /// Get the whole message that this stub, replay or advisory stands for.
    Fetch(Arc<Message>),
    /// Delete the stored parts of a dead letter.
    FreeParts(Id),
    /// Change the table of processed keys on behalf of the message with id `owner`.
    Mark { mark: Mark, key: Id, owner: Id },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Claim,
    Done,
    Release,
}

#[derive(Debug)]
pub enum Found {
    Message(Box<Message>),
    /// The stream no longer has the message.
    Nothing,
    Marked,
    /// The key is another message's, or done.
    Taken,
}

/// What happened, for people to read.
#[derive(Debug)]
pub enum Event {
    Published(Arc<Write>),
    Handled(Arc<Message>),
    /// Acked without running, for its dedupe key.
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
    /// A core message for which there was no room.
    Shed,
    /// What a stub or a replay stood for is no longer stored.
    Vanished(Ticket),
}
