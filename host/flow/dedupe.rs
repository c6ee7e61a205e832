//! Runs one message for each dedupe key.
//!
//! The first message with a key claims it. A twin is skipped only once the key's work is done. Until
//! then it waits, and it takes the key over if the holder is dead-lettered or will never come back.

use std::time::{Duration, Instant};

use super::held::{Entry, Fate, Kind, Slot, State, Wait};
use super::io::{Asker, Port};
use super::steps::Step;
use super::{Claimant, Flow, Found, Holder, Lookup, Mark, key};
use crate::config::Pipeline;
use crate::model::{Id, IdBuilder, Source};
use crate::stored::timer::Fired;

const FIRST_WAIT: Duration = Duration::from_millis(5);
const USUAL_WAIT: Duration = Duration::from_secs(2);
/// Most holders finish within this many waits, so until then nobody asks whether they are gone.
const PATIENT_WAITS: u32 = 6;
/// After this many, about ten seconds, a holder that waits for the backlog may be waiting for its twin.
const LONG_WAITS: u32 = 13;

pub struct Claim {
    key: Id,
    claimant: Claimant,
    is_held: bool,
    is_renewing: bool,
    /// The revision of another's claim, and since when this host has seen no other.
    watched: Option<(u64, Instant)>,
    /// Whether the lookup under way asks if that holder still exists.
    is_checking: bool,
    waits: u32,
}

impl Claim {
    /// An advisory has one too, since an earlier delivery may have claimed its message's key.
    pub fn of(settings: &Pipeline, entry: &Entry) -> Option<Box<Self>> {
        let (message, source) = (&entry.message, entry.key.source);
        let may_have_run = message.flaw.is_none() || source == Source::Advisory;
        // A reminder may well repeat the payload of the message that set it.
        let may_have_run = may_have_run && Fired::of(message).is_none();
        let key = key::hash(&settings.dedupe.as_ref().filter(|_| may_have_run)?.key, message)?;
        // A rerun is asked for because the work is to be done again, once for each key.
        let of_rerun = |run| IdBuilder::default().id(key).bytes(run).finish();
        Some(Box::new(Self {
            key: message.rerun().map_or(key, of_rerun),
            claimant: Claimant { id: message.id, source, sequence: entry.key.sequence },
            is_held: false,
            is_renewing: false,
            watched: None,
            is_checking: false,
            waits: 0,
        }))
    }

    /// Shows twins on other hosts that the holder is alive, even if its stream has evicted it.
    pub fn renew(&mut self, slot: Slot, port: &mut Port) {
        if self.is_held && !std::mem::replace(&mut self.is_renewing, true) {
            port.look_up(Asker::Renewal(slot), self.marking(Mark::Running));
        }
    }

    pub fn watching_since(&self) -> Option<Instant> {
        self.watched.map(|(_, since)| since).filter(|_| !self.is_held)
    }

    pub fn is_twin(&self) -> bool {
        self.watching_since().is_some()
    }

    /// A message that holds its key is skipped only if `once` finds another's commit. It frees the
    /// key, since that other message may yet come to store its outputs.
    pub fn needs_mark(&self, fate: &Fate) -> bool {
        self.is_held || !matches!(fate, Fate::Skipped)
    }

    fn marking(&self, mark: Mark) -> Lookup {
        Lookup::Mark { key: self.key, claimant: self.claimant, mark }
    }
}

impl Flow {
    fn claim_of(&mut self, slot: Slot) -> Option<&mut Claim> {
        self.held.get_mut(slot)?.claim.as_deref_mut()
    }

    pub(super) fn on_renewal(&mut self, slot: Slot) {
        if let Some(claim) = self.claim_of(slot) {
            claim.is_renewing = false;
        }
    }

    pub(super) fn claim(&mut self, slot: Slot, replacing: Option<u64>) {
        let Some(claim) = self.claim_of(slot) else { return };
        claim.is_checking = false;
        let lookup = Lookup::Claim { key: claim.key, claimant: claim.claimant, replacing };
        self.look_up(slot, lookup);
    }

