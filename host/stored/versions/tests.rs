//! Rival commands and pruning hosts, which die at any step and whose requests are lost, repeated or late.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::model::IdBuilder;

const TRIAL: Trial =
    Trial { percent: 10, lasts: Duration::from_secs(60), is_state_compatible: false };
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn id(number: u64) -> Id {
    IdBuilder::default().number(number).finish()
}

fn component(upload: Id, code: u8) -> Component {
    Component { digest: format!("{code:064x}"), upload, bytes: 2, chunks: 2 }
}

#[derive(Clone, Debug)]
enum Step {
    Change(Change),
    Chunk(Id, u32),
}

/// A deploy's steps, up to its last change.
fn upload(id: Id, code: u8) -> Vec<Step> {
    let (by, note) = Default::default();
    vec![
        Step::Change(Change::Stage { id, component: component(id, code), by, note }),
        Step::Chunk(id, 0),
        Step::Chunk(id, 1),
        Step::Change(Change::Uploaded { id }),
    ]
}

#[derive(Default)]
struct World {
    record: Record,
    chunks: BTreeSet<(Id, u32)>,
    /// The deploys whose last change has been sent.
    decided: BTreeSet<Id>,
}

impl World {
    fn take(&mut self, step: &Step) -> Result<(), Refusal> {
        let staged = self.record.staged.as_ref().map(|staged| &staged.version);
        match step {
            Step::Chunk(id, index) if staged.is_some_and(|it| it.id == *id) => {
                self.chunks.insert((*id, *index));
            }
            Step::Chunk(..) => return Err(Refusal::Superseded),
            Step::Change(change) => {
                if let Change::GoLive { id } | Change::BeginCanary { id, .. } = change {
                    if staged.is_some_and(|it| it.id == *id && !self.has(&it.component)) {
                        return Err(Refusal::NotKept);
                    }
                    self.decided.insert(*id);
                }
                let after = self.record.after(change, NOW)?;
                assert_eq!(after.after(change, NOW).as_ref(), Ok(&after), "{change:?} again");
                self.record = Record::decode(&after.encode()).unwrap();
                assert_eq!(self.record, after);
            }
        }
        Ok(())
    }

    fn has(&self, component: &Component) -> bool {
        (0..component.chunks).all(|index| self.chunks.contains(&(component.upload, index)))
    }

    fn deploy(&mut self, id: Id, code: u8, last: Change) -> Result<(), Refusal> {
        upload(id, code).iter().chain([&Step::Change(last)]).try_for_each(|step| self.take(step))
    }

    fn check(&self, before: &Record) {
        let record = &self.record;
        let digests = Vec::from_iter(record.versions().map(|(_, it)| &it.component.digest));
        assert_eq!(BTreeSet::from_iter(&digests).len(), digests.len());
        assert!(record.earlier.len() <= KEPT && (record.live.is_some() || before.live.is_none()));
        assert!(record.canary.is_none() || record.staged.is_none());
        for (_, version) in record.versions() {
            assert!(self.decided.contains(&version.id) && self.has(&version.component));
        }
    }
}

fn command(rng: &mut Rng, id: Id, record: &Record) -> Vec<Step> {
    let canary = record.canary.as_ref().map_or(id, |canary| canary.version.id);
    let (code, by) = (rng.u8(..9), String::new());
    let (first, last) = match rng.u8(..8) {
        0 => (Vec::new(), Change::Promote { id: canary }),
        1 => (Vec::new(), Change::RollBack { id: canary, reason: by }),
        2 | 3 => {
            let digest = component(id, code).digest;
            (vec![Step::Change(Change::StageEarlier { id, digest, by })], Change::GoLive { id })
        }
        4 => (upload(id, code), Change::BeginCanary { id, trial: TRIAL }),
        5 => (upload(id, code), Change::Abandon { id }),
        _ => (upload(id, code), Change::GoLive { id }),
    };
    first.into_iter().chain([Step::Change(last)]).rev().collect()
}

/// Returns how often the live version changed.
fn run(seed: u64) -> usize {
    let (mut rng, mut world, mut switches) = (Rng::with_seed(seed), World::default(), 0);
    let (mut commands, mut late) = (Vec::<Vec<Step>>::new(), Vec::new());
    let mut listed = BTreeSet::new();
    for number in 1..400 {
        let before = world.record.clone();
        commands.retain(|steps| !steps.is_empty());
        match rng.u8(..40) {
            _ if commands.is_empty() => commands.push(command(&mut rng, id(number), &before)),
            0 | 1 => commands.push(command(&mut rng, id(number), &before)),
            2 => _ = commands.swap_remove(rng.usize(..commands.len())),
            3 if !late.is_empty() => _ = world.take(&late.swap_remove(rng.usize(..late.len()))),
            // A host lists the uploads, and later deletes those that the record does not name.
            4..=6 => listed = world.chunks.iter().map(|(upload, _)| *upload).collect(),
            7..=9 => {
                before.components().for_each(|kept| _ = listed.remove(&kept.upload));
                world.chunks.retain(|(upload, _)| !listed.contains(upload));
            }
            fate => {
                let index = rng.usize(..commands.len());
                let step = commands[index].last().unwrap().clone();
                match fate {
                    10 => late.push(step),
                    11 | 12 => _ = world.take(&step),
                    _ if world.take(&step).is_ok() => _ = commands[index].pop(),
                    _ => commands[index].clear(),
                }
            }
        }
        world.check(&before);
        switches += usize::from(world.record.live != before.live);
    }
    if let Some(canary) = world.record.canary.clone() {
        world.take(&Step::Change(Change::Promote { id: canary.version.id })).unwrap();
    }
    world.deploy(id(0), 99, Change::GoLive { id: id(0) }).unwrap();
    assert_eq!(world.record.to_run(), Ok(Some(&component(id(0), 99))));
    switches
}

#[test]
fn kills_and_rivals_leave_one_whole_live_version_and_never_wedge_the_next_deploy() {
    let each =
        |seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    assert!((0..60).map(each).sum::<usize>() > 200);
}

#[test]
fn failed_canaries_never_prune_the_version_to_roll_back_to() {
    let mut world = World::default();
    for code in 0..20 {
        let id = id(code.into());
        if code < 2 {
            world.deploy(id, code, Change::GoLive { id }).unwrap();
            continue;
        }
        world.deploy(id, code, Change::BeginCanary { id, trial: TRIAL }).unwrap();
        assert_eq!(world.take(&upload(Id::random(), 99)[0]), Err(Refusal::CanaryRuns));
        world.take(&Step::Change(Change::RollBack { id, reason: "bad".into() })).unwrap();
        assert_eq!(world.take(&Step::Change(Change::Promote { id })), Err(Refusal::CanaryEnded));
    }
    assert_eq!((world.record.previous().unwrap().id, world.record.earlier.len()), (id(0), KEPT));
}

#[test]
fn a_stored_record_opens_and_a_newer_one_is_refused() {
    let stored = include_str!("../../../tests/stored/versions-v1.json");
    let record = Record::decode(stored.as_bytes()).unwrap();
    let standings = Vec::from_iter(record.versions().map(|(standing, _)| standing));
    assert_eq!(standings, [Standing::Canary, Standing::Live, Standing::RolledBack]);
    assert_eq!(record.encode(), stored.trim().as_bytes());
    assert!(Record::decode(br#"{"version":2}"#).unwrap_err().contains("upgrade"));
}
