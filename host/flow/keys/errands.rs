//! Requests to the stream of parked messages. Keys take turns at these too, with one each at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::queue::{Queue, QueueId};
use super::shelf::{Cursor, Shelf};
use super::{Gates, Keys, Limits, QueueKey};
use crate::flow::io::Asker;
use crate::flow::shard::Phase;
use crate::flow::{Flow, Found, Lookup};
use crate::model::{Blocker, BlockerKind};
use crate::stored::page::{MAX_COPIES, Page, Spot};

const AT_ONCE: usize = 32;
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A blocker stands for this long after the last failure.
const SHOWN_FOR: Duration = Duration::from_secs(2);
/// A short line waits this long for more, so that pages are few.
pub const LINGER: Duration = Duration::from_millis(50);
/// A crash repeats at most this much of a parked key's work.
const NOTE_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub enum Errand {
    /// Gives [`Parked::Keys`].
    List,
    /// The key's last page: [`Parked::Page`] or [`Found::Nothing`].
    Last(QueueKey),
    /// The same for its first page at or after this sequence.
    Next(QueueKey, u64),
    /// Stores a page if the last one has the sequence `after`: [`Parked::Stored`] or [`Found::Conflict`].
    Append {
        key: QueueKey,
        after: u64,
        page: Bytes,
    },
    Delete(QueueKey, Spot),
    /// Deletes the key's pages up to this sequence.
    Clear {
        key: QueueKey,
        last: u64,
        has_parts: bool,
    },
}

#[derive(Debug)]
pub enum Parked {
    Keys(Arc<[QueueKey]>),
    Page(Spot, Page),
    Stored(Spot),
}

/// What a parked key can need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Read its last page.
    Look,
    Resend,
    Clear,
    /// Let its line wait in memory, since nothing is parked.
    Unpark,
    Read,
    Park,
    /// Store its progress.
    Note,
    Delete,
}

pub struct Errands {
    pub due: VecDeque<QueueId>,
    pub random: fastrand::Rng,
    /// With the cursor that each key had when it asked.
    under_way: BTreeMap<u64, (QueueId, Chore, Cursor)>,
    listing: Listing,
    /// The last failure, and until when it is shown.
    trouble: Option<(Blocker, Option<Instant>)>,
    full_until: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    Wanted(Option<Instant>),
    Asked(u64),
    Done,
}

impl Errands {
    pub fn new(seed: u64) -> Self {
        Self {
            due: VecDeque::new(),
            random: fastrand::Rng::with_seed(seed.rotate_left(32)),
            under_way: BTreeMap::new(),
            listing: Listing::Wanted(None),
            trouble: None,
            full_until: None,
        }
    }

    pub fn is_listed(&self) -> bool {
        self.listing == Listing::Done
    }

    pub fn has_room(&mut self, now: Instant) -> bool {
        self.full_until.take_if(|until| now >= *until);
        self.full_until.is_none()
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let list_at = if let Listing::Wanted(at) = self.listing { at } else { None };
        let shown_until = self.trouble.as_ref().and_then(|(_, until)| *until);
        [list_at, shown_until, self.full_until].into_iter().flatten().min()
    }

    pub fn complain(&mut self, blocker: Blocker, now: Instant) {
        self.trouble = Some((blocker, Some(now + SHOWN_FOR)));
    }

    /// Answers to what was asked before go nowhere.
    pub fn forget(&mut self) {
        self.due.clear();
        self.under_way.clear();
        self.listing = Listing::Wanted(None);
    }
}

