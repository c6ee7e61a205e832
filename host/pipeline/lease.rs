//! Agrees on one active host for a pipeline, by compare-and-set on a key.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Pipeline, Services};
use crate::broker::Buckets;
use crate::model::{Blocker, BlockerKind, CapabilityError, Id, KeyValue as _, KvExpect};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Active { until: Instant },
    Standby,
    Unknown(Option<Blocker>),
}

pub struct Lease {
    standing: watch::Receiver<Standing>,
    term: watch::Sender<Duration>,
    key: LeaseKey,
    keeping: AbortOnDropHandle<()>,
}

/// The value of the key.
#[derive(Serialize, Deserialize)]
struct Holder {
    token: String,
    /// Others take over once the key has not changed for this long by their own clocks.
    term: Duration,
}

#[derive(Clone)]
struct LeaseKey {
    buckets: Buckets,
    bucket: String,
    key: String,
    token: String,
}

impl Lease {
    pub fn seek(pipeline: &Pipeline, services: &Services) -> Self {
        let key = LeaseKey {
            buckets: Buckets::control(services.broker.clone()),
            bucket: services.config.namespace.control_bucket(),
            key: format!("active.{}", pipeline.name),
            token: Id::random().to_string(),
        };
        let (sender, standing) = watch::channel(Standing::Unknown(None));
        let (term, terms) = watch::channel(term_of(pipeline));
        Self {
            standing,
            term,
            keeping: AbortOnDropHandle::new(tokio::spawn(keep(key.clone(), terms, sender))),
            key,
        }
    }

    pub fn set_term(&self, pipeline: &Pipeline) {
        self.term.send_replace(term_of(pipeline));
    }

    /// It may be cancelled at any point.
    pub async fn changed(&mut self) {
        if self.standing.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn standing(&self) -> Standing {
        self.standing.borrow().clone()
    }

    /// Lets another host take over at once.
    pub async fn release(self) {
        drop(self.keeping);
        if let Ok(Some((revision, Some(holder)))) = self.key.read().await
            && holder.token == self.key.token
        {
            self.key
                .buckets
                .write(&self.key.bucket, &self.key.key, None, KvExpect::Revision(revision))
                .await
                .ok();
        }
    }
}

fn term_of(pipeline: &Pipeline) -> Duration {
    pipeline.settings.ack_wait.0.max(Duration::from_secs(1))
}

impl LeaseKey {
    async fn read(&self) -> Result<Option<(u64, Option<Holder>)>, CapabilityError> {
        let entry = self.buckets.get(&self.bucket, &self.key).await?;
        Ok(entry.map(|entry| (entry.revision, serde_json::from_slice(&entry.value).ok())))
    }

    /// Renews or takes the lease if it may. `seen` is another's revision, and when it was first read.
    async fn try_hold(
        &self,
        term: Duration,
        seen: &mut (u64, Instant),
    ) -> Result<Standing, CapabilityError> {
        let expect = match self.read().await? {
            None => KvExpect::Absent,
            Some((revision, holder)) => {
                if seen.0 != revision {
                    *seen = (revision, Instant::now());
                }
                if holder.is_some_and(|holder| {
                    holder.token != self.token && seen.1.elapsed() < holder.term
                }) {
                    return Ok(Standing::Standby);
                }
                KvExpect::Revision(revision)
            }
        };
        // The holder stops before others may start, even if its clock runs a little slow.
        let until = Instant::now() + term.mul_f64(0.9);
        let value =
            serde_json::to_vec(&Holder { token: self.token.clone(), term }).unwrap_or_default();
        self.buckets
            .write(&self.bucket, &self.key, Some(value.into()), expect)
            .await
            .map(|_| Standing::Active { until })
    }
}

async fn keep(key: LeaseKey, terms: watch::Receiver<Duration>, standing: watch::Sender<Standing>) {
    let mut seen = (0, Instant::now());
    loop {
        let term = *terms.borrow();
        let next = match key.try_hold(term, &mut seen).await {
            Ok(next) => next,
            Err(CapabilityError::Conflict) => Standing::Standby,
            Err(error) => match *standing.borrow() {
                Standing::Active { until } if Instant::now() < until => Standing::Active { until },
                _ => Standing::Unknown(Some(
                    BlockerKind::Broker
                        .because(format!("hosts cannot agree on the active one: {error}")),
                )),
            },
        };
        standing.send_replace(next);
        tokio::time::sleep((term / 5).min(Duration::from_secs(1))).await;
    }
}
