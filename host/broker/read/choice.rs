//! Chooses how to read one message.
//!
//! A leaf link closes on a message above `max_payload`. Where one may lie between, a read takes a way
//! whose answer is known to fit, and fails if there is none.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Lookup, Need, StoredMessage, api, direct};
use crate::broker::resources::{OWNER, limit};
use crate::broker::{Broker, StreamInfo};
use crate::config::{Connection, Retention};
use crate::model::{Blocker, BlockerKind, subject};

const KNOWN_FOR: Duration = Duration::from_secs(10);
/// How often, and at what interval, to ask a replica that lacks what its leader has.
const TRIES: u32 = 10;
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RawWay {
    Direct,
    Reader,
}

/// What the choice needs of a stream's settings.
#[derive(Clone, Copy)]
pub(super) struct Known {
    until: Instant,
    is_far: bool,
    /// No message is larger, with its subject.
    max_bytes: usize,
    allows_direct: bool,
    /// Caddis leaves room for a direct get's headers in what it writes there.
    has_room: bool,
    has_replicas: bool,
}

impl Known {
    fn near() -> Self {
        Self {
            until: Instant::now() + KNOWN_FOR,
            is_far: false,
            max_bytes: usize::MAX,
            allows_direct: false,
            has_room: false,
            has_replicas: false,
        }
    }

    fn of(StreamInfo { config, is_far, .. }: &StreamInfo) -> Self {
        let max_bytes = limit(config.max_msg_size).map(|most| most + subject::MAX_BYTES);
        Self {
            is_far: *is_far,
            max_bytes: max_bytes.unwrap_or(usize::MAX),
            allows_direct: config.is_on("allow_direct"),
            // Version 0.1.0 left none in dead letters, which take a reader.
            has_room: config.name.starts_with("KV_")
                || is_a_store(&config.name, config.metadata.get(OWNER))
                || is_own(&config.name, config.metadata.get(OWNER), &["_DLQ_PARTS", "_REPLAY"]),
            has_replicas: config.num_replicas > 1,
            ..Self::near()
        }
    }
}

fn is_own(stream: &str, namespace: Option<&String>, endings: &[&str]) -> bool {
    let ending = namespace.and_then(|it| stream.strip_prefix(&it.to_ascii_uppercase()));
    ending.is_some_and(|ending| endings.contains(&ending))
}

fn is_a_store(stream: &str, namespace: Option<&String>) -> bool {
    let ending = namespace.and_then(|it| stream.strip_prefix(&it.to_ascii_uppercase()));
    ending.is_some_and(|it| it.starts_with("_STATE_") || it.starts_with("_TIMERS_"))
}

/// The largest message, counted with its subject, that can be read from this stream. `None` if any can.
pub fn max_reread(stream: &StreamInfo, max_payload: usize) -> Option<usize> {
    let most = if stream.config.is_on("allow_direct") { direct::max_bytes } else { api::max_bytes };
    (stream.is_far && stream.config.retention == Retention::Workqueue).then(|| most(max_payload))
}

impl Broker {
    /// Whether any stream may be, as far as the settings and the streams seen so far show.
    pub fn may_be_beyond_leaf(&self) -> bool {
        self.settings().api_prefix != Connection::DEFAULT_API_PREFIX
            || !self.0.dialer.server().jetstream
            || self.0.has_far_streams.load(Relaxed)
    }

    /// Whether a leaf link may lie before this stream. A leaf can share its hub's domain, but never
    /// its cluster's name.
    pub(in crate::broker) fn is_far(&self, stream: &StreamInfo) -> bool {
        let server = self.0.dialer.server();
        match &stream.cluster {
            Some(cluster) if !cluster.name.is_empty() => {
                server.cluster.as_ref() != Some(&cluster.name)
            }
            Some(cluster) if !cluster.leader.is_empty() => cluster.leader != server.server_name,
            _ => self.may_be_beyond_leaf(),
        }
    }

    /// As [`Self::stored_message`], for a caller that needs less or knows more.
    pub async fn read(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        need: Need,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let known = self.known(stream, need).await?;
        if !known.is_far || need.at_most.min(known.max_bytes) <= api::max_bytes(self.max_payload())
        {
            return self.ask_leader(stream, lookup).await;
        }
        Box::pin(self.read_far(stream, lookup, need, known)).await
    }

    async fn known(&self, stream: &str, need: Need) -> Result<Known, Blocker> {
        let streams = &self.0.reads.streams;
        let cached = streams.lock().get(stream).copied();
        if let Some(known) = cached.filter(|known| Instant::now() < known.until) {
            return Ok(known);
        }
        let known = if self.is_single_server() {
            Known::near()
        } else if need.at_most <= api::max_bytes(self.max_payload()) {
            return Ok(Known::near());
        } else {
            match self.stream(stream).await {
                Ok(Some(info)) => Known::of(&info),
                Ok(None) => return Ok(Known::near()),
                Err(it) if it.kind == BlockerKind::Denied && !self.may_be_beyond_leaf() => {
                    Known::near()
                }
                Err(blocker) => return Err(blocker),
            }
        };
        streams.lock().insert(stream.into(), known);
        Ok(known)
    }

