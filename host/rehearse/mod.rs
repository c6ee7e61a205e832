//! Runs a message on the production path, with stand-ins for the world, so that nothing is changed.

mod canned;
pub mod case;
pub mod compare;
pub mod difference;
mod overlay;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

pub use canned::Canned;
pub use overlay::{KvWrites, Snapshot};

use crate::config::{Mode, Pipeline};
use crate::execute::{Plan, Runner};
use crate::model::{
    Cost, Failure, Fence, Header, HostFault, Http, Message, Outcome, Position, SizeLimits, Write,
};
use crate::sandbox::{Grants, GuestRuntime, LogLine};
use overlay::Overlay;

/// A handler, loaded for rehearsals.
pub struct Stage {
    pub plan: Arc<Plan>,
    pub guests: Arc<GuestRuntime>,
    pub sizes: SizeLimits,
}

/// One call.
pub struct Performance {
    pub outputs: Vec<Write>,
    pub failure: Option<Failure>,
    /// The failure is an outage, which spends no attempt.
    pub is_unavailable: bool,
    pub kv_writes: KvWrites,
    pub log: Vec<LogLine>,
    pub cost: Cost,
    pub time: Duration,
}

impl Stage {
    pub async fn perform(
        &self,
        message: Arc<Message>,
        buckets: Arc<Snapshot>,
        http: Arc<dyn Http>,
    ) -> Result<Performance, HostFault> {
        let (kv, sizes) = (Arc::new(Overlay::new(buckets)), Arc::new(self.sizes.clone()));
        let grants = Grants { kv: kv.clone(), http, fence: Fence::default(), clock: None };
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
        let (outputs, failure) = match outcome {
            Outcome::Outputs(outputs, _) => (outputs, None),
            Outcome::Failed(failure) | Outcome::Unavailable(failure) => {
                (Vec::new(), Some(*failure))
            }
            Outcome::HostFault(fault) => return Err(fault),
        };
        let (kv_writes, log) = (kv.writes(), self.plan.handler.take_log());
        Ok(Performance { outputs, failure, is_unavailable, kv_writes, log, cost, time })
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

    /// The ending, with the code and the reason of a failure.
    pub fn describe(&self) -> String {
        let describe = |failure: &Failure| {
            crate::model::text::failure(self.ending(), &failure.code, &failure.reason)
        };
        self.failure.as_ref().map_or("ok".into(), describe)
    }
}

/// The first message of this pipeline. Its id is the same each time, so that a case can expect it.
pub fn sample(
    pipeline: &Pipeline,
    subject: &str,
    headers: Vec<Header>,
    payload: Bytes,
    attempt: u32,
) -> Message {
    let position = Position { stream: (*pipeline.stream).into(), sequence: 1, stored_at_ns: 0 };
    let message =
        Message::decode(Some(position), attempt, subject.as_bytes(), Bytes::new(), payload);
    as_received(pipeline, Message { headers, ..message })
}

/// In core mode it is taken for a request, so that the handler's reply shows.
pub fn as_received(pipeline: &Pipeline, message: Message) -> Message {
    match pipeline.mode {
        Mode::Core => Message { position: None, reply_to: Some("_INBOX.reply".into()), ..message },
        _ => message,
    }
}
