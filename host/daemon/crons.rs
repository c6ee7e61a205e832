//! Runs a ticker for each cron of the file, against the broker.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::broker::provision::Pass;
use crate::broker::{Buckets, Unwritten};
use crate::config::Cron;
use crate::cron::{Action, Record, Ticker};
use crate::model::{Blocker, BlockerKind, CronReport, KvExpect};
use crate::pipeline::{Roster, Services};

/// Returns once the host drains, and no tick is half stored.
pub async fn keep_ticking(mut roster: watch::Receiver<Roster>) {
    let (mut names, mut running) = (BTreeSet::new(), FuturesUnordered::new());
    let Some(first) = roster.borrow().services.clone() else { return };
    let (drain, broker, reports) = (first.drain.clone(), first.broker.clone(), first.crons.clone());
    let namespace = first.config.namespace.clone();
    drop(first);
    let answering = broker.serve_cron_status(&namespace, || {
        let with_host = |report| CronReport { host: super::host_name(), ..report };
        reports.lock().clone().into_iter().map(|(name, it)| (name, with_host(it))).collect()
    });
    tokio::pin!(answering);
    // It subscribes when it is first polled, and must be polled from then on.
    let mut has_had_crons = false;
    loop {
        let config = roster.borrow_and_update().config.clone();
        for name in config.cron.keys().filter(|name| names.insert(name.to_string())) {
            running.push(run(name.to_string(), roster.clone()));
            has_had_crons = true;
        }
        tokio::select! {
            biased;
            () = drain.cancelled() => break,
            Some(name) = running.next() => { names.remove(&name); }
            Ok(()) = roster.changed() => {}
            () = &mut answering, if has_had_crons => has_had_crons = false,
        }
    }
    timeout(Duration::from_secs(2), running.count()).await.ok();
}

/// Ends when the cron leaves the file or the host drains, and gives back the name.
async fn run(name: String, mut roster: watch::Receiver<Roster>) -> String {
    let (mut ticker, mut wait) = (None, Duration::ZERO);
    loop {
        let Some(services) = roster.borrow_and_update().services.clone() else { return name };
        let cron = services.config.cron.get(&*name).filter(|_| !services.drain.is_cancelled());
        let Some(cron) = cron else {
            services.crons.lock().remove(&name);
            return name;
        };
        let ticker = ticker.get_or_insert_with(|| Ticker::new(cron.timetable(), cron.missed));
        ticker.reconfigure(cron.timetable(), cron.missed);
        let driver = Driver { name: &name, cron, services: &services };
        driver.report(ticker);
        // Crons that share a stream and a tick would otherwise keep failing each other's guards.
        let conflicts = ticker.record().map_or(0, |record| record.conflicts.min(5));
        wait += Duration::from_millis(fastrand::u64(..=u64::from(conflicts) * 20));
        tokio::select! {
            () = tokio::time::sleep(std::mem::take(&mut wait)) => wait = driver.turn(ticker).await,
            Ok(()) = roster.changed() => {}
            () = services.drain.cancelled() => {}
        }
    }
}

struct Driver<'a> {
    name: &'a str,
    cron: &'a Cron,
    services: &'a Arc<Services>,
}

impl Driver<'_> {
    /// Looks, and does what follows from that. Returns how long to wait before the next look.
    async fn turn(&self, ticker: &mut Ticker) -> Duration {
        let Services { broker, provisioner, config, drain, .. } = &**self.services;
        let looking = async {
            let view = broker
                .cron_view(provisioner, &config.namespace, self.name, &self.cron.subject)
                .await;
            let trouble = view.as_ref().map_or_else(Some, |view| view.target.as_ref().err());
            // No pipeline may be there to make again what has been deleted.
            if config.provision && trouble.is_some_and(|it| it.kind == BlockerKind::Missing) {
                provisioner.visit().prepare_all(Pass::Repair).await;
            }
            view
        };
        let Some(view) = drain.run_until_cancelled(looking).await else { return Duration::ZERO };
        let mut action = ticker.looked(view);
        loop {
            action = match action {
                Action::Look(wait) => return wait,
                Action::Send(claim) => {
                    ticker.sent(broker.store(&claim.message(self.name, self.cron)).await)
                }
                Action::Write(record, revision) => {
                    let written = self.write(&record, revision).await;
                    if let (Ok(Some(_)), Some(before)) = (&written, ticker.record()) {
                        self.log_changes(before, &record);
                    }
                    ticker.wrote(written)
                }
            };
        }
    }

    async fn write(&self, record: &Record, revision: Option<u64>) -> Result<Option<u64>, Blocker> {
        let Services { broker, config, .. } = &**self.services;
        let (bucket, key) = (config.namespace.control_bucket(), Record::key(self.name));
        let expect = revision.map_or(KvExpect::Absent, KvExpect::Revision);
        let written = Buckets::control(broker.clone())
            .put(&bucket, &key, Some(record.encode()), expect)
            .await;
        match written.map_err(Unwritten::into_blocker) {
            Ok(revision) => Ok(Some(revision)),
            Err(blocker) => blocker.map_or(Ok(None), Err),
        }
    }

    fn log_changes(&self, before: &Record, after: &Record) {
        let cron = self.name;
        if let Some(note) = after.missed_note().filter(|_| after.missed != before.missed) {
            tracing::warn!(cron, "{note}");
        }
        if let Some(note) = after.doubt_note().filter(|_| after.unconfirmed != before.unconfirmed) {
            tracing::warn!(cron, "{note}");
        }
        match after.last.filter(|_| after.last != before.last) {
            // Only `caddis dev` has an observer.
            Some(tick) if self.services.observer.is_some() => {
                tracing::info!(cron, "stored the tick of {tick} on {}", self.cron.subject)
            }
            Some(tick) => tracing::debug!(cron, "stored the tick of {tick}"),
            None => {}
        }
    }

    fn report(&self, ticker: &Ticker) {
        let (cron, record, timetable) = (self.name, ticker.record(), self.cron.timetable());
        let report = CronReport {
            host: String::new(),
            schedule: timetable.to_string(),
            blocker: ticker.trouble().cloned(),
            last_tick: record.and_then(|record| record.last),
            next_tick: record.and_then(|record| timetable.after(record.through)),
            last_missed: record.and_then(|record| Some(record.missed?[1])),
            last_unconfirmed: record.and_then(|record| record.unconfirmed),
        };
        let before = self.services.crons.lock().insert(cron.into(), report);
        match (before.and_then(|report| report.blocker), ticker.trouble()) {
            (old, Some(new)) if old.as_ref().is_none_or(|old| old.kind != new.kind) => {
                tracing::warn!(cron, "cannot store ticks: {new}")
            }
            (Some(_), None) => tracing::info!(cron, "can store ticks again"),
            _ => {}
        }
    }
}
