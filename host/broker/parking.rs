//! One pipeline's stream of parked messages.
//!
//! A stored page begins with the number of its parts in four bytes. If there are any, their id follows
//! as 32 digits, and the rest of the page is on `<its subject>.<that id>.<0 and up>`.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf as _, Bytes};
use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use tokio::sync::Mutex;

use super::{Broker, Lookup, Need, StoredMessage};
use crate::flow::{Errand, Found, Parked};
use crate::model::{
    Answer, Blocker, BlockerKind, Header, Id, Namespace, Refusal, Route, Scope, Write, headers,
};
use crate::stored::page::{self, Page, Spot};

const NO_KEY: &str = "none";
/// A server lists no more subjects in one answer.
const MAX_LISTED: usize = 100_000;
/// Beyond this many parked keys, only a running host can count their messages.
const MAX_COUNTED: usize = 5_000;
const MAX_PARTS: u32 = 4_096;
/// For a stored page's subject, its headers and its first bytes.
const OVERHEAD: usize = 1 << 10;

pub struct Parking<'a> {
    broker: &'a Broker,
    stream: String,
    prefix: String,
}

/// The last list of a pipeline's parked keys, and when it was asked for. Its partitions all want one at once.
#[derive(Default)]
pub struct Listing(Mutex<Option<(Instant, Keys)>>);

type Keys = Arc<[Option<Id>]>;

impl Broker {
    pub fn parking(&self, namespace: &Namespace, pipeline: &str) -> Parking<'_> {
        let prefix = namespace.parked_subject(pipeline, "");
        Parking { broker: self, stream: namespace.parked_stream(pipeline), prefix }
    }
}

