//! The task that owns a pipeline's ledger. It carries events in and actions out, and never waits
//! on any one of them.

use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::time::{sleep_until, timeout};

use super::health::Concern;
use super::monitor::{self, Monitor, Sighting};
use super::report::Reporter;
use super::workers::Workers;
use super::{Pipeline, Services};
use crate::broker::provision::Pass;
use crate::broker::{Answer, ConsumerInfo, Notice, Pulled, Puller, Settler, Writer, ack_subjects};
use crate::dead_letter::DeadLetter;
use crate::execute::Plan;
use crate::model::{Blocker, BlockerKind, Refusal, SizeLimits, State, WriteId, subject, text};
use crate::policy::{Action, Budget, Ledger, Rules};

const NEVER: Duration = Duration::from_secs(3_600);

pub struct Driver {
    pipeline: Arc<Pipeline>,
    plan: Arc<Plan>,
    services: Arc<Services>,
    ledger: Ledger,
    puller: Puller,
    workers: Workers,
    writer: Writer,
    settler: Settler,
    monitor: Monitor,
    reporter: Reporter,
    /// The consumer that the held receipts belong to, as last seen.
    consumer: Option<ConsumerInfo>,
    may_pull: bool,
    sizes: Arc<SizeLimits>,
    looked_at: Instant,
    /// Messages have been held since the last look at the consumer.
    was_busy: bool,
    acks_denied_at: Option<Instant>,
    /// When draining, the time to hand back what is left.
    give_up_at: Option<Instant>,
}

impl Driver {
    pub async fn new(
        pipeline: Arc<Pipeline>,
        plan: Arc<Plan>,
        services: Arc<Services>,
        first_pass: Pass,
    ) -> Result<Self, Blocker> {
        let (settings, broker) = (&pipeline.settings, &services.broker);
        let puller = broker.puller(&settings.stream, pipeline.consumer());
        let rules = Rules {
            retry: settings.retry.clone(),
            concurrency: settings.concurrency,
            budget: Budget::new(settings.concurrency, puller.largest_message()),
            ack_wait: settings.ack_wait.0,
        };
        Ok(Self {
            ledger: Ledger::new(rules, fastrand::u64(..), Instant::now()),
            puller,
            workers: Workers::start(&plan, &services),
            writer: broker.writer().await?,
            settler: broker.settler(),
            monitor: Monitor::start(&pipeline, &services, first_pass),
            reporter: Reporter::new(&pipeline.name, services.observer.clone()),
            consumer: None,
            may_pull: false,
            sizes: Arc::default(),
            looked_at: Instant::now(),
            was_busy: false,
            acks_denied_at: None,
            give_up_at: None,
            pipeline,
            plan,
            services,
        })
    }

    pub async fn run(mut self) {
        let (mut pulled, mut returned, mut answers) = (Pulled::default(), Vec::new(), Vec::new());
        let mut notices = self.services.broker.notices();
        let mut drain = pin!(self.services.drain.clone().cancelled_owned());
        let mut timer = pin!(sleep_until(Instant::now().into()));
        while !self.has_drained() {
            let (mut sighting, mut notice) = (None, None);
            tokio::select! {
                () = self.puller.receive(&mut pulled) => {}
                () = self.workers.receive(&mut returned) => {}
                () = self.writer.receive(&mut answers) => {}
                seen = self.monitor.next() => sighting = Some(seen),
                received = notices.recv() => notice = received.ok(),
                () = &mut drain, if self.give_up_at.is_none() => self.begin_draining(),
                () = &mut timer => {}
            }
            let now = Instant::now();
            self.ledger.set_time(now);
            self.on_pulled(&mut pulled);
            self.was_busy |= self.ledger.held().messages > 0;
            returned.drain(..).for_each(|(ticket, outcome)| self.ledger.returned(ticket, outcome));
            answers.drain(..).for_each(|(id, answer)| self.on_answer(id, answer));
            sighting.into_iter().for_each(|sighting| self.on_sighting(sighting, now));
            notice.into_iter().for_each(|notice| self.on_notice(notice, now));
            if self.look_at().is_some_and(|at| now >= at) {
                self.look_soon(now);
            }
            self.reporter.advance(now);
            self.act();

            let wake_at = [self.ledger.wake_at(), self.look_at(), self.give_up_at]
                .into_iter()
                .flatten()
                .fold(now + NEVER, Instant::min);
            if timer.is_elapsed() || wake_at < timer.deadline().into_std() {
                timer.as_mut().reset(wake_at.into());
            }
        }
        self.finish().await;
    }

