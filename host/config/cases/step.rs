//! One step of a case: a move of the clock, a message or both, and what it must lead to.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::{Contents, Fault, Moment, Part, TimerPart, Values};
use crate::config::diagnostic::Source;
use crate::config::values::some_between;
use crate::config::{Config, Period, Pipeline};
use crate::model::subject;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, which begins with [[case.step]]")]
pub struct Step {
    pub advance: Option<Moment>,
    pub message: Option<Part>,
    pub stored_at: Option<Moment>,
    #[serde(deserialize_with = "some_between::<_, 1, 1_000_000_000>")]
    pub attempt: Option<u64>,
    pub http: Vec<Exchange>,
    pub requests: Vec<ServiceExchange>,
    pub outputs: Option<Vec<Part>>,
    pub failure: Option<ExpectedFailure>,
    pub kv_after: Contents,
    pub state_after: Values,
    pub state_cleared: Vec<String>,
    pub timers: Option<Vec<TimerPart>>,
    pub cancelled: Option<Vec<String>>,
    pub sql: Vec<super::SqlExchange>,
    pub sql_after: Vec<super::SqlCheck>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct Exchange {
    #[serde(deserialize_with = "url")]
    pub url: Url,
    pub method: Option<String>,
    #[serde(default)]
    pub request: Part,
    #[serde(default, deserialize_with = "some_between::<_, 100, 599>")]
    pub status: Option<u64>,
    #[serde(default)]
    pub response: Part,
    #[serde(default)]
    pub no_answer: bool,
}

/// A request to a NATS service, and its answer.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ServiceExchange {
    pub subject: String,
    #[serde(default)]
    pub request: Part,
    #[serde(default)]
    pub reply: Part,
    #[serde(default)]
    pub no_answer: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { cause = \"reject\" }")]
pub struct ExpectedFailure {
    #[serde(deserialize_with = "cause")]
    pub cause: String,
    pub code: Option<String>,
    /// A part of it.
    pub reason: Option<String>,
    /// Until the next attempt, without jitter.
    pub delay: Option<Period>,
}

fn cause<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    const CAUSES: &[&str] = &[
        "retry",
        "unavailable",
        "reject",
        "trap",
        "fuel",
        "memory",
        "timeout",
        "output",
        "malformed",
    ];
    let name = String::deserialize(from)?;
    if name == "panic" {
        return Err(D::Error::custom(
            "`panic` is a code; write cause = \"trap\", code = \"panic\"",
        ));
    }
    if CAUSES.contains(&&*name) { Ok(name) } else { Err(D::Error::unknown_variant(&name, CAUSES)) }
}

fn url<'de, D: Deserializer<'de>>(from: D) -> Result<Url, D::Error> {
    let wrong = |error| {
        D::Error::custom(format!("this is not a URL: {error}; write all of it, from https://"))
    };
    String::deserialize(from)?.parse().map_err(wrong)
}

impl Step {
    pub fn attempt(&self) -> u32 {
        self.attempt.and_then(|attempt| attempt.try_into().ok()).unwrap_or(1)
    }

    pub(super) fn is_blank(&self) -> bool {
        matches!(
            self,
            Self {
                advance: None,
                message: None,
                stored_at: None,
                attempt: None,
                outputs: None,
                failure: None,
                timers: None,
                cancelled: None,
                ..
            }
        ) && self.http.is_empty()
            && self.requests.is_empty()
            && self.kv_after.is_empty()
            && !self.expects_state()
            && self.sql.is_empty()
            && self.sql_after.is_empty()
    }

    pub(super) fn expects_state(&self) -> bool {
        !self.state_after.is_empty() || !self.state_cleared.is_empty()
    }

    pub(super) fn complete(&mut self, source: &Source) -> Result<(), Fault> {
        if self.message.is_none() && (self.advance.is_none() || self.stored_at.is_some()) {
            return Err((
                "a step has no `message`".into(),
                "add one, or let the step only `advance`",
            ));
        }
        if self.failure.is_some()
            && (self.outputs.is_some() || self.timers.is_some() || self.cancelled.is_some())
        {
            let help = "remove `failure`, or `outputs`, `timers` and `cancelled`";
            return Err(("a call that fails has no outputs and changes no timer".into(), help));
        }
        for Exchange { request, response, status, no_answer, .. } in &mut self.http {
            request.complete(source)?;
            response.complete(source)?;
            if request.subject.is_some() || response.subject.is_some() {
                return Err(("an HTTP exchange has no `subject`".into(), "remove it"));
            }
            if *no_answer && (status.is_some() || response.body.is_some()) {
                return Err((
                    "`no_answer` is set, but an answer is given too".into(),
                    "remove one",
                ));
            }
        }
        for ServiceExchange { request, reply, no_answer, .. } in &mut self.requests {
            request.complete(source)?;
            reply.complete(source)?;
            if request.subject.is_some() || reply.subject.is_some() {
                let help = "move it beside `request` and `reply`";
                return Err(("a request's `subject` is in the wrong place".into(), help));
            }
            if *no_answer && reply.body.is_some() {
                return Err((
                    "`no_answer` is set, but an answer is given too".into(),
                    "remove one",
                ));
            }
        }
        for timer in self.timers.iter_mut().flatten() {
            timer.complete(source)?;
        }
        let mut parts = self.outputs.iter_mut().flatten().chain(&mut self.message);
        parts.try_for_each(|part| part.complete(source))
    }

    pub(super) fn fit_to(
        &self,
        config: &Config,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<(), Fault> {
        let stored = config.streams.get(&pipeline.stream).map(|stream| &stream.subjects);
        let read = Some(&pipeline.subjects).filter(|filters| !filters.is_empty()).or(stored);
        if let Some((sent, filters)) =
            self.message.as_ref().and_then(|it| it.subject.as_ref()).zip(read)
            && !subject::any_covers(filters, sent)
        {
            return Err((
                format!("pipeline `{name}` never gets a message on `{sent}`"),
                "correct the subject, or leave it out",
            ));
        }
        let may_ask =
            |it: &&ServiceExchange| subject::any_covers(&pipeline.allow.request, &it.subject);
        if let Some(ServiceExchange { subject, .. }) = self.requests.iter().find(|it| !may_ask(it))
        {
            return Err((
                format!("pipeline `{name}` may not send requests on {subject:?}"),
                "correct the subject, or list it under `allow.request`",
            ));
        }
        Ok(())
    }
}
