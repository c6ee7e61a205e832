//! Warnings about what may happen many times a second.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MOST_AT_A_TIME: usize = 64;

#[derive(Default)]
pub struct Mentions(BTreeMap<String, Instant>);

impl Mentions {
    pub fn warn(&mut self, text: &str) {
        self.0.retain(|_, at| at.elapsed() < REPEAT_AFTER);
        if self.0.len() < MOST_AT_A_TIME && !self.0.contains_key(text) {
            tracing::warn!("{text}");
            self.0.insert(text.into(), Instant::now());
        }
    }
}