    fn on_pulled(&mut self, pulled: &mut Pulled) {
        pulled.deliveries.drain(..).for_each(|delivery| self.ledger.delivered(delivery));
        if pulled.consumer_was_deleted && self.consumer.take().is_some() {
            tracing::warn!(
                pipeline = self.pipeline.name,
                "consumer `{}` or its stream was deleted",
                self.pipeline.consumer()
            );
            self.ledger.void_receipts();
        }
        if take(&mut pulled.consumer_was_deleted) | take(&mut pulled.consumer_is_silent) {
            self.may_pull = false;
            self.monitor.nudge(false);
        }
    }

    fn on_answer(&mut self, id: WriteId, answer: Answer) {
        if let Answer::Done(sequence) = answer {
            return self.ledger.confirmed(id, sequence);
        }
        let Some(write) = self.ledger.write(id) else { return };
        let mask = &self.plan.handler.settings.config.mask;
        let subject = mask.head(&write.subject, 300);
        // A stream gives the same answer when it is full for now and when it is too small for ever.
        let refusal = match (answer.into_result(&subject), self.sizes.check(write)) {
            (Ok(_), _) => return,
            (Err(_), Err(problem)) => {
                Refusal::Never(format!("the write to `{subject}` can never be stored: {problem}"))
            }
            (Err(refusal), Ok(())) => refusal,
        };
        self.ledger.refused(id, refusal);
    }

    fn on_sighting(&mut self, sighting: Result<Sighting, Blocker>, now: Instant) {
        let (name, health) = (&self.pipeline.name, &self.pipeline.health);
        let Sighting { consumer, sizes } = match sighting {
            Ok(sighting) => sighting,
            Err(blocker) => {
                // Pulls may work while the API does not.
                self.may_pull &= blocker.kind == BlockerKind::Broker;
                return health.update(&[(Concern::Consumer, Some(&blocker))]);
            }
        };
        let before = self.consumer.take();
        match &before {
            None if self.give_up_at.is_none() => health.set_state(State::Running),
            Some(before) if before.created != consumer.created => self.ledger.void_receipts(),
            _ => {}
        }
        if let Some(change) = before.as_ref().and_then(|before| describe_change(before, &consumer))
        {
            tracing::warn!(
                pipeline = name,
                "the consumer was changed elsewhere, and this host follows it: {change}"
            );
        }
        let stall = self.stall(before.as_ref(), &consumer);
        health.update(&[(Concern::Consumer, None), (Concern::AckPending, stall.as_ref())]);
        if self.acks_denied_at.take_if(|at| now >= *at + 2 * consumer.ack_wait()).is_some() {
            health.update(&[(Concern::Acks, None)]);
        }
        self.ledger.set_ack_wait(consumer.ack_wait());
        self.puller.follow(&consumer);
        self.workers.set_sizes(sizes.clone());
        (self.consumer, self.sizes, self.may_pull) = (Some(consumer), sizes, true);
    }

    /// Why the broker sends nothing new, although it answers pulls as usual.
    fn stall(&self, before: Option<&ConsumerInfo>, now: &ConsumerInfo) -> Option<Blocker> {
        if now.paused {
            return Some(BlockerKind::Conflict.because(
                "the consumer is paused on the broker; `nats consumer resume` ends that",
            ));
        }
        let most = now.max_ack_pending()? as u64;
        let is_stuck = before?.delivered.stream_seq == now.delivered.stream_seq;
        (is_stuck && now.unacked >= most && now.unacked > self.ledger.held().messages as u64).then(|| {
            BlockerKind::MaxAckPending.because(format!(
                "max_ack_pending ({most}) is full of messages that wait for a retry or are with other hosts; \
                 new ones flow when those settle, or when it is raised"
            ))
        })
    }

