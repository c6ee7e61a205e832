//! The task that owns a pipeline's ledger. It carries events in and actions out, and never waits
//! on any one of them.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep_until, timeout};

use super::errands::Errands;
use super::health::Concern;
use super::intake::Intake;
use super::monitor::{self, Monitor, Report};
use super::report::Reporter;
use super::workers::Workers;
use super::{Assignment, Pipeline, Services};
use crate::broker::provision::Pass;
use crate::broker::{Answer, Notice, Settler, Writer, WriterEvent, ack_subjects};
use crate::dead_letter::DeadLetter;
use crate::execute::Plan;
use crate::model::{Blocker, BlockerKind, Refusal, SizeLimits, State, WriteId, subject, text};
use crate::policy::{Action, Budget, Ledger};

const NEVER: Duration = Duration::from_secs(3_600);

pub struct Driver {
    assignments: watch::Receiver<Assignment>,
    pipeline: Arc<Pipeline>,
    plan: Arc<Plan>,
    services: Arc<Services>,
    ledger: Ledger,
    intake: Intake,
    workers: Workers,
    errands: Errands,
    writer: Writer,
    settler: Settler,
    monitor: Monitor,
    reporter: Reporter,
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
        mut assignments: watch::Receiver<Assignment>,
        first_pass: Pass,
    ) -> Result<Self, Blocker> {
        let assignment = assignments.borrow_and_update().clone();
        let Assignment { pipeline, plan, services } = assignment.clone();
        let (settings, broker) = (&pipeline.settings, &services.broker);
        let writer = broker.writer();
        pipeline.health.begin();
        pipeline.loaded(&plan);
        Ok(Self {
            ledger: Ledger::new(
                settings,
                Budget::new(settings, broker.max_payload()),
                fastrand::u64(..),
                Instant::now(),
            ),
            intake: Intake::new(pipeline.clone(), services.clone()),
            workers: Workers::start(assignment),
            errands: Errands::new(&pipeline, &services),
            writer,
            settler: broker.settler(),
            monitor: Monitor::start(&assignments, first_pass),
            reporter: Reporter::new(pipeline.clone(), services.observer.clone()),
            sizes: Arc::default(),
            looked_at: Instant::now(),
            was_busy: false,
            acks_denied_at: None,
            give_up_at: None,
            assignments,
            pipeline,
            plan,
            services,
        })
    }

    pub async fn run(mut self) {
        let (mut returned, mut answers, mut found) = (Vec::new(), Vec::new(), Vec::new());
        let mut notices = self.services.broker.notices();
        let mut drain = pin!(self.services.drain.clone().cancelled_owned());
        let mut timer = pin!(sleep_until(Instant::now().into()));
        let mut is_shutting_down = false;
        while !self.has_drained() {
            let (mut report, mut notice) = (None, None);
            tokio::select! {
                () = self.intake.receive() => {}
                () = self.workers.receive(&mut returned) => {}
                () = self.writer.receive(&mut answers) => {}
                () = self.errands.receive(&mut found) => {}
                next = self.monitor.next() => report = Some(next),
                received = notices.recv() => notice = received.ok(),
                () = &mut drain, if !is_shutting_down => {
                    is_shutting_down = true;
                    self.stop_taking();
                    self.ledger.set_draining(true);
                }
                changed = self.assignments.changed(), if self.give_up_at.is_none() => match changed {
                    Ok(()) => self.reassign(),
                    // What it holds goes on as usual, since handing it back would spend an attempt.
                    Err(_) => self.stop_taking(),
                },
                () = &mut timer => {}
            }
            let now = Instant::now();
            self.ledger.set_time(now);
            self.take_in(now);
            returned.drain(..).for_each(|(call, outcomes)| self.ledger.returned(call, outcomes));
            for event in answers.drain(..) {
                if let WriterEvent::Answer(id, answer) = event {
                    self.on_answer(id, answer);
                }
            }
            found.drain(..).for_each(|(ticket, found)| self.ledger.found(ticket, found));
            report.into_iter().for_each(|report| self.on_report(report, now));
            notice.into_iter().for_each(|notice| self.on_notice(notice, now));
            if self.look_at().is_some_and(|at| now >= at) {
                self.look_soon(now);
            }
            self.reporter.advance(now);
            self.act();
            self.show_health();

            let lease_ends = self.intake.active_until().filter(|_| self.intake.is_active());
            let times = [self.ledger.wake_at(), self.look_at(), lease_ends, self.give_up_at];
            let wake_at = times.into_iter().flatten().fold(now + NEVER, Instant::min);
            if timer.is_elapsed() || wake_at < timer.deadline().into_std() {
                timer.as_mut().reset(wake_at.into());
            }
        }
        self.finish().await;
    }

    /// Calls that are under way end on the old handler. Nothing is handed back.
    fn reassign(&mut self) {
        let assignment = self.assignments.borrow().clone();
        let is_same_source_of_outputs = self.plan.handler.digest == assignment.plan.handler.digest
            && self.pipeline.settings.allow.publish == assignment.pipeline.settings.allow.publish;
        if !is_same_source_of_outputs {
            self.ledger.rerun_homeless_outputs();
        }
        Assignment { pipeline: self.pipeline, plan: self.plan, services: self.services } =
            assignment.clone();
        self.pipeline.loaded(&self.plan);
        self.ledger.reconfigure(&self.pipeline.settings);
        self.intake.reassign(&assignment);
        self.errands.backoff.retry = self.pipeline.settings.retry.clone();
        self.workers.reassign(assignment);
        self.monitor.nudge(true);
    }

    fn take_in(&mut self, now: Instant) {
        let upshot = self.intake.deliver(&mut self.ledger, now);
        if upshot.was_deposed {
            self.workers.recall();
            self.errands.clear();
        }
        if upshot.needs_look {
            self.monitor.nudge(true);
        }
        self.was_busy |= self.ledger.held().messages > 0;
    }

    fn on_answer(&mut self, id: WriteId, answer: Answer) {
        if let Answer::Done(sequence) = answer {
            return self.ledger.confirmed(id, sequence);
        }
        let Some(write) = self.ledger.write(id) else { return };
        let subject = self.plan.handler.settings.config.mask.head(&write.subject, 300);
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

    fn on_report(&mut self, report: Report, now: Instant) {
        let health = &self.pipeline.health;
        match report {
            Report::StreamDeleted(at) => {
                self.intake.stream_deleted(at, &mut self.ledger);
                self.monitor.nudge(true);
            }
            Report::Blocked(blocker) => {
                self.intake.could_not_see(&blocker);
                health.update(&[(Concern::Consumer, Some(&blocker))]);
            }
            Report::Seen(sighting) => {
                health.update(&[(Concern::Consumer, None)]);
                if self
                    .acks_denied_at
                    .take_if(|at| now >= *at + 2 * self.pipeline.settings.ack_wait.0)
                    .is_some()
                {
                    health.update(&[(Concern::Acks, None)]);
                }
                self.sizes = sighting.sizes.clone();
                self.workers.set_sizes(self.sizes.clone());
                self.intake.saw(*sighting, &mut self.ledger);
            }
        }
    }

    fn on_notice(&mut self, notice: Notice, now: Instant) {
        match notice {
            Notice::Disconnected(blocker) => {
                self.ledger.refuse_in_flight(|_| true, &blocker);
                self.ledger.doubt();
            }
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
        if self.ledger.is_in_doubt()
            && self.intake.is_active()
            && self.intake.state() != State::Paused
        {
            return Some(self.looked_at + monitor::AT_MOST_EVERY);
        }
        (self.was_busy || self.intake.trouble().is_some())
            .then(|| self.looked_at + monitor::WHEN_BUSY)
    }

    /// Whatever blocks the pipeline may be something deleted, which a thorough look makes again.
    fn look_soon(&mut self, now: Instant) {
        (self.looked_at, self.was_busy) = (now, false);
        let blocker = self.errands.blocker().or(self.ledger.blocker());
        let is_mendable = |blocker: &Blocker| {
            !matches!(blocker.kind, BlockerKind::Broker | BlockerKind::Takeover)
        };
        self.monitor.nudge(blocker.is_some_and(is_mendable) || self.intake.trouble().is_some());
    }

    fn act(&mut self) {
        let (mut calls, mut writes, mut signals) = (Vec::new(), Vec::new(), Vec::new());
        self.ledger.advance();
        while let Some(action) = self.ledger.next_action() {
            match action {
                Action::Call(call) => calls.push(call),
                Action::Write(id, write) => writes.push((id, write)),
                Action::Signal(signal) => signals.push(signal),
                Action::Errand(ticket, errand) => self.errands.start(ticket, errand),
                Action::Report(event) => self.reporter.report(&event),
                Action::DeadLetter(ticket, message, failure) => {
                    let Services { config, broker, .. } = &*self.services;
                    let (name, consumer) = (&self.pipeline.name, self.pipeline.consumer());
                    let digest =
                        failure.handler_digest.as_ref().unwrap_or(&self.plan.handler.digest);
                    let letter = DeadLetter::new(
                        name,
                        consumer,
                        digest,
                        &message,
                        &failure,
                        Timestamp::now(),
                    );
                    self.ledger.store_dead_letter(
                        ticket,
                        letter.encode(&config.namespace, broker.max_payload()),
                        failure,
                    );
                }
            }
        }
        self.workers.submit(&mut calls, self.ledger.room_for_outputs());
        self.writer.send(&writes);
        self.settler.send(signals);
        if self.errands.blocker().is_none() {
            self.intake.ask(&mut self.ledger);
        }
    }

    fn show_health(&mut self) {
        let health = &self.pipeline.health;
        health.set_activity(
            self.intake.state(),
            self.ledger.held().messages,
            std::mem::take(&mut self.reporter.tally),
        );
        let blocker =
            self.errands.blocker().or(self.ledger.blocker().filter(|_| self.intake.is_active()));
        health.update(&[
            (Concern::Ledger, blocker),
            (Concern::Pulls, self.intake.trouble().as_ref()),
        ]);
    }

    /// The end of the time is kept for handing back what is left.
    fn last_words_take(&self) -> Duration {
        (self.services.config.drain_timeout.0 / 5).min(Duration::from_secs(1))
    }

    fn stop_taking(&mut self) {
        let time = self.services.config.drain_timeout.0 - self.last_words_take();
        self.give_up_at.get_or_insert(Instant::now() + time);
        self.ledger.retry_writes_now();
        self.intake.close();
    }

    fn has_drained(&self) -> bool {
        self.give_up_at.is_some_and(|at| {
            self.intake.has_closed() && self.ledger.held().messages == 0 || Instant::now() >= at
        })
    }

    async fn finish(mut self) {
        if let left @ 1.. = self.ledger.held().messages {
            let fate =
                if self.pipeline.settings.has_retries() { "handing back" } else { "dropping" };
            tracing::warn!(
                pipeline = self.pipeline.name,
                "drain_timeout is over; {fate} {}",
                text::count(left, "message")
            );
            self.ledger.abandon();
            self.act();
        }
        self.reporter.sum_up();
        let limit = self.last_words_take() * 3 / 4;
        // It would make an ephemeral consumer again.
        drop(self.monitor);
        let last_words = async {
            self.settler.close().await;
            self.intake.leave().await;
        };
        timeout(limit, last_words).await.ok();
    }
}
