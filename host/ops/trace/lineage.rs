//! Tells which input an output or a timer came from.
//!
//! Its id is a hash of the input's id, so it must be tested against each input. Most ids follow
//! from the subject alone, and are worked out once. The others need the payload, and that hashing
//! is rationed, so that many inputs do not make a search many times as slow.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::reading::earliest;
use crate::model::{Id, IdBuilder, Message, output_id};

/// The inputs together may hash this much more than has been read.
const SPARE_BYTES: usize = 128 << 20;
/// About what an id costs, apart from its subject and payload.
const BYTES_OF_AN_ID: usize = 128;
const MAX_KNOWN_IDS: usize = 200_000;
const MAX_KNOWN_LABELS: usize = 1_000;

/// What the ids of one input's outputs and timers in one pipeline are made from.
pub struct Origin {
    pub base: IdBuilder,
    pub has_timers: bool,
    /// The message as it was first run, and as each replay would have it.
    pub runs: Vec<Message>,
    pub stored_at: Timestamp,
    pub hops: u32,
}

/// An output or a timer whose input is looked for.
pub struct Child<'a> {
    pub id: Id,
    pub stored_at: Timestamp,
    pub label: &'a str,
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    /// Its label is its subject. It may be a timer that has fired.
    Output { hops: u32, payload: &'a [u8] },
    /// Its label is its subject.
    Timer { payload: &'a [u8] },
    /// Its label is its name.
    NamedTimer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// The place of its origin among those given.
    pub place: usize,
    pub is_of_replay: bool,
}

struct Candidate {
    origin: Origin,
    since: Timestamp,
    /// The most outputs with one payload that have been found.
    repeats: u64,
    hashed: usize,
    is_cut_short: bool,
}

/// For the reading of one stream.
pub struct Lineage {
    candidates: Vec<Candidate>,
    /// The ids that need no payload, for the subjects and names below.
    known: HashMap<Id, Found>,
    subjects: HashSet<String>,
    names: HashSet<String>,
    allowance: usize,
}

impl Origin {
    fn stems<'a>(&'a self, subject: &'a str) -> impl Iterator<Item = (IdBuilder, &'a Message)> {
        let of_timers = self.has_timers.then(|| output_id::base_of_timers(&self.base));
        [self.base.clone()].into_iter().chain(of_timers).flat_map(move |base| {
            self.runs.iter().map(move |run| (output_id::stem(&base, run, subject), run))
        })
    }

    fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (Id, &'a Message)> {
        self.runs.iter().map(move |run| (output_id::of_named_timer(&self.base, run, name), run))
    }
}

impl Candidate {
    fn may_have_made(&self, child: &Child<'_>) -> bool {
        let is_next_hop = match child.kind {
            Kind::Output { hops, .. } => hops == self.origin.hops.saturating_add(1),
            _ => false,
        };
        (is_next_hop || self.origin.has_timers) && child.stored_at >= self.since
    }

    fn can_afford(&mut self, child: &Child<'_>, bytes: usize, share: usize) -> bool {
        let ids = self.origin.runs.len() * (1 + usize::from(self.origin.has_timers));
        let cost = ids * (bytes + self.repeats as usize * BYTES_OF_AN_ID);
        // Only clocks that differ put an output before its input, so that gets half at most.
        let share = if child.stored_at < self.origin.stored_at { share / 2 } else { share };
        let can_afford = self.hashed + cost <= share;
        self.hashed += if can_afford { cost } else { 0 };
        self.is_cut_short |= !can_afford;
        can_afford
    }

    /// Returns the run that has made it.
    fn maker_of<'a>(&'a mut self, child: &Child<'a>) -> Option<&'a Message> {
        let (Kind::Output { payload, .. } | Kind::Timer { payload }) = child.kind else {
            return self.origin.named(child.label).find(|it| it.0 == child.id).map(|it| it.1);
        };
        for (stem, run) in self.origin.stems(child.label) {
            if stem.clone().finish() == child.id {
                return Some(run);
            }
            let nth = output_id::among_several(stem, payload);
            if let Some(occurrence) = (1..=self.repeats + 1).find(|it| nth(*it) == child.id) {
                self.repeats = self.repeats.max(occurrence);
                return Some(run);
            }
        }
        None
    }
}

