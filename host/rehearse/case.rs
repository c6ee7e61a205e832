//! Runs a written case, step by step, until one does not go as it expects.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;

use super::difference::Change;
use super::sql::Sql;
use super::{Canned, Keys, Performance, Sample, Snapshot, Stage, World, expectations};
use crate::config::cases::{Case, Step, Stored, TimerPart};
use crate::config::{Config, Pipeline};
use crate::model::{Message, Timer, Write};
use crate::postgres::Pool;
use crate::sandbox::LogLine;

/// In one step. A reminder may set another that is due at once.
const MAX_FIRINGS: usize = 10_000;
/// In one case.
const MAX_BYTES: usize = 256 << 20;
const MAX_LOG_LINES: usize = 2_000;

/// What the calls and the timers of one step did.
#[derive(Default)]
pub struct Trail {
    pub outputs: Vec<Write>,
    pub timers: Vec<SetTimer>,
    pub cancelled: Vec<String>,
    /// A step ends at the first call that fails.
    pub failed: Option<Performance>,
    /// Until that call's next attempt.
    pub delay: Option<Duration>,
    pub log: Vec<LogLine>,
}

pub struct SetTimer {
    pub timer: Timer,
    pub key: Option<Arc<str>>,
    pub set_at: Timestamp,
}

struct Run<'a> {
    stage: &'a Stage,
    config: &'a Config,
    pipeline: &'a Pipeline,
    world: World,
    keys: Keys<'a>,
    messages: u64,
    yielded_bytes: usize,
    trail: Trail,
}

/// The changes lead from what is expected to what was found, in the step that has this trail.
pub async fn run(
    stage: &Stage,
    config: &Config,
    case: &Case,
) -> anyhow::Result<(Trail, Vec<Change>)> {
    let mut run = Run::new(stage, config, case)?;
    let ran = run_steps(&mut run, case).await;
    run.world.sql.end().await;
    ran
}

async fn run_steps(run: &mut Run<'_>, case: &Case) -> anyhow::Result<(Trail, Vec<Change>)> {
    let changes = run.world.sql.check(&case.sql_before).await;
    if !changes.is_empty() {
        return Ok((Trail::default(), changes));
    }
    for (index, step) in case.steps.iter().enumerate() {
        let canned = Arc::new(Canned::new(step));
        run.world.http = canned.clone();
        run.world.requests = canned.clone();
        let prefix = case.prefix(index);
        run.world.sql.expect(&step.sql);
        run.step(step)
            .await
            .map_err(|error| anyhow::anyhow!("case {:?}: {prefix}{error}", case.name))?;
        let trail = std::mem::take(&mut run.trail);
        let (mut changes, has_ended_well) =
            expectations::of_calls(step, &trail, canned.take_record());
        changes.extend(run.world.sql.differences(has_ended_well));
        if has_ended_well {
            changes.extend(run.world.sql.check(&step.sql_after).await);
            changes.extend(expectations::of_buckets(case, step, &run.world.kv_writes()));
            changes.extend(expectations::of_state(step, &run.keys, run.now()));
        }
        if !changes.is_empty() {
            changes.iter_mut().for_each(|change| change.at.insert_str(0, &prefix));
            return Ok((trail, changes));
        }
    }
    Ok(Default::default())
}

