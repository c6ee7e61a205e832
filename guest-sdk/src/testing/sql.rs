//! A fake database, which runs no SQL. It records each statement, and gives it the first queued
//! answer whose `part` occurs in its text. Any other statement returns no rows and changes one.

use std::cell::RefCell;

use crate::bindings::caddis::handler::sql::{Error, Refusal, Rows};
use crate::sql::{Parameters, Value, to_values};

/// A statement, as the host would receive it.
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// Its name in the config.
    pub database: String,
    /// The SQL.
    pub text: String,
    /// The values of `$1`, `$2` and so on.
    pub parameters: Vec<Value>,
}

type Answer = Result<Rows, Error>;

thread_local! {
    pub(super) static STATEMENTS: RefCell<Vec<Statement>> = RefCell::default();
    pub(super) static ANSWERS: RefCell<Vec<(String, Answer)>> = RefCell::default();
}

/// Queues rows.
pub fn respond(part: &str, columns: &[&str], rows: &[Parameters<'_>]) {
    let values = |row: &Parameters<'_>| {
        assert_eq!(row.len(), columns.len(), "a row needs one value for each column");
        to_values(row).unwrap_or_else(|error| panic!("{error}"))
    };
    let rows = Vec::from_iter(rows.iter().map(values));
    let columns = columns.iter().map(ToString::to_string).collect();
    queue(part, Ok(Rows { columns, affected: rows.len() as u64, rows }));
}

/// Queues a count of changed rows.
pub fn affect(part: &str, count: u64) {
    queue(part, changed(count));
}

/// Queues a refusal with PostgreSQL's code for it, such as `23505` for a unique violation.
pub fn refuse(part: &str, sqlstate: &str) {
    let reason = "the statement is refused".to_owned();
    queue(part, Err(Error::Refused(Refusal { sqlstate: sqlstate.into(), reason })));
}

/// Queues an outage.
pub fn no_answer(part: &str) {
    queue(part, Err(Error::Unavailable("no answer".to_owned())));
}

/// The statements that succeeded, oldest first, without those of a [`deliver`](super::deliver) that
/// failed.
pub fn statements() -> Vec<Statement> {
    STATEMENTS.with_borrow(Clone::clone)
}

fn changed(affected: u64) -> Answer {
    Ok(Rows { columns: Vec::new(), rows: Vec::new(), affected })
}

fn queue(part: &str, answer: Answer) {
    ANSWERS.with_borrow_mut(|answers| answers.push((part.into(), answer)));
}

pub(crate) fn query(database: &str, text: &str, parameters: &[Value]) -> Answer {
    let rows = ANSWERS.with_borrow_mut(|answers| {
        let found = answers.iter().position(|(part, _)| text.contains(part));
        found.map_or_else(|| changed(1), |index| answers.remove(index).1)
    })?;
    let statement =
        Statement { database: database.into(), text: text.into(), parameters: parameters.into() };
    STATEMENTS.with_borrow_mut(|statements| statements.push(statement));
    Ok(rows)
}
