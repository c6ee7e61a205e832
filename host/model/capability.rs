//! What a sandbox is handed to reach the world with. The sandbox checks grants before it calls.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use url::Url;

use super::Header;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CapabilityError {
    #[error("{0}")]
    Denied(String),
    #[error("the key has another revision")]
    Conflict,
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KvEntry {
    pub value: Vec<u8>,
    pub revision: u64,
}

/// What a write requires of the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvExpect {
    Anything,
    Absent,
    Revision(u64),
}

#[async_trait]
pub trait KeyValue: Send + Sync {
    async fn get(&self, bucket: &str, key: &str) -> Result<Option<KvEntry>, CapabilityError>;

    /// Stores the value, or deletes the key for `None`, and returns the new revision.
    async fn write(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Bytes>,
        expect: KvExpect,
    ) -> Result<u64, CapabilityError>;
}

/// The addresses that a request may connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// The origin matched a wildcard, so the guest chose the name.
    PublicOnly,
    /// The operator wrote this very origin.
    Anywhere,
}

/// The host's memory, as a body that is being read asks for it.
#[async_trait]
pub trait Room: Send + Sync {
    /// Waits until this many more bytes may be kept.
    async fn make(&self, bytes: usize);
}

#[derive(Clone)]
pub struct HttpRequest {
    pub method: String,
    pub url: Url,
    pub headers: Vec<Header>,
    pub body: Bytes,
    pub reach: Reach,
    pub max_response_bytes: usize,
    pub room: Option<Arc<dyn Room>>,
}

/// The method and the URL, which may hold a secret.
impl fmt::Display for HttpRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.url)
    }
}

#[derive(Clone, Debug)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: Vec<Header>,
    pub body: Vec<u8>,
}

#[async_trait]
pub trait Http: Send + Sync {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, CapabilityError>;
}
