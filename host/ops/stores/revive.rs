//! Gets timers to fire that came due while the account's or the server's storage was full.
//!
//! The server tries each schedule once. If it cannot store the message, it keeps the schedule and
//! does not try again until it restarts, loses the lead, or gets the schedule anew.

use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};

use super::timers::decode;
use super::{StoreKind, Stores};
use crate::model::headers::EXPECTED_LAST_ON_SUBJECT;
use crate::model::{Blocker, Header, Write};

/// The server looks at its schedules four times a second.
const OVERDUE: SignedDuration = SignedDuration::from_secs(5);
const TIMERS_IN_A_RUN: usize = 256;
/// One look reads about so many new timers, and as many again, so that live messages keep the broker.
const TIMERS_IN_A_LOOK: usize = 20_000;
const BYTES_AT_ONCE: usize = 4 << 20;

/// Reads each timer once, and again only if it is still there after a neighbour's time.
#[derive(Default)]
pub struct Reviver {
    stream_created: Timestamp,
    read_to: u64,
    /// Whether the last look left timers unread.
    pub is_behind: bool,
    runs: Vec<Run>,
}

/// Timers that were stored one after the other.
#[derive(Clone, Copy)]
struct Run {
    first: u64,
    last: u64,
    count: usize,
    soonest: Timestamp,
}

impl Reviver {
    /// Returns how many timers it wrote again.
    pub async fn revive(&mut self, stores: Stores<'_>) -> Result<usize, Blocker> {
        self.is_behind = false;
        let info = stores.broker.led_stream(&stores.stream(StoreKind::Timers)).await?;
        if info.created != self.stream_created || info.state.last_seq < self.read_to {
            *self = Self { stream_created: info.created, ..Self::default() };
        }
        let mut look = Look { stores, overdue: info.ts - OVERDUE, runs: Vec::new(), revived: 0 };
        let is_left = |run: &&Run| info.state.messages > 0 && run.last >= info.state.first_seq;
        let runs = Vec::from_iter(self.runs.iter().filter(is_left));
        let mut times = Vec::from_iter(runs.iter().map(|run| run.soonest));
        times.sort_unstable();
        // Those that are longest overdue come first.
        let left_out =
            times.get(TIMERS_IN_A_LOOK / TIMERS_IN_A_RUN).filter(|it| **it < look.overdue);
        for run in runs {
            match run.soonest < look.overdue && left_out.is_none_or(|it| run.soonest <= *it) {
                true => _ = look.read(run.first, run.last).await?,
                false => look.keep(*run),
            }
        }
        self.read_to = match info.state.messages {
            0 => info.state.last_seq,
            _ => look.read(self.read_to + 1, info.state.last_seq).await?,
        };
        self.runs = look.runs;
        self.is_behind = left_out.is_some() || self.read_to < info.state.last_seq;
        Ok(look.revived)
    }
}

struct Look<'a> {
    stores: Stores<'a>,
    overdue: Timestamp,
    runs: Vec<Run>,
    revived: usize,
}

impl Look<'_> {
    fn keep(&mut self, run: Run) {
        match self.runs.last_mut().filter(|last| last.count + run.count <= TIMERS_IN_A_RUN) {
            Some(last) => {
                last.last = run.last;
                last.count += run.count;
                last.soonest = last.soonest.min(run.soonest);
            }
            None => self.runs.push(run),
        }
    }

    /// Returns how far it came.
    async fn read(&mut self, first: u64, last: u64) -> Result<u64, Blocker> {
        let (stream, subjects) =
            (self.stores.stream(StoreKind::Timers), self.stores.timer_subjects());
        let mut scan = self.stores.broker.scan(&stream, ">", (first, last), false);
        let (due_subject, mut writes, mut bytes) = (subjects.due(), Vec::new(), 0);
        let (mut count, mut reached) = (0, last);
        while count < TIMERS_IN_A_LOOK
            && let Some(stored) = scan.next().await?
        {
            let (sequence, stored_at) = (stored.sequence, stored.stored_at);
            count += 1;
            reached = if count == TIMERS_IN_A_LOOK { sequence } else { last };
            let waiting = Some(stored).filter(|it| it.subject != due_subject).and_then(decode);
            let Some(scheduled) = waiting else { continue };
            let soonest = scheduled.timer.due.max(stored_at);
            if soonest >= self.overdue {
                self.keep(Run { first: sequence, last: sequence, count: 1, soonest });
                continue;
            }
            // So one that has fired or was cancelled since does not come back.
            let mut write = subjects.schedule(&scheduled);
            write.headers.push(Header::new(EXPECTED_LAST_ON_SUBJECT, sequence.to_string()));
            bytes += write.weight();
            writes.push(write);
            if writes.len() == TIMERS_IN_A_RUN || bytes > BYTES_AT_ONCE {
                self.rewrite(&std::mem::take(&mut writes)).await?;
                bytes = 0;
            }
        }
        scan.close().await;
        self.rewrite(&writes).await?;
        Ok(reached)
    }

    async fn rewrite(&mut self, writes: &[Write]) -> Result<(), Blocker> {
        let stores = self.stores;
        for stored in join_all(writes.iter().map(|write| stores.store(write))).await {
            self.revived += usize::from(stored?.is_some());
        }
        Ok(())
    }
}
