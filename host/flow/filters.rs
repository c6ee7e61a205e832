//! Messages that come only because the consumer's filters are wider than the pipeline's subjects.
//!
//! The two matched the same messages when the filters were widened, but a stream can gain subjects.

use std::time::Duration;

use super::held::{Entry, Fate, Slot, Wait};
use super::shard::Shard;
use super::steps::Step;
use super::{Depth, Flow};
use crate::model::{Source, subject};

const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);

impl Shard {
    pub fn is_unwanted(&self, Entry { key, message, .. }: &Entry) -> bool {
        let Some(consumer) = self.consumer(key.source) else { return false };
        consumer.widened_filters.as_ref().is_some_and(|wide| {
            !subject::any_covers(&consumer.filters, &message.subject)
                && subject::any_covers(wide, &message.subject)
        })
    }
}

impl Flow {
    /// Another host may just have added the subject, so only a snapshot from after the delivery counts.
    pub(super) fn pass_over(&mut self, slot: Slot) {
        let reached = self.shard.consumer(Source::Stream).map_or(0, |consumer| consumer.reached);
        let Some(entry) = self.held.get_mut(slot) else { return };
        if entry.key.sequence <= reached {
            return self.conclude(slot, Fate::Skipped, Vec::new());
        }
        entry.steps.add(Step::Plan);
        self.refresher.request(Depth::Quick);
        self.delay(slot, LOOK_AGAIN_AFTER, Wait::Lookup);
    }
}
