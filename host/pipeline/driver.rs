//! The task that owns a pipeline's flow. It carries inputs in and outputs out, never waits on any one
//! of them, and decides nothing.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::sleep;

use super::PipelineSpec;
use super::announcements::{self, Heard};
use super::lookups::Lookups;
use super::report::Reporter;
use super::workers::Workers;
use crate::broker::provision::Pass;
use crate::broker::{PipelineLink, Writer};
use crate::flow::{Call, Flows, Input, Now, Output, Status, Stop};
use crate::model::{State, Write, WriteId, clock};

const NEVER: Duration = Duration::from_secs(3_600);

struct Driver {
    spec: PipelineSpec,
    flow: Flows,
    link: Option<PipelineLink>,
    workers: Workers,
    writer: Writer,
    lookups: Lookups,
    reporter: Reporter,
    /// Gathered in each round, so that the workers' and the writer's locks are taken once.
    calls: Vec<Call>,
    writes: Vec<(WriteId, Arc<Write>)>,
}

fn now() -> Now {
    Now { instant: clock::now(), wall: Timestamp::now() }
}

/// Runs a pipeline until it has drained, for a shutdown or because the sender has gone. Each spec
/// must be one that the one before can be hot-swapped for. `first_pass` is [`Pass::Start`] while the
/// file's changes are still to be applied.
pub async fn run(mut specs: watch::Receiver<PipelineSpec>, first_pass: Pass) {
    let spec = specs.borrow_and_update().clone();
    let mut heard = announcements::listen(&spec);
    let mut shutdown = pin!(spec.services.drain.clone().cancelled_owned());
    let mut timer = pin!(sleep(NEVER));
    let mut driver = Driver::new(spec, first_pass);
    let (mut inputs, mut returned, mut answers, mut found) = Default::default();
    let (mut is_stopping, mut timer_at) = (false, None);
    while driver.carry_out() != State::Stopped {
        let wake_at = driver.flow.next_timeout();
        if timer.is_elapsed() || wake_at.is_some_and(|at| timer_at.is_none_or(|set| at < set)) {
            let wait = wake_at.map_or(NEVER, |at| at.saturating_duration_since(clock::now()));
            timer.as_mut().reset(tokio::time::Instant::now() + wait);
            timer_at = wake_at;
        }
        tokio::select! {
            () = receive(&mut driver.link, &mut inputs) => {}
            () = driver.workers.receive(&mut returned) => {}
            () = driver.writer.receive(&mut answers) => {}
            () = driver.lookups.receive(&mut found) => {}
            Some(heard) = heard.next() => inputs.extend(driver.sort(heard)),
            () = &mut shutdown, if !is_stopping => {
                is_stopping = true;
                inputs.push(Input::Stop(Stop::Shutdown));
            }
            changed = specs.changed(), if !is_stopping => {
                is_stopping = changed.is_err();
                let spec = specs.borrow().clone();
                inputs.push(if is_stopping { Input::Stop(Stop::Reload) } else { driver.reload(spec) });
            }
            () = &mut timer => {}
        }
        let time = now();
        let returns = returned.drain(..).map(|(call, outcomes)| Input::Returned(call, outcomes));
        let all = inputs.drain(..).chain(returns).chain(answers.drain(..).map(Input::Writer));
        all.chain(found.drain(..)).for_each(|input| driver.flow.handle(input, time));
        // Read again, so that the lease is checked just before the writes leave.
        driver.flow.handle(Input::Tick, Now { instant: clock::now(), ..time });
        driver.reporter.advance(time.instant);
    }
    driver.reporter.sum_up();
}

async fn receive(link: &mut Option<PipelineLink>, inputs: &mut Vec<Input>) {
    match link {
        Some(link) => link.receive(|event| inputs.push(Input::Link(event))).await,
        None => std::future::pending().await,
    }
}

