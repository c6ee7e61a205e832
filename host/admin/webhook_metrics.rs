//! The webhooks' part of a scrape.

use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use strum::VariantArray as _;

use super::scrape::Gauges;
use crate::ingress::Counts;
use crate::model::webhook::Ending;
use crate::pipeline::{Labels, Roster};

pub fn register(roster: &Roster, registry: &mut Registry) {
    if roster.config.ingress.is_none() {
        return;
    }
    let (requests, blocked) = (Family::<Labels, Counter>::default(), Gauges::default());
    let count = |webhook: &str, counts: &Counts, endings: &[Ending]| {
        for &ending in endings {
            let labels = vec![("webhook", webhook.into()), ("outcome", ending.name().into())];
            requests.get_or_create(&labels).inc_by(counts.of(ending));
        }
    };
    let (broker, traffic) =
        (roster.services.as_ref().map(|it| &it.broker), &roster.webhooks.traffic);
    for hook in roster.webhooks.iter() {
        count(&hook.name, &hook.counts, Ending::VARIANTS);
        let is_blocked = u8::from(hook.blocker(broker).is_some());
        blocked.get_or_create(&vec![("webhook", hook.name.clone())]).set(is_blocked.into());
    }
    count("", &traffic.strays, &[Ending::NotFound, Ending::Malformed, Ending::TooSlow]);
    registry.register("webhook_requests", "Requests, by how they ended", requests);
    registry.register("webhook_blocked", "1 while requests cannot be stored", blocked);
    for (name, help, figure) in [
        ("ingress_connections", "Open connections of senders", &traffic.connections),
        ("ingress_buffered_bytes", "The part of max_buffered that is taken", &traffic.buffered),
    ] {
        registry.register(name, help, ConstGauge::new(figure.load(Relaxed) as i64));
    }
}
