//! Tells people about failures, without flooding them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Pipeline;
use super::health::Tally;
use crate::model::text::{self, Line};
use crate::model::{Cause, Source, Ticket};
use crate::policy::Event;

/// Is shown every event of every pipeline, in place of the log.
pub type Observer = Arc<dyn Fn(&str, &Event) + Send + Sync>;

const PERIOD: Duration = Duration::from_secs(10);
const LINES_IN_A_PERIOD: u64 = 5;

pub struct Reporter {
    pipeline: Arc<Pipeline>,
    observer: Option<Observer>,
    period_began: Instant,
    shed: u64,
    /// Since it was last taken.
    pub tally: Tally,
    /// Events in this period, by what happened and why.
    seen: BTreeMap<(&'static str, Cause), u64>,
}

impl Reporter {
    pub fn new(pipeline: Arc<Pipeline>, observer: Option<Observer>) -> Self {
        Self {
            pipeline,
            shed: 0,
            tally: Tally::default(),
            observer,
            period_began: Instant::now(),
            seen: BTreeMap::new(),
        }
    }

    pub fn report(&mut self, event: &Event) {
        let (pipeline, health) = (&self.pipeline.name, &self.pipeline.health);
        self.pipeline.meters.iter().for_each(|meters| meters.count(event));
        match event {
            Event::Handled(_) | Event::Skipped(_) => self.tally.settled += 1,
            Event::Retrying { .. } => self.tally.failed += 1,
            Event::DeadLettered { .. } => {
                self.tally.settled += 1;
                self.tally.failed += 1;
            }
            Event::Vanished(Ticket { source: Source::Replay, .. }) => {
                return tracing::warn!(
                    pipeline,
                    "a replay's stored parts are gone: it was handled already, or they expired"
                );
            }
            Event::Vanished(ticket) => return health.count_deleted(1, Some(ticket.sequence)),
            Event::Shed => {
                let total = health.count_shed();
                self.shed += 1;
                if self.shed == 1 {
                    tracing::warn!(
                        pipeline,
                        "shedding core messages for want of room ({total} so far); add hosts, or use a stream"
                    );
                }
                return;
            }
            _ => {}
        }
        if let Some(observer) = &self.observer {
            return observer(pipeline, event);
        }
        let (what, message, failure) = match event {
            Event::Retrying { message, failure, .. } => ("retried", message, failure),
            Event::DeadLettered { message, failure, .. } => ("dead-lettered", message, failure),
            _ => return,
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
        let (id, attempt, cause) = (&message.id, message.attempt, failure.cause);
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
        if let shed @ 2.. = std::mem::take(&mut self.shed) {
            tracing::warn!(pipeline = self.pipeline.name, "shed {} more", shed - 1);
        }
        for ((what, cause), seen) in std::mem::take(&mut self.seen) {
            if seen > LINES_IN_A_PERIOD {
                tracing::warn!(pipeline = self.pipeline.name, %cause, "{what} {} more", seen - LINES_IN_A_PERIOD);
            }
        }
    }
}
