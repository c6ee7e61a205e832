//! Which versions of a pipeline's handler there are, and which one runs. It is JSON in the control
//! bucket, and this is version 1.
//!
//! Each [`Change`] is one compare-and-set, and hosts run what the record says. So whoever dies
//! between two changes leaves at most a staged version, which runs nowhere and which the next deploy
//! replaces. A change may be repeated if its answer was lost.

#[cfg(test)]
mod tests;

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{Blocker, BlockerKind, Id};

/// Its key is this and the pipeline's name.
pub const KEY_PREFIX: &str = "versions";
const FORMAT: u32 = 1;
/// Beside the live version and the canary.
pub const KEPT: usize = 5;
pub const MAX_COMPONENT_BYTES: u64 = 128 << 20;
pub const MAX_CHUNKS: u32 = 65_536;
/// For a note, an author and a reason.
pub const MAX_TEXT_BYTES: usize = 400;
pub const LONGEST_CANARY: Duration = Duration::from_secs(7 * 86_400);
/// Hosts then abandon a staged version, since its command must have gone.
pub const STAGED_FOR: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// `None` until the first deploy, while the pipeline runs its `handler`.
    pub live: Option<Version>,
    pub canary: Option<Canary>,
    pub staged: Option<Staged>,
    /// The one that ran last comes first.
    pub earlier: Vec<Version>,
    /// There may have been a live version, whose record has gone. `handler` must not run.
    pub is_lost: bool,
}

/// A component in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Component {
    /// The SHA-256 of its bytes, in hex.
    pub digest: String,
    /// Each upload has chunks of its own, so that a broken one spoils no other.
    #[serde(with = "as_hex")]
    pub upload: Id,
    pub bytes: u64,
    pub chunks: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    /// Of the deploy or rollback that brought it.
    #[serde(with = "as_hex")]
    pub id: Id,
    pub component: Component,
    pub deployed_at: Timestamp,
    pub by: String,
    pub note: String,
    /// Why it was rolled back, if it was.
    pub rolled_back: Option<String>,
}

/// A version that hosts load, and do not run yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staged {
    pub version: Version,
    pub is_uploaded: bool,
    /// The live version then counts as rolled back.
    pub is_rollback: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Canary {
    /// Its `deployed_at` is when the canary began.
    pub version: Version,
    /// Its share of the messages, from 1 to 100.
    pub percent: u8,
    pub until: Timestamp,
    pub is_state_compatible: bool,
}

/// What a deploy asks of its canary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub percent: u8,
    pub lasts: Duration,
    pub is_state_compatible: bool,
}

