//! Turns a delivered copy back into the message that it carries.
//!
//! From then on the entry's `key` and `ack` are the copy's, and its `message` is the original.

use super::held::{Entry, Fate, Slot};
use super::steps::Step;
use super::{Claimant, Flow, Lookup, Role};
use crate::model::{Position, Source};
use crate::stored::copy::{self, Content};

/// Where the copy of a message is stored.
pub struct Wrapper {
    pub position: Position,
    /// Matches its parts, if it has any.
    pub parts: Option<String>,
}

impl Entry {
    /// How to get the whole message that this stub, replay or advisory stands for.
    pub fn fetch(&self) -> Lookup {
        match &self.wrapper {
            Some(wrapper) => Lookup::FetchCopy {
                position: wrapper.position.clone(),
                attempt: self.message.attempt,
            },
            None => Lookup::Fetch(self.key.source, self.message.clone(), self.whole_bytes),
        }
    }
}

impl Flow {
    pub(super) fn delivers_copies(&self, source: Source) -> bool {
        source == Source::Stream && matches!(self.settings.role, Role::Partition(_))
    }

    /// Asks whether a pending message is still stored.
    pub(super) fn exists(&self, claimant: Claimant) -> Lookup {
        if claimant.source == Source::Parked {
            return self.page_exists(claimant);
        }
        let consumer = self.shard.consumer(claimant.source);
        match consumer.filter(|_| self.delivers_copies(claimant.source)) {
            Some(consumer) => Lookup::CopyExists(consumer.name.stream.clone(), claimant.sequence),
            None => Lookup::Exists(claimant),
        }
    }

    pub(super) fn unpack(&mut self, slot: Slot) {
        let Some(entry) = self.held.get_mut(slot) else { return };
        let position = entry.message.position.clone();
        let wrapper = |parts| position.map(|position| Box::new(Wrapper { position, parts }));
        match copy::decode(&entry.message) {
            Content::Whole(message) => {
                entry.wrapper = wrapper(None);
                self.held.set_message(slot, *message);
            }
            Content::InParts(parts) => {
                entry.wrapper = wrapper(Some(parts.filter()));
                entry.whole_bytes = parts.bytes;
                entry.steps.add(Step::Fetch);
                self.shard.keyless.push(slot);
            }
            Content::Blank => return self.conclude(slot, Fate::FinishedBefore, Vec::new()),
        }
        self.proceed(slot);
    }

    pub(super) fn free_copy(&mut self, slot: Slot) {
        let wrapper = self.held.get(slot).and_then(|entry| entry.wrapper.as_deref());
        if let Some(Wrapper { position, parts: Some(filter) }) = wrapper {
            self.look_up(slot, Lookup::FreeCopy(position.stream.clone(), filter.clone()));
        }
    }
}