    fn on_notice(&mut self, notice: Notice, now: Instant) {
        match notice {
            Notice::Disconnected(blocker) => self.ledger.refuse_in_flight(|_| true, &blocker),
            Notice::Connected => self.ledger.retry_writes_now(),
            Notice::Denied { subject, blocker } => {
                if subject::any_covers(
                    &ack_subjects(&self.pipeline.settings.stream, self.pipeline.consumer()),
                    &subject,
                ) {
                    self.acks_denied_at = Some(now);
                    self.pipeline.health.update(&[(Concern::Acks, Some(&blocker))]);
                }
                return self.ledger.refuse_in_flight(|write| write.subject == subject, &blocker);
            }
        }
        self.monitor.nudge(false);
    }

    fn look_at(&self) -> Option<Instant> {
        self.was_busy.then(|| self.looked_at + monitor::WHEN_BUSY)
    }

    fn look_soon(&mut self, now: Instant) {
        (self.looked_at, self.was_busy) = (now, false);
        self.monitor.nudge(
            self.ledger.blocker().is_some_and(|blocker| blocker.kind != BlockerKind::Broker),
        );
    }

    fn act(&mut self) {
        let (mut calls, mut writes, mut signals) = (Vec::new(), Vec::new(), Vec::new());
        self.ledger.set_budget(Budget::new(
            self.pipeline.settings.concurrency,
            self.puller.largest_message(),
        ));
        self.ledger.advance();
        while let Some(action) = self.ledger.next_action() {
            match action {
                Action::Call(call) => calls.push(call),
                Action::Write(id, write) => writes.push((id, write)),
                Action::Signal(signal) => signals.push(signal),
                Action::Report(event) => self.reporter.report(&event),
                Action::DeadLetter(ticket, message, failure) => {
                    let Services { config, broker, .. } = &*self.services;
                    let letter = DeadLetter::new(
                        &self.pipeline.name,
                        &self.plan.handler.digest,
                        &message,
                        &failure,
                        Timestamp::now(),
                    );
                    let id = DeadLetter::delivery_id(self.pipeline.consumer(), &message.position);
                    self.ledger.store_dead_letter(
                        ticket,
                        letter.encode(&config.namespace, id, broker.max_payload()),
                        failure,
                    );
                }
            }
        }
        self.workers.submit(&mut calls, self.ledger.room_for_outputs());
        self.writer.send(writes);
        self.settler.send(signals);
        if self.may_pull
            && self.puller.can_pull()
            && let Some(amount) = self.ledger.demand(self.puller.asked())
        {
            self.puller.pull(amount);
        }
        let health = &self.pipeline.health;
        health.set_held(self.ledger.held().messages);
        health.update(&[
            (Concern::Ledger, self.ledger.blocker()),
            (Concern::Pulls, self.puller.trouble()),
        ]);
    }

    /// The end of the time is kept for handing back what is left.
    fn last_words_take(&self) -> Duration {
        (self.services.config.drain_timeout.0 / 5).min(Duration::from_secs(1))
    }

    fn begin_draining(&mut self) {
        self.give_up_at =
            Some(Instant::now() + self.services.config.drain_timeout.0 - self.last_words_take());
        self.pipeline.health.set_state(State::Draining);
        self.ledger.drain();
        self.ledger.retry_writes_now();
        self.puller.close();
    }

    fn has_drained(&self) -> bool {
        let is_empty = self.puller.is_closed() && self.ledger.held().messages == 0;
        self.give_up_at.is_some_and(|at| is_empty || Instant::now() >= at)
    }

    async fn finish(mut self) {
        if let left @ 1.. = self.ledger.held().messages {
            tracing::warn!(
                pipeline = self.pipeline.name,
                "drain_timeout is over; handing back {}",
                text::count(left, "message")
            );
            self.ledger.abandon();
            self.act();
        }
        self.reporter.sum_up();
        let limit = self.last_words_take() * 3 / 4;
        let last_words = async {
            self.settler.close().await;
            // The answer shows that the broker has read the acks before it.
            self.services
                .broker
                .consumer(&self.pipeline.settings.stream, self.pipeline.consumer())
                .await
        };
        timeout(limit, last_words).await.ok();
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