/// Each `id` is that of a [`Version`], so a late change cannot hit a later deploy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// Comes before the upload, so that its chunks are not pruned. It replaces what is staged.
    Stage {
        id: Id,
        component: Component,
        by: String,
        note: String,
    },
    /// Stages an earlier version, for a rollback.
    StageEarlier {
        id: Id,
        digest: String,
        by: String,
    },
    Uploaded {
        id: Id,
    },
    Abandon {
        id: Id,
    },
    GoLive {
        id: Id,
    },
    BeginCanary {
        id: Id,
        trial: Trial,
    },
    /// Ends the canary, which becomes the live version.
    Promote {
        id: Id,
    },
    /// Ends the canary, and the live version stays.
    RollBack {
        id: Id,
        reason: String,
    },
    /// From a host that knows of a live version which the record does not.
    MarkLost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum Refusal {
    #[error("a canary is running; wait for its end, or use `caddis promote` or `caddis rollback`")]
    CanaryRuns,
    #[error("another deploy or rollback took its place; `caddis versions` shows what is live")]
    Superseded,
    #[error("the canary has ended already; `caddis versions` shows how")]
    CanaryEnded,
    #[error("that version is no longer kept; deploy its file again")]
    NotKept,
    #[error("that version is live already, so it cannot be its own canary")]
    LiveAlready,
    #[error("{0}")]
    Invalid(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Standing {
    Live,
    Canary,
    Previous,
    RolledBack,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    rest: T,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&Stored { version: FORMAT, rest: self }).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let unreadable = |error| format!("is unreadable: {error}");
        match serde_json::from_slice::<Stored<()>>(bytes).map_err(unreadable)?.version {
            FORMAT => serde_json::from_slice(bytes).map_err(unreadable),
            other => Err(format!("has format {other}; upgrade Caddis")),
        }
    }

    /// From the newest to the oldest. A staged version is none of them.
    pub fn versions(&self) -> impl Iterator<Item = (Standing, &Version)> {
        let canary = self.canary.iter().map(|canary| (Standing::Canary, &canary.version));
        let earlier = self.earlier.iter().map(|version| match version.rolled_back {
            Some(_) => (Standing::RolledBack, version),
            None => (Standing::Previous, version),
        });
        canary.chain(self.live.iter().map(|live| (Standing::Live, live))).chain(earlier)
    }

    pub fn find(&self, id: Id) -> Option<(Standing, &Version)> {
        self.versions().find(|(_, version)| version.id == id)
    }

    /// Where a rollback goes, unless it is told.
    pub fn previous(&self) -> Option<&Version> {
        self.earlier.iter().find(|version| version.rolled_back.is_none())
    }

    /// The live version's component, or `None` for the pipeline's `handler`.
    pub fn to_run(&self) -> Result<Option<&Component>, Blocker> {
        if self.live.is_none() && self.is_lost {
            let problem = "the record of the pipeline's versions is lost; deploy it again";
            return Err(BlockerKind::Handler.because(problem));
        }
        Ok(self.live.as_ref().map(|live| &live.component))
    }

    /// What the store must keep.
    pub fn components(&self) -> impl Iterator<Item = &Component> {
        let staged = self.staged.iter().map(|staged| &staged.version);
        self.versions().map(|(_, version)| version).chain(staged).map(|it| &it.component)
    }

    /// The record after a change. It is the same if the change was made before.
    pub fn after(&self, change: &Change, now: Timestamp) -> Result<Self, Refusal> {
        let mut next = self.clone();
        match change {
            Change::Stage { id, .. }
            | Change::StageEarlier { id, .. }
            | Change::Uploaded { id }
            | Change::GoLive { id }
            | Change::BeginCanary { id, .. }
                if self.find(*id).is_some() => {}
            Change::Stage { id, component, by, note } => {
                component.check()?;
                next.stage(Version::new(*id, component, by, note, now), false)?;
            }
            Change::StageEarlier { id, digest, by } => {
                let kept = self.earlier.iter().find(|it| it.component.digest == *digest);
                let Version { component, note, .. } = kept.ok_or(Refusal::NotKept)?;
                next.stage(Version::new(*id, component, by, note, now), true)?;
            }
            Change::Uploaded { id } => {
                next.staged = Some(Staged { is_uploaded: true, ..next.take_staged(*id)? });
            }
            Change::Abandon { id } => _ = next.take_staged(*id),
            Change::GoLive { id } => {
                let (version, is_rollback) = next.take_uploaded(*id, now)?;
                let reason = is_rollback.then(|| cut(&format!("rolled back by {}", version.by)));
                next.make_live(version, reason);
            }
            Change::BeginCanary { id, trial } => {
                let (version, _) = next.take_uploaded(*id, now)?;
                next.begin_canary(version, *trial)?;
            }
            Change::Promote { id } => match next.canary.take_if(|it| it.version.id == *id) {
                Some(canary) => next.make_live(canary.version, None),
                None => self.expect(*id, Standing::Live)?,
            },
            Change::RollBack { id, reason } => match next.canary.take_if(|it| it.version.id == *id)
            {
                Some(canary) => next.retire(canary.version, Some(cut(reason))),
                None => self.expect(*id, Standing::RolledBack)?,
            },
            Change::MarkLost => next.is_lost = self.live.is_none(),
        }
        Ok(next)
    }

    fn stage(&mut self, version: Version, is_rollback: bool) -> Result<(), Refusal> {
        if self.canary.is_some() {
            return Err(Refusal::CanaryRuns);
        }
        if self.staged.as_ref().is_none_or(|staged| staged.version.id != version.id) {
            self.staged = Some(Staged { version, is_uploaded: is_rollback, is_rollback });
        }
        Ok(())
    }

    fn take_staged(&mut self, id: Id) -> Result<Staged, Refusal> {
        self.staged.take_if(|staged| staged.version.id == id).ok_or(Refusal::Superseded)
    }

    fn take_uploaded(&mut self, id: Id, now: Timestamp) -> Result<(Version, bool), Refusal> {
        let Staged { version, is_uploaded, is_rollback } = self.take_staged(id)?;
        if !is_uploaded {
            return Err(Refusal::Invalid("the upload is not complete".into()));
        }
        self.earlier.retain(|it| it.component.digest != version.component.digest);
        Ok((Version { deployed_at: now, ..version }, is_rollback))
    }

    fn begin_canary(&mut self, version: Version, trial: Trial) -> Result<(), Refusal> {
        let Trial { percent, lasts, is_state_compatible } = trial;
        if self.live.as_ref().is_some_and(|it| it.component.digest == version.component.digest) {
            return Err(Refusal::LiveAlready);
        }
        trial.check(false)?;
        let until = version.deployed_at.checked_add(lasts).unwrap_or(Timestamp::MAX);
        self.canary = Some(Canary { version, percent, until, is_state_compatible });
        Ok(())
    }

    fn make_live(&mut self, mut version: Version, reason: Option<String>) {
        let digest = version.component.digest.clone();
        if let Some(same) = self.live.as_ref().filter(|it| it.component.digest == digest)
            && version.note.is_empty()
        {
            version.note = same.note.clone();
        }
        if let Some(old) = self.live.replace(version).filter(|it| it.component.digest != digest) {
            self.retire(old, reason);
        }
        self.is_lost = false;
    }

    /// Prunes the oldest, but never the one that a rollback would go to.
    fn retire(&mut self, version: Version, rolled_back: Option<String>) {
        self.earlier.insert(0, Version { rolled_back, ..version });
        let previous = self.previous().map(|version| version.id);
        if self.earlier.len() > KEPT
            && let Some(oldest) = self.earlier.iter().rposition(|it| Some(it.id) != previous)
        {
            self.earlier.remove(oldest);
        }
    }

    fn expect(&self, id: Id, standing: Standing) -> Result<(), Refusal> {
        let is_so = self.find(id).is_some_and(|(found, _)| found == standing);
        if is_so { Ok(()) } else { Err(Refusal::CanaryEnded) }
    }
}

