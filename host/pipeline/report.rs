//! Tells people what a flow reports, without flooding them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Pipeline;
use super::health::Tally;
use crate::config;
use crate::flow::{Change, Event, Status};
use crate::model::text::{self, Line};
use crate::model::{Cause, MessageKey, Source, State, clock};

/// Is shown every event of every pipeline, in place of the log.
pub type Observer = Arc<dyn Fn(&str, &Event) + Send + Sync>;

const PERIOD: Duration = Duration::from_secs(10);
const DELETIONS_EVERY: Duration = Duration::from_secs(1);
const LINES_IN_A_PERIOD: u64 = 5;

pub struct Reporter {
    pipeline: Arc<Pipeline>,
    observer: Option<Observer>,
    period_began: Instant,
    shed: u64,
    /// Since the last status.
    tally: Tally,
    /// Unacked messages that the stream deleted since then, and the lowest of their sequences.
    deleted: Option<(u64, u64)>,
    deletion_logged_at: Option<Instant>,
    /// Events in this period, by what happened and why.
    seen: BTreeMap<(&'static str, Cause), u64>,
}

impl Reporter {
    pub fn new(pipeline: Arc<Pipeline>, observer: Option<Observer>) -> Self {
        Self {
            pipeline,
            shed: 0,
            tally: Tally::default(),
            deleted: None,
            deletion_logged_at: None,
            observer,
            period_began: clock::now(),
            seen: BTreeMap::new(),
        }
    }

    pub fn report(&mut self, event: &Event) {
        let (pipeline, health) = (&self.pipeline.name, &self.pipeline.health);
        if let Some(meters) = &self.pipeline.meters {
            meters.count(event);
        }
        match event {
            Event::Handled(_) => self.tally.count_success(),
            Event::Skipped(_) => self.tally.settled += 1,
            Event::Retrying { failure, .. } => self.tally.count_failure(failure),
            Event::DeadLettered { failure, .. } => {
                self.tally.settled += 1;
                self.tally.count_failure(failure);
            }
            Event::Gone { key: MessageKey { source: Source::Replay, .. }, .. } => {
                return tracing::warn!(
                    pipeline,
                    "the stored parts of a large replay are gone: it was handled already, or they \
                     expired"
                );
            }
            Event::Gone { was_announced: true, .. } => return,
            Event::Gone { key, .. } => return self.count_deleted(key.sequence),
            Event::Trial(canary, seen) => return health.count_trial(*canary, seen),
            Event::Undelivered(undelivered) => return health.count_undelivered(*undelivered),
            Event::Shed => {
                let total = health.count_shed();
                self.shed += 1;
                if self.shed == 1 {
                    tracing::warn!(
                        pipeline,
                        "dropping core messages, since the handler cannot keep up ({total} so \
                         far); add hosts, or use a stream"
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

    pub fn count_deleted(&mut self, sequence: u64) {
        let (count, first) = self.deleted.unwrap_or((0, sequence));
        self.deleted = Some((count + 1, first.min(sequence)));
    }

    pub fn log(&self, change: &Change, settings: &config::Pipeline) {
        let pipeline = &self.pipeline.name;
        match change {
            Change::Active => tracing::info!(pipeline, "this host is now the active one"),
            Change::Copying => {
                tracing::info!(pipeline, "this host now copies messages to their partitions")
            }
            Change::Deposed if settings.partitions.is_some() => {
                tracing::warn!(pipeline, "this host no longer copies messages to their partitions")
            }
            Change::Partitions(owned) => {
                self.pipeline.health.set_partitions(Some(owned.clone()));
                match text::ranges(owned.iter().copied()) {
                    none if none.is_empty() => {
                        tracing::info!(pipeline, "this host has no partitions now")
                    }
                    owned => tracing::info!(pipeline, "this host now has partitions {owned}"),
                }
            }
            Change::LeaseEnded => tracing::warn!(
                pipeline,
                "this host could not renew its lease on its partitions; the broker redelivers its \
                 unacked messages"
            ),
            Change::Deposed => {
                tracing::warn!(
                    pipeline,
                    "this host is no longer the active one; the broker redelivers its unacked \
                     messages"
                )
            }
            Change::GivingWay(blocker) => {
                tracing::warn!(
                    pipeline,
                    "letting another host take over: {}",
                    Line(&blocker.detail)
                )
            }
            Change::Paused => tracing::info!(pipeline, "paused"),
            Change::Resumed => tracing::info!(pipeline, "no longer paused"),
            Change::ConsumerDeleted(name) => {
                tracing::warn!(pipeline, "consumer `{name}` or its stream was deleted")
            }
            Change::OutOfTime(left) => {
                let fate = if settings.has_retries() { "handing back" } else { "dropping" };
                tracing::warn!(
                    pipeline,
                    "drain_timeout is over; {fate} {}",
                    text::count(left, "message")
                );
            }
            Change::Unsaved(count) => tracing::warn!(
                pipeline,
                "the progress of {} is not stored, so some of their messages may run again",
                text::count(count, "parked key")
            ),
            Change::Unrecorded(count) => tracing::warn!(
                pipeline,
                "cannot record that this host returned {} unfinished, so each loses one attempt",
                text::count(count, "message")
            ),
        }
    }

    pub fn show(&mut self, Status { state, blocker, held, keys, .. }: Status) {
        let health = &self.pipeline.health;
        if let Some((count, first)) = self.deleted.take() {
            let now = clock::now();
            let is_logged = self.deletion_logged_at.is_none_or(|at| now >= at + DELETIONS_EVERY);
            self.deletion_logged_at = if is_logged { Some(now) } else { self.deletion_logged_at };
            health.count_deleted(count, is_logged.then_some(first));
        }
        // The process is still there, and a reload may be about to start the pipeline again.
        let state = if state == State::Stopped { State::Draining } else { state };
        health.set_activity(state, held.messages, std::mem::take(&mut self.tally));
        if let Some(keys) = keys {
            health.set_keys(keys);
        }
        health.set_blocker(blocker);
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
            tracing::warn!(pipeline = self.pipeline.name, "dropped {} more", shed - 1);
        }
        for ((what, cause), seen) in std::mem::take(&mut self.seen) {
            if seen > LINES_IN_A_PERIOD {
                tracing::warn!(pipeline = self.pipeline.name, %cause, "{what} {} more", seen - LINES_IN_A_PERIOD);
            }
        }
    }
}
