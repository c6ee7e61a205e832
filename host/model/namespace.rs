//! The names of the product's own streams and subjects.

use std::fmt;

use serde::Deserialize;

use super::{Id, Keeper};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Namespace(String);

impl Default for Namespace {
    fn default() -> Self {
        Self("caddis".into())
    }
}

impl TryFrom<String> for Namespace {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        // Streams take the upper-case form, so two namespaces must differ in more than case.
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
        if (1..=64).contains(&name.len()) && name.chars().all(allowed) {
            Ok(Self(name))
        } else {
            Err("a namespace is 1 to 64 lower-case letters, digits, `-` or `_`")
        }
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Namespace {
    const BRANCHES: &[&str] = &[
        "code", "deploy", "dlq", "parked", "parts", "queue", "replay", "state", "status", "timers",
    ];

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn dead_letter_stream(&self) -> String {
        format!("{}_DLQ", self.0.to_ascii_uppercase())
    }

    /// `pipeline` may be a wildcard.
    pub fn dead_letter_subject(&self, pipeline: &str) -> String {
        format!("{self}.dlq.{pipeline}")
    }

    /// Holds what does not fit in a dead letter.
    pub fn parts_stream(&self) -> String {
        format!("{}_PARTS", self.dead_letter_stream())
    }

    pub fn parts_subject(&self, rest: &str) -> String {
        format!("{self}.parts.{rest}")
    }

    pub fn replay_stream(&self) -> String {
        format!("{}_REPLAY", self.0.to_ascii_uppercase())
    }

    /// Each letter has a subject of its own, so that it can wait only once.
    pub fn replay_subject(&self, pipeline: &str, letter: &str) -> String {
        format!("{self}.replay.{pipeline}.{letter}")
    }

    /// For the marks of drops, in the replay queue. No pipeline has such a name, so none reads them.
    pub fn drop_subject(&self, drop: &str) -> String {
        self.replay_subject("~drop", drop)
    }

    /// For the intents of replays, likewise.
    pub fn intent_subject(&self) -> String {
        self.replay_subject("~intent", "v1")
    }

    /// Where hosts say how the replays of one command ended.
    pub fn report_subject(&self, run: Id) -> String {
        self.status_subject(&format!("replayed.{run}"))
    }

    pub fn own_streams(&self) -> [String; 3] {
        [self.dead_letter_stream(), self.parts_stream(), self.replay_stream()]
    }

    /// Whether it is one of [`Self::own_streams`], or one that Caddis makes for some pipeline.
    pub fn is_own_stream(&self, name: &str) -> bool {
        let kinds = [
            Self::state_stream,
            Self::timer_stream,
            Self::queue_stream,
            Self::code_stream,
            Self::parked_stream,
        ];
        self.own_streams().iter().any(|own| own == name)
            || kinds.iter().any(|kind| name.starts_with(&kind(self, "")))
    }

    /// Whether a stream is one of [`Self::own_streams`] in the host's `domain`.
    pub fn is_kept_by(&self, keeper: &Keeper, domain: Option<&str>) -> bool {
        keeper.is_in(domain) && self.own_streams().iter().any(|name| keeper.is_named(name))
    }

    /// The bucket through which hosts agree with each other.
    pub fn control_bucket(&self) -> String {
        format!("{self}_control")
    }

    pub fn dedupe_bucket(&self, pipeline: &str) -> String {
        format!("{self}_dedupe_{pipeline}")
    }

    /// Holds the copies that wait for a pipeline's partitions.
    pub fn queue_stream(&self, pipeline: &str) -> String {
        format!("{}_QUEUE_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn queue_subject(&self, pipeline: &str, rest: impl fmt::Display) -> String {
        format!("{self}.queue.{pipeline}.{rest}")
    }

    /// For a copy that has this many messages, so that the queue's counts by subject tell the lag.
    pub fn copy_subject(&self, pipeline: &str, partition: u16, count: impl fmt::Display) -> String {
        self.queue_subject(pipeline, format_args!("{partition}.{count}"))
    }

    /// The most that one [`Self::copy_subject`] takes in the broker's list of subjects and counts.
    pub fn listed_copy_subject_bytes(&self, pipeline: &str) -> usize {
        self.0.len() + pipeline.len() + r#"".queue..255.31":1000000000,"#.len()
    }

    /// The consumer of one partition, on its pipeline's queue.
    pub fn queue_consumer(partition: u16) -> String {
        format!("partition-{partition}")
    }

    /// Holds the records of a pipeline's keys.
    pub fn state_stream(&self, pipeline: &str) -> String {
        format!("{}_STATE_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn state_subject(&self, pipeline: &str, rest: &str) -> String {
        format!("{self}.state.{pipeline}.{rest}")
    }

    pub fn timer_stream(&self, pipeline: &str) -> String {
        format!("{}_TIMERS_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn timer_subject(&self, pipeline: &str, rest: &str) -> String {
        format!("{self}.timers.{pipeline}.{rest}")
    }

    /// Holds the components that were deployed to a pipeline, in chunks.
    pub fn code_stream(&self, pipeline: &str) -> String {
        format!("{}_CODE_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn code_subject(&self, pipeline: &str, rest: &str) -> String {
        format!("{self}.code.{pipeline}.{rest}")
    }

    /// Where commands talk to a pipeline's hosts about its versions. No stream stores it.
    pub fn deploy_subject(&self, pipeline: &str, rest: &str) -> String {
        format!("{self}.deploy.{pipeline}.{rest}")
    }

    pub fn parked_stream(&self, pipeline: &str) -> String {
        format!("{}_PARKED_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn parked_subject(&self, pipeline: &str, rest: &str) -> String {
        format!("{self}.parked.{pipeline}.{rest}")
    }

    /// Captures an adopted consumer's advisories.
    pub fn advisory_stream(&self, pipeline: &str) -> String {
        format!("{}_ADVISORIES_{pipeline}", self.0.to_ascii_uppercase())
    }

    pub fn status_subject(&self, rest: &str) -> String {
        format!("{self}.status.{rest}")
    }

    /// Filters for every subject that the product keeps to itself.
    pub fn own_subjects(&self) -> Vec<String> {
        Self::BRANCHES.iter().map(|branch| format!("{self}.{branch}.>")).collect()
    }
}
