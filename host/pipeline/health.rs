//! How a pipeline is, for the log and for `caddis status`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::skips::Skipped;
use crate::model::text::{self, Line};
use crate::model::{
    Blocker, BlockerKind, Failing, Failure, HostStatus, Id, KeysStatus, Seal, State, Undelivered,
};
use crate::postgres::Pool;
use crate::sandbox::Waits;
use crate::stored::tally;
use crate::stored::versions::Record;

/// A lasting blocker is logged again this often.
const REMINDER: Duration = Duration::from_secs(60);
/// A blocker that comes and goes is logged at most this often.
const FLAPPING: Duration = Duration::from_secs(10);

static STARTED_AT: LazyLock<Timestamp> = LazyLock::new(Timestamp::now);

#[derive(Default)]
pub(super) struct Tally {
    pub settled: u64,
    pub failed: u64,
    pub has_succeeded: bool,
    /// How many attempts have failed since the last success, and the last of them.
    pub streak: Option<(u64, Arc<Failure>)>,
}

impl Tally {
    pub fn count_success(&mut self) {
        self.settled += 1;
        self.has_succeeded = true;
        self.streak = None;
    }

    pub fn count_failure(&mut self, failure: &Arc<Failure>) {
        self.failed += 1;
        self.streak = Some((self.streak.as_ref().map_or(0, |it| it.0) + 1, failure.clone()));
    }
}

pub struct Health {
    pipeline: String,
    /// The record of its deployed versions, as last read. It outlasts reloads and the broker.
    pub versions: Mutex<Option<Record>>,
    /// What this host has seen of the latest canary.
    trial: Mutex<Option<(Id, tally::Tally)>>,
    inner: Mutex<Inner>,
}

struct Inner {
    state: State,
    blocker: Option<Blocker>,
    logged_at: BTreeMap<BlockerKind, Instant>,
    /// The log has said "blocked" and not yet "resumed".
    is_announced: bool,
    digest: Option<String>,
    seal: Option<Arc<Seal>>,
    waits: Option<Arc<Waits>>,
    pools: Vec<Weak<Pool>>,
    held: usize,
    partitions: Option<Vec<u16>>,
    keys: Option<Arc<KeysStatus>>,
    settled: u64,
    failed: u64,
    failing: Option<Failing>,
    reload_error: Option<String>,
    deleted_unacked: u64,
    deleted_backlog: u64,
    deleted_unseen: u64,
    passed_over: u64,
    shed: u64,
}

impl Health {
    pub fn new(pipeline: &str) -> Self {
        LazyLock::force(&STARTED_AT);
        let inner = Inner {
            state: State::Starting,
            blocker: None,
            logged_at: BTreeMap::new(),
            is_announced: false,
            digest: None,
            seal: None,
            waits: None,
            pools: Vec::new(),
            held: 0,
            partitions: None,
            keys: None,
            settled: 0,
            failed: 0,
            failing: None,
            reload_error: None,
            deleted_unacked: 0,
            deleted_backlog: 0,
            deleted_unseen: 0,
            passed_over: 0,
            shed: 0,
        };
        Self {
            pipeline: pipeline.into(),
            versions: Mutex::default(),
            trial: Mutex::default(),
            inner: Mutex::new(inner),
        }
    }

    pub(super) fn count_trial(&self, canary: Id, seen: &tally::Seen) {
        let mut trial = self.trial.lock();
        trial.take_if(|(id, _)| *id != canary);
        trial.get_or_insert_with(|| (canary, Default::default())).1.count(seen);
    }

    pub fn tally_of(&self, canary: Id) -> tally::Tally {
        let own = self.trial.lock().clone().filter(|(id, _)| *id == canary);
        own.map(|(_, tally)| tally).unwrap_or_default()
    }

    pub(super) fn watch(&self, waits: Arc<Waits>, pools: &[Arc<Pool>]) {
        let mut inner = self.inner.lock();
        inner.waits = Some(waits);
        inner.pools = pools.iter().map(Arc::downgrade).collect();
    }

