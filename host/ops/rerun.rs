//! Sends messages that a stream still has through one pipeline again, by way of its replay queue.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use jiff::Timestamp;

use super::dead_letters::parse_time;
use super::replay::Run;
use super::throttle::{backlog, in_a_second, wait_until};
use crate::broker::{Buckets, Scan};
use crate::config::{Config, ConfigError, Filter, Mode, Order, Pipeline, Rate, Retention};
use crate::dead_letter::DeadLetter;
use crate::flow::{Pace, key};
use crate::letter_store::Store;
use crate::model::{Blocker, Id, IdBuilder, KvExpect, Message, subject};
use crate::stored::rerun::{self, Progress};

const WAVE_MESSAGES: usize = 1_000;
const WAVE_BYTES: usize = 8 << 20;
/// How many waves may wait for a pipeline that keeps no order.
const WAVES_AHEAD: u64 = 4;
/// After this long, the same words ask for a new rerun.
const CONTINUE_WITHIN: Duration = Duration::from_hours(24);

/// A time, and the words for it, which stay the same when `1h` has come to mean another time.
#[derive(Clone, Debug)]
pub struct When {
    written: String,
    at: Timestamp,
}

impl When {
    pub fn parse(written: &str) -> Result<Self, &'static str> {
        Ok(Self { written: written.into(), at: parse_time(written)? })
    }
}

pub struct Selection {
    pub since: When,
    pub until: Option<When>,
    pub subject: Option<Filter>,
}

pub struct Rerun<'a> {
    store: Store<'a>,
    name: &'a str,
    pipeline: &'a Pipeline,
    filters: Vec<String>,
    progress: Progress,
    /// Of the stored progress, which only one command at a time may advance.
    revision: Option<u64>,
    /// When the rerun that this one continues was cut short.
    pub stopped_at: Option<Timestamp>,
    pub run: Run,
}

impl<'a> Rerun<'a> {
    /// Changes nothing.
    pub async fn plan(
        store: Store<'a>,
        config: &'a Config,
        name: &'a str,
        selection: &Selection,
    ) -> anyhow::Result<Self> {
        let pipeline = config.pipeline(name)?;
        refuse_unfit(name, pipeline)?;
        let filters =
            filters(name, own_filters(store, name, pipeline).await?, selection.subject.as_ref())?;
        let stream = store.broker.led_stream(&pipeline.stream).await?;
        if stream.config.retention == Retention::Workqueue {
            let problem = format!("stream {} is a work queue", stream.config.name);
            bail!(ConfigError::plain(&problem, "it keeps no message that has run"));
        }
        let Selection { since, until, .. } = selection;
        if until.as_ref().is_some_and(|until| until.at <= since.at) {
            bail!(ConfigError::plain("--until is not after --since", "swap them"));
        }
        let words = filters.iter().fold(IdBuilder::default(), IdBuilder::bytes);
        let words = words.bytes(stream.created.to_string()).bytes(&since.written);
        let selection = words.bytes(until.as_ref().map_or("", |until| &until.written)).finish();
        let (buckets, bucket) =
            (Buckets::control(store.broker.clone()), store.namespace.control_bucket());
        let entry = buckets.entry(&bucket, &rerun::key(name)).await?;
        let unfinished = entry.as_ref().and_then(|it| Progress::decode(&it.value)).filter(|it| {
            it.selection == selection
                && it.at.duration_until(Timestamp::now()).unsigned_abs() < CONTINUE_WITHIN
        });
        let stopped_at = unfinished.as_ref().map(|progress| progress.at);
        let progress = match unfinished {
            Some(progress) => progress,
            None => Progress {
                selection,
                run: Id::random(),
                next: store.broker.first_from(&stream, since.at).await?,
                end: store
                    .broker
                    .first_from(&stream, until.as_ref().map_or(Timestamp::MAX, |it| it.at))
                    .await?,
                at: Timestamp::now(),
            },
        };
        let (run, revision) =
            (Run { id: progress.run, ..Run::default() }, entry.map(|it| it.revision));
        Ok(Self { store, name, pipeline, filters, progress, revision, stopped_at, run })
    }

