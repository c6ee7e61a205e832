//! The status of a file's crons, and what `check` says about them.

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::check::{Finding, Level};
use super::status::Scope;
use crate::broker::Broker;
use crate::config::{Config, Cron};
use crate::cron::Record;
use crate::model::{Blocker, CronReport, State};

/// How long ticks that were not stored stay in the detail.
const WORTH_TELLING: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Debug, Serialize)]
pub struct CronStatus {
    pub cron: String,
    pub state: State,
    /// Empty when all is well.
    pub detail: String,
    pub schedule: String,
    pub subject: String,
    pub last_tick: Option<Timestamp>,
    /// In the past while a tick is overdue.
    pub next_tick: Option<Timestamp>,
    pub missed: Option<[Timestamp; 2]>,
    pub unconfirmed: Option<Timestamp>,
    pub hosts: Vec<CronReport>,
}

pub async fn status(
    config: &Config,
    broker: &Broker,
    scope: Scope,
) -> Result<Vec<CronStatus>, Blocker> {
    if config.cron.is_empty() && scope == Scope::File {
        return Ok(Vec::new());
    }
    let mut running = broker.gather_cron_status(&config.namespace).await?;
    let names = scope.names(config.cron.keys(), running.keys());
    let records = names.iter().map(|name| broker.cron_record(&config.namespace, name));
    let each = names.iter().zip(join_all(records).await).map(|(name, record)| {
        // Before any host has run there is no bucket, and a running host tells of any other trouble.
        let record = record.ok().flatten().map(|(record, _)| record);
        of_cron(name, config.cron.get(&**name), record, running.remove(name).unwrap_or_default())
    });
    Ok(each.collect())
}

fn of_cron(
    name: &str,
    cron: Option<&Cron>,
    record: Option<Record>,
    mut hosts: Vec<CronReport>,
) -> CronStatus {
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    let (timetable, now, record) = (cron.map(Cron::timetable), Timestamp::now(), record.as_ref());
    let own = timetable.as_ref().map(ToString::to_string);
    let schedule = own.or_else(|| Some(hosts.first()?.schedule.clone())).unwrap_or_default();
    let blocker = hosts.iter().find_map(|host| host.blocker.as_ref());
    let (state, trouble) = match blocker {
        Some(blocker) => (State::Blocked, Some(blocker.detail.clone())),
        None if hosts.is_empty() => {
            (State::Stopped, Some("no host is running it, or none can reach the broker".into()))
        }
        None => (State::Running, None),
    };
    let missed = record.and_then(|record| record.missed);
    let unconfirmed = record.and_then(|record| record.unconfirmed);
    let is_recent = |tick: Option<Timestamp>| tick.is_some_and(|it| now - WORTH_TELLING < it);
    let notes = [
        trouble,
        hosts.iter().find(|host| host.schedule != schedule).map(|host| {
            format!("{} runs it on another schedule, `{}`; reload it", host.host, host.schedule)
        }),
        record.and_then(Record::missed_note).filter(|_| is_recent(missed.map(|[_, last]| last))),
        record.and_then(Record::doubt_note).filter(|_| is_recent(unconfirmed)),
    ];
    let through = record.filter(|record| record.timetable == schedule).map(|it| it.through);
    CronStatus {
        cron: name.into(),
        state,
        detail: notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        schedule,
        subject: cron.map(|cron| cron.subject.to_string()).unwrap_or_default(),
        last_tick: record.and_then(|record| record.last),
        next_tick: timetable.and_then(|it| it.after(through.unwrap_or(now))),
        missed,
        unconfirmed,
        hosts,
    }
}

pub fn next_ticks(config: &Config) -> impl Iterator<Item = Finding> {
    config.cron.iter().map(|(name, cron)| {
        let timetable = cron.timetable();
        let ticks = timetable.ticks_after(Timestamp::now()).take(3);
        let ticks: Vec<String> = ticks.map(|tick| timetable.local(tick)).collect();
        Level::Ok.says(format!("cron `{name}` ticks next at {}", ticks.join(", ")))
    })
}
