//! The permits that a host has been granted. Each has its time, and lapses soon after, so none can be
//! saved up for a burst.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Pace;

/// How late a permit may be used.
const GRACE: Duration = Duration::from_millis(250);

pub struct Permits {
    interval: Duration,
    slices: VecDeque<Slice>,
    /// Late permits are used somewhat faster than the rate, to catch up with no burst.
    pace: Pace,
    /// How many of one slice this host can probably use in time.
    pub appetite: usize,
}

struct Slice {
    next_at: Instant,
    left: u32,
    used: usize,
}

impl Permits {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            slices: VecDeque::new(),
            pace: Pace::new(interval * 2 / 3, now),
            appetite: 1,
        }
    }

    pub fn grant(&mut self, start: Instant, permits: u32) {
        self.slices.push_back(Slice { next_at: start, left: permits, used: 0 });
    }

    pub fn count(&self) -> usize {
        self.slices.iter().map(|slice| slice.left as usize).sum()
    }

    pub fn next_at(&self) -> Option<Instant> {
        Some(self.slices.front()?.next_at.max(self.pace.next_at()))
    }

    /// The most messages that the next call may have.
    pub fn for_one_call(&self) -> usize {
        self.slices.front().map_or(0, |slice| slice.left as usize)
    }

    /// Whether the host keeps up with its only slice, and so should book the next.
    pub fn has_room(&self, now: Instant) -> bool {
        self.slices.front().is_none_or(|slice| {
            self.slices.len() == 1 && slice.used > 0 && now < slice.next_at + GRACE / 2
        })
    }

    pub fn spend(&mut self, messages: u32, now: Instant) {
        self.pace.spend(messages, now);
        let Some(slice) = self.slices.front_mut() else { return };
        let is_in_time = now < slice.next_at + GRACE / 2;
        slice.next_at += self.interval * messages;
        slice.left = slice.left.saturating_sub(messages);
        slice.used += messages as usize;
        if slice.left == 0 {
            self.appetite = if is_in_time { self.appetite.max(2 * slice.used) } else { slice.used };
            self.slices.pop_front();
        }
    }

    pub fn lapse(&mut self, now: Instant) {
        let grace = GRACE.max(self.interval / 10);
        while let Some(slice) = self.slices.front_mut()
            && now > slice.next_at + grace
        {
            let late = now - (slice.next_at + grace);
            let lapsed = late.as_nanos().div_ceil(self.interval.as_nanos().max(1));
            match u32::try_from(lapsed).ok().filter(|lapsed| *lapsed < slice.left) {
                Some(lapsed) => {
                    slice.next_at += self.interval * lapsed;
                    slice.left -= lapsed;
                }
                None => {
                    self.appetite = slice.used;
                    self.slices.pop_front();
                }
            }
        }
    }
}
