//! Fake buckets, with JetStream's rules for keys and revisions.
//!
//! Every bucket exists and starts empty. Fill and inspect it through [`Bucket`](crate::kv::Bucket).

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use crate::bindings::caddis::handler::kv::{Entry, Error};

#[derive(Default)]
pub(super) struct Store {
    buckets: HashMap<String, Contents>,
    denied: HashSet<String>,
    unavailable: bool,
    writes_until_lost_reply: Option<usize>,
}

#[derive(Default)]
struct Contents {
    last_revision: u64,
    slots: HashMap<String, Slot>,
}

/// A deleted key has no value but keeps a revision, like JetStream's delete marker.
#[derive(Default)]
struct Slot {
    value: Option<Vec<u8>>,
    revision: u64,
}

thread_local! {
    pub(super) static STORE: RefCell<Store> = RefCell::default();
}

/// Starts or ends an outage of all buckets.
pub fn set_unavailable(unavailable: bool) {
    STORE.with_borrow_mut(|store| store.unavailable = unavailable);
}

/// Lets this many writes succeed. The next one takes effect but reports unavailable.
pub fn lose_reply_after(writes: usize) {
    STORE.with_borrow_mut(|store| store.writes_until_lost_reply = Some(writes));
}

/// Refuses every call on a bucket, as when `allow` does not list it.
pub fn deny(bucket: impl Into<String>) {
    STORE.with_borrow_mut(|store| store.denied.insert(bucket.into()));
}

pub(crate) fn get(bucket: &str, key: &str) -> Result<Option<Entry>, Error> {
    STORE.with_borrow_mut(|store| {
        let slot = store.open(bucket, key)?.slots.get(key);
        Ok(slot
            .and_then(|slot| Some(Entry { value: slot.value.clone()?, revision: slot.revision })))
    })
}

pub(crate) fn put(bucket: &str, key: &str, value: &[u8]) -> Result<u64, Error> {
    write_if(bucket, key, Some(value), |_| true)
}

pub(crate) fn create(bucket: &str, key: &str, value: &[u8]) -> Result<u64, Error> {
    write_if(bucket, key, Some(value), |slot| slot.value.is_none())
}

pub(crate) fn update(bucket: &str, key: &str, value: &[u8], revision: u64) -> Result<u64, Error> {
    write_if(bucket, key, Some(value), |slot| slot.revision == revision)
}

pub(crate) fn delete(bucket: &str, key: &str, revision: Option<u64>) -> Result<(), Error> {
    write_if(bucket, key, None, |slot| revision.is_none_or(|revision| slot.revision == revision))
        .map(drop)
}

fn write_if(
    bucket: &str,
    key: &str,
    value: Option<&[u8]>,
    expected: impl Fn(&Slot) -> bool,
) -> Result<u64, Error> {
    STORE.with_borrow_mut(|store| {
        let contents = store.open(bucket, key)?;
        let slot = contents.slots.entry(key.to_owned()).or_default();
        if !expected(slot) {
            return Err(Error::Conflict);
        }
        contents.last_revision += 1;
        let revision = contents.last_revision;
        *slot = Slot { value: value.map(<[u8]>::to_vec), revision };

        let countdown = store.writes_until_lost_reply;
        store.writes_until_lost_reply = countdown.and_then(|writes| writes.checked_sub(1));
        if countdown == Some(0) {
            Err(Error::Unavailable("the reply was lost".to_owned()))
        } else {
            Ok(revision)
        }
    })
}

impl Store {
    fn open(&mut self, bucket: &str, key: &str) -> Result<&mut Contents, Error> {
        if self.denied.contains(bucket) {
            return Err(Error::Denied("the bucket is not allowed".to_owned()));
        }
        if !key.split('.').all(is_key_token) {
            return Err(Error::Invalid(
                "a key holds letters, digits and `- / _ =`, between single dots".to_owned(),
            ));
        }
        if self.unavailable {
            return Err(Error::Unavailable("the bucket is unavailable".to_owned()));
        }
        Ok(self.buckets.entry(bucket.to_owned()).or_default())
    }
}

fn is_key_token(token: &str) -> bool {
    !token.is_empty()
        && token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/_=".contains(&byte))
}
