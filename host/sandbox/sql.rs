//! The host's side of `caddis:handler/sql`.

use super::bindings::sql;
use super::bodies::Bodies;
use super::state::State;
use crate::model::{Rows, SqlError, SqlValue};

impl sql::Host for State {
    async fn query(
        &mut self,
        name: String,
        statement: String,
        parameters: Vec<sql::Value>,
    ) -> Result<sql::Rows, sql::Error> {
        let calls = &self.calls;
        let granted = calls.grants.sql.as_ref().and_then(|all| Some((all, all.database(&name)?)));
        let Some((transactions, database)) = granted else {
            return Err(sql::Error::Denied(calls.deny("database", "sql", &name).to_string()));
        };
        let parameters = Vec::from_iter(parameters.into_iter().map(SqlValue::from));
        let bodies = &**self.last_answer.insert(Bodies::new(calls));
        // They are in memory twice, since the connection has its own copy.
        bodies
            .count(2 * (statement.len() + parameters.iter().map(SqlValue::weight).sum::<usize>()));
        let query =
            transactions.query(database, (&statement, &parameters), bodies, &calls.watchdog);
        let Rows { columns, rows, affected } = calls.fenced(query).await?;
        let rows = rows.into_iter().map(|row| row.into_iter().map(Into::into).collect()).collect();
        Ok(sql::Rows { columns, rows, affected })
    }
}

macro_rules! convert_values {
    ($($from:ty => $to:ty),*) => {$(
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                type From = $from;
                match value {
                    From::Null => Self::Null,
                    From::Boolean(value) => Self::Boolean(value),
                    From::Integer(value) => Self::Integer(value),
                    From::Real(value) => Self::Real(value),
                    From::Text(value) => Self::Text(value),
                    From::Bytes(value) => Self::Bytes(value),
                }
            }
        }
    )*};
}

convert_values!(sql::Value => SqlValue, SqlValue => sql::Value);

impl From<SqlError> for sql::Error {
    fn from(error: SqlError) -> Self {
        match error {
            SqlError::Invalid(text) => Self::Invalid(text),
            SqlError::Refused { sqlstate, reason } => {
                Self::Refused(sql::Refusal { sqlstate, reason })
            }
            SqlError::Unavailable(text) | SqlError::InDoubt(text) => Self::Unavailable(text),
            SqlError::TooLarge(text) => Self::Other(text),
        }
    }
}
