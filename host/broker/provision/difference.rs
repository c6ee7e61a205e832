//! How two consumers differ, in the settings that can be edited.

use crate::broker::ConsumerInfo;
use crate::broker::resources::{ConsumerConfig, duration};
use crate::config::Ack;
use crate::model::text;

/// What was edited between two looks at a consumer, such as `ack_wait from 30s to 5s`.
pub fn differences(before: &ConsumerInfo, now: &ConsumerInfo) -> Vec<String> {
    all(&before.config, &now.config)
}

pub fn all(old: &ConsumerConfig, new: &ConsumerConfig) -> Vec<String> {
    let tuned = tuning(old, new).into_iter().map(|(_, change)| change);
    subjects(old, new).into_iter().chain(tuned).collect()
}

/// The change of filters, which can skip messages.
pub fn subjects(old: &ConsumerConfig, new: &ConsumerConfig) -> Option<String> {
    change("subjects", old, new, |config| format!("{:?}", config.filters()))
}

/// The settings that differ among those that can change without harm, each with its change.
pub fn tuning(old: &ConsumerConfig, new: &ConsumerConfig) -> Vec<(&'static str, String)> {
    type Show = fn(&ConsumerConfig) -> String;
    if old.ack_policy == Ack::None.name() {
        return Vec::new();
    }
    let settings: [(&str, Show); 4] = [
        ("ack_wait", |config| time(config.ack_wait)),
        ("max_ack_pending", |config| config.max_ack_pending.to_string()),
        ("max_deliver", |config| config.max_deliver.to_string()),
        ("backoff", |config| format!("[{}]", backoff(config))),
    ];
    let changed = |(key, show)| Some((key, change(key, old, new, show)?));
    settings.into_iter().filter_map(changed).collect()
}

/// The consumer's delays, such as `1s, 5s`.
pub fn backoff(config: &ConsumerConfig) -> String {
    config.backoff.iter().copied().map(time).collect::<Vec<_>>().join(", ")
}

fn time(nanoseconds: i64) -> String {
    text::duration(duration(nanoseconds)).to_string()
}

fn change(
    key: &str,
    old: &ConsumerConfig,
    new: &ConsumerConfig,
    show: impl Fn(&ConsumerConfig) -> String,
) -> Option<String> {
    let (was, now) = (show(old), show(new));
    (was != now).then(|| format!("{key} from {was} to {now}"))
}
