//! A pipeline's record of versions, in the control bucket.

use jiff::Timestamp;

use super::{Broker, Buckets};
use crate::model::{Blocker, BlockerKind, Id, KvExpect, Namespace};
use crate::stored::tally::{self, Tallies, Tally};
use crate::stored::versions::{Change, KEY_PREFIX, Record, Refusal};

const MAX_CONFLICTS: usize = 50;

/// The versions of one pipeline, for a user with a host's permissions.
#[derive(Clone)]
pub struct VersionStore {
    pub broker: Broker,
    pub namespace: Namespace,
    pub pipeline: String,
}

impl VersionStore {
    pub fn new(broker: &Broker, namespace: &Namespace, pipeline: &str) -> Self {
        Self { broker: broker.clone(), namespace: namespace.clone(), pipeline: pipeline.into() }
    }

    pub(super) fn stream(&self) -> String {
        self.namespace.code_stream(&self.pipeline)
    }

    fn place(&self) -> (Buckets, String, String) {
        let key = format!("{KEY_PREFIX}.{}", self.pipeline);
        (Buckets::control(self.broker.clone()), self.namespace.control_bucket(), key)
    }

    pub async fn read(&self) -> Result<Record, Blocker> {
        Ok(self.read_with_revision().await?.0)
    }

    async fn read_with_revision(&self) -> Result<(Record, KvExpect), Blocker> {
        let (buckets, bucket, key) = self.place();
        let entry = async || match buckets.has_entry(&bucket, &key).await {
            Ok(true) => buckets.entry(&bucket, &key).await,
            Err(blocker) if blocker.kind != BlockerKind::Missing => Err(blocker),
            _ => Ok(None),
        };
        let (mut found, mut is_lost) = (entry().await?, false);
        // No chunk is stored before there is a record, though both may have come just now.
        if found.is_none()
            && self.broker.stream(&self.stream()).await?.is_some_and(|it| it.state.last_seq > 0)
        {
            (found, is_lost) = (entry().await?, true);
        }
        let Some(found) = found else {
            return Ok((Record { is_lost, ..Record::default() }, KvExpect::Absent));
        };
        let record = Record::decode(&found.value).map_err(|problem| {
            BlockerKind::Conflict.because(format!("key `{key}` of bucket `{bucket}` {problem}"))
        })?;
        Ok((record, KvExpect::Revision(found.revision)))
    }

    /// What the hosts have seen of a canary.
    pub async fn tally(&self, canary: Id) -> Result<Tally, Blocker> {
        self.share_tally(canary, "", &Tally::default()).await
    }

    /// The same, once what this host has seen is stored too.
    pub async fn share_tally(&self, canary: Id, host: &str, own: &Tally) -> Result<Tally, Blocker> {
        let (buckets, bucket, _) = self.place();
        let key = format!("{}.{}", tally::KEY_PREFIX, self.pipeline);
        for _ in 0..MAX_CONFLICTS {
            let found = buckets.entry(&bucket, &key).await?;
            let revision =
                found.as_ref().map_or(KvExpect::Absent, |it| KvExpect::Revision(it.revision));
            let mut all = Tallies::decode(found.as_ref().map_or(&[], |it| &it.value), canary);
            if !all.set(host, own) {
                return Ok(all.total());
            }
            let written = buckets.put(&bucket, &key, Some(all.encode().into()), revision).await;
            match written.map_err(super::Unwritten::into_blocker) {
                Ok(_) => return Ok(all.total()),
                Err(Some(blocker)) => return Err(blocker),
                Err(None) => {}
            }
        }
        Err(BlockerKind::Broker.because("other hosts keep changing the canary's counts"))
    }

    /// Makes one change, tells the hosts, and returns the new record. After a blocker the change may
    /// or may not have been made, and it is safe to repeat.
    pub async fn change(&self, change: &Change) -> Result<Result<Record, Refusal>, Blocker> {
        let (buckets, bucket, key) = self.place();
        for _ in 0..MAX_CONFLICTS {
            let (before, revision) = self.read_with_revision().await?;
            let after = match before.after(change, Timestamp::now()) {
                Ok(after) if after != before => after,
                unchanged => return Ok(unchanged),
            };
            let written = buckets.put(&bucket, &key, Some(after.encode().into()), revision).await;
            match written.map_err(super::Unwritten::into_blocker) {
                Ok(_) => {
                    // A host that misses this reads the record at its next look.
                    self.broker.announce(&self.namespace.deploy_subject(&self.pipeline, "ask.all"));
                    return Ok(Ok(after));
                }
                Err(Some(blocker)) => return Err(blocker),
                Err(None) => {}
            }
        }
        Err(BlockerKind::Broker
            .because("other commands or hosts keep changing the pipeline's versions"))
    }
}
