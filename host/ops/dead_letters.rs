//! Finds the dead letters that an operator asks for.

use jiff::Timestamp;

use crate::dead_letter::{DeadLetter, Detail, ReadError, Store};
use crate::model::{Blocker, Cause, subject};

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub pipeline: Option<String>,
    pub cause: Option<Cause>,
    pub code: Option<String>,
    /// May hold wildcards.
    pub subject: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub limit: Option<u64>,
}

impl Selection {
    fn matches(&self, letter: &DeadLetter) -> bool {
        self.cause.is_none_or(|cause| cause.name() == letter.cause)
            && self.code.as_ref().is_none_or(|code| *code == letter.code)
            && self
                .subject
                .as_ref()
                .is_none_or(|filter| subject::covers(filter, &letter.subject_text()))
            && self.since.is_none_or(|since| letter.failed_at >= since)
            && self.until.is_none_or(|until| letter.failed_at < until)
    }
}

/// Goes through a selection, oldest first, one letter in memory at a time.
pub struct Listing<'a> {
    store: Store<'a>,
    selection: Selection,
    from: u64,
    found: u64,
}

impl<'a> Listing<'a> {
    pub fn new(store: Store<'a>, selection: Selection) -> Self {
        Self { store, selection, from: 1, found: 0 }
    }

    /// A letter that cannot be read is reported and passed over, so that it hides no others.
    pub async fn next(&mut self) -> Result<Option<(u64, DeadLetter)>, Blocker> {
        while self.selection.limit.is_none_or(|limit| self.found < limit) {
            match self
                .store
                .next(self.from, self.selection.pipeline.as_deref(), Detail::Summary)
                .await
            {
                Ok(None) => break,
                Ok(Some((sequence, letter))) => {
                    self.from = sequence + 1;
                    if self.selection.matches(&letter) {
                        self.found += 1;
                        return Ok(Some((sequence, letter)));
                    }
                }
                Err(ReadError::Broker(blocker)) => return Err(blocker),
                Err(error @ ReadError::Unreadable(sequence, _)) => {
                    tracing::warn!("{}", crate::model::text::Line(&error.to_string()));
                    self.from = sequence + 1;
                }
            }
        }
        Ok(None)
    }
}
