//! Reads a handler's key by direct get, which costs the broker far less than its API.
//!
//! A replica or a mirror may answer one with an old value. So it is used only on a single server, and
//! believed only if it names the bucket's own stream. An answer that the key is absent names none.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Broker;
use super::kv::{bucket_stream, key_subject, marks_deletion};
use super::link::{ANSWER_WITHIN, Received, Unanswered};
use crate::model::{Blocker, BlockerKind, KvEntry, Route, Write, headers};

/// No client writes this key, so the answer is small.
const PROBED_KEY: &str = "~";
const PROBE_WITHIN: Duration = Duration::from_millis(500);
const PROBE_EVERY: Duration = Duration::from_secs(60);
/// The server logs each denial.
const PROBE_AFTER_DENIAL: Duration = Duration::from_secs(3_600);

/// By bucket.
#[derive(Default)]
pub struct KeyReads(Mutex<HashMap<String, Way>>);

#[derive(Clone, Copy)]
enum Way {
    /// After a miss the next key is likely absent too, so the API is asked first.
    Direct {
        has_missed: bool,
    },
    Api {
        until: Instant,
    },
}

pub fn direct_get_call(bucket: &str, key: &str) -> String {
    ["DIRECT.GET.", &bucket_stream(bucket), ".", &key_subject(bucket, key)].concat()
}

impl KeyReads {
    /// `ask_leader` reads the key where a direct get does not settle it.
    pub async fn read(
        &self,
        broker: &Broker,
        bucket: &str,
        key: &str,
        ask_leader: impl Future<Output = Result<Option<KvEntry>, Blocker>>,
    ) -> Result<Option<KvEntry>, Blocker> {
        if broker.is_single_server() && self.goes_direct(broker, bucket).await {
            let request = request(broker, bucket, key);
            match broker.0.pool.bulk.gather(&request).next(Instant::now() + ANSWER_WITHIN).await {
                Ok(reply) => {
                    if let Some(entry) = own_answer(bucket, reply) {
                        return Ok(entry);
                    }
                }
                Err(why) => {
                    self.give_up(bucket, &why);
                    if matches!(why, Unanswered::TimedOut) {
                        return Err(why.explain(&format!("DIRECT.GET.{}", bucket_stream(bucket))));
                    }
                }
            }
        }
        let entry = ask_leader.await?;
        if let Some(Way::Direct { has_missed }) = self.0.lock().get_mut(bucket) {
            *has_missed = entry.is_none();
        }
        Ok(entry)
    }

    async fn goes_direct(&self, broker: &Broker, bucket: &str) -> bool {
        {
            let mut ways = self.0.lock();
            match ways.get(bucket) {
                Some(Way::Direct { has_missed }) => return !has_missed,
                Some(Way::Api { until }) if Instant::now() < *until => return false,
                _ => ways.insert(bucket.into(), Way::Api { until: Instant::now() + PROBE_EVERY }),
            };
        }
        // On the connection of the outputs, a denial would put core writes in doubt.
        let mut probe = broker.0.pool.control.gather(&request(broker, bucket, PROBED_KEY));
        let answer = probe.next(Instant::now() + PROBE_WITHIN).await;
        match &answer {
            Ok(_) => _ = self.0.lock().insert(bucket.into(), Way::Direct { has_missed: false }),
            Err(why) => self.give_up(bucket, why),
        }
        answer.is_ok()
    }

    fn give_up(&self, bucket: &str, why: &Unanswered) {
        let is_denied = matches!(why, Unanswered::Because(it) if it.kind == BlockerKind::Denied);
        let until = Instant::now() + if is_denied { PROBE_AFTER_DENIAL } else { PROBE_EVERY };
        self.0.lock().insert(bucket.into(), Way::Api { until });
    }
}

fn request(broker: &Broker, bucket: &str, key: &str) -> Write {
    let subject = broker.api_subject(&direct_get_call(bucket, key));
    Write::new(subject, Vec::new(), Bytes::new(), Route::Stored)
}

/// `None` unless the bucket itself has answered with a value or a marker.
fn own_answer(bucket: &str, reply: Received) -> Option<Option<KvEntry>> {
    let headers = headers::parse(&reply.header_block).ok()?;
    // The server's come after any that were stored.
    let added = |name: &str| headers.iter().rfind(|it| it.name == name).map(|it| &*it.value);
    let revision = added("Nats-Sequence")?.parse().ok()?;
    let entry = || KvEntry { value: reply.payload.into(), revision };
    (added("Nats-Stream")? == bucket_stream(bucket))
        .then(|| (!marks_deletion(&headers)).then(entry))
}