impl Version {
    fn new(id: Id, component: &Component, by: &str, note: &str, now: Timestamp) -> Self {
        let component = component.clone();
        Self { id, component, deployed_at: now, by: cut(by), note: cut(note), rolled_back: None }
    }
}

impl Trial {
    pub fn check(self, has_state: bool) -> Result<(), Refusal> {
        let problem = if !(1..=100).contains(&self.percent) {
            "a canary takes 1 to 100 percent of the messages"
        } else if self.lasts.is_zero() || self.lasts > LONGEST_CANARY {
            "a canary lasts more than no time, and at most 7 days"
        } else if has_state && !self.is_state_compatible {
            "the pipeline has state, and a rollback leaves what the canary wrote; if each version \
             can read the other's state, say so with --state-compatible"
        } else {
            return Ok(());
        };
        Err(Refusal::Invalid(problem.into()))
    }
}

impl Component {
    /// Of each chunk but the last.
    pub fn chunk_bytes(&self) -> usize {
        self.bytes.div_ceil(self.chunks.max(1).into()).max(1) as usize
    }

    /// The digest goes into subjects, and the sizes bound what hosts fetch.
    fn check(&self) -> Result<(), Refusal> {
        let is_digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let is_sound = self.digest.len() == 64
            && self.digest.bytes().all(is_digit)
            && self.bytes <= MAX_COMPONENT_BYTES
            && (1..=MAX_CHUNKS).contains(&self.chunks);
        let problem = "a component has a SHA-256 digest, and at most 128 MiB in 65,536 chunks";
        if is_sound { Ok(()) } else { Err(Refusal::Invalid(problem.into())) }
    }
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

mod as_hex {
    use serde::de::Error as _;
    use serde::{Deserialize as _, Deserializer, Serializer};

    use crate::model::Id;

    pub fn serialize<S: Serializer>(id: &Id, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(id)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Id, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
