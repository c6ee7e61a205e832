//! Which sessions have ended. Hosts share the list through the control bucket.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::App;
use crate::broker::Buckets;
use crate::model::{CapabilityError, Id, IdBuilder, KeyValue as _, KvExpect};

const KEY: &str = "signed-out";
const MAX_KEPT: usize = 1_000;
const MAY_TAKE: Duration = Duration::from_secs(3);

/// Ordered by expiry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Session {
    /// In seconds since 1970.
    pub expires: i64,
    pub id: String,
}

impl Session {
    pub fn lasts_beyond(&self, time: Timestamp) -> bool {
        self.expires > time.as_second()
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Ended(BTreeSet<Session>);

impl Ended {
    fn add(&mut self, more: impl IntoIterator<Item = Session>, now: Timestamp) {
        self.0.extend(more);
        self.0.retain(|session| session.lasts_beyond(now));
        while self.0.len() > MAX_KEPT {
            self.0.pop_first();
        }
    }

    /// A full list also ends every session that is older than all of it, so that none comes back.
    fn has(&self, session: &Session) -> bool {
        self.0.contains(session) || self.0.len() == MAX_KEPT && self.0.first() > Some(session)
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    sessions: Ended,
}

#[derive(Default)]
pub struct Sessions(Mutex<Known>);

#[derive(Default)]
struct Known {
    ended: Ended,
    /// One has ended here, and the broker does not have that yet.
    is_unsaved: bool,
    /// Hashes of the cookies that this host has given out or accepted lately, newest last.
    cookies: Vec<Id>,
}

fn hash(cookie: &str) -> Id {
    IdBuilder::default().bytes(cookie).finish()
}

/// Passes on sign-outs that came while the broker was away.
pub async fn keep_saving(app: Arc<App>) {
    loop {
        sleep(Duration::from_secs(1)).await;
        if app.sessions.0.lock().is_unsaved {
            app.sessions.share(&app).await;
        }
    }
}

impl Sessions {
    pub fn remember(&self, cookie: &str) {
        let (cookies, hash) = (&mut self.0.lock().cookies, hash(cookie));
        cookies.retain(|known| *known != hash);
        cookies.drain(..(cookies.len() + 1).saturating_sub(MAX_KEPT));
        cookies.push(hash);
    }

    pub fn remembers(&self, cookie: &str) -> bool {
        self.0.lock().cookies.contains(&hash(cookie))
    }

    pub fn has_ended(&self, session: &Session) -> bool {
        self.0.lock().ended.has(session)
    }

    pub fn end(&self, session: Session) {
        let mut known = self.0.lock();
        known.ended.add([session], Timestamp::now());
        known.is_unsaved = true;
    }

    /// Merges this host's list and the broker's. Returns whether that worked.
    pub async fn share(&self, app: &App) -> bool {
        let merging = async {
            let buckets = Buckets::control(app.broker().await.ok()?.clone());
            loop {
                match self.merge(&buckets, &app.namespace.control_bucket()).await {
                    Err(CapabilityError::Conflict) => {}
                    merged => return merged.ok(),
                }
            }
        };
        matches!(timeout(MAY_TAKE, merging).await, Ok(Some(())))
    }

    async fn merge(&self, buckets: &Buckets, bucket: &str) -> Result<(), CapabilityError> {
        let entry = buckets.get(bucket, KEY).await?;
        let expect = entry.as_ref().map_or(KvExpect::Absent, |it| KvExpect::Revision(it.revision));
        let stored = entry.and_then(|entry| serde_json::from_slice::<Stored>(&entry.value).ok());
        let stored = stored.map(|stored| stored.sessions).unwrap_or_default();
        let sessions = {
            let mut known = self.0.lock();
            known.ended.add(stored.0.iter().cloned(), Timestamp::now());
            known.is_unsaved = !known.ended.0.is_subset(&stored.0);
            // Each read of an absent key would count as one of the account's API errors.
            if !known.is_unsaved && !matches!(expect, KvExpect::Absent) {
                return Ok(());
            }
            known.ended.clone()
        };
        let value = serde_json::to_vec(&Stored { version: 1, sessions }).unwrap_or_default();
        buckets.write(bucket, KEY, Some(value.into()), expect).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_that_falls_off_a_full_list_stays_ended() {
        let session = |expires| Session { expires, id: "a".into() };
        let (mut ended, at) = (Ended::default(), |second| Timestamp::from_second(second).unwrap());
        ended.add([session(20)], at(0));
        assert!(ended.has(&session(20)) && !ended.has(&session(10)));
        ended.add((100..2_100).map(session), at(0));
        assert!(ended.has(&session(20)) && !ended.has(&session(3_000)));
        assert_eq!(ended.0.len(), MAX_KEPT);
        ended.add([], at(2_100));
        assert!(ended.0.is_empty());
    }
}