impl<'a> Run<'a> {
    fn new(stage: &'a Stage, config: &'a Config, case: &Case) -> anyhow::Result<Self> {
        let (pipeline, buckets) = (config.pipeline(&case.pipeline)?, Snapshot::default());
        for (bucket, entries) in &case.kv {
            for (key, Stored(value)) in entries {
                buckets.put(bucket, key, value.clone().into())?;
            }
        }
        let (mut keys, now) = (
            Keys::new(&config.namespace, &case.pipeline, pipeline),
            case.start.unwrap_or_default(),
        );
        for (key, Stored(value)) in &case.state {
            keys.put(key, Some(value.clone().into()), now);
        }
        for TimerPart { key, name, due, part } in &case.waiting {
            let timer = keys.make_up(
                name.clone(),
                due.map_or(now, |due| due.at(now)),
                part.subject.clone().unwrap_or_default(),
                part.headers(),
                part.body.clone().unwrap_or_default().into(),
            );
            keys.schedule(key.as_deref(), timer);
        }
        let mut world = World::new(Arc::new(buckets), Arc::new(Canned::default()), case.start);
        world.sql = if case.database {
            let pool = |access| Pool::shared(access, stage.guests.io());
            Sql::real(&Vec::from_iter(config.database_accesses(&case.pipeline)?.iter().map(pool)))
        } else {
            Sql::canned(&pipeline.allow)
        };
        let (messages, yielded_bytes, trail) = Default::default();
        Ok(Self { stage, config, pipeline, world, keys, messages, yielded_bytes, trail })
    }

    fn now(&self) -> Timestamp {
        self.world.clock.unwrap_or_default()
    }

    async fn step(&mut self, step: &Step) -> anyhow::Result<()> {
        if let Some(advance) = step.advance {
            self.advance(advance.at(self.now()), step.attempt()).await?;
        }
        let Some(part) = step.message.as_ref().filter(|_| self.trail.failed.is_none()) else {
            return Ok(());
        };
        self.messages += 1;
        let subject =
            part.subject.clone().unwrap_or_else(|| self.config.sample_subject(self.pipeline));
        let sample = Sample {
            subject: &subject,
            headers: part.headers(),
            payload: part.body.clone().unwrap_or_default().into(),
            attempt: step.attempt(),
            sequence: self.messages,
            stored_at: step.stored_at.map_or(self.now(), |time| time.at(self.now())),
        };
        self.call(sample.received_by(self.pipeline)).await
    }

    async fn advance(&mut self, until: Timestamp, attempt: u32) -> anyhow::Result<()> {
        let mut firings = 0;
        while self.trail.failed.is_none()
            && let Some(fired) = self.keys.fire(until)
        {
            firings += 1;
            ensure!(firings <= MAX_FIRINGS, "more than {MAX_FIRINGS} timers fire; advance by less");
            if !fired.timer.is_reminder() {
                self.trail.outputs.push(fired.timer.output);
                continue;
            }
            self.world.clock = Some(self.now().max(fired.timer.due));
            self.call(self.keys.remind(&fired, attempt, self.now())).await?;
            if self.trail.delay.is_some() {
                self.keys.schedule(fired.key.as_deref(), fired.timer);
            }
        }
        self.world.clock = Some(until);
        Ok(())
    }

    async fn call(&mut self, message: Message) -> anyhow::Result<()> {
        let now = self.now();
        let message = self.keys.prepare(message, now);
        let (key, attempt) = (message.state.as_ref().map(|it| it.key.clone()), message.attempt);
        let mut performance = self.stage.perform(Arc::new(message), &self.world).await?;
        let trail = &mut self.trail;
        trail.log.append(&mut performance.log);
        trail.log.drain(..trail.log.len().saturating_sub(MAX_LOG_LINES));
        if performance.failure.is_some() {
            trail.delay = performance.delay(self.pipeline, attempt);
            trail.failed = Some(performance);
            return Ok(());
        }
        let Performance { outputs, changes, .. } = performance;
        self.keys.apply(key.as_deref(), &changes, now);
        self.yielded_bytes += changes.weight() + outputs.iter().map(Write::weight).sum::<usize>();
        ensure!(self.yielded_bytes <= MAX_BYTES, "its calls yield over 256 MiB; split the case");
        trail.outputs.extend(outputs);
        trail.cancelled.extend(changes.cancelled);
        let set = |timer| SetTimer { timer, key: key.clone(), set_at: now };
        trail.timers.extend(changes.timers.into_iter().map(set));
        Ok(())
    }
}
