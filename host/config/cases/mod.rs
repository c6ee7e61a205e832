//! The cases that `caddis test` runs. `docs/testing.md` describes the format.

mod moment;
mod part;
mod sql;
mod step;

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use serde::Deserialize;
use toml::Spanned;

pub use moment::Moment;
pub use part::{Part, Stored, TimerPart};
pub use sql::{Cell, SqlCheck, SqlExchange};
pub use step::{Exchange, ExpectedFailure, ServiceExchange, Step};

use super::diagnostic::Source;
use super::values::some_between;
use super::{Config, ConfigError, Pipeline, read_text};
use crate::model::subject;
use part::{Typed, texts};

/// 2026-01-01T00:00:00Z.
const DEFAULT_START: Timestamp = Timestamp::constant(1_767_225_600, 0);

/// By key.
pub type Values = BTreeMap<String, Stored>;
/// By bucket.
pub type Contents = BTreeMap<String, Values>;

/// A problem and its fix.
type Fault = (String, &'static str);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    case: Vec<Spanned<Written>>,
}

/// A case with only one step may have that step's keys as its own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, which begins with [[case]]")]
struct Written {
    name: String,
    pipeline: Option<String>,
    #[serde(default)]
    config: Typed,
    #[serde(default)]
    kv: Contents,
    #[serde(default)]
    state: Values,
    #[serde(default)]
    waiting: Vec<TimerPart>,
    now: Option<Moment>,
    #[serde(default)]
    database: bool,
    #[serde(default)]
    sql_before: Vec<SqlCheck>,
    #[serde(default)]
    step: Vec<Step>,

    advance: Option<Moment>,
    message: Option<Part>,
    stored_at: Option<Moment>,
    #[serde(default, deserialize_with = "some_between::<_, 1, 1_000_000_000>")]
    attempt: Option<u64>,
    #[serde(default)]
    http: Vec<Exchange>,
    #[serde(default)]
    requests: Vec<ServiceExchange>,
    outputs: Option<Vec<Part>>,
    failure: Option<ExpectedFailure>,
    #[serde(default)]
    kv_after: Contents,
    #[serde(default)]
    state_after: Values,
    #[serde(default)]
    state_cleared: Vec<String>,
    timers: Option<Vec<TimerPart>>,
    cancelled: Option<Vec<String>>,
    #[serde(default)]
    sql: Vec<SqlExchange>,
    #[serde(default)]
    sql_after: Vec<SqlCheck>,
}

pub struct Case {
    pub name: String,
    pub line: usize,
    pub pipeline: String,
    pub config: BTreeMap<String, String>,
    pub kv: Contents,
    pub state: Values,
    pub waiting: Vec<TimerPart>,
    /// Where the clock stands at first. `None` leaves the handler the real one.
    pub start: Option<Timestamp>,
    /// Whether statements go to the real databases, to be rolled back.
    pub database: bool,
    pub sql_before: Vec<SqlCheck>,
    pub steps: Vec<Step>,
}

impl Written {
    fn into_case(self, line: usize, config: &Config, source: &Source) -> Result<Case, Fault> {
        let Self { advance, message, stored_at, attempt, http, outputs, failure, .. } = self;
        let Self { kv_after, state_after, state_cleared, timers, cancelled, .. } = self;
        let mut own = Step {
            advance,
            message,
            stored_at,
            attempt,
            http,
            requests: self.requests,
            outputs,
            failure,
            kv_after,
            state_after,
            state_cleared,
            timers,
            cancelled,
            sql: self.sql,
            sql_after: self.sql_after,
        };
        let steps = if self.step.is_empty() {
            if own.outputs.is_some() == own.failure.is_some() {
                let help = "give one of them; `outputs = []` expects a success with no output";
                return Err(("a case expects either `outputs` or a `failure`".into(), help));
            }
            own.message = own.message.or_else(|| advance.is_none().then(Part::default));
            vec![own]
        } else if own.is_blank() {
            self.step
        } else {
            let problem = "this case has steps, but also a message or an expectation outside them";
            return Err((problem.into(), "move that into a [[case.step]]"));
        };
        let only = config.pipelines.keys().next().filter(|_| config.pipelines.len() == 1);
        let name = self.pipeline.or(only.map(ToString::to_string)).ok_or((
            "the config has several pipelines".into(),
            "add `pipeline = \"NAME\"` to the case",
        ))?;
        let pipeline = config.pipeline(&name).map_err(|error| (error.summary().into(), ""))?;
        let needs_clock = pipeline.has_state_or_timers()
            || steps.iter().any(|step| step.advance.or(step.stored_at).is_some());
        let mut case = Case {
            name: self.name,
            line,
            pipeline: name,
            config: texts(&self.config, source.text()),
            kv: self.kv,
            state: self.state,
            waiting: self.waiting,
            database: self.database,
            sql_before: self.sql_before,
            start: self
                .now
                .map(|now| now.at(DEFAULT_START))
                .or(needs_clock.then_some(DEFAULT_START)),
            steps,
        };
        case.complete(config, pipeline, source)?;
        case.fit_to(pipeline)?;
        Ok(case)
    }
}

