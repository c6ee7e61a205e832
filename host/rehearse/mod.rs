//! Runs a message on the production path, with stand-ins for the world, so that nothing is changed.

mod canned;
pub mod case;
pub mod compare;
pub mod difference;
mod expectations;
mod keys;
mod overlay;
pub mod sql;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;

pub use canned::{Canned, Unsent};
pub use keys::Keys;
pub use overlay::{KvWrites, Snapshot};

use crate::config::{Mode, Pipeline, Retry};
use crate::execute::{Plan, Runner};
use crate::flow::{Asked, Backoff, Verdict};
use crate::model::{
    Changes, Cost, Failure, Fence, Header, HostFault, Http, Message, Outcome, Position, Requester,
    SizeLimits, Write,
};
use crate::sandbox::{Grants, GuestRuntime, LogLine, Transactions};
use overlay::Overlay;
use sql::Sql;

/// A handler, loaded for rehearsals.
pub struct Stage {
    pub plan: Arc<Plan>,
    pub guests: Arc<GuestRuntime>,
    pub sizes: SizeLimits,
}

/// What calls reach. Each sees the bucket writes of those before it.
pub struct World {
    kv: Arc<Overlay>,
    pub http: Arc<dyn Http>,
    pub requests: Arc<dyn Requester>,
    /// `None` is the real one.
    pub clock: Option<Timestamp>,
    pub sql: Sql,
}

impl World {
    pub fn new(buckets: Arc<Snapshot>, canned: Arc<Canned>, clock: Option<Timestamp>) -> Self {
        Self {
            kv: Arc::new(Overlay::new(buckets)),
            http: canned.clone(),
            requests: canned,
            clock,
            sql: Sql::default(),
        }
    }

    pub fn kv_writes(&self) -> KvWrites {
        self.kv.writes()
    }
}

/// One call.
pub struct Performance {
    pub outputs: Vec<Write>,
    pub changes: Changes,
    pub failure: Option<Failure>,
    /// The failure is an outage, which spends no attempt.
    pub is_unavailable: bool,
    pub log: Vec<LogLine>,
    pub cost: Cost,
    pub time: Duration,
}

impl Stage {
    pub async fn perform(
        &self,
        message: Arc<Message>,
        world: &World,
    ) -> Result<Performance, HostFault> {
        let (kv, http, sizes) =
            (world.kv.clone(), world.http.clone(), Arc::new(self.sizes.clone()));
        let requests = world.requests.clone();
        let grants = Grants {
            kv,
            http,
            requests,
            fence: Fence::default(),
            clock: world.clock,
            sql: Transactions::new(world.sql.databases()),
        };
        let mut runner = Runner::new(self.plan.clone(), grants, None);
        let calling = self.guests.spawn(async move {
            let began = Instant::now();
            let outcome = match &message.flaw {
                Some(flaw) => Some(Outcome::Failed(Box::new(flaw.failure.clone()))),
                None => runner.run(&[message], &sizes).await.pop(),
            };
            Some((outcome?, runner.take_cost(), began.elapsed()))
        });
        let bug = || HostFault("a bug in the host ended the call; please report it".into());
        let (outcome, cost, time) = calling.await.ok().flatten().ok_or_else(bug)?;
        let is_unavailable = outcome.is_outage();
        let (outputs, changes, failure) = match outcome {
            Outcome::Outputs(outputs, changes) => (outputs, changes, None),
            Outcome::Failed(failure) | Outcome::Unavailable(failure) => {
                (Vec::new(), None, Some(*failure))
            }
            Outcome::HostFault(fault) => return Err(fault),
            Outcome::Duplicate => return Err(bug()),
        };
        let (changes, log) = (*changes.unwrap_or_default(), self.plan.handler.take_log());
        Ok(Performance { outputs, changes, failure, is_unavailable, log, cost, time })
    }
}

impl Performance {
    /// `ok`, `unavailable` or a cause.
    pub fn ending(&self) -> &'static str {
        match &self.failure {
            None => "ok",
            Some(_) if self.is_unavailable => "unavailable",
            Some(failure) => failure.cause.name(),
        }
    }

    /// How long a host would wait before it ran the message again, without jitter. `None` after a
    /// success, and for a dead letter.
    pub fn delay(&self, pipeline: &Pipeline, attempt: u32) -> Option<Duration> {
        let failure = self.failure.as_ref()?;
        let mut backoff = Backoff::new(Retry { jitter: 0.0, ..pipeline.retry.clone() }, 0);
        match backoff.verdict(failure, attempt) {
            _ if self.is_unavailable && pipeline.mode != Mode::Core => {
                Some(backoff.probe_delay(1, Asked::of(failure)))
            }
            Verdict::Retry(delay) if pipeline.has_retries() => Some(delay),
            _ => None,
        }
    }

    /// The ending, with the code and the reason of a failure.
    pub fn describe(&self) -> String {
        let describe = |failure: &Failure| {
            crate::model::text::failure(self.ending(), &failure.code, &failure.reason)
        };
        self.failure.as_ref().map_or("ok".into(), describe)
    }
}

/// A message that is made up.
pub struct Sample<'a> {
    pub subject: &'a str,
    pub headers: Vec<Header>,
    pub payload: Bytes,
    pub attempt: u32,
    pub sequence: u64,
    pub stored_at: Timestamp,
}

impl Sample<'_> {
    /// Its id depends on no time, so that a case can expect it.
    pub fn received_by(self, pipeline: &Pipeline) -> Message {
        let Self { subject, headers, payload, attempt, sequence, stored_at } = self;
        let at = |time| Some(position(&pipeline.stream, sequence, time));
        let message = Message::decode(
            at(Timestamp::UNIX_EPOCH),
            attempt,
            subject.as_bytes(),
            Bytes::new(),
            payload,
        );
        as_received(pipeline, Message { headers, position: at(stored_at), ..message })
    }
}

fn position(stream: &str, sequence: u64, stored_at: Timestamp) -> Position {
    let stored_at_ns = stored_at.as_nanosecond().try_into().unwrap_or(0);
    Position { stream: stream.into(), sequence, stored_at_ns }
}

/// In core mode it is taken for a request, so that the handler's reply shows.
pub fn as_received(pipeline: &Pipeline, message: Message) -> Message {
    match pipeline.mode {
        Mode::Core => Message { position: None, reply_to: Some("_INBOX.reply".into()), ..message },
        _ => message,
    }
}