    /// Those of the handler that runs.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.inner.lock().pools.iter().filter_map(Weak::upgrade).collect()
    }

    pub fn status(&self, host: &str) -> HostStatus {
        let databases = self.pools().iter().map(|pool| pool.status()).collect();
        let inner = self.inner.lock();
        let blocker = inner.blocker.clone();
        HostStatus {
            host: host.into(),
            started_at: Some(*STARTED_AT),
            state: if blocker.is_some() && !matches!(inner.state, State::Draining | State::Paused) {
                State::Blocked
            } else {
                inner.state
            },
            blocker,
            consumer: None,
            is_core: false,
            handler_digest: inner.digest.clone(),
            settings_tag: inner.seal.as_ref().map(|seal| seal.tag.clone()),
            held: inner.held,
            partitions: inner.partitions.clone(),
            keys: inner.keys.as_deref().cloned(),
            databases,
            waiting_for_memory: inner.waits.as_ref().map_or(0, |waits| waits.calls()),
            settled: inner.settled,
            failed: inner.failed,
            failing: inner.failing.clone(),
            usage: None,
            reload_error: inner.reload_error.clone(),
            subscriptions_needed: None,
            deleted_unacked: inner.deleted_unacked,
            deleted_backlog: inner.deleted_backlog,
            deleted_unseen: inner.deleted_unseen,
            passed_over: inner.passed_over,
            shed: inner.shed,
        }
    }

    pub(super) fn set_keys(&self, keys: Arc<KeysStatus>) {
        self.inner.lock().keys = Some(keys);
    }

    pub fn set_reload_error(&self, error: Option<&str>) {
        self.inner.lock().reload_error = error.map(|error| text::clip(error, 2_000));
    }

    pub(super) fn set_partitions(&self, partitions: Option<Vec<u16>>) {
        self.inner.lock().partitions = partitions;
    }

    pub fn seal(&self) -> Option<Arc<Seal>> {
        self.inner.lock().seal.clone()
    }

    pub(super) fn loaded(&self, digest: &str, seal: Seal) {
        let mut inner = self.inner.lock();
        inner.digest = Some(digest.into());
        inner.keys = None;
        inner.seal = Some(Arc::new(seal));
    }

    pub(super) fn set_activity(&self, state: State, held: usize, more: Tally) {
        let mut inner = self.inner.lock();
        if state == State::Standby && inner.state != state {
            tracing::info!(
                pipeline = self.pipeline,
                "standing by, since another host is the active one"
            );
        }
        (inner.state, inner.held) = (state, held);
        inner.settled += more.settled;
        inner.failed += more.failed;
        if more.has_succeeded {
            inner.failing = None;
        }
        if let Some((attempts, last)) = more.streak {
            let reason = text::clip(&last.reason, 200);
            inner.failing = Some(Failing {
                attempts: attempts + inner.failing.as_ref().map_or(0, |it| it.attempts),
                last_at: Timestamp::now(),
                last_failure: text::failure(last.cause.name(), &last.code, &reason),
            });
        }
    }

    /// Logs it too, if the first sequence is given.
    pub(super) fn count_deleted(&self, count: u64, first: Option<u64>) {
        let total = &mut self.inner.lock().deleted_unacked;
        *total += count;
        if let Some(first) = first {
            self.warn_of_deletion(
                count,
                *total,
                &format!("awaiting an ack or a retry, from sequence {first}"),
            );
        }
    }

    pub(super) fn count_undelivered(&self, Undelivered { certain, possible }: Undelivered) {
        let inner = &mut *self.inner.lock();
        for (count, total, which) in [
            (certain, &mut inner.deleted_backlog, "from the backlog"),
            (possible, &mut inner.deleted_unseen, "that may have been in the backlog"),
        ] {
            *total = total.saturating_add(count);
            if count > 0 {
                self.warn_of_deletion(count, *total, which);
            }
        }
    }

    pub(super) fn count_skipped(&self, Skipped { count, from }: &Skipped) {
        let total = &mut self.inner.lock().passed_over;
        *total = total.saturating_add(*count);
        tracing::warn!(
            pipeline = self.pipeline,
            "the broker skipped at least {} when another of the consumer's subjects was purged. \
             To get them, set a new `consumer` name and `start = {from}`; on a work queue, delete \
             the consumer instead",
            text::count(count, "stored message")
        );
    }

    fn warn_of_deletion(&self, count: u64, total: u64, which: &str) {
        tracing::warn!(
            pipeline = self.pipeline,
            "the stream deleted {} {which} ({total} so far); if its limits did this, raise them or set discard = \"new\"",
            text::count(count, "message")
        );
    }

    /// Returns the count so far.
    pub(super) fn count_shed(&self) -> u64 {
        let shed = &mut self.inner.lock().shed;
        *shed += 1;
        *shed
    }

    pub fn set_blocker(&self, blocker: Option<Blocker>) {
        let inner = &mut *self.inner.lock();
        inner.blocker = blocker;
        let Some(blocker) = &inner.blocker else {
            if std::mem::take(&mut inner.is_announced)
                && !matches!(inner.state, State::Draining | State::Paused)
            {
                tracing::info!(pipeline = self.pipeline, "resumed");
            }
            return;
        };
        let pause = if inner.is_announced { REMINDER } else { FLAPPING };
        if inner.logged_at.get(&blocker.kind).is_none_or(|at| at.elapsed() >= pause) {
            inner.logged_at.insert(blocker.kind, Instant::now());
            inner.is_announced = true;
            tracing::warn!(pipeline = self.pipeline, "blocked: {}", Line(&blocker.detail));
        }
    }
}
