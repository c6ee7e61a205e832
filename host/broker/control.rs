//! The switch that pauses a pipeline: a key that outlives hosts, and a word that makes them read it.

use futures_util::{Stream, StreamExt as _};

use super::kv::Unwritten;
use super::{Broker, Buckets};
use crate::model::{Blocker, KvExpect, Namespace};

fn key(pipeline: &str) -> String {
    format!("paused.{pipeline}")
}

fn changed_subject(namespace: &Namespace, pipeline: &str) -> String {
    namespace.status_subject(&format!("changed.{pipeline}"))
}

impl Broker {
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
        self.announce(&changed_subject(namespace, pipeline));
        Ok(())
    }

    pub fn pause_changes(
        &self,
        namespace: &Namespace,
        pipeline: &str,
    ) -> impl Stream<Item = ()> + use<> {
        self.subscribe(&changed_subject(namespace, pipeline), None).map(drop)
    }
}
