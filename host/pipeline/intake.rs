//! Where a pipeline's messages come from, and whether it may take them now.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use jiff::Timestamp;

use super::health::Concern;
use super::lease::{Lease, Standing};
use super::monitor::Sighting;
use super::{Assignment, Pipeline, Services};
use crate::broker::{ConsumerInfo, Listener, Pulled, Puller};
use crate::config::{Mode, Order};
use crate::model::{Amount, Blocker, BlockerKind, Delivery, Source, State, text};
use crate::policy::Ledger;

/// One consumer, and the connection that pulls from it.
struct Feed {
    source: Source,
    /// As last seen.
    consumer: Option<ConsumerInfo>,
    puller: Option<Puller>,
    may_pull: bool,
    pulled: Pulled,
}

pub struct Intake {
    pipeline: Arc<Pipeline>,
    services: Arc<Services>,
    stream: Feed,
    replays: Feed,
    advisories: Feed,
    stream_created: Option<Timestamp>,
    listener: Option<Listener>,
    heard: Vec<Delivery>,
    /// Where only one host may be active.
    lease: Option<Lease>,
    is_active: bool,
    is_prepared: bool,
    is_paused: bool,
    is_closed: bool,
}

/// What the driver must do after [`Intake::deliver`].
#[derive(Default)]
pub struct Upshot {
    pub needs_look: bool,
    /// Another host may be active now, so everything held was dropped.
    pub was_deposed: bool,
}

impl Feed {
    fn new(source: Source) -> Self {
        Self { source, consumer: None, puller: None, may_pull: false, pulled: Pulled::default() }
    }

    async fn receive(&mut self) {
        match &mut self.puller {
            Some(puller) => puller.receive(&mut self.pulled).await,
            None => std::future::pending().await,
        }
    }

    /// Returns whether the consumer needs a look.
    fn deliver(&mut self, ledger: &mut Ledger, pipeline: &str) -> bool {
        let pulled = &mut self.pulled;
        pulled.deliveries.drain(..).for_each(|delivery| ledger.delivered(delivery));
        if let Some(gone) = self.consumer.take_if(|_| pulled.consumer_was_deleted) {
            tracing::warn!(pipeline, "consumer `{}` or its stream was deleted", gone.name);
            ledger.void_receipts(self.source, u64::MAX);
        }
        let is_unserved =
            take(&mut pulled.consumer_was_deleted) | take(&mut pulled.consumer_is_silent);
        self.may_pull &= !is_unserved;
        if take(&mut pulled.was_cut_off) || is_unserved {
            ledger.doubt();
        }
        is_unserved
    }

    fn follow(&mut self, consumer: ConsumerInfo) {
        if self.consumer.as_ref().is_some_and(|before| before.stream_name != consumer.stream_name) {
            self.puller = None;
        }
        self.puller.iter_mut().for_each(|puller| puller.follow(&consumer));
        (self.consumer, self.may_pull) = (Some(consumer), true);
    }

    /// The puller, if it can take another pull. It connects on first use.
    fn ready(&mut self, services: &Services) -> Option<&mut Puller> {
        let consumer = self.consumer.as_ref().filter(|_| self.may_pull)?;
        Some(self.puller.get_or_insert_with(|| services.broker.puller(consumer, self.source)))
            .filter(|puller| puller.can_pull())
    }
}

impl Intake {
    pub fn new(pipeline: Arc<Pipeline>, services: Arc<Services>) -> Self {
        Self {
            stream: Feed::new(Source::Stream),
            replays: Feed::new(Source::Replay),
            advisories: Feed::new(Source::Advisory),
            stream_created: None,
            listener: None,
            heard: Vec::new(),
            lease: pipeline
                .settings
                .has_one_active_host()
                .then(|| Lease::seek(&pipeline, &services)),
            is_active: !pipeline.settings.has_one_active_host(),
            is_prepared: false,
            is_paused: false,
            is_closed: false,
            pipeline,
            services,
        }
    }

    pub fn reassign(&mut self, Assignment { pipeline, services, .. }: &Assignment) {
        (self.pipeline, self.services) = (pipeline.clone(), services.clone());
        self.lease.iter().for_each(|lease| lease.set_term(pipeline));
    }

    /// Waits until something arrives or changes. It may be cancelled at any point.
    pub async fn receive(&mut self) {
        let listening: OptionFuture<_> =
            self.listener.as_mut().map(|listener| listener.receive(&mut self.heard)).into();
        let leasing: OptionFuture<_> = self.lease.as_mut().map(Lease::changed).into();
        tokio::select! {
            () = self.stream.receive() => {}
            () = self.replays.receive() => {}
            () = self.advisories.receive() => {}
            Some(()) = listening => {}
            Some(()) = leasing => {}
        }
    }

