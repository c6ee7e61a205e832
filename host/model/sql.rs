//! What a handler's SQL goes through. The sandbox checks grants before it calls.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Room;

/// Other types travel as text.
#[derive(Clone, Debug, PartialEq)]
pub enum SqlValue {
    Null,
    Boolean(bool),
    Integer(i64),
    Real(f64),
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, Default)]
pub struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<SqlValue>>,
    pub affected: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SqlError {
    #[error("{0}")]
    Invalid(String),
    #[error("{reason}")]
    Refused { sqlstate: String, reason: String },
    #[error("{0}")]
    Unavailable(String),
    /// A limit was passed.
    #[error("{0}")]
    TooLarge(String),
    /// A commit was sent, and no answer came.
    #[error("{0}")]
    InDoubt(String),
}

/// A row of `caddis_handled`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handled {
    pub key: String,
    /// The id of the message whose call was committed.
    pub message: String,
    pub version: i64,
    /// Absent if there were none, and for another message than the one that asks.
    pub outputs: Option<Vec<u8>>,
}

#[async_trait]
pub trait Database: Send + Sync {
    fn name(&self) -> &str;

    /// Waits for a connection, but not for ever.
    async fn begin(self: Arc<Self>) -> Result<Box<dyn Transaction>, SqlError>;
}

pub type Databases = Vec<Arc<dyn Database>>;

/// Dropping it rolls it back.
#[async_trait]
pub trait Transaction: Send {
    /// A statement that is refused is undone alone, unless its error [ends it](SqlError::is_fatal).
    async fn query(
        &mut self,
        statement: &str,
        parameters: &[SqlValue],
        room: Option<&dyn Room>,
    ) -> Result<Rows, SqlError>;

    /// Inserts these rows, whose keys differ, and waits for any transaction that has one of the keys.
    /// Returns the rows that stood in the way.
    async fn claim(&mut self, rows: &[Handled], room: &dyn Room) -> Result<Vec<Handled>, SqlError>;

    /// First stores the outputs of these claimed rows.
    async fn commit(self: Box<Self>, rows: &[Handled]) -> Result<(), SqlError>;

    /// Cancels a statement that still runs. It fails only if the database does not answer that.
    async fn roll_back(self: Box<Self>) -> Result<(), SqlError>;
}

/// One pipeline's connections to one database, on one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PoolStatus {
    pub database: String,
    pub max_connections: usize,
    pub connections: usize,
    pub in_use: usize,
    /// Calls that wait for a connection.
    pub waiting: usize,
    pub statements: u64,
    pub refused: u64,
    pub committed: u64,
    pub rolled_back: u64,
    /// Commits that got no answer.
    pub in_doubt: u64,
    /// Why the latest try to connect failed.
    pub problem: Option<String>,
}

impl SqlError {
    /// Whether the call's transactions are lost, whatever the handler does next.
    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Invalid(_) => false,
            // A serialization failure and a deadlock.
            Self::Refused { sqlstate, .. } => matches!(&**sqlstate, "40001" | "40P01"),
            Self::Unavailable(_) | Self::TooLarge(_) | Self::InDoubt(_) => true,
        }
    }
}

impl SqlValue {
    /// The memory that holding it takes.
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::Bytes(bytes) => bytes.len(),
                _ => 0,
            }
    }
}

impl From<&str> for SqlValue {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// For people, not for a statement.
impl fmt::Display for SqlValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Real(value) => write!(f, "{value:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Bytes(bytes) => write!(f, "\\x{}", hex::encode(bytes)),
        }
    }
}
