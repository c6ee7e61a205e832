//! Which patterns go together. Each refusal says why.

use super::{Ack, Config, Mistake, Mode, Order, Pipeline, Retention};

/// One active host must be able to hold the position of every pending message.
pub const MAX_PENDING_FOR_ONE_HOST: usize = 50_000;

const RETRY_KEYS: [&str; 3] =
    ["retry.max_attempts", "retry.max_unavailable_attempts", "retry.skip_retries_on"];

pub(super) fn mistakes(config: &Config, name: &str, pipeline: &Pipeline) -> Vec<Mistake> {
    let mut found = Vec::new();
    let mut refuse = |keys: &[&str], why: &str| {
        for key in keys {
            let path: Vec<&str> = ["pipelines", name].into_iter().chain(key.split('.')).collect();
            if config.source.states(&path) {
                found.push(Mistake::new(
                    &path,
                    why,
                    format!("remove `{key}`, or the setting that it conflicts with"),
                ));
            }
        }
    };
    let Pipeline { mode, ack, order, .. } = pipeline;
    let has_other_ack = *ack != Ack::Explicit;
    match mode {
        Mode::Durable => {}
        Mode::Core => {
            refuse(
                &["stream", "start", "ack", "ack_wait", "max_ack_pending"],
                "mode = \"core\" reads from core NATS, with no stream and no acks",
            );
            refuse(
                &["order"],
                "mode = \"core\" spreads messages over hosts and drops them under overload, so it \
                 keeps no order",
            );
            refuse(
                &["dedupe"],
                "mode = \"core\" never delivers again, so after a crash `dedupe` could count a \
                 message as handled that never finished",
            );
            refuse(&RETRY_KEYS, "mode = \"core\" has no retries");
        }
        Mode::Adopt => {
            refuse(&["start"], "mode = \"adopt\" continues from the existing consumer's position");
            refuse(
                &["order"],
                "mode = \"adopt\" shares the consumer with other workers, which keep no order",
            );
            if has_other_ack {
                refuse(
                    &["ack"],
                    "mode = \"adopt\" shares the consumer with other workers, so each message needs its own ack",
                );
            }
        }
        Mode::Ephemeral => {
            refuse(&["consumer"], "mode = \"ephemeral\" generates a consumer name for each host");
            refuse(
                &["dedupe"],
                "mode = \"ephemeral\" delivers each message to every host, but `dedupe` would let \
                 only one host run it",
            );
            for (key, is_on) in
                [("state", pipeline.state.is_some()), ("timers", pipeline.timers.is_some())]
            {
                if is_on {
                    refuse(
                        &[key],
                        "mode = \"ephemeral\" delivers each message to every host, so it would \
                         change the shared state or timers once for each host",
                    );
                }
            }
            if !config.provision {
                refuse(
                    &["mode"],
                    "mode = \"ephemeral\" creates a consumer at each start, which provision = false forbids",
                );
            }
        }
    }
    if *ack == Ack::None {
        refuse(&["ack_wait", "max_ack_pending"], "with ack = \"none\" the broker waits for no ack");
        refuse(
            &["order"],
            "with ack = \"none\" the broker delivers the next message without waiting, so hosts \
             cannot keep an order",
        );
        refuse(
            &["dedupe"],
            "ack = \"none\" never delivers again, so after a crash `dedupe` could count a message \
             as handled that never finished",
        );
        refuse(&RETRY_KEYS, "ack = \"none\" has no retries");
    }
    if *order == Some(Order::Strict) {
        refuse(
            &["batch"],
            "order = \"strict\" delivers one message at a time, so no batch could fill",
        );
        refuse(&["max_ack_pending"], "order = \"strict\" sets max_ack_pending to 1");
    }
    if pipeline.needs_every_pending() && pipeline.max_ack_pending > MAX_PENDING_FOR_ONE_HOST {
        refuse(
            &["max_ack_pending"],
            "with an order key, `per_key` or ack = \"all\", one host must hold every unacked \
             message, so max_ack_pending may be at most 50,000",
        );
    }
    if pipeline.batch.is_some_and(|batch| batch.size > pipeline.max_ack_pending) {
        refuse(&["batch"], "the batch is larger than max_ack_pending, so it could never fill");
    }
    let retention = config.streams.get(&pipeline.stream).and_then(|stream| stream.retention);
    if let Some((key, why)) = pipeline.unfit_for(retention.unwrap_or_default()) {
        refuse(&[key], why);
    }
    if pipeline.handler.is_none() && !pipeline.deploy {
        found.push(Mistake::new(
            &["pipelines", name],
            "the pipeline has no handler",
            "add a line `handler = ...`, or `deploy = true`",
        ));
    }
    found.extend(super::per_key::mistake(name, pipeline));
    found
}

impl Pipeline {
    /// The key that does not go with a stream of this kind, and why.
    pub fn unfit_for(&self, retention: Retention) -> Option<(&'static str, &'static str)> {
        Some(match retention {
            Retention::Interest | Retention::Workqueue if self.mode == Mode::Ephemeral => (
                "mode",
                "an ephemeral consumer would remove messages from an interest stream or a work queue as it reads them",
            ),
            Retention::Workqueue if self.ack != Ack::Explicit => {
                ("ack", "a work queue needs an ack for each message")
            }
            Retention::Workqueue if self.start != super::Start::All => {
                ("start", "a work queue is always read from its beginning")
            }
            _ => return None,
        })
    }
}