    /// The first and the last sequence that are left.
    pub fn range(&self) -> (u64, u64) {
        (self.progress.next, self.progress.end.saturating_sub(1))
    }

    /// `progress` is told each sequence that is reached.
    pub async fn count(&self, progress: impl Fn(u64)) -> Result<u64, Blocker> {
        let (mut scan, mut count) = (self.scan(true), 0);
        while let Some((sequence, _)) = self.next(&mut scan).await? {
            progress(sequence);
            count += 1;
        }
        Ok(count)
    }

    /// Queues the messages in waves, and stores how far it has come after each.
    ///
    /// In an ordered pipeline a wave has each key once, and starts when the one before has left the
    /// queue. So no retry, takeover or repeat of a wave can put a key's messages out of order.
    pub async fn carry_out(
        &mut self,
        rate: Option<Rate>,
        progress: impl Fn(u64, u64),
    ) -> anyhow::Result<()> {
        self.store.broker.refuse_twin(self.store.namespace).await?;
        self.save(true).await?;
        let mut pace = rate.map(|rate| Pace::new(rate.interval, Instant::now()));
        // A command that was cut short may have left a wave.
        let mut ahead = (1, self.store.last_queued().await?);
        let (mut scan, mut wave_size) = (self.scan(false), 1);
        let mut upcoming = self.next(&mut scan).await?;
        while upcoming.is_some() {
            let most = rate.map_or(WAVES_AHEAD * wave_size, in_a_second);
            self.wait_for_turn(ahead, most).await?;
            if let Some(pace) = &pace {
                tokio::time::sleep_until(pace.next_at().into()).await;
            }
            let (mut wave, mut keys, mut bytes) = (Vec::new(), HashSet::new(), 0);
            while let Some((sequence, message)) = upcoming.take_if(|(_, message)| {
                wave.len() < WAVE_MESSAGES
                    && bytes < WAVE_BYTES
                    && pace.as_ref().is_none_or(|pace| pace.next_at() <= Instant::now())
                    && self.lane(message).is_none_or(|lane| keys.insert(lane))
            }) {
                pace.iter_mut().for_each(|pace| pace.spend(1, Instant::now()));
                bytes += message.header_block.len() + message.payload.len();
                let letter =
                    DeadLetter::for_rerun(self.name, self.run.id, &message, Timestamp::now());
                wave.push((sequence, letter));
                upcoming = self.next(&mut scan).await?;
            }
            wave_size = wave.len() as u64;
            let queued = self.store.rerun(&wave, self.run.id).await?;
            queued.iter().for_each(|at| self.run.note_queued(self.name, *at));
            ahead = match queued.iter().min().filter(|_| queued.len() == wave.len()) {
                Some(first) => (*first, queued.iter().copied().max().unwrap_or(*first)),
                None => (1, self.store.last_queued().await?),
            };
            self.progress.next = upcoming.as_ref().map_or(self.progress.end, |(next, _)| *next);
            self.save(true).await?;
            progress(self.run.total(), self.progress.next);
        }
        Ok(())
    }

    /// Waits for all that is queued by now, also by a command that was cut short.
    pub async fn outlast_queue(&self) -> Result<(), Blocker> {
        let (store, name, last) = (self.store, self.name, self.store.last_queued().await?);
        let is_done =
            || async { Ok(store.next_waiting(name, 1).await?.is_none_or(|at| at > last)) };
        wait_until(store, name, is_done).await
    }

    /// From now on the same command starts a new rerun.
    pub async fn finish(&mut self) -> anyhow::Result<()> {
        self.save(false).await
    }

    async fn wait_for_turn(&self, (first, last): (u64, u64), most: u64) -> Result<(), Blocker> {
        let (store, name) = (self.store, self.name);
        let is_turn = || async {
            Ok(match self.pipeline.order {
                Some(_) => store.next_waiting(name, first).await?.is_none_or(|at| at > last),
                None => backlog(store, name).await? < most.max(1),
            })
        };
        wait_until(store, name, is_turn).await
    }