impl Found {
    fn new(place: usize, run: &Message) -> Self {
        Self { place, is_of_replay: run.replays > 0 }
    }
}

impl Lineage {
    pub fn new(origins: impl Iterator<Item = Origin>) -> Self {
        let candidate = |origin: Origin| Candidate {
            since: earliest(origin.stored_at),
            origin,
            repeats: 0,
            hashed: 0,
            is_cut_short: false,
        };
        Self {
            candidates: origins.map(candidate).collect(),
            known: HashMap::new(),
            subjects: HashSet::new(),
            names: HashSet::new(),
            allowance: SPARE_BYTES,
        }
    }

    pub fn origin_of(&mut self, child: &Child<'_>) -> Option<Found> {
        let is_learnt = self.learn(child);
        if let Some(found) = self.known.get(&child.id) {
            return Some(*found);
        }
        let payload = match child.kind {
            Kind::Output { payload, .. } | Kind::Timer { payload } => payload,
            Kind::NamedTimer if is_learnt => return None,
            Kind::NamedTimer => &[],
        };
        let bytes = 2 * BYTES_OF_AN_ID + child.label.len() + payload.len();
        self.allowance = self.allowance.saturating_add(bytes);
        let share = self.allowance / self.candidates.len().max(1);
        self.candidates.iter_mut().enumerate().find_map(|(place, it)| {
            let is_tested = it.may_have_made(child) && it.can_afford(child, bytes, share);
            Some(Found::new(place, is_tested.then(|| it.maker_of(child))??))
        })
    }

    /// Whether something was not tested against the origin at this place.
    pub fn is_cut_short(&self, place: usize) -> bool {
        self.candidates[place].is_cut_short
    }

    /// Returns whether the ids with this label are known.
    fn learn(&mut self, child: &Child<'_>) -> bool {
        let is_name = matches!(child.kind, Kind::NamedTimer);
        let labels = if is_name { &mut self.names } else { &mut self.subjects };
        if labels.contains(child.label) {
            return true;
        }
        if labels.len() >= MAX_KNOWN_LABELS || self.known.len() >= MAX_KNOWN_IDS {
            return false;
        }
        labels.insert(child.label.into());
        for (place, Candidate { origin, .. }) in self.candidates.iter().enumerate() {
            let entry = |(id, run)| (id, Found::new(place, run));
            let finish = |(stem, run): (IdBuilder, _)| (stem.finish(), run);
            match is_name {
                true => self.known.extend(origin.named(child.label).map(entry)),
                false => self.known.extend(origin.stems(child.label).map(finish).map(entry)),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hashing_is_rationed_and_a_sole_output_is_found_without_it() {
        let (base, stored_at) = (IdBuilder::default(), Timestamp::UNIX_EPOCH);
        let input = || Message::decode(None, 1, b"in", "".into(), "".into());
        let inputs = Vec::from_iter((0..1_000).map(|_| Message { id: Id::random(), ..input() }));
        let mut lineage = Lineage::new(inputs.iter().map(|input| Origin {
            base: base.clone(),
            has_timers: false,
            runs: vec![input.clone()],
            stored_at,
            hops: 0,
        }));
        lineage.allowance = 1 << 20;
        let output = |id, payload| Child {
            id,
            stored_at,
            label: "out",
            kind: Kind::Output { hops: 1, payload },
        };
        let stem = |place: usize| output_id::stem(&base, &inputs[place], "out");
        let among_several = output_id::among_several(stem(7), b"a")(1);
        assert_eq!(lineage.origin_of(&output(among_several, b"a")).unwrap().place, 7);
        assert!(!lineage.is_cut_short(7));
        for _ in 0..100 {
            assert_eq!(lineage.origin_of(&output(Id::random(), &[0; 500])), None);
        }
        assert!(lineage.candidates.iter().map(|it| it.hashed).sum::<usize>() < 2 << 20);
        assert!(lineage.is_cut_short(7));
        assert_eq!(lineage.origin_of(&output(stem(999).finish(), &[0; 500])).unwrap().place, 999);
    }
}
