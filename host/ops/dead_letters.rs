//! Finds the dead letters that an operator asks for, and groups them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt as _;
use futures_util::stream::FuturesOrdered;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::Serialize;

use crate::broker::StoredMessage;
use crate::config::Period;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, MAX_BYTES_AHEAD, ReadError, Store};
use crate::model::text::Line;
use crate::model::{Blocker, Cause, clock, subject};

/// The most letters that are read ahead.
const MAX_AT_ONCE: u64 = 32;
/// A letter that was read longer ago is read again, since it may be gone by now.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// A handler chooses its codes, and may never repeat one.
const MAX_GROUPS: usize = 1_000;

#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Empty for any.
    pub sequences: Vec<u64>,
    pub pipeline: Option<String>,
    pub cause: Option<Cause>,
    pub code: Option<String>,
    /// May hold wildcards.
    pub subject: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub limit: Option<u64>,
}

/// As the command line would give it.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words: Vec<String> = self.sequences.iter().map(ToString::to_string).collect();
        words.extend(words.is_empty().then(|| "--all".into()));
        let time = |time: Option<Timestamp>| time.map(|time| time.to_string());
        let filters = [
            ("pipeline", self.pipeline.clone()),
            ("cause", self.cause.map(|cause| cause.to_string())),
            ("code", self.code.clone()),
            ("subject", self.subject.clone()),
            ("since", time(self.since)),
            ("until", time(self.until)),
        ];
        words.extend(
            filters.into_iter().filter_map(|(flag, value)| Some(format!("--{flag} {:?}", value?))),
        );
        f.write_str(&words.join(" "))
    }
}

/// What the filters look at.
#[derive(Clone, Copy)]
pub struct Facets<'a> {
    pub pipeline: &'a str,
    pub cause: &'a str,
    pub code: &'a str,
    pub subject: &'a str,
    pub failed_at: Timestamp,
}

impl<'a> Facets<'a> {
    pub fn of(letter: &'a DeadLetter, subject: &'a str) -> Self {
        let DeadLetter { pipeline, cause, code, failed_at, .. } = letter;
        Self { pipeline, cause, code, subject, failed_at: *failed_at }
    }
}

/// Reads how long ago, a date or a time.
pub fn parse_time(written: &str) -> Result<Timestamp, &'static str> {
    let in_utc =
        || Some(written.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
    let ago =
        || Timestamp::now().checked_sub(Period::try_from(toml::Value::from(written)).ok()?.0).ok();
    written
        .parse()
        .ok()
        .or_else(in_utc)
        .or_else(ago)
        .ok_or("write how long ago, such as 2h, or a time such as 2026-01-31T09:00:00Z")
}

impl Selection {
    pub fn matches(&self, letter: Facets<'_>) -> bool {
        self.pipeline.as_ref().is_none_or(|pipeline| *pipeline == letter.pipeline)
            && self.cause.is_none_or(|cause| cause.name() == letter.cause)
            && self.code.as_ref().is_none_or(|code| *code == letter.code)
            && self.subject.as_ref().is_none_or(|filter| subject::covers(filter, letter.subject))
            && self.since.is_none_or(|since| letter.failed_at >= since)
            && self.until.is_none_or(|until| letter.failed_at < until)
    }
}

/// A count of letters, with the sequences of the first few.
#[derive(Clone, Default)]
pub struct Examples {
    pub count: u64,
    pub first: Vec<u64>,
}

impl Examples {
    pub fn add(&mut self, sequence: u64) {
        self.count += 1;
        self.first.extend((self.first.len() < 20).then_some(sequence));
    }
}

