//! The tables `[cron.NAME]`.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::timetable::{Expression, Timetable, Zone};
use super::{Config, Filter, Mistake, Period};
use crate::model::{Header, subject};

const SHORTEST: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [cron.nightly]")]
pub struct Cron {
    /// A cron expression: minute, hour, day, month and weekday.
    #[schemars(with = "Option<String>")]
    schedule: Option<Expression>,
    /// The time between two ticks. Use it in place of `schedule`.
    every: Option<Period>,
    /// The IANA time zone of `schedule`. The default is UTC.
    #[schemars(with = "Option<String>")]
    time_zone: Option<Zone>,
    /// The subject of the message that each tick publishes. A stream must store it.
    pub subject: Filter,
    /// The payload of that message.
    #[serde(default)]
    pub payload: String,
    /// The headers of that message.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// If ticks were missed while no host ran, whether to publish the "latest" one afterwards, or
    /// to "skip" them all.
    #[serde(default)]
    pub missed: Missed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    #[default]
    Latest,
    Skip,
}

impl Cron {
    pub fn timetable(&self) -> Timetable {
        match self.schedule.clone() {
            Some(it) => Timetable::Calendar(it, self.time_zone.clone().unwrap_or_default()),
            None => Timetable::Every(self.every.unwrap_or(Period(Duration::ZERO))),
        }
    }

    pub(super) fn mistakes(&self, config: &Config, name: &str) -> Vec<Mistake> {
        let mut found = Vec::new();
        let mut at = |key: &[&str], problem: &str, help: &str| {
            found.push(Mistake::new(&[&["cron", name], key].concat(), problem, help));
        };
        match (&self.schedule, self.every) {
            (None, None) => at(
                &[],
                "the cron has no schedule",
                "add a line such as `schedule = \"0 3 * * *\"` or `every = \"30s\"`",
            ),
            (Some(_), Some(_)) => at(&["every"], "`schedule` is set too", "keep one of the two"),
            (None, Some(every)) if every.0 < SHORTEST || every.0.subsec_nanos() % 1_000_000 > 0 => {
                at(
                    &["every"],
                    "this interval is too short, or is not a whole number of milliseconds",
                    "write \"100ms\" or more, in whole ms",
                )
            }
            (None, Some(_)) if self.time_zone.is_some() => at(
                &["time_zone"],
                "a time zone has no effect on `every`",
                "remove this, or use `schedule` for a time of day",
            ),
            _ => {}
        }
        if let Err(problem) = subject::validate(&self.subject) {
            at(&["subject"], problem, "name one subject, such as \"jobs.nightly\"");
        } else if subject::is_reserved(&self.subject, &config.namespace.own_subjects()) {
            at(&["subject"], "this subject belongs to NATS or to Caddis", "choose another");
        }
        for (name, value) in &self.headers {
            let lower = name.to_ascii_lowercase();
            if let Err(problem) = Header::new(name, value).validate() {
                at(&["headers", name], problem, "mend it");
            } else if lower.starts_with("nats-") || lower.starts_with("caddis-") {
                at(
                    &["headers", name],
                    "only Caddis may set `Nats-*` and `Caddis-*` headers",
                    "remove it",
                );
            }
        }
        found
    }
}

#[test]
fn a_mistake_in_a_cron_names_its_key_and_the_fix() {
    for (lines, key, fix) in [
        ("", "cron.c", "`every = \"30s\"`"),
        ("every = '1s'\nschedule = '@daily'", "cron.c.every", "keep one"),
        ("every = '0s'", "cron.c.every", "\"100ms\" or more"),
        ("every = '1h'\ntime_zone = 'UTC'", "cron.c.time_zone", "use `schedule`"),
        ("schedule = '0 3 * *'", "cron.c.schedule", "minute (0-59), hour"),
        ("schedule = '60 3 * * *'", "cron.c.schedule", "not a cron expression"),
        ("schedule = '*/0 3 * * *'", "cron.c.schedule", "not a cron expression"),
        ("schedule = '0 0 30 2 *'", "cron.c.schedule", "matches no date"),
        ("schedule = '@daily'\ntime_zone = 'Europe/Berln'", "cron.c.time_zone", "`Europe/Berlin`?"),
        ("every = '1s'\nmissed = 'all'", "cron.c.missed", "latest"),
        ("every = '1s'\nheaders.Nats-Msg-Id = 'a'", "cron.c.headers.Nats-Msg-Id", "remove it"),
        ("every = '1s'\nsubject = 'a.*'", "cron.c.subject", "one subject"),
        ("every = '1s'\nsubject = 'caddis.dlq.p'", "cron.c.subject", "choose another"),
    ] {
        let subject = if lines.contains("subject") { "" } else { "subject = 'a'" };
        let text = format!("[cron.c]\n{subject}\n{lines}\n");
        let shown = Config::parse("config.toml".as_ref(), &text).unwrap_err().to_string();
        assert!(shown.contains(&format!("error: {key}:")) && shown.contains(fix), "{shown}");
    }
}