impl Case {
    /// What to put before a remark on the step with this index.
    pub fn prefix(&self, index: usize) -> String {
        if self.steps.len() > 1 { format!("step {}: ", index + 1) } else { String::new() }
    }

    fn complete(
        &mut self,
        config: &Config,
        pipeline: &Pipeline,
        source: &Source,
    ) -> Result<(), Fault> {
        self.waiting.iter_mut().try_for_each(|timer| timer.complete(source))?;
        let mut now = self.start.unwrap_or_default();
        for index in 0..self.steps.len() {
            let (prefix, step) = (self.prefix(index), &mut self.steps[index]);
            let next = step.advance.map_or(now, |advance| advance.at(now));
            if next < now {
                let problem = format!("{prefix}`advance` turns the clock back from {now}");
                return Err((problem, "give a later time, or an earlier `now`"));
            }
            now = next;
            let checked =
                step.complete(source).and_then(|()| step.fit_to(config, &self.pipeline, pipeline));
            checked.map_err(|(problem, help)| (prefix + &problem, help))?;
        }
        Ok(())
    }

    /// A case that the pipeline could never meet would prove nothing by passing.
    fn fit_to(&self, pipeline: &Pipeline) -> Result<(), Fault> {
        let (name, steps) = (&self.pipeline, || self.steps.iter());
        let checks = self.sql_before.iter().chain(steps().flat_map(|step| &step.sql_after));
        sql::fit_to((name, pipeline), self.database, steps().flat_map(|step| &step.sql), checks)?;
        if pipeline.state.is_none() && (!self.state.is_empty() || steps().any(Step::expects_state))
        {
            return Err((format!("pipeline `{name}` has no state"), "give it `state = true`"));
        }
        let expects_timers = steps().any(|step| step.timers.is_some() || step.cancelled.is_some());
        if pipeline.timers.is_none() && (!self.waiting.is_empty() || expects_timers) {
            return Err((format!("pipeline `{name}` has no timers"), "give it `timers = true`"));
        }
        for TimerPart { key, name: timer_name, due, part } in &self.waiting {
            let is_listed =
                timer_name.is_some() || part.subject.as_deref().unwrap_or("").is_empty();
            if due.is_none() {
                return Err((
                    "a waiting timer has no `due`".into(),
                    "add one, such as due = \"30m\"",
                ));
            } else if is_listed && key.is_none() {
                let problem = "a waiting reminder or named timer has no `key`";
                return Err((problem.into(), "add the order key that it belongs to"));
            } else if key.is_some() && !pipeline.has_records() {
                return Err((format!("pipeline `{name}` has no order key"), "give it one"));
            }
        }
        for (bucket, entries) in self.kv.iter().chain(steps().flat_map(|step| &step.kv_after)) {
            if !pipeline.allow.has_bucket(bucket) {
                return Err((
                    format!("pipeline `{name}` may not use bucket `{bucket}`"),
                    "correct the name, or list it under `allow.kv`",
                ));
            }
            for key in entries.keys() {
                subject::validate_key(key)
                    .map_err(|fix| (format!("{key:?} is not a valid key"), fix))?;
            }
        }
        Ok(())
    }
}

pub fn load(path: &Path, config: &Config) -> Result<Vec<Case>, ConfigError> {
    let text = read_text(path).map_err(|problem| {
        ConfigError::plain(&format!("cannot read {}: {problem}", path.display()), "")
    })?;
    let source = Source::new(path, &text);
    let file: File = toml::from_str(source.text()).map_err(|error| source.explain_toml(&error))?;
    let line_starts: Vec<usize> = source.text().match_indices('\n').map(|(at, _)| at).collect();
    let complete = |case: Spanned<Written>| {
        let span = case.span();
        let line = line_starts.partition_point(|at| *at < span.start) + 1;
        let case = case.into_inner().into_case(line, config, &source);
        case.map_err(|(problem, help)| source.explain_at(span, &problem, help))
    };
    file.case.into_iter().map(complete).collect()
}
