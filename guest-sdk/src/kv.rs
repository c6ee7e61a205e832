//! State in the JetStream key-value buckets that the pipeline is allowed.
//!
//! ```
//! use caddis_sdk::kv::Bucket;
//!
//! let visits = Bucket::new("visits");
//! visits.put_json("home", &41)?;
//! visits.modify("home", |count: &mut Option<u64>| {
//!     *count.get_or_insert(0) += 1;
//!     Ok(())
//! })?;
//! assert_eq!(visits.get_json("home")?, Some(42));
//! # Ok::<(), caddis_sdk::Failure>(())
//! ```
//!
//! A key holds letters, digits and `- / _ = .`, with no empty part between dots. Writes take effect
//! at once, even if the handler then fails, and one that ends as unavailable may have happened.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::bindings::caddis::handler::kv::Entry;
use crate::bindings::caddis::handler::kv::Error as HostError;
use crate::json::{from_json, to_json};
use crate::{Error, ErrorKind, Failure, host};

/// How many races [`Bucket::modify`] loses before it leaves the rest to the host's backoff.
pub const MAX_MODIFY_TRIES: usize = 64;

/// A bucket, by name. Writes return the key's new revision.
#[derive(Clone, Copy, Debug)]
pub struct Bucket<'a> {
    name: &'a str,
}

impl<'a> Bucket<'a> {
    /// Names a bucket. It makes no call, so it can be a `const`.
    pub const fn new(name: &'a str) -> Self {
        Self { name }
    }

    /// The value and its revision.
    pub fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        host::kv::get(self.name, key).map_err(|error| self.error(key, error))
    }

    /// Writes whatever was there.
    pub fn put(&self, key: &str, value: impl AsRef<[u8]>) -> Result<u64, Error> {
        host::kv::put(self.name, key, value.as_ref()).map_err(|error| self.error(key, error))
    }

    /// Writes only if the key is absent or deleted.
    pub fn create(&self, key: &str, value: impl AsRef<[u8]>) -> Result<u64, Error> {
        host::kv::create(self.name, key, value.as_ref()).map_err(|error| self.error(key, error))
    }

    /// Writes only if the key is still at `revision`.
    pub fn update(&self, key: &str, value: impl AsRef<[u8]>, revision: u64) -> Result<u64, Error> {
        host::kv::update(self.name, key, value.as_ref(), revision)
            .map_err(|error| self.error(key, error))
    }

    /// Deletes whatever is there.
    pub fn delete(&self, key: &str) -> Result<(), Error> {
        host::kv::delete(self.name, key, None).map_err(|error| self.error(key, error))
    }

    /// Deletes only if the key is still at `revision`.
    pub fn delete_at(&self, key: &str, revision: u64) -> Result<(), Error> {
        host::kv::delete(self.name, key, Some(revision)).map_err(|error| self.error(key, error))
    }

    /// The value, parsed as JSON.
    pub fn get_json<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        self.get(key)?.map(|entry| self.parse(key, &entry)).transpose()
    }

    /// [`put`](Self::put), as JSON.
    pub fn put_json<T: Serialize + ?Sized>(&self, key: &str, value: &T) -> Result<u64, Error> {
        self.put(key, to_json(value)?)
    }

    /// Changes a JSON value by compare-and-set, and returns what `change` returned.
    ///
    /// `None` stands for an absent key, going in and coming out. Nothing is written if `change`
    /// fails or the bytes stay the same. `change` runs again whenever another writer got in first,
    /// up to [`MAX_MODIFY_TRIES`] times; then the result is a retry with code `kv-conflict`.
    #[track_caller]
    pub fn modify<T, R>(
        &self,
        key: &str,
        mut change: impl FnMut(&mut Option<T>) -> Result<R, Failure>,
    ) -> Result<R, Failure>
    where
        T: Serialize + DeserializeOwned,
    {
        for _ in 0..MAX_MODIFY_TRIES {
            let entry = self.get(key)?;
            let mut value = entry.as_ref().map(|entry| self.parse(key, entry)).transpose()?;
            let returned = change(&mut value)?;
            match self.swap(key, entry, value.as_ref().map(to_json).transpose()?) {
                Ok(()) => return Ok(returned),
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(self.error(key, HostError::Conflict).into())
    }

    fn swap(&self, key: &str, old: Option<Entry>, new: Option<Vec<u8>>) -> Result<(), Error> {
        match (old, new) {
            (None, None) => Ok(()),
            (None, Some(new)) => self.create(key, new).map(drop),
            (Some(old), None) => self.delete_at(key, old.revision),
            (Some(old), Some(new)) if old.value == new => Ok(()),
            (Some(old), Some(new)) => self.update(key, new, old.revision).map(drop),
        }
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, entry: &Entry) -> Result<T, Error> {
        from_json(&entry.value).map_err(|error| {
            self.error(key, HostError::Invalid(format!("not the expected JSON: {error}")))
        })
    }

    fn error(&self, key: &str, error: HostError) -> Error {
        let (kind, code, detail) = match error {
            HostError::Denied(detail) => (ErrorKind::Denied, "kv-denied", detail),
            HostError::Conflict => {
                (ErrorKind::Conflict, "kv-conflict", "another write came first".to_owned())
            }
            HostError::Invalid(detail) => (ErrorKind::Invalid, "kv-invalid", detail),
            HostError::Unavailable(detail) => (ErrorKind::Unavailable, "kv-unavailable", detail),
            HostError::Other(detail) => (ErrorKind::Other, "kv-other", detail),
        };
        Error::new(kind, code, format!("key {key:?} in bucket {:?}: {detail}", self.name))
    }
}
