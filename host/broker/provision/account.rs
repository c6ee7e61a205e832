//! The limits of the JetStream account, and how much of them is in use.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::broker::resources::{StreamConfig, limit};
use crate::broker::silence::is_unserved;
use crate::broker::{Broker, ConsumerInfo, StreamInfo};
use crate::config::Storage;
use crate::model::{Blocker, BlockerKind};

/// By default, one with no limits.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Account {
    #[serde(flatten)]
    whole: Tier,
    /// Limits for each number of replicas, such as `R3`, in place of those for the whole.
    #[serde(default)]
    tiers: BTreeMap<String, Tier>,
    api: Option<Api>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Api {
    /// Absent before 2.11.
    #[serde(default)]
    level: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Tier {
    memory: u64,
    storage: u64,
    #[serde(deserialize_with = "unwrapped")]
    reserved_memory: u64,
    #[serde(deserialize_with = "unwrapped")]
    reserved_storage: u64,
    pub streams: usize,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// Here 0 means none at all, and -1 no limit.
    max_memory: Option<i64>,
    max_storage: Option<i64>,
    memory_max_stream_bytes: i64,
    storage_max_stream_bytes: i64,
    pub max_streams: i64,
    /// For each stream.
    pub max_consumers: i64,
    pub max_ack_pending: i64,
    pub max_bytes_required: bool,
}

/// 2.10 counts a stream with no size as -1, so its sum can wrap around.
fn unwrapped<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Ok(u64::deserialize(from)?.cast_signed().try_into().unwrap_or(0))
}

/// A tier's file storage, or its memory.
pub struct Quota {
    pub total: Option<u64>,
    pub per_stream: Option<u64>,
    /// The sum of the streams' `max_bytes`.
    pub reserved: u64,
    pub used: u64,
}

impl Tier {
    pub fn quota(&self, storage: Storage) -> Quota {
        let limits = &self.limits;
        let (total, per_stream, reserved, used) = match storage {
            Storage::File => (
                limits.max_storage,
                limits.storage_max_stream_bytes,
                self.reserved_storage,
                self.storage,
            ),
            Storage::Memory => (
                limits.max_memory,
                limits.memory_max_stream_bytes,
                self.reserved_memory,
                self.memory,
            ),
        };
        Quota {
            total: total.and_then(|total| total.try_into().ok()),
            per_stream: limit(per_stream).map(|most| most as u64),
            reserved,
            used,
        }
    }
}

impl Account {
    /// Which features JetStream has, if the user may ask.
    pub fn api_level(&self) -> Option<u32> {
        self.api.map(|api| api.level)
    }

    /// The limits on streams with this many replicas, if the account may have such streams.
    pub fn tier(&self, replicas: u64) -> Option<&Tier> {
        if self.tiers.is_empty() {
            return Some(&self.whole);
        }
        let has_storage = |tier: &&Tier| {
            [Storage::File, Storage::Memory].iter().any(|it| tier.quota(*it).total != Some(0))
        };
        self.tiers.get(&format!("R{}", replicas.max(1))).filter(has_storage)
    }

    /// The numbers of replicas that a stream may have, from the lowest up.
    pub fn replica_counts(&self) -> impl Iterator<Item = u64> {
        (1..=5).filter(|replicas| self.tier(*replicas).is_some())
    }

    pub fn shares_a_tier(&self, a: &StreamConfig, b: &StreamConfig) -> bool {
        self.tiers.is_empty() || a.num_replicas == b.num_replicas
    }

    /// How many times a stream's size counts. A tier's limits allow for its replicas.
    pub fn copies(&self, stream: &StreamConfig) -> u64 {
        if self.tiers.is_empty() { stream.num_replicas.max(1) } else { 1 }
    }

    pub fn reservation(&self, stream: &StreamConfig) -> u64 {
        (stream.max_bytes.max(0) as u64).saturating_mul(self.copies(stream))
    }

    pub fn has_files(&self) -> bool {
        self.whole.storage > 0 || self.whole.reserved_storage > 0
    }

    /// A cluster enforces its limits on every replica, but reports reservations for one.
    fn count_replicas(&mut self, streams: &[StreamInfo]) {
        let reserved = |storage| {
            let streams = streams.iter().filter(|stream| stream.config.storage == storage);
            streams.map(|stream| self.reservation(&stream.config)).fold(0, u64::saturating_add)
        };
        let (files, memory) = (reserved(Storage::File), reserved(Storage::Memory));
        self.whole.reserved_storage = files;
        self.whole.reserved_memory = memory;
    }
}

impl Broker {
    /// A user who may not ask learns of no limit here, and meets it in the broker's refusal.
    pub(super) async fn account(&self) -> Result<Account, Blocker> {
        let answer = unless_denied(self.call::<Account>("INFO", &Value::Null).await)?;
        let mut account = answer.flatten().unwrap_or_default();
        let has_reserved = [Storage::File, Storage::Memory].into_iter().any(|storage| {
            let quota = account.whole.quota(storage);
            quota.total.is_some() && quota.reserved > 0
        });
        if has_reserved
            && account.tiers.is_empty()
            && !self.is_single_server()
            && let Some(streams) = self.all_streams().await?
        {
            account.count_replicas(&streams);
        }
        Ok(account)
    }

    /// `None` for a user who may not ask.
    pub async fn consumers_of(&self, stream: &str) -> Result<Option<Arc<[ConsumerInfo]>>, Blocker> {
        Ok(unless_denied(self.list(&format!("CONSUMER.LIST.{stream}")).await)?.map(Arc::from))
    }

    /// `None` for a user who may not ask.
    pub(super) async fn all_streams(&self) -> Result<Option<Vec<StreamInfo>>, Blocker> {
        unless_denied(self.list("STREAM.LIST").await)
    }

    async fn list<T: DeserializeOwned>(&self, call: &str) -> Result<Vec<T>, Blocker> {
        #[derive(Deserialize)]
        struct Page<T> {
            total: usize,
            #[serde(alias = "consumers")]
            streams: Option<Vec<T>>,
        }
        let mut all = Vec::new();
        loop {
            let page = self.call::<Page<T>>(call, &json!({ "offset": all.len() })).await?;
            let Some(Page { total, streams: Some(items) }) = page else { return Ok(all) };
            let is_last = items.is_empty() || all.len() + items.len() >= total;
            all.extend(items);
            if is_last {
                return Ok(all);
            }
        }
    }
}

/// For a call that Caddis can do without. The user may lack its permission, or the account its import.
pub fn unless_denied<T>(result: Result<T, Blocker>) -> Result<Option<T>, Blocker> {
    match result {
        Err(blocker) if blocker.kind == BlockerKind::Denied || is_unserved(&blocker) => Ok(None),
        result => result.map(Some),
    }
}