    /// Takes the cheapest way that is safe, and the next if the broker refuses that.
    async fn read_far(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        need: Need,
        known: Known,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let max_payload = self.max_payload();
        let suits_direct = |bytes| known.allows_direct && bytes <= direct::max_bytes(max_payload);
        let mut at_most = need.at_most.min(known.max_bytes);
        let mut refusal = None;
        let is_direct_first = suits_direct(if known.has_room { 0 } else { at_most });
        if is_direct_first {
            match self.read_raw(RawWay::Direct, stream, lookup, need, known).await {
                Err(blocker) if blocker.kind != BlockerKind::Broker => refusal = Some(blocker),
                read => return read,
            }
        }
        let Some(info) = self.stream(stream).await? else {
            return Err(BlockerKind::Missing.because(format!("stream {stream} does not exist")));
        };
        at_most = at_most.min(info.state.bytes.try_into().unwrap_or(usize::MAX));
        if at_most <= api::max_bytes(max_payload) {
            return self.ask_leader(stream, lookup).await;
        }
        if let Lookup::Sequence(sequence) = lookup
            && self.is_listed(&info, sequence).await? == Some(false)
        {
            return Ok(None);
        }
        let holds_letters = is_own(stream, info.config.metadata.get(OWNER), &["_DLQ"]);
        let ways = [
            (RawWay::Reader, info.config.retention != Retention::Workqueue),
            (
                RawWay::Direct,
                !is_direct_first && suits_direct(if holds_letters { 0 } else { at_most }),
            ),
        ];
        for (way, _) in ways.into_iter().filter(|(_, is_open)| *is_open) {
            match self.read_raw(way, stream, lookup, need, known).await {
                Err(blocker) if blocker.kind != BlockerKind::Broker => refusal = Some(blocker),
                read => return read,
            }
        }
        Err(too_large(&info, max_payload, refusal))
    }

    /// A replica may be behind, and a mirror may answer a direct get, so it checks with the leader.
    async fn read_raw(
        &self,
        way: RawWay,
        stream: &str,
        lookup: Lookup<'_>,
        need: Need,
        Known { has_replicas, .. }: Known,
    ) -> Result<Option<StoredMessage>, Blocker> {
        for _ in 0..TRIES {
            let found = match way {
                RawWay::Direct => self.read_directly(stream, lookup).await?,
                RawWay::Reader => self.read_by_reader(stream, lookup, need.is_head).await?,
            };
            let may_be_behind = has_replicas || way == RawWay::Direct;
            match found {
                Some(found)
                    if has_replicas || may_be_behind && matches!(lookup, Lookup::Last { .. }) =>
                {
                    let is_whole = way == RawWay::Direct || !need.is_head;
                    return self.confirm(stream, lookup, found, is_whole).await;
                }
                None if may_be_behind => match self.leader_has(stream, lookup).await? {
                    Some(true) => sleep(RETRY_EVERY).await,
                    Some(false) => return Ok(None),
                    None => return self.ask_leader(stream, lookup).await,
                },
                found => return Ok(found),
            }
        }
        Err(BlockerKind::Broker
            .because(format!("a replica or mirror of stream {stream} is behind")))
    }

    /// The leader's word on what a replica has shown.
    async fn confirm(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
        found: StoredMessage,
        is_whole: bool,
    ) -> Result<Option<StoredMessage>, Blocker> {
        let bytes = found.header_block.len() + found.payload.len();
        let is_small = is_whole && bytes <= api::max_bytes(self.max_payload());
        let ask_again = match lookup {
            Lookup::Sequence(_) | Lookup::Last { .. } if is_small => true,
            Lookup::Last { subject } => {
                let newer = Lookup::Next { filter: subject, from: found.sequence + 1 };
                self.ask_leader(stream, newer).await?.is_some()
            }
            _ => false,
        };
        if ask_again { self.ask_leader(stream, lookup).await } else { Ok(Some(found)) }
    }

    /// `None` if only a read can tell.
    async fn leader_has(&self, stream: &str, lookup: Lookup<'_>) -> Result<Option<bool>, Blocker> {
        if let Lookup::Last { subject } = lookup {
            return Ok(Some(self.has_subject(stream, subject).await?));
        }
        let Some(info) = self.stream(stream).await? else { return Ok(None) };
        match lookup {
            Lookup::Sequence(sequence) => self.is_listed(&info, sequence).await,
            Lookup::Next { from, .. } if from > info.state.last_seq && info.has_leader() => {
                Ok(Some(false))
            }
            _ => Ok(None),
        }
    }

    async fn ask_leader(
        &self,
        stream: &str,
        lookup: Lookup<'_>,
    ) -> Result<Option<StoredMessage>, Blocker> {
        self.read_by_api(&self.0.pool.bulk, stream, lookup).await
    }
}

fn too_large(stream: &StreamInfo, max_payload: usize, refusal: Option<Blocker>) -> Blocker {
    let name = &stream.config.name;
    let problem = format!(
        "cannot read from stream {name}, since a reply over max_payload would disconnect the \
             leaf link"
    );
    let Some(refusal) = refusal else {
        let most = direct::max_bytes(max_payload).saturating_sub(subject::MAX_BYTES);
        return BlockerKind::Conflict.because(format!(
            "{problem}; run `nats stream edit {name} --allow-direct --max-msg-size={most}`, or connect \
             to a server of the stream's own cluster"
        ));
    };
    // To callers, what is missing is the stream.
    let is_denied = refusal.kind == BlockerKind::Denied;
    let kind = if is_denied { BlockerKind::Denied } else { BlockerKind::Conflict };
    kind.because(format!("{problem}: {}", refusal.detail))
}