impl Driver {
    fn new(spec: PipelineSpec, first_pass: Pass) -> Self {
        let PipelineSpec { pipeline, plan, services } = &spec;
        pipeline.loaded(plan);
        pipeline.health.set_partitions(pipeline.settings.partitions.map(|_| Vec::new()));
        let seed = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
        Self {
            flow: Flows::new(spec.flow_settings(), services.broker.max_payload(), seed, now()),
            link: None,
            workers: Workers::start(spec.clone()),
            writer: services.broker.writer(),
            lookups: Lookups::new(&spec, first_pass),
            reporter: Reporter::new(pipeline.clone(), services.observer.clone()),
            calls: Vec::new(),
            writes: Vec::new(),
            spec,
        }
    }

    /// Calls that are under way end on the old handler.
    fn reload(&mut self, spec: PipelineSpec) -> Input {
        let has_new_handler = !spec.plan.behaves_like(&self.spec.plan)
            || spec.pipeline.canary.is_none() && self.spec.pipeline.canary.is_some();
        spec.pipeline.loaded(&spec.plan);
        self.lookups.reload(&spec);
        self.workers.reload(spec.clone());
        self.spec = spec;
        Input::Reload { settings: Box::new(self.spec.flow_settings()), has_new_handler }
    }

    fn sort(&mut self, heard: Vec<Heard>) -> impl Iterator<Item = Input> {
        heard.into_iter().filter_map(|heard| match heard {
            Heard::ForTheFlow(announcement) => Some(Input::Announced(announcement)),
            Heard::ToCount(sequence) => {
                self.reporter.count_deleted(sequence);
                None
            }
        })
    }

    /// Takes all of the flow's outputs, and returns its state.
    fn carry_out(&mut self) -> State {
        let mut state = State::Starting;
        while let Some(output) = self.flow.poll() {
            let PipelineSpec { pipeline, services, .. } = &self.spec;
            match (output, &mut self.link) {
                (Output::Ack(command), Some(link)) => link.ack(&command),
                (Output::AckDeleted { prefix, sequences, number }, Some(link)) => {
                    link.ack_deleted(&prefix, &sequences, number)
                }
                (Output::TryDeniedAcks, Some(link)) => link.try_denied_acks(),
                (Output::Pull(pull), Some(link)) => link.pull(&pull),
                (Output::Listen, Some(link)) => {
                    link.listen(&pipeline.settings.subjects, pipeline.consumer())
                }
                (Output::Unsubscribe, Some(link)) => link.unsubscribe(0),
                (Output::UnsubscribeLane(lane), Some(link)) => link.unsubscribe(lane),
                (Output::Flush, Some(link)) => link.flush(),
                (
                    Output::Ack(_)
                    | Output::AckDeleted { .. }
                    | Output::TryDeniedAcks
                    | Output::Pull(_)
                    | Output::Listen
                    | Output::Unsubscribe
                    | Output::UnsubscribeLane(_)
                    | Output::Flush,
                    None,
                ) => {}
                (Output::Connect, link) => {
                    *link = Some(
                        services.broker.pipeline_link(&pipeline.name, &services.config.namespace),
                    )
                }
                (Output::KeepAlive { consumer }, _) => services.broker.keep_alive(&consumer),
                (Output::Call(call), _) => self.calls.push(call),
                (Output::Recall, _) => self.workers.recall(),
                (Output::EndCalls, _) => {
                    self.calls.clear();
                    self.workers.end_calls();
                }
                (Output::Fence(Some(until)), _) => self.workers.fence.set(until),
                (Output::Fence(None), _) => self.workers.fence.close(),
                (Output::Sizes(sizes), _) => self.workers.set_sizes(sizes),
                (Output::Write(id, write), _) => self.writes.push((id, write)),
                (Output::Lookup(id, lookup), _) => self.lookups.start(id, lookup),
                (Output::Report(event), _) => self.reporter.report(&event),
                (Output::Log(change), _) => self.reporter.log(&change, &pipeline.settings),
                (Output::Status(status), _) => state = self.end_round(status),
            }
        }
        state
    }

    fn end_round(&mut self, status: Status) -> State {
        self.workers.submit(&mut self.calls, status.room_for_outputs);
        if !self.writes.is_empty() {
            self.writer.send(&self.writes);
            self.writes.clear();
        }
        if let Some(link) = &mut self.link {
            link.send_now();
        }
        let state = status.state;
        self.reporter.show(status);
        state
    }
}
