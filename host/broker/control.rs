//! A pipeline's recorded layout, and the switches that pause it or its keys: entries that outlive
//! hosts, and a word that makes them read those.

use futures_util::{Stream, StreamExt as _};

use super::kv::Unwritten;
use super::{Broker, Buckets};
use crate::config::Layout;
use crate::model::{Blocker, BlockerKind, KvExpect, Namespace, PausedKeys};
use crate::stored::ledger::{self, Ledger};
use crate::stored::paused_keys;

fn key(pipeline: &str) -> String {
    format!("paused.{pipeline}")
}

fn key_of_keys(pipeline: &str) -> String {
    format!("paused-keys.{pipeline}")
}

fn changed_subject(namespace: &Namespace, pipeline: &str) -> String {
    namespace.status_subject(&format!("changed.{pipeline}"))
}

impl Broker {
    /// The partitions that the pipeline runs with, if it has any.
    pub async fn layout(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> Result<Option<Layout>, Blocker> {
        let layout = self.ledger(namespace, pipeline).await?.map(|ledger| ledger.head.layout);
        Ok(layout.filter(|layout| layout.partitions > 0))
    }

    pub(super) async fn ledger(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> Result<Option<Ledger>, Blocker> {
        let (buckets, bucket) = (Buckets::control(self.clone()), namespace.control_bucket());
        let key = ledger::key(pipeline);
        let entry = match buckets.has_entry(&bucket, &key).await {
            Ok(true) => buckets.entry(&bucket, &key).await?,
            Err(blocker) if blocker.kind != BlockerKind::Missing => return Err(blocker),
            _ => None,
        };
        let ledger = entry.map(|entry| Ledger::decode(&entry.value)).transpose();
        ledger.map_err(|it| BlockerKind::Conflict.because(it))
    }

    pub async fn is_paused(&self, namespace: &Namespace, pipeline: &str) -> Result<bool, Blocker> {
        let (buckets, bucket, key) =
            (Buckets::control(self.clone()), namespace.control_bucket(), key(pipeline));
        Ok(buckets.has_entry(&bucket, &key).await? && buckets.entry(&bucket, &key).await?.is_some())
    }

    pub async fn set_paused(
        &self,
        namespace: &Namespace,
        pipeline: &str,
        is_paused: bool,
    ) -> Result<(), Blocker> {
        let since = is_paused.then(|| jiff::Timestamp::now().to_string().into());
        let written = Buckets::control(self.clone())
            .put(&namespace.control_bucket(), &key(pipeline), since, KvExpect::Anything)
            .await;
        if let Some(blocker) = written.err().and_then(Unwritten::into_blocker) {
            return Err(blocker);
        }
        // A host that misses this reads the key at its next look.
        self.announce_change(namespace, pipeline);
        Ok(())
    }

    /// Has a pipeline's hosts look at the broker again.
    pub fn announce_change(&self, namespace: &Namespace, pipeline: &str) {
        self.announce(&changed_subject(namespace, pipeline));
    }

    pub async fn paused_keys(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> Result<PausedKeys, Blocker> {
        let (buckets, bucket) = (Buckets::control(self.clone()), namespace.control_bucket());
        let key = key_of_keys(pipeline);
        let entry = match buckets.has_entry(&bucket, &key).await? {
            true => buckets.entry(&bucket, &key).await?,
            false => None,
        };
        let Some(entry) = entry else { return Ok(PausedKeys::default()) };
        let keys = paused_keys::decode(&entry.value).ok_or_else(|| {
            BlockerKind::Conflict.because(format!(
                "`{key}` in bucket `{bucket}` is damaged, or a newer version of Caddis wrote it; \
                 upgrade, or delete it to resume every key"
            ))
        })?;
        Ok(PausedKeys { revision: entry.revision, keys })
    }

    /// Replaces the revision that was read. Returns the new one, or `None` if another came between.
    pub async fn set_paused_keys(
        &self,
        namespace: &Namespace,
        pipeline: &str,
        PausedKeys { revision, keys }: PausedKeys,
    ) -> Result<Option<u64>, Blocker> {
        let expect = if revision == 0 { KvExpect::Absent } else { KvExpect::Revision(revision) };
        let (bucket, value) = (namespace.control_bucket(), Some(paused_keys::encode(keys)));
        let written = Buckets::control(self.clone())
            .put(&bucket, &key_of_keys(pipeline), value, expect)
            .await;
        self.announce(&changed_subject(namespace, pipeline));
        written.map(Some).or_else(|unwritten| unwritten.into_blocker().map_or(Ok(None), Err))
    }

    pub fn pause_changes(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> impl Stream<Item = ()> + use<> {
        self.subscribe(&changed_subject(namespace, pipeline), None).map(drop)
    }
}
