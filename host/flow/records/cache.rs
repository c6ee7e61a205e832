//! The records of keys that were busy a short while ago.

use rustc_hash::FxHashMap;

use crate::model::Id;
use crate::stored::record::Stored;

/// Two generations, so that making room takes no list. A record that is used moves to the newer.
#[derive(Default)]
pub struct Cache {
    newer: FxHashMap<Id, (Stored, usize)>,
    newer_bytes: usize,
    older: FxHashMap<Id, (Stored, usize)>,
}

impl Cache {
    pub fn has(&self, key: Id) -> bool {
        self.newer.contains_key(&key) || self.older.contains_key(&key)
    }

    pub fn take(&mut self, key: Id) -> Option<Stored> {
        let newer = self.newer.remove(&key).inspect(|(_, bytes)| self.newer_bytes -= bytes);
        newer.or_else(|| self.older.remove(&key)).map(|(stored, _)| stored)
    }

    /// The cache never holds more than `room`.
    pub fn insert(&mut self, key: Id, stored: Stored, bytes: usize, room: usize) {
        // A table may be only half full.
        let bytes = bytes + size_of::<(Id, Stored, usize)>();
        if bytes > room / 2 {
            return;
        }
        if self.newer_bytes + bytes > room / 2 {
            self.older = std::mem::take(&mut self.newer);
            self.newer_bytes = 0;
        }
        self.newer_bytes += bytes;
        self.newer.insert(key, (stored, bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::IdBuilder;

    #[test]
    fn stays_within_its_room_and_keeps_a_key_that_is_in_use() {
        let (id, mut cache) = (|n| IdBuilder::default().number(n).finish(), Cache::default());
        cache.insert(id(0), Stored::default(), 1_000, 20_000);
        for number in 1..1_000 {
            cache.insert(id(number), Stored::default(), 1_000, 20_000);
            let busy = cache.take(id(0)).unwrap();
            cache.insert(id(0), busy, 1_000, 20_000);
            assert!(cache.newer.len() + cache.older.len() <= 20);
        }
        assert!(cache.has(id(999)) && !cache.has(id(900)));
    }
}
