//! How the requests of one webhook have ended.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use strum::{EnumCount as _, VariantArray as _};

use super::refusal::Refusal;
use crate::model::Blocker;
use crate::model::webhook::{Ending, Refused, Report};

/// Anyone can cause refusals, so each kind is logged at most this often.
const LOG_EVERY: Duration = Duration::from_secs(10);
/// With no more requests, nothing would show that the broker takes writes again.
const FAILURE_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Counts(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    endings: [u64; Ending::COUNT],
    logged_at: [Option<Instant>; Ending::COUNT],
    last_accepted: Option<Timestamp>,
    last_refusal: Option<Refused>,
    /// Of the last write, unless that was stored.
    failure: Option<(Instant, Blocker)>,
}

impl Counts {
    pub(super) fn accepted(&self, ending: Ending, now: Timestamp) {
        let mut inner = self.0.lock();
        inner.endings[ending as usize] += 1;
        inner.last_accepted = Some(now);
        inner.failure = None;
    }

    /// Returns whether it is time to log one of its kind.
    pub(super) fn refused(&self, refusal: &Refusal) -> bool {
        let (mut inner, kind) = (self.0.lock(), refusal.ending as usize);
        inner.endings[kind] += 1;
        inner.last_refusal =
            Some(Refused { at: Timestamp::now(), reason: refusal.reason.to_string() });
        let is_due = inner.logged_at[kind].is_none_or(|at| at.elapsed() >= LOG_EVERY);
        if is_due {
            inner.logged_at[kind] = Some(Instant::now());
        }
        is_due
    }

    pub(super) fn failed(&self, blocker: Blocker) {
        self.0.lock().failure = Some((Instant::now(), blocker));
    }

    pub(super) fn failure(&self) -> Option<Blocker> {
        let failure = self.0.lock().failure.clone();
        failure.filter(|(at, _)| at.elapsed() < FAILURE_LASTS).map(|(_, blocker)| blocker)
    }

    pub fn of(&self, ending: Ending) -> u64 {
        self.0.lock().endings[ending as usize]
    }

    pub(super) fn report(&self) -> Report {
        let inner = self.0.lock();
        let each = Ending::VARIANTS.iter().zip(inner.endings);
        let refused = each
            .filter(|(it, count)| *count > 0 && !matches!(it, Ending::Stored | Ending::Repeated));
        Report {
            stored: inner.endings[Ending::Stored as usize],
            repeated: inner.endings[Ending::Repeated as usize],
            refused: refused.map(|(ending, count)| (ending.name().into(), count)).collect(),
            last_accepted: inner.last_accepted,
            last_refusal: inner.last_refusal.clone(),
            ..Report::default()
        }
    }
}
