//! Reports on the replays or reruns that a command has queued, and waits for them if asked to.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use serde_json::json;

use super::output::report;
use crate::letter_store::Store;
use crate::model::text::{self, Line};
use crate::ops::replay::{Run, hitches};
use crate::ops::results::{Listener, Results};

pub struct Outcome {
    /// What was queued.
    pub noun: &'static str,
    /// The JSON field that counts those.
    pub field: &'static str,
    pub summary: String,
    pub is_json: bool,
}

impl Outcome {
    /// Without a listener it does not wait.
    pub async fn wait(
        &self,
        store: Store<'_>,
        run: &Run,
        listener: Option<Listener>,
    ) -> anyhow::Result<Option<Results>> {
        let Self { noun, summary, .. } = self;
        let Some(listener) = listener else {
            for (_, why) in hitches(store, &run.done).await? {
                eprintln!("Note: {}, so its {noun}s are stored and wait for it.", Line(&why));
            }
            return Ok(None);
        };
        let results = tokio::select! {
            results = listener.results(store, run) => results.map_err(Into::into),
            error = until_hopeless(store, run) => Err(error),
        };
        results.map(Some).with_context(|| format!("{summary}, but cannot wait for the result"))
    }

    pub fn show(self, run: &Run, results: Option<Results>) -> anyhow::Result<()> {
        let Self { noun, field, summary, is_json } = self;
        let mut outcome = json!({ field: run.total() });
        let Some(Results { succeeded, skipped, failed, unknown, first_failure }) = results else {
            return Ok(report(is_json, &outcome, summary)?);
        };
        (outcome["succeeded"], outcome["failed"]) = (succeeded.into(), failed.into());
        let have_failed = if noun == "replay" { "failed again" } else { "failed" };
        let mut line = format!("{summary}: {succeeded} succeeded, {failed} {have_failed}");
        for (count, field, words) in
            [(skipped, "skipped", "skipped by dedupe"), (unknown, "unknown", "with no result")]
        {
            if count > 0 {
                outcome[field] = count.into();
                line += &format!(", {count} {words}");
            }
        }
        report(is_json, &outcome, line)?;
        if let Some(first) = first_failure {
            bail!("{} {have_failed}; see `caddis dlq show {first}`", text::count(failed, noun));
        }
        ensure!(
            unknown == 0,
            "no host reported on {}: someone emptied the queue, this command lost its connection, or \
             a host runs version 0.1.0; `caddis dlq list` shows any that failed",
            text::count(unknown, noun)
        );
        Ok(())
    }
}

/// Says what a wait is held up by, and returns once only an operator could end that.
async fn until_hopeless(store: Store<'_>, run: &Run) -> anyhow::Error {
    let mut said = Vec::new();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let found = hitches(store, &run.done).await.unwrap_or_default();
        for entry @ (hitch, why) in &found {
            if hitch.needs_operator() {
                return anyhow::anyhow!("{why}");
            }
            if !said.contains(entry) {
                eprintln!("Waiting: {}.", Line(why));
            }
        }
        said = found;
    }
}
