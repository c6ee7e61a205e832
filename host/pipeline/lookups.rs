//! Makes the requests that a flow asks for, many at once, each one time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt as _, StreamExt as _};
use tokio::sync::Mutex;
use tokio::time::{Sleep, sleep};

use super::monitor::Monitor;
use super::{PipelineSpec, Services, copies};
use crate::broker::provision::Pass;
use crate::broker::{
    self, Advisory, Broker, Buckets, Claims, FirstWrite, Need, Records, StoredMessage,
};
use crate::flow::{Claimant, ControlKey, Found, Input, Lookup, LookupId, Mark};
use crate::letter_store::Store;
use crate::model::{Blocker, BlockerKind, Cause, Failure, KvExpect, Message, Source};
use crate::stored::{ledger, progress};

const MAX_GAPS: usize = 100_000;
/// A line that has not moved for this long may have lost an answer.
const STANDSTILL: Duration = Duration::from_millis(50);

/// They run in the driver's task, so a panic in one is the pipeline's, which is started again.
pub struct Lookups {
    context: Arc<Context>,
    running: FuturesUnordered<BoxFuture<'static, Input>>,
    /// The two writes of each dedupe key. One stream answers them in order, so they wait in line,
    /// which spares each a future and a timer.
    line: VecDeque<(LookupId, FirstWrite)>,
    line_timer: Option<Pin<Box<Sleep>>>,
    has_line_moved: bool,
}

struct Context {
    spec: PipelineSpec,
    monitor: Arc<Mutex<Monitor>>,
    claims: Claims,
    records: Records,
    parked_keys: crate::broker::parking::Listing,
    has_warned: AtomicBool,
}

impl Lookups {
    pub fn new(spec: &PipelineSpec, first_pass: Pass) -> Self {
        let monitor = Arc::new(Mutex::new(Monitor::new(spec, first_pass)));
        Self {
            context: Context::new(spec, monitor),
            running: FuturesUnordered::new(),
            line: VecDeque::new(),
            line_timer: None,
            has_line_moved: false,
        }
    }

    pub fn reload(&mut self, spec: &PipelineSpec) {
        self.context = Context::new(spec, self.context.monitor.clone());
    }

    pub fn start(&mut self, id: LookupId, lookup: Lookup) {
        let claims = &self.context.claims;
        let write = match lookup {
            Lookup::Claim { key, claimant, replacing } => {
                claims.start_claim(key, claimant, replacing)
            }
            Lookup::Mark { key, claimant, mark: Mark::Done } => claims.start_done(key, claimant),
            lookup => {
                let context = self.context.clone();
                let running = async move { Input::Found(id, context.run(lookup).await) };
                return self.running.push(Box::pin(running));
            }
        };
        self.line.push_back((id, write));
    }

