//! What the control bucket holds for a cron, and the message of a tick.

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::Cron;
use crate::model::{Blocker, BlockerKind, Header, IdBuilder, Route, Write, headers};

const VERSION: u32 = 1;
const SCHEDULED_AT: &str = "Caddis-Scheduled-At";
const NAME: &str = "Caddis-Cron";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(super) version: u32,
    pub timetable: String,
    /// No tick up to this time is still to be stored.
    pub through: Timestamp,
    /// The last tick that was stored.
    pub last: Option<Timestamp>,
    pub claim: Option<Claim>,
    /// How often other publishers have come between the next tick's claim and its write.
    pub conflicts: u32,
    /// The first and the last of the latest run of ticks that were left out.
    pub missed: Option<[Timestamp; 2]>,
    /// The latest tick of which nobody can tell whether it was stored.
    pub unconfirmed: Option<Timestamp>,
}

/// Written before a tick is sent, so that any host can find out what became of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub tick: Timestamp,
    /// The broker's time, when the tick was not in the stream yet.
    pub at: Timestamp,
    pub place: Place,
    /// The stream's last sequence at that time.
    pub after: u64,
    pub guard: Guard,
    /// Part of the message id. A 2.10 cluster remembers the id of a write that it refused.
    pub nonce: u64,
    /// Whether the write of an earlier claim may still arrive.
    pub has_rival: bool,
    /// The time of an earlier claim whose write may have been stored and deleted.
    pub in_doubt_since: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub subject: String,
    pub stream: String,
    pub created: Timestamp,
}

/// What the stream checks before it stores a tick. A write that comes late fails it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Guard {
    /// That its last sequence is the claim's. This never holds again, whatever is deleted.
    Stream,
    /// That this is the subject's last sequence.
    Subject(u64),
    /// Only that the id is new.
    Id,
}

impl Record {
    pub fn key(name: &str) -> String {
        format!("cron.{name}")
    }

    pub fn new(timetable: String, through: Timestamp) -> Self {
        let (last, claim, conflicts, missed, unconfirmed) = Default::default();
        Self { version: VERSION, timetable, through, last, claim, conflicts, missed, unconfirmed }
    }

    pub fn missed_note(&self) -> Option<String> {
        let ticks = match self.missed? {
            [first, last] if first == last => format!("the tick of {first}"),
            [first, last] => format!("the ticks from {first} to {last}"),
        };
        Some(format!("skipped {ticks}, which no host could store in time"))
    }

    pub fn doubt_note(&self) -> Option<String> {
        Some(format!(
            "a host began to publish the tick of {}, but its stream no longer shows whether it \
             was stored; if its job did not run, publish it by hand",
            self.unconfirmed?
        ))
    }

    pub fn encode(&self) -> Bytes {
        serde_json::to_vec(self).unwrap_or_default().into()
    }

    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self, Blocker> {
        let record = serde_json::from_slice::<Self>(bytes).ok();
        record.filter(|record| record.version == VERSION).ok_or_else(|| {
            BlockerKind::Conflict.because(format!(
                "the key `{}` of the control bucket is not in format {VERSION}; upgrade this \
                 host, or delete the key to restart the cron",
                Self::key(name)
            ))
        })
    }
}

impl Claim {
    /// One whose message has the longest headers.
    pub fn largest(subject: &str) -> Self {
        let (tick, at) = (Timestamp::MAX, Timestamp::MAX);
        let place = Place { subject: subject.into(), stream: String::new(), created: at };
        Self {
            tick,
            at,
            place,
            after: 0,
            guard: Guard::Subject(u64::MAX),
            nonce: 0,
            has_rival: false,
            in_doubt_since: None,
        }
    }

    pub fn message(&self, name: &str, cron: &Cron) -> Write {
        let tick = self.tick.to_string();
        let id = IdBuilder::default().bytes(name).bytes(&tick).number(self.nonce).finish();
        // These come first, since an old server misses a header whose name occurs earlier as text.
        let mut all = vec![Header::new(headers::MESSAGE_ID, id.to_string())];
        all.extend(match self.guard {
            Guard::Stream => Some(Header::new(headers::EXPECTED_LAST, self.after.to_string())),
            Guard::Subject(last) => {
                Some(Header::new(headers::EXPECTED_LAST_ON_SUBJECT, last.to_string()))
            }
            Guard::Id => None,
        });
        all.extend([Header::new(NAME, name), Header::new(SCHEDULED_AT, tick)]);
        all.extend(cron.headers.iter().map(|(name, value)| Header::new(name, value)));
        Write::new(self.place.subject.clone(), all, cron.payload.clone().into(), Route::Stored)
    }

    /// Whether a stored message with these headers is the tick.
    pub fn is_met_by(&self, name: &str, header_block: &[u8]) -> bool {
        let all = headers::parse(header_block).unwrap_or_default();
        headers::find(&all, NAME) == Some(name)
            && headers::find(&all, SCHEDULED_AT).and_then(|it| it.parse().ok()) == Some(self.tick)
    }
}

#[test]
fn a_record_of_version_1_opens_and_a_later_one_is_refused() {
    let stored = include_str!("../../tests/stored/cron-v1.json").trim();
    let record = Record::decode("c", stored.as_bytes()).unwrap();
    assert_eq!(record.claim.as_ref().unwrap().guard, Guard::Subject(7));
    assert_eq!(record.encode(), stored);
    let later = stored.replace("\"version\":1", "\"version\":2");
    assert!(Record::decode("c", later.as_bytes()).unwrap_err().detail.contains("upgrade"));
}
