//! What `caddis invoke` prints.

use std::io;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cli::output::{self, SHOWN_PAYLOAD_BYTES};
use crate::config::Size;
use crate::model::text::{self, Line};
use crate::model::{Header, Mask, SqlError, Write};
use crate::rehearse::sql::Statement;
use crate::rehearse::{KvWrites, Performance, difference};

pub struct Report<'a> {
    pub performance: &'a Performance,
    pub kv_writes: KvWrites,
    /// All of them were rolled back.
    pub statements: Vec<Statement>,
    pub mask: &'a Mask,
    /// The message's order key.
    pub key: &'a str,
    /// By the handler's clock.
    pub began: Timestamp,
    /// Until a host would run the message again.
    pub delay: Option<Duration>,
    /// The first request that was not sent.
    pub unsent: Option<&'a str>,
}

fn row(label: &str, text: &str) -> io::Result<()> {
    output::line(format!("{label:<8} {}", Line(text)))
}

fn preview(value: Option<&[u8]>, absent: &str) -> String {
    value.map_or(absent.into(), |value| text::preview(value, SHOWN_PAYLOAD_BYTES))
}

fn show_output(label: &str, Write { subject, headers, payload, .. }: &Write) -> io::Result<()> {
    row(label, &format!("{} {}", difference::subject(subject), preview(Some(payload), "")))?;
    headers.iter().try_for_each(|Header { name, value }| row("", &format!("{name}: {value}")))
}

fn output_json(output: &Write) -> Value {
    json!({
        "subject": output.subject,
        "headers": output.headers,
        "payload": str::from_utf8(&output.payload).ok(),
        "payload_base64": BASE64_STANDARD.encode(&output.payload),
    })
}

impl Report<'_> {
    /// What a host would do, as a word and as a phrase.
    fn verdict(&self) -> (&'static str, String) {
        match (self.unsent, self.delay) {
            // What the handler did next follows from an outage that is not real.
            (Some(request), _) => ("stopped", format!("none: it stopped at a request, {request}")),
            _ if self.performance.failure.is_none() => ("ack", "ack".into()),
            (_, None) => ("dead-letter", "dead-letter".into()),
            _ if self.performance.is_unavailable => {
                ("pause", "pause, without using up an attempt".into())
            }
            (_, Some(delay)) => ("retry", format!("retry in about {}", text::duration(delay))),
        }
    }

    fn hide(&self, text: &str) -> String {
        self.mask.head(text, SHOWN_PAYLOAD_BYTES)
    }

    fn statement_json(
        &self,
        Statement { database, text, parameters, result }: &Statement,
    ) -> Value {
        let sqlstate = match result {
            Err(SqlError::Refused { sqlstate, .. }) => Some(sqlstate),
            _ => None,
        };
        json!({
            "database": database,
            "statement": self.hide(text),
            "parameters": Vec::from_iter(parameters.iter().map(|it| self.hide(&it.to_string()))),
            "affected": result.as_ref().ok(),
            "sqlstate": sqlstate,
            "error": result.as_ref().err().map(|error| self.hide(&error.to_string())),
        })
    }

    pub fn show(&self) -> io::Result<()> {
        let Performance { log, outputs, changes, failure, cost, time, .. } = self.performance;
        for line in log {
            row("log", &format!("{}: {}", line.level, line.text))?;
        }
        for ((bucket, key), value) in &self.kv_writes {
            row("kv", &format!("{bucket} {key} {}", preview(value.as_deref(), "(deleted)")))?;
        }
        for statement in &self.statements {
            row("sql", &self.hide(&statement.describe()))?;
            match &statement.result {
                Ok(rows) => row("", &format!("{}, rolled back", text::count(rows, "row")))?,
                Err(error) => row("", &self.hide(&error.to_string()))?,
            }
        }
        if let Some(value) = &changes.value {
            row("state", &format!("{} {}", self.key, preview(value.as_deref(), "(cleared)")))?;
        }
        changes.cancelled.iter().try_for_each(|name| row("cancel", name))?;
        for timer in &changes.timers {
            show_output("timer", &timer.output)?;
            let name = timer.name.as_ref().map_or(String::new(), |name| format!(", named {name}"));
            row("", &format!("due {}{name}", difference::due(timer.due, self.began)))?;
        }
        outputs.iter().try_for_each(|output| show_output("output", output))?;
        row("outcome", &self.performance.describe())?;
        let mut backtrace = failure.iter().flat_map(|failure| failure.backtrace.lines());
        backtrace.try_for_each(|line| row("", line))?;
        row("verdict", &self.verdict().1)?;
        let (fuel, memory) = (text::grouped(cost.fuel), Size(cost.memory_bytes as u64));
        row("used", &format!("{fuel} fuel, {memory} of memory, {time:.1?}"))
    }

    pub fn to_json(&self) -> Value {
        let Performance { log, outputs, changes, failure, cost, time, .. } = self.performance;
        let kv_writes = self.kv_writes.iter().map(|((bucket, key), value)| {
            let value = value.as_ref().map(|value| BASE64_STANDARD.encode(value));
            json!({ "bucket": bucket, "key": key, "value_base64": value })
        });
        let state = changes.value.as_ref().map(|value| {
            json!({
                "key": self.key,
                "value": value.as_ref().and_then(|value| str::from_utf8(value).ok()),
                "value_base64": value.as_ref().map(|value| BASE64_STANDARD.encode(value)),
            })
        });
        let timers = changes.timers.iter().map(|timer| {
            let mut shown = output_json(&timer.output);
            (shown["name"], shown["due"]) = (json!(timer.name), json!(timer.due));
            shown
        });
        let failure = failure.as_ref();
        json!({
            "outcome": self.performance.ending(),
            "verdict": self.verdict().0,
            "stopped_at": self.unsent,
            "code": failure.map(|failure| &failure.code),
            "reason": failure.map(|failure| &failure.reason),
            "backtrace": failure.map(|failure| &failure.backtrace),
            "outputs": outputs.iter().map(output_json).collect::<Value>(),
            "state": state,
            "timers": timers.collect::<Value>(),
            "cancelled": changes.cancelled,
            "kv_writes": kv_writes.collect::<Value>(),
            "statements": self.statements.iter().map(|it| self.statement_json(it)).collect::<Value>(),
            "logs": log,
            "fuel": cost.fuel,
            "memory_bytes": cost.memory_bytes,
            "seconds": time.as_secs_f64(),
        })
    }
}
