//! Finds the dead letters that an operator asks for, and groups them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::content::Content;
use crate::broker::Scan;
use crate::config::Period;
use crate::dead_letter::DeadLetter;
use crate::letter_store::{Detail, Letter, ReadError, Store, absent_if_missing};
use crate::model::text::Line;
use crate::model::{Blocker, Cause, subject};

/// After this many bytes of payloads with no match, a listing reads headers alone until the next.
const MAX_WASTED_BYTES: usize = 4 << 20;
const PROGRESS_EVERY: u64 = 16;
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
    pub content: Content,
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
            ("id", self.content.id.map(|id| id.to_string())),
            ("handler", self.content.handler.clone()),
            ("match", self.content.matching.as_ref().map(ToString::to_string)),
            ("contains", self.content.contains.clone()),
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
    fn of(letter: &'a DeadLetter, subject: &'a str) -> Self {
        let DeadLetter { pipeline, cause, code, failed_at, .. } = letter;
        Self { pipeline, cause, code, subject, failed_at: *failed_at }
    }
}

/// Reads how long ago, a date or a time.
pub fn parse_time(written: &str) -> Result<Timestamp, &'static str> {
    let civil = written.strip_suffix(" UTC").unwrap_or(written);
    let in_utc = || Some(civil.parse::<DateTime>().ok()?.to_zoned(TimeZone::UTC).ok()?.timestamp());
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
    /// Whether it has a filter that the broker cannot apply.
    fn is_narrow(&self) -> bool {
        let times = self.since.or(self.until);
        self.cause.is_some()
            || self.code.is_some()
            || self.subject.is_some()
            || times.is_some()
            || self.content.id.is_some()
            || self.content.handler.is_some()
    }

    fn has(&self, letter: &DeadLetter) -> bool {
        self.matches(Facets::of(letter, &String::from_utf8_lossy(&letter.subject)))
            && self.content.passes_summary(letter)
    }

    /// Leaves out the filters on content.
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
pub struct Listing<'a> {
    pub store: Store<'a>,
    selection: Selection,
    /// The first and the last sequence to look at. It may be narrowed before the first letter is read.
    pub range: (u64, u64),
    /// The last sequence that it has looked at.
    reached: u64,
    scan: Option<Scan<'a>>,
    wasted_bytes: usize,
    found: u64,
    /// Letters that could not be read, and were reported.
    pub unreadable: Examples,
    /// Is told how far it has read, from time to time.
    pub on_progress: Arc<dyn Fn(u64) + Send + Sync>,
}

impl<'a> Listing<'a> {
    pub async fn new(store: Store<'a>, mut selection: Selection) -> Result<Self, Blocker> {
        selection.sequences.sort_unstable();
        selection.sequences.dedup();
        Ok(Self::within(store, selection, store.range().await?))
    }

    /// The same selection from its start.
    pub fn again(&self) -> Self {
        Self::within(self.store, self.selection.clone(), self.range)
    }

    fn within(store: Store<'a>, selection: Selection, range: (u64, u64)) -> Self {
        Self {
            store,
            selection,
            range,
            reached: 0,
            scan: None,
            wasted_bytes: 0,
            found: 0,
            unreadable: Examples::default(),
            on_progress: Arc::new(|_| ()),
        }
    }

    /// A letter that cannot be read is reported and passed over, so that it hides no others.
    pub async fn next(&mut self, detail: Detail) -> Result<Option<Letter>, Blocker> {
        let detail = self.selection.content.detail(detail);
        while self.selection.limit.is_none_or(|limit| self.found < limit)
            && self.reached < self.range.1
        {
            let read = match self.selection.sequences.is_empty() {
                true => self.next_scanned(detail).await,
                false => Box::pin(self.next_named(detail)).await,
            };
            if self.reached.is_multiple_of(PROGRESS_EVERY) {
                (self.on_progress)(self.reached);
            }
            match read {
                Ok(None) => {}
                Ok(Some(letter)) if !self.selection.content.passes_message(&letter) => {}
                Ok(Some(letter)) => {
                    self.found += 1;
                    return Ok(Some((self.reached, letter)));
                }
                Err(ReadError::Broker(blocker)) => return Err(blocker),
                Err(error) => {
                    tracing::warn!("{}", Line(&error.to_string()));
                    self.unreadable.add(self.reached);
                }
            }
        }
        if let Some(scan) = &mut self.scan {
            Box::pin(scan.close()).await;
        }
        Ok(None)
    }

    /// Has the letter that was just returned read again.
    pub fn put_back(&mut self, sequence: u64) {
        self.found -= 1;
        self.reached = sequence - 1;
        self.scan = None;
    }

    /// Looks at one more letter, and returns it if it matches.
    async fn next_scanned(&mut self, detail: Detail) -> Result<Option<DeadLetter>, ReadError> {
        let Self { store, selection, range, reached, .. } = self;
        let scan = self.scan.get_or_insert_with(|| {
            store.scan(selection.pipeline.as_deref(), (range.0.max(*reached + 1), range.1), detail)
        });
        let Some(stored) = absent_if_missing(scan.next().await)? else {
            *reached = range.1;
            return Ok(None);
        };
        *reached = stored.sequence;
        let first_look =
            if selection.is_narrow() || scan.is_head() { Detail::Summary } else { detail };
        let Some(letter) = store.read(&stored, first_look).await? else { return Ok(None) };
        if !selection.has(&letter) {
            self.wasted_bytes += stored.payload.len().saturating_sub(stored.header_block.len());
            if self.wasted_bytes > MAX_WASTED_BYTES && !scan.is_head() {
                scan.restart(stored.sequence + 1, true);
            }
            return Ok(None);
        }
        self.wasted_bytes = 0;
        if first_look == detail {
            Ok(Some(letter))
        } else if scan.is_head() {
            scan.restart(stored.sequence, false);
            *reached -= 1;
            Ok(None)
        } else {
            store.read(&stored, detail).await
        }
    }

    async fn next_named(&mut self, detail: Detail) -> Result<Option<DeadLetter>, ReadError> {
        let named = &self.selection.sequences;
        let next = named.get(named.partition_point(|it| *it <= self.reached));
        let Some(&sequence) = next.filter(|it| **it <= self.range.1) else {
            self.reached = self.range.1;
            return Ok(None);
        };
        self.reached = sequence;
        Ok(self.store.get(sequence, detail).await?.filter(|letter| self.selection.has(letter)))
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
