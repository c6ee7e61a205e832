//! Fake state, with a value for each key.
//!
//! The fake cannot read the pipeline's `order`. [`Message::with_key`] gives a message its key, and
//! the messages without one share the key `""`.

use std::cell::RefCell;
use std::collections::HashMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Message;
use crate::bindings::caddis::handler::state::Error;

#[derive(Clone, Default)]
pub(super) struct Store {
    /// By message id.
    keys: HashMap<String, String>,
    values: HashMap<String, Vec<u8>>,
    is_denied: bool,
}

thread_local! {
    pub(super) static STORE: RefCell<Store> = RefCell::default();
}

impl Message {
    /// Tells the fakes this message's order key, for tests.
    #[must_use]
    pub fn with_key(self, key: impl Into<String>) -> Self {
        STORE.with_borrow_mut(|store| store.keys.insert(self.id.clone(), key.into()));
        self
    }
}

/// Gives a key a JSON value.
#[track_caller]
pub fn give<T: Serialize + ?Sized>(key: &str, value: &T) {
    give_bytes(key, serde_json::to_vec(value).expect("the value has no JSON form"));
}

/// Gives a key bytes or text.
pub fn give_bytes(key: &str, value: impl Into<Vec<u8>>) {
    STORE.with_borrow_mut(|store| store.values.insert(key.to_owned(), value.into()));
}

/// A key's value, parsed as JSON.
#[track_caller]
pub fn read<T: DeserializeOwned>(key: &str) -> Option<T> {
    Some(serde_json::from_slice(&read_bytes(key)?).expect("the value is not the expected JSON"))
}

/// A key's value as it is stored.
pub fn read_bytes(key: &str) -> Option<Vec<u8>> {
    STORE.with_borrow(|store| store.values.get(key).cloned())
}

/// Refuses every call, as in a pipeline without `state`.
pub fn deny() {
    STORE.with_borrow_mut(|store| store.is_denied = true);
}

pub(super) fn key_of(message_id: &str) -> String {
    STORE.with_borrow(|store| store.keys.get(message_id).cloned().unwrap_or_default())
}

pub(crate) fn get(message_id: &str) -> Result<Option<Vec<u8>>, Error> {
    Ok(read_bytes(&open(message_id)?))
}

pub(crate) fn set(message_id: &str, value: Option<&[u8]>) -> Result<(), Error> {
    let key = open(message_id)?;
    match value {
        Some(value) => give_bytes(&key, value),
        None => drop(STORE.with_borrow_mut(|store| store.values.remove(&key))),
    }
    Ok(())
}

fn open(message_id: &str) -> Result<String, Error> {
    if STORE.with_borrow(|store| store.is_denied) {
        return Err(Error::Denied("the pipeline has no `state`".to_owned()));
    }
    Ok(key_of(message_id))
}
