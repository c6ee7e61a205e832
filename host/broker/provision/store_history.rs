//! Remembers in the control bucket that a store existed, and under which order key, so that no host
//! takes an empty one for it.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::stores::{ORDER_KEY, StoreKind, StoreSpec};
use crate::broker::{Broker, Buckets, StreamInfo, Unwritten};
use crate::model::{Blocker, BlockerKind, KvExpect, Namespace};

const VERSION: u32 = 1;
/// A server's restart can shift a time of creation by a moment.
const SHIFT: SignedDuration = SignedDuration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    version: u32,
    created: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    order_key: Option<String>,
}

impl History {
    fn is_of(&self, stream: &StreamInfo) -> bool {
        stream.created.duration_since(self.created).abs() < SHIFT
    }
}

/// A stream from a backup has messages that are older than it is, or is older than the one it replaces.
fn is_restored(stream: &StreamInfo, history: &History) -> bool {
    stream.created < history.created
        || stream.state.messages > 0 && stream.state.first_ts < stream.created - SHIFT
}

/// With provision = false the metadata may be absent, or out of date.
fn key_of<'a>(live: &'a StreamInfo, history: Option<&'a History>) -> Option<&'a String> {
    let remembered = history.filter(|it| it.is_of(live)).and_then(|it| it.order_key.as_ref());
    remembered.or(live.config.metadata.get(ORDER_KEY))
}

impl StoreSpec {
    fn history_key(&self) -> String {
        format!("store.{}.{}", self.kind, self.pipeline)
    }

    pub(super) async fn history(
        &self,
        broker: &Broker,
        namespace: &Namespace,
    ) -> Result<Option<History>, Blocker> {
        let (bucket, key) = (namespace.control_bucket(), self.history_key());
        let entry = match Buckets::control(broker.clone()).entry(&bucket, &key).await {
            Err(blocker) if blocker.kind == BlockerKind::Missing => None,
            entry => entry?,
        };
        let Some(entry) = entry else { return Ok(None) };
        let history = serde_json::from_slice::<History>(&entry.value).ok();
        history.filter(|it| it.version == VERSION).map(Some).ok_or_else(|| {
            BlockerKind::Conflict.because(format!(
                "key `{key}` of bucket `{bucket}` is damaged, or from a newer Caddis; upgrade this host, \
                 or delete the key with `nats kv del {bucket} {key}`"
            ))
        })
    }

    /// `None` if it was never made.
    pub async fn find(
        &self,
        broker: &Broker,
        namespace: &Namespace,
    ) -> Result<Option<StreamInfo>, Blocker> {
        let history = self.history(broker, namespace).await?;
        let live = broker.stream(&self.stream(namespace)).await?;
        self.check_survival(namespace, live.as_ref(), history.as_ref()).map(|()| live)
    }

    /// The order key of what is stored, which the file may no longer have.
    pub async fn stored_key(
        &self,
        broker: &Broker,
        namespace: &Namespace,
    ) -> Result<Option<String>, Blocker> {
        let history = self.history(broker, namespace).await?;
        let live = broker.stream(&self.stream(namespace)).await?;
        Ok(live.and_then(|live| key_of(&live, history.as_ref()).cloned()).or(self.key.clone()))
    }

    /// Takes this stream for the store from now on.
    pub(super) async fn remember(
        &self,
        broker: &Broker,
        namespace: &Namespace,
        stream: &StreamInfo,
        known: Option<History>,
    ) -> Result<(), Blocker> {
        if known.is_some_and(|it| it.is_of(stream) && it.order_key == self.key) {
            return Ok(());
        }
        let history =
            History { version: VERSION, created: stream.created, order_key: self.key.clone() };
        let value = Some(json!(history).to_string().into());
        let written = Buckets::control(broker.clone())
            .put(&namespace.control_bucket(), &self.history_key(), value, KvExpect::Anything)
            .await;
        written.err().and_then(Unwritten::into_blocker).map_or(Ok(()), Err)
    }

    /// Refuses a store that has gone, or whose place a new stream has taken.
    pub(super) fn check_survival(
        &self,
        namespace: &Namespace,
        live: Option<&StreamInfo>,
        history: Option<&History>,
    ) -> Result<(), Blocker> {
        let fate = match (history, live) {
            (None, _) => return Ok(()),
            (Some(history), Some(live)) if history.is_of(live) || is_restored(live, history) => {
                return Ok(());
            }
            (_, Some(_)) => "was deleted and created again",
            (_, None) => "is gone",
        };
        let (Self { kind, pipeline, .. }, stream) = (self, self.stream(namespace));
        let import = match kind {
            StoreKind::State => format!(" or `caddis state import {pipeline} FILE`"),
            StoreKind::Timers => String::new(),
        };
        Err(BlockerKind::Missing.because(format!(
            "stream {stream}, which held the {kind} of pipeline `{pipeline}`, {fate}; bring that back with \
             `nats stream restore`{import}, or start empty with `caddis {kind} reset {pipeline}`"
        )))
    }

    /// Records are found by the key's text, so under another key they would be others' or nobody's.
    pub(super) fn check_key(
        &self,
        live: &StreamInfo,
        history: Option<&History>,
    ) -> Result<(), Blocker> {
        let (pipeline, stream) = (&self.pipeline, &live.config.name);
        match key_of(live, history).zip(self.key.as_ref()) {
            Some((old, new)) if old != new && live.state.messages > 0 => {
                Err(BlockerKind::Conflict.because(format!(
                    "pipelines.{pipeline}.order has the key `{new}`, but stream {stream} holds state under `{old}`. \
                     Restore the key, or stop the pipeline, save the state with `caddis state export {pipeline}` \
                     and delete it with `caddis state reset {pipeline}`"
                )))
            }
            _ => Ok(()),
        }
    }
}
