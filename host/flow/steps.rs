//! What is left to do for one message. It is planned at admission, and again at the verdict.

use super::held::{Entry, Fate};
use crate::config::Pipeline;
use crate::model::Source;

/// Steps are taken in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Step {
    /// Take the message out of its copy.
    Unpack,
    /// Get the whole message that a stub, a replay or an advisory stands for.
    Fetch,
    /// Wait until every earlier copy is open.
    Open,
    /// Wait until a timer that has fired is due here too, and the backlog before it has been read.
    Due,
    /// Choose the steps up to the call, which takes the whole message.
    Plan,
    /// Copy it to its partition, where it takes the steps that follow.
    Copy,
    /// Wait for its turn in its key's queue.
    Queue,
    /// Wait for the page that parks it. Only a message that had to be fetched for that takes this step.
    Park,
    /// Read its key's record.
    Load,
    /// Take its dedupe key.
    Claim,
    /// Make a dead letter of it without a call: it has a flaw, or a stopping host has its last copy.
    Reject,
    Call,
    /// Take up its verdict, once its key's record has that committed.
    Publish,
    /// Store its outputs or its dead letter.
    Write,
    /// Tell whoever queued a replay how it ended. This is before `Mark`, after which a crash would
    /// turn a success into a skip.
    Report,
    /// Mark its dedupe key as done, as free, or as waiting for a retry.
    Mark,
    /// Take its turn out of its key's record. This is after `Mark`, which a crash must not skip.
    Tidy,
    /// Delete the stored parts of a replay. This is before the ack, so that a crash leaks nothing.
    FreeParts,
    /// Likewise, the parts of the copy that it came in.
    FreeCopy,
    Settle,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Steps(u32);

impl Steps {
    pub fn of(steps: &[(Step, bool)]) -> Self {
        Self(steps.iter().map(|(step, is_needed)| u32::from(*is_needed) << *step as u32).sum())
    }

    pub fn next(self) -> Option<Step> {
        Step::from_repr(self.0.trailing_zeros())
    }

    pub fn has(self, step: Step) -> bool {
        self.0 & 1 << step as u32 != 0
    }

    pub fn add(&mut self, step: Step) {
        self.0 |= 1 << step as u32;
    }

    pub fn remove(&mut self, step: Step) {
        self.0 &= !(1 << step as u32);
    }
}

pub fn at_admission(source: Source) -> Steps {
    let stands_for_another = matches!(source, Source::Replay | Source::Advisory);
    Steps::of(&[
        (Step::Fetch, stands_for_another),
        (Step::Due, source == Source::Timer),
        (Step::Plan, true),
        (Step::Call, true),
    ])
}

pub fn before_call(settings: &Pipeline, entry: &Entry) -> Steps {
    let is_sound = entry.message.flaw.is_none();
    Steps::of(&[
        (Step::Queue, is_sound && settings.key().is_some()),
        (Step::Load, is_sound && settings.has_records()),
        (Step::Claim, is_sound && entry.claim.is_some()),
        (Step::Reject, !is_sound),
        (Step::Call, is_sound),
    ])
}

/// `Call` is never reached. It marks the message as one that has yet to run.
pub fn in_a_copier() -> Steps {
    Steps::of(&[(Step::Copy, true), (Step::Call, true)])
}

pub fn after_verdict(entry: &Entry) -> Steps {
    let has_parts = entry.message.replayed.as_ref().is_some_and(|replay| replay.parts.is_some());
    let came_in_parts = entry.wrapper.as_ref().is_some_and(|wrapper| wrapper.parts.is_some());
    Steps::of(&[
        (Step::Write, !entry.writes.is_empty()),
        (Step::Report, entry.report().is_some()),
        (Step::Mark, entry.claim.as_ref().is_some_and(|claim| claim.needs_mark(&entry.fate))),
        (Step::FreeParts, has_parts && !matches!(entry.fate, Fate::Retry(_) | Fate::Copied)),
        (Step::Tidy, entry.tie.is_some_and(|tie| tie.needs_tidying)),
        (Step::FreeCopy, came_in_parts && !matches!(entry.fate, Fate::Retry(_))),
        (Step::Settle, true),
    ])
}