impl Queue {
    /// What is due goes round, so that no chore starves another.
    pub(super) fn next_errand(
        &self,
        limits: Limits,
        gates: Gates,
        now: Instant,
    ) -> Option<(Instant, Chore)> {
        let shelf = self.shelf.as_deref().filter(|shelf| shelf.errand.is_none())?;
        let only = |chore| Some((shelf.retry_at, chore));
        match shelf.last {
            None => return only(Chore::Look),
            _ if shelf.sent.is_some() => return only(Chore::Resend),
            Some(0) if !shelf.is_urgent || shelf.line.is_empty() => return only(Chore::Unpark),
            Some(1..) if shelf.ledger.left() == 0 => return only(Chore::Clear),
            _ => {}
        }
        let pause = match () {
            _ if shelf.was_refused => RETRY_AFTER,
            _ if gates.is_draining => Duration::ZERO,
            _ => NOTE_EVERY,
        };
        let mut chores = [
            (self.read_at(shelf, limits).filter(|_| gates.may_read), Chore::Read),
            (self.park_at(shelf, limits, now).filter(|_| gates.may_park), Chore::Park),
            (shelf.is_dirty.then(|| shelf.written_at + pause), Chore::Note),
            (shelf.to_delete.first().map(|_| now), Chore::Delete),
        ];
        let done = chores.iter().position(|(_, chore)| *chore == shelf.last_chore);
        chores.rotate_left(done.map_or(0, |index| index + 1));
        let times = chores.into_iter().filter_map(|(at, chore)| Some((at?, chore)));
        times.map(|(at, chore)| (at.max(shelf.retry_at).max(now), chore)).min_by_key(|it| it.0)
    }

    /// A short line stays while the last parked messages run, or a busy key would stay parked for ever.
    fn park_at(&self, shelf: &Shelf, limits: Limits, now: Instant) -> Option<Instant> {
        let is_ending = !shelf.is_urgent
            && shelf.cursor.number >= shelf.ledger.end
            && shelf.line.len() <= limits.max_waiting / 2
            && self.resting == 0
            && !self.is_held_up(limits, now);
        let is_full = shelf.is_urgent || shelf.line.len() >= MAX_COPIES.min(limits.max_waiting);
        (!shelf.line.is_empty() && !is_ending)
            .then(|| if is_full { now } else { shelf.line_since + LINGER })
    }
}

impl Keys {
    /// Whether a drain must wait.
    pub fn is_saving(&self) -> bool {
        self.tally.unsaved > 0 || self.has_news()
    }
}

impl Flow {
    pub(in crate::flow) fn parking_trouble(&self) -> Option<&Blocker> {
        self.shard.order.as_keys()?.errands.trouble.as_ref().map(|(blocker, _)| blocker)
    }

    pub(super) fn run_errands(&mut self) {
        let (now, is_running) = (self.port.now, self.shard.phase == Phase::Running);
        let Some(keys) = self.shard.order.keys() else { return };
        let errands = &mut keys.errands;
        // A try that is slow to fail keeps the blocker up.
        let is_trying =
            !errands.under_way.is_empty() || matches!(errands.listing, Listing::Asked(_));
        errands.trouble.take_if(|(_, until)| {
            until.take_if(|until| now >= *until);
            until.is_none() && !is_trying
        });
        if let Listing::Wanted(at) = &mut errands.listing {
            at.take_if(|at| now >= *at);
            if at.is_none() && is_running {
                let serial = self.port.serial();
                errands.listing = Listing::Asked(serial);
                self.port.look_up(Asker::Parking(serial), Lookup::Parking(Errand::List));
            }
        }
        while let Some(keys) = self.shard.order.keys()
            && keys.errands.under_way.len() < AT_ONCE
            && let Some(id) = keys.errands.due.pop_front()
        {
            let Some(queue) = keys.queues.get_mut(id) else { continue };
            let next = queue.next_errand(keys.limits, keys.gates, now);
            let Some(shelf) = &mut queue.shelf else { continue };
            shelf.is_due = false;
            match next {
                Some((at, chore)) if at <= now => self.start_errand(id, chore),
                _ => keys.review(id, now),
            }
        }
    }