    /// Gives the ledger what has arrived.
    pub fn deliver(&mut self, ledger: &mut Ledger, now: Instant) -> Upshot {
        self.heard.drain(..).for_each(|delivery| ledger.delivered(delivery));
        let name = &self.pipeline.name;
        let mut upshot = Upshot {
            needs_look: self.stream.deliver(ledger, name)
                | self.replays.deliver(ledger, name)
                | self.advisories.deliver(ledger, name),
            ..Upshot::default()
        };
        if self.lease.is_some()
            && self.is_active != self.active_until().is_some_and(|until| now < until)
        {
            self.is_active ^= true;
            if self.is_active {
                tracing::info!(pipeline = name, "this host is now the active one");
                ledger.doubt();
            } else {
                tracing::warn!(
                    pipeline = name,
                    "this host is no longer the active one; what it held comes again"
                );
                ledger.void_receipts(Source::Stream, u64::MAX);
                ledger.abandon();
                (self.stream.puller, self.replays.puller, upshot.was_deposed) = (None, None, true);
            }
        }
        upshot
    }

    pub fn active_until(&self) -> Option<Instant> {
        match self.lease.as_ref()?.standing() {
            Standing::Active { until } => Some(until),
            _ => None,
        }
    }

    pub fn is_active(&self) -> bool {
        self.is_active
    }

    pub fn saw(
        &mut self,
        Sighting { sources, asked_at, is_paused, .. }: Sighting,
        ledger: &mut Ledger,
    ) {
        self.is_prepared = true;
        if self.is_paused != is_paused && !self.is_closed {
            tracing::info!(
                pipeline = self.pipeline.name,
                "{}",
                if is_paused { "paused" } else { "no longer paused" }
            );
            self.is_paused = is_paused;
            ledger.set_draining(is_paused);
            match is_paused {
                true => self.stop_taking(),
                false => {
                    (
                        self.stream.puller,
                        self.replays.puller,
                        self.advisories.puller,
                        self.listener,
                    ) = Default::default()
                }
            }
        }
        // One sweep renews every lease, so it follows the shortest.
        let others = sources.replays.iter().chain(&sources.advisories).map(ConsumerInfo::ack_wait);
        let main = sources.consumer.as_ref().filter(|_| self.pipeline.settings.has_retries());
        let ack_wait = others
            .chain(main.map(ConsumerInfo::ack_wait))
            .fold(self.pipeline.settings.ack_wait.0, Duration::min);
        ledger.follow_consumer(ack_wait, main.and_then(ConsumerInfo::max_deliver));
        sources.replays.into_iter().for_each(|consumer| self.replays.follow(consumer));
        if self
            .stream_created
            .replace(sources.stream_created)
            .is_some_and(|before| before != sources.stream_created)
        {
            self.stream_deleted(sources.stream_created, ledger);
        }
        sources.advisories.into_iter().for_each(|consumer| self.advisories.follow(consumer));
        let Some(consumer) = sources.consumer else { return };
        let before = self.stream.consumer.as_ref();
        // A server's restart shifts the time of creation by a moment.
        if before
            .is_some_and(|before| consumer.created.duration_since(before.created).as_secs() > 0)
        {
            ledger.void_receipts(Source::Stream, u64::MAX);
        }
        let settings = &self.pipeline.settings;
        let is_own_change = |before: &&ConsumerInfo| {
            before.config.filters() == consumer.config.filters()
                && consumer.ack_wait() == settings.ack_wait.0
                && consumer.max_ack_pending() == Some(settings.max_ack_pending)
        };
        let foreign = before.filter(|before| !is_own_change(before));
        if let Some(change) = foreign.and_then(|before| describe_change(before, &consumer)) {
            tracing::warn!(
                pipeline = self.pipeline.name,
                "the consumer was changed elsewhere, and this host follows it: {change}"
            );
        }
        self.pipeline
            .health
            .update(&[(Concern::AckPending, self.stall(before, &consumer, ledger).as_ref())]);
        ledger.counted(
            asked_at,
            consumer.delivered.consumer_seq,
            consumer.floor().saturating_add(1)..=consumer.delivered.stream_seq,
            consumer.unacked,
        );
        self.stream.follow(consumer);
    }

    /// Pulls may work while the API does not.
    pub fn could_not_see(&mut self, blocker: &Blocker) {
        for feed in [&mut self.stream, &mut self.replays, &mut self.advisories] {
            feed.may_pull &= blocker.kind == BlockerKind::Broker;
        }
    }

    pub fn stream_deleted(&self, at: Timestamp, ledger: &mut Ledger) {
        ledger.void_receipts(Source::Stream, at.as_nanosecond().try_into().unwrap_or(0));
    }

