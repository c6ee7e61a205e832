//! What one start, reload or check has read from the broker. Its steps run side by side and need the
//! same answers, so each is asked for once, and again only after a change.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Provisioner;
use super::account::Account;
use crate::broker::{Broker, ConsumerInfo, StreamInfo};
use crate::config::{Config, Pipeline};
use crate::model::{Blocker, BlockerKind, Namespace};

/// How often, and how far apart, a cluster must repeat that something is gone.
const DENIALS: usize = 4;
const BETWEEN_DENIALS: Duration = Duration::from_millis(750);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Stream(String),
    Consumer { stream: String, name: String },
}

impl Resource {
    pub(super) fn consumer(stream: &str, name: &str) -> Self {
        Self::Consumer { stream: stream.into(), name: name.into() }
    }

    fn goes_with(&self, deleted: &Self) -> bool {
        match (self, deleted) {
            (Self::Consumer { stream, .. }, Self::Stream(name)) => stream == name,
            _ => self == deleted,
        }
    }
}

pub struct Visit<'a> {
    pub(super) host: &'a Provisioner,
    pub(super) broker: &'a Broker,
    pub(super) config: &'a Config,
    account: Memo<(), Account>,
    streams: Memo<Resource, Option<StreamInfo>>,
    consumers: Memo<Resource, Option<ConsumerInfo>>,
    /// By a filter, the streams that store any of its subjects.
    names: Memo<String, Vec<String>>,
    /// By a stream, all of its consumers.
    lists: Memo<String, Option<Arc<[ConsumerInfo]>>>,
    /// By what was to be done, how that ended.
    pub(super) changes: Memo<String, ()>,
}

type Answer<T> = Arc<OnceCell<Result<T, Blocker>>>;

pub struct Memo<K, T>(Mutex<HashMap<K, Answer<T>>>);

impl<K: Eq + std::hash::Hash, T: Clone> Memo<K, T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    pub async fn get<F: Future<Output = Result<T, Blocker>>>(
        &self,
        key: K,
        ask: impl FnOnce() -> F,
    ) -> Result<T, Blocker> {
        let answer = self.0.lock().entry(key).or_default().clone();
        // Boxed, since most callers find the answer there, and hundreds wait at once.
        answer.get_or_init(|| Box::pin(ask())).await.clone()
    }
}

impl Provisioner {
    pub fn visit(&self) -> Visit<'_> {
        Visit {
            host: self,
            broker: &self.broker,
            config: &self.config,
            account: Memo::new(),
            streams: Memo::new(),
            consumers: Memo::new(),
            names: Memo::new(),
            lists: Memo::new(),
            changes: Memo::new(),
        }
    }
}

impl Visit<'_> {
    pub async fn account(&self) -> Result<Account, Blocker> {
        self.account.get((), || self.broker.account()).await
    }

    pub(super) async fn stream(&self, name: &str) -> Result<Option<StreamInfo>, Blocker> {
        let stream = Resource::Stream(name.into());
        self.streams.get(stream.clone(), || self.find(stream, || self.broker.stream(name))).await
    }

    pub async fn consumer(
        &self,
        stream: &str,
        name: &str,
    ) -> Result<Option<ConsumerInfo>, Blocker> {
        let consumer = Resource::consumer(stream, name);
        let ask = || self.broker.consumer(stream, name);
        self.consumers.get(consumer.clone(), || self.find(consumer, ask)).await
    }

    /// `None` for a user who may not ask.
    pub(super) async fn consumers_of(
        &self,
        stream: &str,
    ) -> Result<Option<Arc<[ConsumerInfo]>>, Blocker> {
        self.lists.get(stream.into(), || self.broker.consumers_of(stream)).await
    }

    /// The streams that store any subject which matches.
    pub async fn stream_names(&self, filter: &str) -> Result<Vec<String>, Blocker> {
        self.names.get(filter.into(), || self.broker.stream_names(filter)).await
    }

    /// Fails if the pipeline has parked messages and no `per_key`, since nothing then reads them.
    pub async fn refuse_stranded(
        &self,
        namespace: &Namespace,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<(), Blocker> {
        let stream = namespace.parked_stream(name);
        if pipeline.per_key.is_none()
            && self.stream_names(&format!("{namespace}.parked.>")).await?.contains(&stream)
            && self.broker.stream(&stream).await?.is_some_and(|it| it.state.messages > 0)
        {
            return Err(BlockerKind::Conflict.because(format!(
                "pipeline `{name}` has parked messages, which need `per_key`; put `per_key` back \
                 until `caddis status` shows none parked, or delete stream {stream} and lose them"
            )));
        }
        Ok(())
    }

    pub async fn streams_storing(&self, filter: &str) -> Result<Vec<StreamInfo>, Blocker> {
        let names = self.stream_names(filter).await?;
        let found = join_all(names.iter().map(|name| self.stream(name))).await;
        found.into_iter().filter_map(Result::transpose).collect()
    }

    /// Has the next reader ask the broker again.
    pub(super) fn forget(&self, resource: &Resource) {
        self.streams.0.lock().remove(resource);
        self.consumers.0.lock().remove(resource);
    }

    /// Forgets all that a change of this resource outdates.
    pub(super) fn note_change(&self, resource: &Resource) {
        self.forget(resource);
        match resource {
            Resource::Stream(_) => {
                self.account.0.lock().clear();
                self.names.0.lock().clear();
            }
            Resource::Consumer { stream, .. } => {
                self.lists.0.lock().remove(stream);
                self.host.interests.lock().remove(stream);
            }
        }
    }

    /// Whatever is created was found missing here. A node that is catching up can deny what exists,
    /// and making that again can leave the cluster with one that never answers. So a cluster must
    /// insist that something is gone which this host has seen.
    async fn find<T, F: Future<Output = Result<Option<T>, Blocker>>>(
        &self,
        resource: Resource,
        ask: impl Fn() -> F,
    ) -> Result<Option<T>, Blocker> {
        let seen = &self.host.seen;
        let is_doubtful = self.broker.is_clustered() && seen.lock().contains(&resource);
        let mut found = ask().await?;
        for _ in 0..DENIALS {
            if found.is_none() && is_doubtful {
                tokio::time::sleep(BETWEEN_DENIALS).await;
                found = ask().await?;
            }
        }
        match found {
            Some(_) => _ = seen.lock().insert(resource),
            None if is_doubtful => seen.lock().retain(|other| !other.goes_with(&resource)),
            None => {}
        }
        Ok(found)
    }
}