    fn start_errand(&mut self, id: QueueId, chore: Chore) {
        let may_ask = match chore {
            Chore::Unpark => return self.unpark(id),
            Chore::Park | Chore::Note => self.write_page(id, chore == Chore::Park),
            Chore::Read => self.has_room_to_read(id),
            _ => true,
        };
        let Some(keys) = self.shard.order.keys() else { return };
        let Some(Queue { key, shelf: Some(shelf), .. }) = keys.touch(id) else { return };
        shelf.last_chore = chore;
        let (key, last, cursor) = (*key, shelf.last.unwrap_or(0), shelf.cursor);
        let errand = match (chore, &shelf.sent) {
            _ if !may_ask => return,
            (Chore::Look, _) => Errand::Last(key),
            (_, Some(sent)) => Errand::Append { key, after: last, page: sent.page.clone() },
            (Chore::Read, _) => Errand::Next(key, cursor.sequence),
            (Chore::Delete, _) if let Some(spot) = shelf.to_delete.pop() => {
                Errand::Delete(key, spot)
            }
            (Chore::Clear, _) => Errand::Clear { key, last, has_parts: shelf.has_parts },
            _ => return,
        };
        let serial = self.port.serial();
        shelf.errand = Some(serial);
        keys.errands.under_way.insert(serial, (id, chore, cursor));
        self.port.look_up(Asker::Parking(serial), Lookup::Parking(errand));
    }

    pub(in crate::flow) fn on_errand(&mut self, serial: u64, found: Result<Found, Blocker>) {
        let now = self.port.now;
        let Some(keys) = self.shard.order.keys() else { return };
        let errands = &mut keys.errands;
        let (is_listing, asked) =
            (errands.listing == Listing::Asked(serial), errands.under_way.remove(&serial));
        let is_full = found.as_ref().is_err_and(|blocker| blocker.kind == BlockerKind::Full);
        let parked = match found {
            _ if !is_listing && asked.is_none() => return,
            Ok(Found::Parked(parked)) => Ok(Some(*parked)),
            Ok(_) => Ok(None),
            Err(blocker) => {
                errands.complain(blocker, now);
                Err(())
            }
        };
        if is_full {
            errands.full_until = Some(now + RETRY_AFTER);
        } else if parked.is_ok() && errands.full_until.is_none() {
            errands.trouble.take_if(|(_, until)| until.is_none());
        }
        let Some((id, chore, cursor)) = asked else {
            errands.listing = Listing::Wanted(Some(now + RETRY_AFTER));
            if let Ok(Some(Parked::Keys(parked))) = parked {
                errands.listing = Listing::Done;
                self.on_listing(&parked);
            }
            return;
        };
        let Some(shelf) = keys.touch(id).and_then(|queue| queue.shelf.as_mut()) else { return };
        shelf.errand = None;
        match (chore, parked) {
            (Chore::Park | Chore::Note | Chore::Resend, Err(())) if is_full => {
                shelf.on_refusal(now)
            }
            (_, Err(())) => shelf.retry_at = now + RETRY_AFTER,
            (Chore::Look, Ok(Some(Parked::Page(spot, page)))) => {
                self.on_last(id, Some((spot, page)))
            }
            (Chore::Look | Chore::Clear, _) => self.on_last(id, None),
            (Chore::Read, _) if shelf.cursor != cursor => {}
            (Chore::Read, Ok(Some(Parked::Page(spot, page))))
                if Some(spot.sequence) <= shelf.last && page.ledger.spell == shelf.ledger.spell =>
            {
                self.on_page(id, spot, page)
            }
            // From an earlier time of being parked: a server that was killed can bring purged pages back.
            (Chore::Read, Ok(Some(Parked::Page(spot, _)))) if Some(spot.sequence) < shelf.last => {
                shelf.cursor.sequence = spot.sequence + 1;
            }
            (_, Ok(Some(Parked::Stored(spot)))) => self.on_page_stored(id, spot),
            (Chore::Delete, _) => {}
            // The subject is not as this host left it.
            _ => {
                shelf.last = None;
                shelf.retry_at = now + LINGER;
            }
        }
    }
}
