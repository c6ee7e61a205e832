//! What a reload asks of the provisioner.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Provisioner, Step, Visit, not_provided};
use crate::config::{Config, Mode};
use crate::model::Blocker;

impl Provisioner {
    /// For a reloaded file. It remembers how far the consumers that stay had come, and an ephemeral
    /// one's successor goes on from there too.
    pub fn succeeded_by(&self, config: Arc<Config>) -> Self {
        let mut progress = self.progress.lock().clone();
        progress.retain(|name, _| {
            let pair = config.pipelines.get(&**name).zip(self.config.pipelines.get(&**name));
            pair.is_some_and(|(new, old)| {
                let is_ephemeral =
                    new.mode == Mode::Ephemeral && old.mode == new.mode && old.start == new.start;
                new.stream == old.stream
                    && (is_ephemeral || new.consumer(name) == old.consumer(name))
            })
        });
        let seen = Mutex::new(self.seen.lock().clone());
        Self { progress: Mutex::new(progress), seen, ..Self::new(self.broker.clone(), config) }
    }

    /// The stand-in streams of `caddis dev` hold nothing of value, so they simply follow the file.
    /// If this fails, the reload meets the conflict and says so.
    pub async fn refit_stand_ins(&self, old: &Config) {
        for name in &old.stand_ins {
            let Ok(Some(mut live)) = self.broker.stream(name).await else { continue };
            let (verb, body) = match self.config.streams.get(name) {
                Some(stream) => {
                    live.config.subjects =
                        stream.subjects.iter().map(ToString::to_string).collect();
                    ("UPDATE", json!(live.config))
                }
                None => ("DELETE", Value::Null),
            };
            self.broker.call_raw::<IgnoredAny>(&format!("STREAM.{verb}.{name}"), &body).await.ok();
        }
    }
}

impl Visit<'_> {
    /// What would block a pipeline of this file, as far as can be seen without changing anything.
    pub async fn obstacles(&self) -> Result<Vec<Blocker>, Blocker> {
        let obstacle = |step| match step {
            Ok(Step::Create { what, .. }) if !self.config.provision => Some(not_provided(&what)),
            step => step.err(),
        };
        Ok(self.preview().await?.steps.into_iter().filter_map(obstacle).collect())
    }
}
