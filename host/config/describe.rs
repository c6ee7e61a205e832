//! A pipeline's settings in words, with the defaults filled in and no secret.

use std::fmt;

use sha2::{Digest as _, Sha512};

use super::masking::may_be_secret;
use super::{GuestConfig, Key, Mode, Order, Pipeline, Setting};
use crate::model::{Cause, Mask, Seal, text};

impl Pipeline {
    /// Each key as the file spells it, and its value. Grants and `config` are left out.
    pub fn describe(&self, name: &str) -> Vec<(&'static str, String)> {
        let Self { limits, retry, .. } = self;
        let causes = |causes: &[Cause]| Vec::from_iter(causes.iter().map(|c| c.name())).join(", ");
        let subjects = Vec::from_iter(self.subjects.iter().map(|filter| &**filter)).join(", ");
        let always = |value: &dyn fmt::Display| Some(value.to_string());
        let if_stream =
            |value: &dyn fmt::Display| always(value).filter(|_| self.mode != Mode::Core);
        let if_retries = |value: &dyn fmt::Display| always(value).filter(|_| self.has_retries());
        let rows = [
            ("handler", self.handler.as_ref().map(|file| file.display().to_string())),
            ("deploy", self.deploy.then(|| "true".into())),
            ("mode", always(&self.mode)),
            ("stream", if_stream(&self.stream)),
            (
                "subjects",
                Some(if subjects.is_empty() { "the whole stream".into() } else { subjects }),
            ),
            ("consumer", always(&self.consumer(name))),
            ("start", if_stream(&self.start)),
            ("ack", if_stream(&self.ack.name())),
            ("ack_wait", if_retries(&self.ack_wait)),
            ("max_ack_pending", if_retries(&self.max_ack_pending)),
            ("concurrency", always(&self.concurrency)),
            ("instance", always(if self.reuses_instances() { &"reuse" } else { &"fresh" })),
            (
                "order",
                self.order.as_ref().map(|order| match order {
                    Order::Strict => "strict".into(),
                    Order::By(key) => format!("by {key}"),
                }),
            ),
            ("partitions", self.partitions.map(|count| count.to_string())),
            ("state", self.state.map(|state| state.to_string())),
            ("timers", self.timers.map(|timers| timers.to_string())),
            ("per_key", self.describe_per_key()),
            ("dedupe", self.dedupe.as_ref().map(|d| format!("by {}, for {}", d.key, d.ttl))),
            (
                "once",
                self.once
                    .as_ref()
                    .map(ToString::to_string)
                    .or(self.has_databases().then(|| "false".into())),
            ),
            ("batch", self.batch.map(|batch| format!("{}, or after {}", batch.size, batch.wait))),
            ("rate", self.rate.map(|rate| format!("one every {:?}", rate.interval))),
            (
                "rate_per_host",
                self.rate_per_host.map(|rate| format!("one every {:?}", rate.interval)),
            ),
            (
                "redrive",
                self.redrive.as_ref().map(|redrive| {
                    let rounds = text::count(redrive.rounds, "round");
                    format!(
                        "{rounds} from {}, of {}",
                        redrive.initial_delay,
                        causes(&redrive.causes)
                    )
                }),
            ),
            ("limits.http_timeout", always(&limits.http_timeout)),
            (
                "limits.request_timeout",
                always(&limits.request_timeout).filter(|_| !self.allow.request.is_empty()),
            ),
            ("limits.hops", always(&limits.hops)),
            ("retry.max_attempts", if_retries(&retry.max_attempts)),
            ("retry.max_unavailable_attempts", if_retries(&retry.max_unavailable_attempts)),
            ("retry.initial_delay", always(&retry.initial_delay)),
            ("retry.factor", always(&retry.factor)),
            ("retry.max_delay", always(&retry.max_delay)),
            ("retry.jitter", always(&retry.jitter)),
            ("retry.skip_retries_on", if_retries(&causes(&retry.skip_retries_on))),
        ];
        rows.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// Covers what hosts of one pipeline should agree on, secrets included. Where the handler's file
    /// lies is each host's own affair.
    pub fn seal(&self, name: &str, config: &GuestConfig) -> Seal {
        let is_own = |key| key == "handler" || key == "consumer" && self.mode == Mode::Ephemeral;
        let mut rows = self.describe(name);
        rows.retain(|(key, _)| !is_own(*key));
        let all = (
            rows,
            self.limits,
            self.state,
            self.timers,
            &self.allow,
            Vec::from_iter(config.entries()),
        );
        Seal::new(&Sha512::digest(format!("{all:?}")).into())
    }

    /// Also hides what stands in the file itself and looks like a credential.
    pub fn describe_config(&self) -> impl Iterator<Item = (&str, String)> {
        self.config.iter().map(|(key, setting)| {
            let hidden = Mask::HIDDEN;
            let value = match setting {
                Setting::Env(name) => format!("{hidden} from the variable {name}"),
                Setting::File(path) => format!("{hidden} from the file {}", path.display()),
                Setting::Plain(text) | Setting::Bare(text) => {
                    if may_be_secret(key) || may_be_secret(text) { hidden } else { text }.into()
                }
            };
            (&**key, value)
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id => f.write_str("id"),
            Self::Subject => f.write_str("subject"),
            Self::Token(index) => write!(f, "subject:{}", index + 1),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Json(steps) => {
                let escaped = steps.iter().map(|step| step.replace('~', "~0").replace('/', "~1"));
                write!(f, "json:/{}", Vec::from_iter(escaped).join("/"))
            }
        }
    }
}
