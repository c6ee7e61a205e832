//! The crons' part of a scrape.

use jiff::Timestamp;
use prometheus_client::registry::Registry;

use super::scrape::Gauges;
use crate::model::{CronReport, CronReports};

type Reading = fn(&CronReport) -> Option<f64>;

pub fn register(reports: &CronReports, registry: &mut Registry) {
    fn seconds(tick: Option<Timestamp>) -> Option<f64> {
        Some(tick?.as_duration().as_secs_f64())
    }
    let metrics: [(&str, &str, Reading); 5] = [
        ("blocked", "1 while ticks cannot be stored", |it| {
            Some(u8::from(it.blocker.is_some()).into())
        }),
        ("last_tick_timestamp_seconds", "The last tick that was stored", |it| {
            seconds(it.last_tick)
        }),
        ("next_tick_timestamp_seconds", "The first tick to be stored", |it| seconds(it.next_tick)),
        ("missed_tick_timestamp_seconds", "The last tick that was left out", |it| {
            seconds(it.last_missed)
        }),
        ("unconfirmed_tick_timestamp_seconds", "The last tick that may not be stored", |it| {
            seconds(it.last_unconfirmed)
        }),
    ];
    let reports = reports.lock();
    for (name, help, read) in metrics.into_iter().filter(|_| !reports.is_empty()) {
        let family = Gauges::default();
        for (cron, value) in reports.iter().filter_map(|(cron, it)| Some((cron, read(it)?))) {
            family.get_or_create(&vec![("cron", cron.clone())]).set(value);
        }
        registry.register(format!("cron_{name}"), help, family);
    }
}