    /// Waits for one answer and takes all that have come. It may be cancelled at any point.
    pub async fn receive(&mut self, found: &mut Vec<Input>) {
        poll_fn(|context| {
            self.poll_line(context, found);
            while let Poll::Ready(Some(answer)) = self.running.poll_next_unpin(context) {
                found.push(answer);
            }
            if found.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await
    }

    fn poll_line(&mut self, context: &mut task::Context<'_>, found: &mut Vec<Input>) {
        while let Some((_, write)) = self.line.front_mut()
            && let Poll::Ready(is_stored) = self.context.claims.poll(write, context)
            && let Some((id, write)) = self.line.pop_front()
        {
            self.has_line_moved = true;
            match is_stored {
                true => found.push(Input::Found(id, Ok(Found::Done))),
                false => self.finish_alone(id, write),
            }
        }
        while !self.line.is_empty() {
            let timer = self.line_timer.get_or_insert_with(|| Box::pin(sleep(STANDSTILL)));
            if timer.poll_unpin(context).is_pending() {
                break;
            }
            self.line_timer = None;
            if !std::mem::take(&mut self.has_line_moved) {
                while let Some((id, write)) = self.line.pop_front() {
                    self.finish_alone(id, write);
                }
            }
        }
    }

    fn finish_alone(&mut self, id: LookupId, write: FirstWrite) {
        let context = self.context.clone();
        self.running
            .push(Box::pin(async move { Input::Found(id, context.claims.finish(write).await) }));
    }
}

fn found(message: Option<Message>) -> Found {
    message.map_or(Found::Nothing, |message| Found::Message(Box::new(message)))
}

impl Context {
    fn new(spec: &PipelineSpec, monitor: Arc<Mutex<Monitor>>) -> Arc<Self> {
        let claims = Claims {
            buckets: Buckets::dedupe(spec.services.broker.clone()),
            table: spec.services.config.namespace.dedupe_bucket(&spec.pipeline.name),
        };
        let Services { broker, config, .. } = &*spec.services;
        let records = Records::new(broker.clone(), &config.namespace, &spec.pipeline.name);
        Arc::new(Self {
            spec: spec.clone(),
            monitor,
            claims,
            records,
            parked_keys: Default::default(),
            has_warned: AtomicBool::new(false),
        })
    }

    async fn run(&self, lookup: Lookup) -> Result<Found, Blocker> {
        let done = |()| Found::Done;
        match lookup {
            Lookup::Snapshot { depth, is_busy } => {
                let snapshot = self.monitor.lock().await.look(&self.spec, depth, is_busy).await?;
                Ok(Found::Snapshot(Box::new(snapshot)))
            }
            Lookup::Partitions { partitions, depth, is_busy } => {
                let monitor = &mut *self.monitor.lock().await;
                let snapshot =
                    super::partitions::look(monitor, &self.spec, &partitions, depth, is_busy);
                Ok(Found::Partitions(Box::new(snapshot.await?)))
            }
            Lookup::Read(key) => {
                let may_be_absent =
                    !matches!(key, ControlKey::LeaderLease | ControlKey::Partitions);
                let (buckets, bucket, key) = self.control(key);
                if may_be_absent && !buckets.has_entry(&bucket, &key).await? {
                    return Ok(Found::Nothing);
                }
                let entry = buckets.entry(&bucket, &key).await.map_err(control_is_down)?;
                Ok(entry.map_or(Found::Nothing, Found::Value))
            }
            Lookup::ReadTimed(key) => {
                let (buckets, bucket, key) = self.control(key);
                let found = tokio::try_join!(buckets.entry(&bucket, &key), buckets.time(&bucket));
                found.map(|(entry, time)| Found::Timed(entry, time)).map_err(control_is_down)
            }
            Lookup::Write(key, value, expect) => {
                Ok(self.put(key, value, expect).await?.map_or(Found::Conflict, |_| Found::Done))
            }
            Lookup::Swap(key, value, expect) => Ok(self
                .put(key, Some(value), expect)
                .await?
                .map_or(Found::Conflict, Found::Revision)),
            Lookup::Queue { has_census } => {
                Ok(Found::Queue(Box::new(copies::look_at_queue(&self.spec, has_census).await?)))
            }
            Lookup::Fetch(Source::Advisory, advisory, _) => self.given_up(&advisory).await,
            Lookup::Fetch(Source::Replay, replay, _) => {
                self.store().take_up(&replay).await.map(found)
            }
            Lookup::Fetch(_, stub, bytes) => self.whole(&stub, bytes).await,
            Lookup::FetchCopy { position, member, attempt } => {
                copies::fetch(self.broker(), &position, member, attempt).await.map(found)
            }
            Lookup::CopyExists(stream, sequence) => {
                let is_gone = self.broker().existing(&stream, &[sequence]).await?.is_empty();
                Ok(if is_gone { Found::Nothing } else { Found::Done })
            }
            Lookup::FreeCopy(stream, filter) => {
                self.broker().purge(&stream, &filter, None).await.map(done)
            }
            Lookup::Exists(claimant) => self.exists(claimant).await,
            Lookup::NextMessage { stream, filters, after } => {
                let next = self.broker().next_sequence(&stream, &filters, after).await?;
                Ok(next.map_or(Found::Nothing, Found::Sequence))
            }
            Lookup::Gaps(stream, sequences) => {
                let stream = self.broker().stream_with_gaps(&stream).await?;
                let gaps = stream.into_iter().flat_map(|stream| stream.state.deleted);
                Ok(Found::Gaps(gaps.filter(|gap| sequences.contains(gap)).take(MAX_GAPS).collect()))
            }
            Lookup::Claim { .. } => unreachable!("`start` puts every claim in line"),
            Lookup::Mark { key, claimant, mark } => {
                self.claims.mark(key, claimant, mark).await.map(done)
            }
            Lookup::Record(name) => Ok(Found::Record(
                name,
                Box::new(self.records.read(name).await?.unwrap_or_default()),
            )),
            Lookup::FreeRecordParts(name, before) => {
                self.records.free_parts(name, before).await.map(done)
            }
            Lookup::Report(run, report) => self.store().report(run, report).await.map(done),
            Lookup::FreeParts(id) => self.store().free_parts(id).await.map(done),
            Lookup::Parking(errand) => {
                let namespace = &self.spec.services.config.namespace;
                self.broker()
                    .parking(namespace, &self.spec.pipeline.name)
                    .run(errand, &self.parked_keys)
                    .await
            }
            Lookup::Route { subject, grants } => self.route(&subject, &grants).await,
            Lookup::Probe(consumers) => {
                let namespace = &self.spec.services.config.namespace;
                Ok(Found::Probe(Box::new(self.broker().probe(namespace, &consumers).await?)))
            }
            Lookup::DeleteConsumer => self
                .broker()
                .delete_consumer(self.stream(), self.spec.pipeline.consumer())
                .await
                .map(done),
        }
    }

    fn broker(&self) -> &Broker {
        &self.spec.services.broker
    }

    fn stream(&self) -> &str {
        &self.spec.pipeline.settings.stream
    }

    fn store(&self) -> Store<'_> {
        Store { broker: self.broker(), namespace: &self.spec.services.config.namespace }
    }

    fn control(&self, key: ControlKey) -> (Buckets, String, String) {
        let name = &self.spec.pipeline.name;
        let key = match key {
            ControlKey::LeaderLease => format!("active.{name}"),
            ControlKey::HandBacks => progress::key(name, None),
            ControlKey::PartitionHandBacks(partition) => progress::key(name, Some(partition)),
            ControlKey::Ledger => ledger::key(name),
            ControlKey::Rate => format!("rate.{name}"),
            ControlKey::Partitions => format!("partitions.{name}"),
        };
        let bucket = self.spec.services.config.namespace.control_bucket();
        (Buckets::control(self.broker().clone()), bucket, key)
    }

    /// The key's new revision, or `None` for a conflict.
    async fn put(
        &self,
        key: ControlKey,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<Option<u64>, Blocker> {
        let (buckets, bucket, key) = self.control(key);
        match buckets.put(&bucket, &key, value, expect).await {
            Ok(revision) => Ok(Some(revision)),
            Err(why) => why.into_blocker().map(control_is_down).map_or(Ok(None), Err),
        }
    }

    async fn whole(&self, stub: &Message, at_most: usize) -> Result<Found, Blocker> {
        let sequence = stub.position.as_ref().map_or(0, |position| position.sequence);
        let (lookup, need) = (broker::Lookup::Sequence(sequence), Need { at_most, ..Need::WHOLE });
        let stored = self.broker().read(self.stream(), lookup, need).await?;
        let whole = stored.map(|stored| stored.into_message(self.stream(), stub.attempt));
        // In a stream that was made again, the sequence is another message's.
        Ok(found(whole.filter(|whole| whole.id == stub.id)))
    }

    async fn exists(&self, Claimant { id, source, sequence }: Claimant) -> Result<Found, Blocker> {
        let replays = self.spec.services.config.namespace.replay_stream();
        let stream = if source == Source::Replay { &replays } else { self.stream() };
        let exists =
            match self.broker().stored_position(stream, broker::Lookup::Sequence(sequence)).await {
                Ok(position) => {
                    position.is_some_and(|it| source == Source::Replay || it.id() == id)
                }
                // It may be too large to read. If the list of gaps is too, it counts as there.
                Err(blocker) if blocker.kind == BlockerKind::Conflict => {
                    match self.broker().existing(stream, &[sequence]).await {
                        Err(blocker) if blocker.kind == BlockerKind::Conflict => true,
                        existing => !existing?.is_empty(),
                    }
                }
                Err(blocker) if blocker.kind == BlockerKind::Denied => {
                    if !self.has_warned.swap(true, Relaxed) {
                        let pipeline = &self.spec.pipeline.name;
                        tracing::warn!(
                            pipeline,
                            "cannot tell whether a message was deleted: {blocker}"
                        );
                    }
                    true
                }
                Err(blocker) => return Err(blocker),
            };
        Ok(if exists { Found::Done } else { Found::Nothing })
    }

    async fn route(&self, subject: &str, grants: &[String]) -> Result<Found, Blocker> {
        let mut is_grant_stored = false;
        for grant in grants {
            is_grant_stored |= !self.broker().stream_names(grant).await?.is_empty();
        }
        // Last, so that a stream which is made meanwhile is not seen for the grant alone.
        let is_stored = !self.broker().stream_names(subject).await?.is_empty();
        Ok(Found::Route { is_stored, is_grant_stored })
    }

    /// The message that an advisory is about, marked for the dead-letter stream.
    async fn given_up(&self, note: &Message) -> Result<Found, Blocker> {
        let flawed = |message: Message, code: &str, reason: String| {
            Ok(found(Some(message.with_flaw(Failure::new(Cause::MaxDeliveries, code, reason)))))
        };
        let Ok(Advisory { timestamp, stream_seq: sequence @ 1.., deliveries, .. }) =
            serde_json::from_slice(&note.payload)
        else {
            let reason = "the broker's advisory is unreadable".into();
            return flawed(note.clone(), "unreadable-advisory", reason);
        };
        let reason =
            format!("the broker gave up on message {sequence} after {deliveries} deliveries");
        // In a stream that was made again, the sequence is another message's.
        let stored =
            self.broker().stored_message(self.stream(), broker::Lookup::Sequence(sequence));
        match stored.await?.filter(|it| it.stored_at <= timestamp) {
            Some(stored) => flawed(stored.into_message(self.stream(), deliveries), "", reason),
            None => {
                let nothing = StoredMessage {
                    sequence,
                    stored_at: timestamp,
                    subject: String::new(),
                    header_block: Bytes::new(),
                    payload: Bytes::new(),
                };
                let reason = format!("{reason}, and the stream no longer has it");
                flawed(nothing.into_message(self.stream(), deliveries), "gone", reason)
            }
        }
    }
}

fn control_is_down(why: Blocker) -> Blocker {
    why.kind.because(format!("cannot use the control bucket: {why}"))
}
