//! Room for small calls, which pass large ones that wait.
//!
//! It has an account of its own, since large calls can overdraw theirs by pages that they write
//! without asking. A small call can do so too. It then stops like a large one, and keeps out only
//! its own pipeline, until many pipelines have done it.

use std::collections::BTreeMap;

/// One pipeline gets no more of the room than one part in this many.
const PIPELINES_AT_LEAST: usize = 4;
/// A call stays small while the pages that it writes leave it within this many small charges.
const GROWTH: usize = 4;

#[derive(Default)]
pub struct SmallRoom {
    /// The most that a small call asks for.
    small_charge: usize,
    /// The pipeline and the bytes of each charge, by its number.
    seats: BTreeMap<u64, (u64, usize)>,
    by_pipeline: BTreeMap<u64, usize>,
    /// Its free part has, and those who wait have yet to hear of that.
    pub has_grown: bool,
}

impl SmallRoom {
    pub fn new(small_charge: usize) -> Self {
        Self { small_charge, ..Self::default() }
    }

    /// Whether a room of `size` bytes has this many more for the pipeline.
    pub fn fits(&self, size: usize, pipeline: u64, bytes: usize) -> bool {
        let (own, share) =
            (self.by_pipeline.get(&pipeline).unwrap_or(&0), size / PIPELINES_AT_LEAST);
        let taken: usize = self.by_pipeline.values().map(|&it| it.min(share)).sum();
        own + bytes <= share && taken + bytes <= size
    }

    /// Whether the charge is in the room, and still small.
    pub fn spares(&self, charge: u64) -> bool {
        self.seats.get(&charge).is_some_and(|(_, bytes)| *bytes <= GROWTH * self.small_charge)
    }

    pub fn take(&mut self, charge: u64, pipeline: u64, bytes: usize) {
        self.seats.entry(charge).or_insert((pipeline, 0));
        self.add(charge, bytes);
    }

    /// Does nothing for a charge that is not in the room.
    pub fn add(&mut self, charge: u64, bytes: usize) {
        let Some((pipeline, own)) = self.seats.get_mut(&charge) else { return };
        *own += bytes;
        *self.by_pipeline.entry(*pipeline).or_default() += bytes;
    }

    pub fn free(&mut self, charge: u64) {
        let Some((pipeline, bytes)) = self.seats.remove(&charge) else { return };
        self.has_grown = true;
        let left = self.by_pipeline.remove(&pipeline).unwrap_or(bytes) - bytes;
        self.by_pipeline.extend((left > 0).then_some((pipeline, left)));
    }
}