    pub(super) fn on_claim(&mut self, slot: Slot, found: Found) {
        let Some(claim) = self.claim_of(slot) else { return };
        match found {
            Found::Nothing if claim.is_checking => {
                let revision = claim.watched.map(|(revision, _)| revision);
                self.claim(slot, revision);
            }
            Found::Done if !claim.is_checking => {
                claim.is_held = true;
                self.complete_step(slot, Step::Claim);
            }
            Found::Taken(None) => self.conclude(slot, Fate::Skipped, Vec::new()),
            Found::Taken(Some(holder)) => self.meet_holder(slot, holder),
            _ => self.wait_for_holder(slot),
        }
    }

    fn meet_holder(&mut self, slot: Slot, holder: Holder) {
        let (now, ack_wait) = (self.port.now, self.shard.ack_wait);
        let settings = &self.settings.pipeline;
        let longest_absence =
            settings.retry.max_delay.0 + settings.ack_wait.0 + settings.limits.timeout.0;
        // While this host takes nothing, the holder's absence proves nothing.
        let is_taking = self.takes_messages();
        let Some(claim) = self.claim_of(slot) else { return };
        claim.watched.take_if(|(revision, _)| *revision != holder.revision || !is_taking);
        let unchanged_for = now - claim.watched.get_or_insert((holder.revision, now)).1;
        let is_with_no_host = holder.is_waiting || unchanged_for >= 2 * ack_wait;
        let may_block_the_backlog = claim.waits >= LONG_WAITS;
        let may_be_gone = is_with_no_host && claim.waits >= PATIENT_WAITS;

        if let Some(other) = holder.claimant.and_then(|claimant| self.find_holder(claimant)) {
            self.wait_for_holder(slot);
            if may_block_the_backlog {
                self.leave_wave(other);
            }
            // After a takeover it may be queued behind a twin that waits for it.
            return self.shard.promote(other, &mut self.held);
        }
        match holder.claimant.filter(|_| may_be_gone) {
            _ if unchanged_for >= longest_absence.max(2 * ack_wait) => {
                self.claim(slot, Some(holder.revision))
            }
            // A partition's floor says nothing of a holder in another, nor any floor of a parked one.
            Some(other)
                if other.sequence <= self.shard.floor(other.source)
                    && self.settings.pipeline.per_key.is_none()
                    && !self.delivers_copies(other.source) =>
            {
                self.claim(slot, Some(holder.revision))
            }
            Some(other) => {
                self.look_up(slot, self.exists(other));
                if let Some(claim) = self.claim_of(slot) {
                    claim.is_checking = true;
                }
            }
            None => self.wait_for_holder(slot),
        }
    }

    fn find_holder(&self, Claimant { id, source, sequence }: Claimant) -> Option<Slot> {
        let slot = self.held.find(source, sequence)?;
        let entry = self.held.get(slot)?;
        // A copy that is not open yet may be waiting for this very twin to make room.
        let can_run = entry.state() != State::Unacked && !entry.steps.has(Step::Open);
        (entry.message.id == id && can_run).then_some(slot)
    }

    fn wait_for_holder(&mut self, slot: Slot) {
        // However many wait, they ask about a hundred times a second in all.
        let longest =
            USUAL_WAIT.max(Duration::from_millis(10) * self.held.count(&[Kind::Delayed]) as u32);
        let Some(claim) = self.claim_of(slot) else { return };
        let delay = longest.min(FIRST_WAIT * (1 << claim.waits.min(16)));
        claim.waits = claim.waits.saturating_add(1);
        self.delay(slot, delay, Wait::Twin);
    }

    pub(super) fn mark(&mut self, slot: Slot) {
        let Some(Entry { claim: Some(claim), fate, .. }) = self.held.get_mut(slot) else { return };
        claim.is_held = false;
        let lookup = claim.marking(match fate {
            Fate::Handled => Mark::Done,
            Fate::Retry(_) => Mark::Waiting,
            _ => Mark::Free,
        });
        self.look_up(slot, lookup);
    }
}
