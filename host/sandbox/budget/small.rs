//! Room for small calls, which pass large ones that wait.
//!
//! It has an account of its own, since large calls can overdraw theirs by pages that they write
//! without asking. A small call can do so too, and that counts only against its own pipeline.

use std::collections::BTreeMap;

/// One pipeline gets no more of the room than one part in this many.
const PIPELINES_AT_LEAST: usize = 4;

#[derive(Default)]
pub struct SmallRoom {
    /// By the number of the charge.
    seats: BTreeMap<u64, Seat>,
    asked: usize,
    written_by_pipeline: BTreeMap<u64, usize>,
}

struct Seat {
    pipeline: u64,
    asked: usize,
    /// With what was charged without asking.
    written: usize,
}

impl SmallRoom {
    /// Whether a room of `size` bytes has this many more for the pipeline.
    pub fn fits(&self, size: usize, pipeline: u64, bytes: usize) -> bool {
        let own = self.written_by_pipeline.get(&pipeline).unwrap_or(&0);
        self.asked + bytes <= size && own + bytes <= size / PIPELINES_AT_LEAST
    }

    pub fn has(&self, charge: u64) -> bool {
        self.seats.contains_key(&charge)
    }

    pub fn take(&mut self, charge: u64, pipeline: u64, bytes: usize) {
        self.seats.entry(charge).or_insert(Seat { pipeline, asked: 0, written: 0 }).asked += bytes;
        self.asked += bytes;
        self.count_written(charge, bytes);
    }

    pub fn count_written(&mut self, charge: u64, bytes: usize) {
        let Some(seat) = self.seats.get_mut(&charge) else { return };
        seat.written += bytes;
        *self.written_by_pipeline.entry(seat.pipeline).or_default() += bytes;
    }

    pub fn free(&mut self, charge: u64) {
        let Some(Seat { pipeline, asked, written }) = self.seats.remove(&charge) else { return };
        self.asked -= asked;
        let left = self.written_by_pipeline.remove(&pipeline).unwrap_or(written) - written;
        self.written_by_pipeline.extend((left > 0).then_some((pipeline, left)));
    }
}
