//! Commands for SQL. After a statement, ` | ` and a JSON array give its parameters. In both, `SEMI`
//! stands for `;`, `NUMBER` for the message's number, and `NONCE` for one that differs in each run.

use caddis_sdk::bindings::caddis::handler::sql::{self, Error, Rows};
use caddis_sdk::sql::{Database, ToValue};
use caddis_sdk::{Message, Output, Result};
use serde_json::{Value, json};

use crate::{Words, echo, runs, stores, with_secret};

/// Says whether the verb is one of these. `VERB@NAME` uses another database than `main`.
pub fn obey(
    message: &Message,
    verb: &str,
    words: Words<'_>,
    outputs: &mut Vec<Output>,
) -> Result<bool> {
    let (verb, database) = verb.split_once('@').unwrap_or((verb, "main"));
    if !matches!(verb, "sql" | "query" | "try") {
        return Ok(false);
    }
    let mut text =
        with_secret(words.0).replace("SEMI", ";").replace("NONCE", &stores::nonce().to_string());
    if text.contains("NUMBER") {
        text = text.replace("NUMBER", &runs::number(message)?.to_string());
    }
    let (statement, parameters) = text.split_once(" | ").unwrap_or((&text, "[]"));
    let parameters: Vec<Value> = serde_json::from_str(parameters).unwrap_or_default();
    let parameters = Vec::from_iter(parameters.iter().map(to_sql));
    match verb {
        // An error ends the call as the SDK has it.
        "sql" => {
            let parameters = Vec::from_iter(parameters.iter().map(|it| it as &dyn ToValue));
            Database::new(database).execute(statement, &parameters)?;
        }
        // These go on after an error. The first also echoes the answer.
        "query" => {
            outputs.push(echo(message, to_json(sql::query(database, statement, &parameters)))?)
        }
        _ => _ = sql::query(database, statement, &parameters),
    }
    Ok(true)
}

/// An array is bytes.
fn to_sql(value: &Value) -> sql::Value {
    match value {
        Value::Bool(value) => sql::Value::Boolean(*value),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => sql::Value::Integer(whole),
            None => sql::Value::Real(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => sql::Value::Text(text.clone()),
        Value::Array(_) => {
            sql::Value::Bytes(serde_json::from_value(value.clone()).unwrap_or_default())
        }
        _ => sql::Value::Null,
    }
}

fn to_json(answer: std::result::Result<Rows, Error>) -> Value {
    let cell = |value: &sql::Value| match value {
        sql::Value::Null => Value::Null,
        sql::Value::Boolean(value) => json!(value),
        sql::Value::Integer(value) => json!(value),
        sql::Value::Real(value) => json!(value),
        sql::Value::Text(value) => json!(value),
        sql::Value::Bytes(value) => json!(value),
    };
    let (error, reason) = match answer {
        Ok(Rows { columns, rows, affected }) => {
            let rows = Vec::from_iter(
                rows.iter().take(100).map(|row| Vec::from_iter(row.iter().map(cell))),
            );
            return json!({ "columns": columns, "rows": rows, "affected": affected });
        }
        Err(Error::Refused(refusal)) => (refusal.sqlstate, refusal.reason),
        Err(Error::Denied(reason)) => ("denied".into(), reason),
        Err(Error::Invalid(reason)) => ("invalid".into(), reason),
        Err(Error::Unavailable(reason)) => ("unavailable".into(), reason),
        Err(Error::Other(reason)) => ("other".into(), reason),
    };
    json!({ "error": error, "reason": reason })
}