    /// What a message keeps its order with. Those without a key keep it with each other.
    fn lane(&self, message: &Message) -> Option<Option<Id>> {
        self.pipeline.order.as_ref().map(|order| match order {
            Order::Strict => None,
            Order::By(key) => key::hash(key, message),
        })
    }

    fn scan(&self, is_head: bool) -> Scan<'a> {
        let filter = if let [only] = &self.filters[..] { only } else { ">" };
        self.store.broker.scan(&self.pipeline.stream, filter, self.range(), is_head)
    }

    async fn next(&self, scan: &mut Scan<'_>) -> Result<Option<(u64, Message)>, Blocker> {
        while let Some(stored) = scan.next().await? {
            let (sequence, message) =
                (stored.sequence, stored.into_message(&self.pipeline.stream, 0));
            if subject::any_covers(&self.filters, &message.subject) && !message.is_delete_marker() {
                return Ok(Some((sequence, message)));
            }
        }
        Ok(None)
    }

    async fn save(&mut self, is_unfinished: bool) -> anyhow::Result<()> {
        self.progress.at = Timestamp::now();
        let value = is_unfinished.then(|| self.progress.encode());
        let expect = self.revision.map_or(KvExpect::Absent, KvExpect::Revision);
        let (bucket, key) = (self.store.namespace.control_bucket(), rerun::key(self.name));
        let written =
            Buckets::control(self.store.broker.clone()).put(&bucket, &key, value, expect).await;
        self.revision = Some(written.map_err(|unwritten| match unwritten.into_blocker() {
            Some(blocker) => anyhow!(blocker),
            None => anyhow!("another `caddis rerun {}` has taken over", self.name),
        })?);
        Ok(())
    }
}

fn refuse_unfit(name: &str, pipeline: &Pipeline) -> Result<(), ConfigError> {
    let refuse =
        |problem, help| Err(ConfigError::plain(&format!("pipeline `{name}` {problem}"), help));
    if pipeline.once.is_some() {
        return refuse(
            "has `once`, so a message that has committed would only be skipped",
            "to rebuild its tables, add the pipeline under a new name with `start` at that time, \
             and remove the old one when it has caught up",
        );
    }
    if pipeline.has_records() {
        return refuse(
            "keeps state or timers for each key, which a message may change only once",
            "to rebuild them, add the pipeline under a new name with `start` at that time, and \
             remove the old one when it has caught up",
        );
    }
    match pipeline.mode {
        Mode::Core => refuse("has no stream, so no message is stored", ""),
        Mode::Ephemeral => {
            refuse("has a separate consumer on each host", "set its `start`, and restart the hosts")
        }
        Mode::Durable | Mode::Adopt => Ok(()),
    }
}

/// None for the whole stream. An adopted consumer has its own.
async fn own_filters(
    store: Store<'_>,
    name: &str,
    pipeline: &Pipeline,
) -> anyhow::Result<Vec<String>> {
    if pipeline.mode != Mode::Adopt {
        return Ok(pipeline.subjects.iter().map(ToString::to_string).collect());
    }
    let (stream, consumer) = (&pipeline.stream, pipeline.consumer(name));
    let found = store.broker.consumer(stream, consumer).await?;
    Ok(found
        .ok_or_else(|| anyhow!("stream {stream} has no consumer `{consumer}`"))?
        .config
        .filters())
}

/// The subjects that both the pipeline and the command name.
fn filters(
    name: &str,
    own: Vec<String>,
    only: Option<&Filter>,
) -> Result<Vec<String>, ConfigError> {
    let only = only.map_or(">", |filter| filter);
    if own.is_empty() {
        return Ok(vec![only.into()]);
    }
    let both: Vec<_> = own.iter().filter_map(|it| subject::intersection(it, only)).collect();
    if both.is_empty() {
        let problem = format!("pipeline `{name}` reads nothing that matches `{only}`");
        return Err(ConfigError::plain(&problem, &format!("its subjects are {}", own.join(", "))));
    }
    Ok(both)
}