/// Goes through a selection, oldest first, in constant memory. It ends at what was there when it
/// began, so it never meets the letters that its own replays cause.
#[derive(Clone)]
pub struct Listing<'a> {
    pub store: Store<'a>,
    selection: Selection,
    fetched: VecDeque<StoredMessage>,
    fetched_at: Instant,
    at_once: u64,
    /// How far it may read ahead.
    pub most_at_once: u64,
    found: u64,
    /// The first and the last sequence to look at, and the next one to fetch.
    pub range: (u64, u64),
    pub position: u64,
    /// Letters that could not be read, and were reported.
    pub unreadable: Examples,
    /// Is told each sequence that is read, whether or not it matches.
    pub on_progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl<'a> Listing<'a> {
    pub async fn new(store: Store<'a>, mut selection: Selection) -> Result<Self, Blocker> {
        selection.sequences.sort_unstable();
        selection.sequences.dedup();
        let range = store.range().await?;
        Ok(Self {
            store,
            selection,
            fetched: VecDeque::new(),
            fetched_at: clock::now(),
            at_once: 1,
            most_at_once: MAX_AT_ONCE,
            on_progress: Arc::new(|_| ()),
            found: 0,
            range,
            position: range.0,
            unreadable: Examples::default(),
        })
    }

    /// A letter that cannot be read is reported and passed over, so that it hides no others.
    pub async fn next(&mut self, detail: Detail) -> Result<Option<(u64, DeadLetter)>, Blocker> {
        while self.selection.limit.is_none_or(|limit| self.found < limit)
            && let Some(stored) = self.next_stored().await?
        {
            let sequence = stored.sequence;
            (self.on_progress)(sequence);
            let letter = match self.store.read(stored.clone(), Detail::Summary).await {
                Ok(Some(letter))
                    if !self.selection.matches(Facets::of(&letter, &letter.subject_text())) =>
                {
                    continue;
                }
                Ok(Some(letter)) if letter.parts.is_some() && detail == Detail::Whole => {
                    self.store.read(stored, detail).await
                }
                letter => letter,
            };
            match letter {
                Ok(None) => {}
                Ok(Some(letter)) => {
                    self.found += 1;
                    return Ok(Some((sequence, letter)));
                }
                Err(ReadError::Broker(blocker)) => return Err(blocker),
                Err(error) => {
                    tracing::warn!("{}", Line(&error.to_string()));
                    self.unreadable.add(sequence);
                }
            }
        }
        Ok(None)
    }

    /// Has the letter that was just returned read again.
    pub fn put_back(&mut self, sequence: u64) {
        self.found -= 1;
        self.rewind(sequence);
    }

    fn rewind(&mut self, sequence: u64) {
        self.fetched.clear();
        self.position = sequence;
        self.at_once = 1;
    }

    async fn next_stored(&mut self) -> Result<Option<StoredMessage>, Blocker> {
        if let Some(next) = self.fetched.front()
            && clock::now() > self.fetched_at + FRESH_FOR
        {
            self.rewind(next.sequence);
        }
        while self.fetched.is_empty() && self.position <= self.range.1 {
            self.fetch().await?;
        }
        Ok(self.fetched.pop_front())
    }

    /// Asks for the next letter from each of several sequences at once. Where letters are dense
    /// each answer is another letter, and it asks for more; where they are sparse, for fewer.
    async fn fetch(&mut self) -> Result<(), Blocker> {
        let Selection { sequences, pipeline, .. } = &self.selection;
        let starts: Vec<u64> = match sequences.is_empty() {
            true => (self.position..).take(self.at_once as usize).collect(),
            false => sequences[sequences.partition_point(|sequence| *sequence < self.position)..]
                .iter()
                .copied()
                .take(1)
                .collect(),
        };
        self.fetched_at = clock::now();
        let (mut starts, mut asked) = (starts.into_iter(), FuturesOrdered::new());
        let (mut answers, mut bytes) = (Vec::new(), 0);
        loop {
            while asked.len() < self.store.reads_at_once()
                && bytes < MAX_BYTES_AHEAD
                && let Some(from) = starts.next()
            {
                asked.push_back(self.store.next(from, pipeline.as_deref()));
            }
            let Some(answer) = asked.try_next().await? else { break };
            bytes += answer.as_ref().map_or(0, |it| it.header_block.len() + it.payload.len());
            answers.push(answer);
        }
        let reached = answers.last().and_then(|last| Some(last.as_ref()?.sequence));
        let mut letters: Vec<StoredMessage> = answers
            .into_iter()
            .flatten()
            .filter(|stored| stored.sequence <= self.range.1)
            .collect();
        letters.sort_by_key(|stored| stored.sequence);
        letters.dedup_by_key(|stored| stored.sequence);
        letters.retain(|stored| {
            sequences.is_empty() || sequences.binary_search(&stored.sequence).is_ok()
        });
        self.at_once = (2 * letters.len() as u64).min(self.most_at_once).max(1);
        self.position = reached.unwrap_or(self.range.1) + 1;
        self.fetched.extend(letters);
        Ok(())
    }
}

/// Dead letters of one pipeline, cause and code.
#[derive(Debug, Serialize)]
pub struct Group {
    pub pipeline: String,
    pub cause: String,
    pub code: String,
    pub count: u64,
    pub first_failed_at: Timestamp,
    pub last_failed_at: Timestamp,
    /// The latest letter.
    pub sample_seq: u64,
    pub sample_reason: String,
}

impl Group {
    pub(super) fn new(kind: &[String; 3], failed_at: Timestamp) -> Self {
        let [pipeline, cause, code] = kind.clone();
        Self {
            pipeline,
            cause,
            code,
            count: 0,
            first_failed_at: failed_at,
            last_failed_at: failed_at,
            sample_seq: 0,
            sample_reason: String::new(),
        }
    }

    pub(super) fn count_one(&mut self, failed_at: Timestamp) {
        self.count += 1;
        self.first_failed_at = self.first_failed_at.min(failed_at);
        self.last_failed_at = self.last_failed_at.max(failed_at);
    }
}

#[derive(Default)]
pub struct Summary(BTreeMap<[String; 3], Group>);

impl Summary {
    pub fn add(
        &mut self,
        sequence: u64,
        DeadLetter { pipeline, cause, code, reason, failed_at, .. }: DeadLetter,
    ) {
        let mut key = [pipeline, cause, code];
        if self.0.len() >= MAX_GROUPS && !self.0.contains_key(&key) {
            key[2] = "(other codes)".into();
        }
        let group = self.0.entry(key).or_insert_with_key(|kind| Group::new(kind, failed_at));
        group.count_one(failed_at);
        (group.sample_seq, group.sample_reason) = (sequence, reason);
    }

    /// The largest first.
    pub fn groups(self) -> Vec<Group> {
        let mut groups: Vec<Group> = self.0.into_values().collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups
    }
}
