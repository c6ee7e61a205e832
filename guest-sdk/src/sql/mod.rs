//! Statements in the PostgreSQL databases that the pipeline is allowed.
//!
//! ```
//! use caddis_sdk::{sql::Database, testing};
//!
//! #[derive(serde::Deserialize)]
//! struct Price {
//!     sku: String,
//!     cents: i64,
//! }
//!
//! const SHOP: Database = Database::new("shop");
//! testing::sql::respond("from prices", &["sku", "cents"], &[&[&"tea", &450]]);
//!
//! let prices: Vec<Price> = SHOP.query_as("select * from prices where cents < $1", &[&500])?;
//! SHOP.execute("insert into offers values ($1, $2)", &[&prices[0].sku, &prices[0].cents])?;
//! # Ok::<(), caddis_sdk::Error>(())
//! ```
//!
//! A call's statements are one transaction, which commits only if the handler succeeds. A statement
//! that the database refuses is undone alone, so the handler may go on.

mod array;
mod cell;
mod row;
mod time;
mod value;

use std::sync::Arc;

use serde::de::DeserializeOwned;

pub use crate::bindings::caddis::handler::sql::Value;
use crate::bindings::caddis::handler::sql::{Error as HostError, Refusal, Rows};
use crate::{Error, ErrorKind, host};
pub use row::Row;
pub use value::{Json, ToValue};

/// The values of `$1`, `$2` and so on.
pub type Parameters<'a> = &'a [&'a dyn ToValue];

/// A database, by its name in the config.
#[derive(Clone, Copy, Debug)]
pub struct Database<'a> {
    name: &'a str,
}

impl<'a> Database<'a> {
    /// Names a database. It makes no call, so it can be a `const`.
    pub const fn new(name: &'a str) -> Self {
        Self { name }
    }

    /// Runs a statement, and returns how many rows it changed.
    pub fn execute(&self, statement: &str, parameters: Parameters<'_>) -> Result<u64, Error> {
        Ok(self.run(statement, parameters)?.affected)
    }

    /// Runs a statement, and returns its rows.
    pub fn query(&self, statement: &str, parameters: Parameters<'_>) -> Result<Vec<Row>, Error> {
        let Rows { columns, rows, .. } = self.run(statement, parameters)?;
        let columns: Arc<[String]> = columns.into();
        Ok(rows.into_iter().map(|values| Row { columns: columns.clone(), values }).collect())
    }

    /// The first row, if there is one.
    pub fn first(&self, statement: &str, parameters: Parameters<'_>) -> Result<Option<Row>, Error> {
        Ok(self.query(statement, parameters)?.into_iter().next())
    }

    /// [`query`](Self::query), with [`Row::parse`] on each row.
    pub fn query_as<T: DeserializeOwned>(
        &self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<T>, Error> {
        self.query(statement, parameters)?.iter().map(Row::parse).collect()
    }

    /// [`first`](Self::first), with [`Row::parse`].
    pub fn first_as<T: DeserializeOwned>(
        &self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Option<T>, Error> {
        self.first(statement, parameters)?.as_ref().map(Row::parse).transpose()
    }

    fn run(&self, statement: &str, parameters: Parameters<'_>) -> Result<Rows, Error> {
        host::sql::query(self.name, statement, &to_values(parameters)?)
            .map_err(|error| self.error(error))
    }

    fn error(&self, error: HostError) -> Error {
        let about = |detail| format!("database {:?}: {detail}", self.name);
        let (kind, code, detail) = match error {
            HostError::Refused(Refusal { sqlstate, reason }) => {
                let kind =
                    if is_bad_data(&sqlstate) { ErrorKind::BadData } else { ErrorKind::Refused };
                return Error::new(kind, format!("sql-{sqlstate}"), about(reason));
            }
            HostError::Denied(detail) => (ErrorKind::Denied, "sql-denied", detail),
            HostError::Invalid(detail) => (ErrorKind::Invalid, "sql-invalid", detail),
            HostError::Unavailable(detail) => (ErrorKind::Unavailable, "sql-unavailable", detail),
            HostError::Other(detail) => (ErrorKind::Other, "sql-other", detail),
        };
        Error::new(kind, code, about(detail))
    }
}

pub(crate) fn to_values(parameters: Parameters<'_>) -> Result<Vec<Value>, Error> {
    parameters.iter().map(ToValue::to_value).collect()
}

/// A value that does not fit, or a broken constraint. A foreign key is left out, since another
/// message may yet add or remove the row that it is about.
fn is_bad_data(sqlstate: &str) -> bool {
    matches!(sqlstate.get(..2), Some("22" | "23")) && !matches!(sqlstate, "23001" | "23503")
}

impl Error {
    /// PostgreSQL's five-character code, if the database refused a statement.
    pub fn sqlstate(&self) -> Option<&str> {
        let is_refusal = matches!(self.kind(), ErrorKind::BadData | ErrorKind::Refused);
        self.code().strip_prefix("sql-").filter(|_| is_refusal)
    }

    /// Whether a unique index or a primary key refused a statement.
    pub fn is_unique_violation(&self) -> bool {
        self.sqlstate() == Some("23505")
    }
}
