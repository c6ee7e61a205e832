//! Finds messages, tells what each pipeline has done with them, and follows their outputs.
//!
//! Nothing records a message's way, so it is pieced together from what the broker has. The places
//! are looked at in the order in which a message passes them, so one that moves meanwhile is not
//! missed: the `consumer`, the `holding` streams, the dead `letters`, and last the `outputs`.

mod case;
mod consumer;
mod find;
mod holding;
mod letters;
mod lineage;
mod outputs;
mod reading;
mod report;

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

pub use report::{Letter, Report, State, Step, Timer, Traced};

use super::matching::Match;
use crate::broker::Broker;
use crate::config::{Config, StreamName};
use crate::model::Blocker;
use case::{Cases, Input, Trail};

pub const DEFAULT_MATCHES: u16 = 100;
pub const MAX_MATCHES: u16 = 1_000;
/// How many pipelines in a row are followed. Each costs another reading of the streams.
const MAX_DEPTH: usize = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub stream: StreamName,
    pub wanted: Wanted,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Sequence(u64),
    Matching { matching: Match, since: Option<Timestamp>, limit: u16 },
}

/// How far the reading of one stream has come.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub stream: String,
    pub read: u64,
    /// From 0 to 1.
    pub share: f64,
}

#[derive(Clone, Copy)]
pub struct Tracer<'a> {
    pub config: &'a Config,
    pub broker: &'a Broker,
    /// Ends the reading. The report then has what was found, and says what is not known.
    pub stop: &'a CancellationToken,
    pub watch: &'a (dyn Fn(Progress) + Sync),
}

impl Tracer<'_> {
    /// It fails only if the search finds nothing to report. Later trouble goes into the report.
    pub async fn trace(self, query: &Query) -> Result<Report, Blocker> {
        let mut trail = Trail::new(self.config);
        find::matches(self, query, &mut trail).await?;
        for _ in 0..MAX_DEPTH {
            let inputs = trail.take_inputs();
            self.examine(&inputs, &mut trail).await;
        }
        let is_cut_short = !trail.take_inputs().is_empty();
        let mut report = trail.report;
        if is_cut_short {
            report.notices.push(format!(
                "outputs are followed through {MAX_DEPTH} pipelines in a row; trace the last of them to go on"
            ));
        }
        if report.messages.iter().flat_map(|it| &it.steps).any(|step| !step.outputs.is_empty()) {
            report.notices.push(
                "if a handler also made outputs with a dedupe id, those are not shown".into(),
            );
        }
        report.is_stopped = self.stop.is_cancelled();
        Ok(report)
    }

    async fn examine(self, inputs: &[Input], trail: &mut Trail<'_>) {
        let mut all = Cases::of(self.config, inputs);
        for cases in &mut all {
            consumer::look(self, cases).await;
            holding::look(self, cases).await;
        }
        letters::look(self, &mut all).await;
        // A replay passes through the same streams.
        for cases in all.iter_mut().filter(|it| it.each.iter().any(|case| case.may_have_failed)) {
            holding::look(self, cases).await;
        }
        outputs::look(self, &mut all, trail).await;
        for Cases { name, pipeline, each } in all {
            for case in each {
                trail.report.messages[case.input.index].steps.push(case.conclude(name, pipeline));
            }
        }
    }
}