impl Parking<'_> {
    pub async fn run(&self, errand: Errand, listing: &Listing) -> Result<Found, Blocker> {
        let parked = |parked| Found::Parked(Box::new(parked));
        let page =
            |page: Option<_>| page.map_or(Found::Nothing, |(at, it)| parked(Parked::Page(at, it)));
        Ok(match errand {
            Errand::List => parked(Parked::Keys(self.list(listing).await?)),
            Errand::Last(key) => {
                page(self.read(Lookup::Last { subject: &self.subject(key) }).await?)
            }
            Errand::Next(key, from) => page(self.next_page(key, from).await?),
            Errand::Append { key, after, page } => {
                let spot = self.append(self.subject(key), after, page).await?;
                spot.map_or(Found::Conflict, |spot| parked(Parked::Stored(spot)))
            }
            Errand::Delete(key, Spot { sequence, parts }) => {
                self.broker.delete_message(&self.stream, sequence).await?;
                self.free_parts(&self.subject(key), parts).await?;
                Found::Done
            }
            Errand::Clear { key, last, has_parts } => {
                let (subject, before) = (self.subject(key), Some(last.saturating_add(1)));
                self.broker.purge(&self.stream, &subject, before).await?;
                if has_parts {
                    self.broker.purge(&self.stream, &format!("{subject}.>"), before).await?;
                }
                Found::Done
            }
        })
    }

    /// The key's first page at or after this sequence.
    pub async fn next_page(
        &self,
        key: Option<Id>,
        from: u64,
    ) -> Result<Option<(Spot, Page)>, Blocker> {
        self.read(Lookup::Next { filter: &self.subject(key), from: from.max(1) }).await
    }

    /// The parked messages that are not finished, unless their keys are too many to ask about.
    pub async fn count(&self) -> Result<Option<u64>, Blocker> {
        let subjects = Vec::from_iter(self.keys().await?.into_iter().map(|key| self.subject(key)));
        if subjects.len() > MAX_COUNTED {
            return Ok(None);
        }
        let reads =
            Vec::from_iter(subjects.iter().map(|subject| self.read(Lookup::Last { subject })));
        let left = |last: Option<(Spot, Page)>| last.map_or(0, |(_, page)| page.ledger.left());
        let each: Vec<u64> = stream::iter(reads).buffered(16).map_ok(left).try_collect().await?;
        Ok(Some(each.into_iter().fold(0, u64::saturating_add)))
    }

    async fn list(&self, listing: &Listing) -> Result<Keys, Blocker> {
        let wanted_at = Instant::now();
        let mut last = listing.0.lock().await;
        if let Some((_, keys)) = last.as_ref().filter(|(asked_at, _)| *asked_at > wanted_at) {
            return Ok(keys.clone());
        }
        let (asked_at, keys) = (Instant::now(), Keys::from(self.keys().await?));
        Ok(last.insert((asked_at, keys)).1.clone())
    }

    fn subject(&self, key: Option<Id>) -> String {
        format!("{}{}", self.prefix, key.map_or(NO_KEY.into(), |key| key.to_string()))
    }

    pub async fn keys(&self) -> Result<Vec<Option<Id>>, Blocker> {
        // Only a leader knows that there is none.
        if self.broker.led_stream(&self.stream).await?.state.messages == 0 {
            return Ok(Vec::new());
        }
        let subjects =
            self.broker.count_by_subject(&self.stream, &format!("{}*", self.prefix)).await?;
        if subjects.len() >= MAX_LISTED {
            return Err(BlockerKind::Conflict.because(format!(
                "stream {} has too many subjects to list; check that only Caddis publishes to it",
                self.stream
            )));
        }
        let tokens = subjects.keys().filter_map(|subject| subject.strip_prefix(&self.prefix));
        Ok(tokens
            .filter_map(|it| if it == NO_KEY { Some(None) } else { it.parse().ok().map(Some) })
            .collect())
    }

    async fn fetch(&self, lookup: Lookup<'_>) -> Result<Option<StoredMessage>, Blocker> {
        let at_most = page::max_bytes(self.broker.max_payload()) + OVERHEAD;
        self.broker.read(&self.stream, lookup, Need { at_most, ..Need::WHOLE }).await
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Option<(Spot, Page)>, Blocker> {
        let Some(StoredMessage { sequence, subject, mut payload, .. }) = self.fetch(lookup).await?
        else {
            return Ok(None);
        };
        let unreadable = || {
            BlockerKind::Conflict.because(format!(
                "message {sequence} of stream {} is damaged, or a newer version of Caddis wrote \
                 it; upgrade this host, or delete that message and lose the messages that are \
                 parked in it",
                self.stream
            ))
        };
        let count =
            payload.try_get_u32().ok().filter(|it| *it <= MAX_PARTS).ok_or_else(unreadable)?;
        let mut parts = None;
        if count > 0 {
            let digits = payload.get(..32).and_then(|digits| str::from_utf8(digits).ok());
            let id: Id = digits.and_then(|digits| digits.parse().ok()).ok_or_else(unreadable)?;
            let mut whole = payload[32..].to_vec();
            for index in 0..count {
                let part = self
                    .fetch(Lookup::Last { subject: &format!("{subject}.{id}.{index}") })
                    .await?;
                whole.extend_from_slice(&part.ok_or_else(unreadable)?.payload);
            }
            (payload, parts) = (whole.into(), Some(id));
        }
        Ok(Some((Spot { sequence, parts }, Page::decode(&payload).ok_or_else(unreadable)?)))
    }

    /// `None` if the subject's last page is not at `after`. Each try has parts of its own, so one that
    /// is refused can delete them.
    async fn append(
        &self,
        subject: String,
        after: u64,
        page: Bytes,
    ) -> Result<Option<Spot>, Blocker> {
        if after == 0 && !self.broker.can_list_more_subjects(&self.stream).await? {
            return Err(BlockerKind::Full.because(format!(
                "stream {} has as many parked keys as a host can list across a leaf link, so other keys may \
                 wait in the backlog; raise max_payload, or let the parked keys catch up",
                self.stream
            )));
        }
        let mut pieces = page.chunks(page::max_bytes(self.broker.max_payload()));
        let first = pieces.next().unwrap_or_default();
        let parts = (pieces.len() > 0).then(Id::random);
        let id = parts.map(|id| id.to_string()).unwrap_or_default();
        let head = [&(pieces.len() as u32).to_be_bytes(), id.as_bytes(), first].concat();
        let expectation = Header::new(headers::EXPECTED_LAST_ON_SUBJECT, after.to_string());
        let part = |(index, piece)| {
            Write::new(
                format!("{subject}.{id}.{index}"),
                vec![],
                page.slice_ref(piece),
                Route::Stored,
            )
        };
        let mut writes: Vec<Write> = pieces.enumerate().map(part).collect();
        writes.push(Write::new(subject.clone(), vec![expectation], head.into(), Route::Stored));
        let mut sequence = 0;
        for write in &writes {
            let answer = self.broker.store(write).await;
            if matches!(answer, Answer::Conflict | Answer::Refused(Scope::Room, _)) {
                self.free_parts(&subject, parts).await?;
            }
            sequence = match answer {
                Answer::Conflict => return Ok(None),
                Answer::Refused(Scope::Room, why) => return Err(self.full(&why)),
                answer => answer.into_result(&write.subject).map_err(|refusal| match refusal {
                    Refusal::ForNow(blocker) => blocker,
                    Refusal::Never(why) => BlockerKind::Conflict.because(why),
                })?,
            };
        }
        Ok(Some(Spot { sequence, parts }))
    }

    async fn free_parts(&self, subject: &str, parts: Option<Id>) -> Result<(), Blocker> {
        let Some(id) = parts else { return Ok(()) };
        self.broker.purge(&self.stream, &format!("{subject}.{id}.*"), None).await
    }

    fn full(&self, why: &str) -> Blocker {
        BlockerKind::Full.because(format!(
            "stream {} has no room to park more ({why}), so other keys may wait in the backlog; \
             raise `per_key.max_parked_bytes`, or let the parked keys catch up",
            self.stream
        ))
    }
}