    /// Why the broker sends nothing new, although it answers pulls as usual.
    fn stall(
        &self,
        before: Option<&ConsumerInfo>,
        now: &ConsumerInfo,
        ledger: &Ledger,
    ) -> Option<Blocker> {
        if now.paused {
            return Some(BlockerKind::Conflict.because(
                "the consumer is paused on the broker; `nats consumer resume` ends that",
            ));
        }
        let most = now.max_ack_pending().filter(|_| self.is_active && !self.is_paused)? as u64;
        let is_stuck = before?.delivered.stream_seq == now.delivered.stream_seq;
        (is_stuck && now.unacked >= most && !ledger.is_at_work()).then(|| {
            BlockerKind::MaxAckPending.because(match self.pipeline.settings.order {
                Some(Order::Strict) => "order is strict, and the pending message waits for a retry or is with another host".into(),
                _ => format!(
                    "max_ack_pending ({most}) is full of messages that wait for a retry or are with other hosts; \
                     new ones flow when those settle, or when it is raised"
                ),
            })
        })
    }

    /// Asks for as much as the ledger has room for.
    pub fn ask(&mut self, ledger: &mut Ledger) {
        if self.is_closed || self.is_paused || !self.is_active || !self.is_prepared {
            return;
        }
        let (settings, services) = (&self.pipeline.settings, &self.services);
        if settings.mode == Mode::Core && self.listener.is_none() {
            self.listener = Some(services.broker.listener(
                &settings.subjects,
                self.pipeline.consumer(),
                &services.config.namespace,
            ));
        }
        if let Some(puller) = self.stream.ready(services) {
            ledger.set_largest_message(puller.largest_message());
            ledger
                .demand(puller.asked())
                .into_iter()
                .for_each(|amount| puller.pull(amount, ledger.at_work()));
        }
        for feed in [&mut self.replays, &mut self.advisories] {
            let source = feed.source;
            if let Some(puller) = feed.ready(services).filter(|puller| puller.asked().messages == 0)
            {
                let largest = puller.largest_message();
                ledger.demand_aside(source).into_iter().for_each(|messages| {
                    puller.pull(Amount { messages, bytes: largest }, messages)
                });
            }
        }
    }

    fn pullers(&self) -> impl Iterator<Item = &Puller> {
        [&self.stream, &self.replays, &self.advisories]
            .into_iter()
            .filter_map(|feed| feed.puller.as_ref())
    }

    pub fn trouble(&self) -> Option<Blocker> {
        if let Some(Standing::Unknown(blocker)) = self.lease.as_ref().map(Lease::standing) {
            return blocker;
        }
        self.pullers()
            .find_map(Puller::trouble)
            .or(self.listener.as_ref().and_then(Listener::trouble))
            .cloned()
    }

    pub fn state(&self) -> State {
        let is_listening = self.pipeline.settings.mode != Mode::Core
            || self.listener.as_ref().is_some_and(Listener::is_open);
        match self.lease.as_ref().map(Lease::standing) {
            _ if self.is_closed => State::Draining,
            _ if self.is_paused => State::Paused,
            Some(Standing::Standby) => State::Standby,
            _ if self.is_prepared && self.is_active && is_listening => State::Running,
            _ => State::Starting,
        }
    }

    pub fn close(&mut self) {
        self.is_closed = true;
        self.stop_taking();
    }

    /// Messages that are already on their way still arrive.
    fn stop_taking(&mut self) {
        for feed in [&mut self.stream, &mut self.replays, &mut self.advisories] {
            feed.puller.iter_mut().for_each(Puller::close);
        }
        self.listener.iter_mut().for_each(Listener::close);
    }

    pub fn has_closed(&self) -> bool {
        self.pullers().all(Puller::is_closed)
            && self.listener.as_ref().is_none_or(Listener::is_closed)
    }

    /// Call it after the last ack is queued. The broker's answer shows that it has read them all.
    pub async fn leave(self) {
        let (settings, broker) = (&self.pipeline.settings, &self.services.broker);
        match settings.mode {
            Mode::Core => {}
            Mode::Ephemeral => {
                _ = broker.delete_consumer(&settings.stream, self.pipeline.consumer()).await
            }
            Mode::Durable | Mode::Adopt => {
                _ = broker.consumer(&settings.stream, self.pipeline.consumer()).await
            }
        }
        OptionFuture::from(self.lease.map(Lease::release)).await;
    }
}

fn describe_change(before: &ConsumerInfo, now: &ConsumerInfo) -> Option<String> {
    let mut changes = Vec::new();
    if before.ack_wait() != now.ack_wait() {
        changes.push(format!(
            "ack_wait from {} to {}",
            text::duration(before.ack_wait()),
            text::duration(now.ack_wait())
        ));
    }
    if before.max_ack_pending() != now.max_ack_pending() {
        changes.push(format!(
            "max_ack_pending from {} to {}",
            before.config.max_ack_pending, now.config.max_ack_pending
        ));
    }
    if before.config.filters() != now.config.filters() {
        changes.push(format!(
            "subjects from {:?} to {:?}",
            before.config.filters(),
            now.config.filters()
        ));
    }
    (!changes.is_empty()).then(|| changes.join(", "))
}
