//! Reads many consumers of one stream in few calls.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{Broker, ConsumerInfo, StreamInfo};
use crate::model::Blocker;

/// A list describes every consumer of the stream, so for few it costs more than it saves.
const LIST_FROM: usize = 9;

impl Broker {
    /// One answer for each name.
    pub async fn consumers(
        &self,
        stream: &StreamInfo,
        names: &[String],
    ) -> Vec<Result<Option<ConsumerInfo>, Blocker>> {
        let name = &stream.config.name;
        // A leaf link closes on a long answer.
        let listed = match names.len() >= LIST_FROM && !stream.is_far {
            true => self.consumers_of(name).await.ok().flatten(),
            false => None,
        };
        // The counts of one that has no leader are wrong, which a call of its own reports.
        let has_leader = |it: &&ConsumerInfo| {
            it.cluster.as_ref().map_or(!self.is_clustered(), |cluster| !cluster.leader.is_empty())
        };
        let listed = listed.iter().flat_map(|all| all.iter()).filter(has_leader);
        let listed: BTreeMap<&str, &ConsumerInfo> = listed.map(|it| (&*it.name, it)).collect();
        join_all(names.iter().map(async |consumer| match listed.get(&**consumer) {
            Some(info) => Ok(Some((*info).clone())),
            None => self.consumer(name, consumer).await,
        }))
        .await
    }
}
