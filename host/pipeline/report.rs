//! Tells people about failures, without flooding them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::model::Cause;
use crate::model::text::{self, Line};
use crate::policy::Event;

/// Is shown every event of every pipeline, in place of the log.
pub type Observer = Arc<dyn Fn(&str, &Event) + Send + Sync>;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_IN_A_PERIOD: u64 = 5;

pub struct Reporter {
    pipeline: String,
    observer: Option<Observer>,
    period_began: Instant,
    /// Events in this period, by what happened and why.
    seen: BTreeMap<(&'static str, Cause), u64>,
}

impl Reporter {
    pub fn new(pipeline: &str, observer: Option<Observer>) -> Self {
        Self {
            pipeline: pipeline.into(),
            observer,
            period_began: Instant::now(),
            seen: BTreeMap::new(),
        }
    }

    pub fn report(&mut self, event: &Event) {
        if let Some(observer) = &self.observer {
            return observer(&self.pipeline, event);
        }
        let (what, message, failure) = match event {
            Event::Published(_) | Event::Handled(_) => return,
            Event::Retrying { message, failure, .. } => ("retried", message, failure),
            Event::DeadLettered { message, failure, .. } => ("dead-lettered", message, failure),
        };
        let seen = self.seen.entry((what, failure.cause)).or_default();
        *seen += 1;
        if *seen > LINES_IN_A_PERIOD {
            return;
        }
        let ending = match event {
            Event::Retrying { delay, .. } => format!("retrying in {}", text::duration(*delay)),
            Event::DeadLettered { sequence, .. } => format!("dead letter {sequence}"),
            _ => String::new(),
        };
        let (pipeline, id, attempt, cause) =
            (&self.pipeline, &message.id, message.attempt, failure.cause);
        tracing::warn!(pipeline, %id, attempt, %cause, "{ending}: {}", Line(&text::clip(&failure.reason, 500)));
    }

    /// Ends the period if it is over.
    pub fn advance(&mut self, now: Instant) {
        if now >= self.period_began + PERIOD {
            self.period_began = now;
            self.sum_up();
        }
    }

    pub fn sum_up(&mut self) {
        for ((what, cause), seen) in std::mem::take(&mut self.seen) {
            if seen > LINES_IN_A_PERIOD {
                tracing::warn!(pipeline = self.pipeline, %cause, "{what} {} more", seen - LINES_IN_A_PERIOD);
            }
        }
    }
}
