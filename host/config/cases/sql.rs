//! The statements that a case expects, and the answers that they get.

use serde::Deserialize;
use toml::Value;

use super::Fault;
use crate::config::Pipeline;
use crate::model::SqlValue;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as { statement = \"insert into orders\" }")]
pub struct SqlExchange {
    /// A part of it. Case and the length of white space do not count.
    pub statement: String,
    pub database: Option<String>,
    pub parameters: Option<Vec<Cell>>,
    #[serde(default)]
    pub columns: Vec<String>,
    #[serde(default)]
    pub rows: Vec<Vec<Cell>>,
    pub affected: Option<u64>,
    /// Refuses the statement with this code.
    pub sqlstate: Option<String>,
    #[serde(default)]
    pub no_answer: bool,
}

/// A statement of the case's own, on a real database.
#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table, such as { statement = \"select 1\", rows = [[1]] }"
)]
pub struct SqlCheck {
    pub statement: String,
    pub database: Option<String>,
    pub rows: Option<Vec<Vec<Cell>>>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Cell(pub SqlValue);

impl TryFrom<Value> for Cell {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const WRONG: &str = "this is not a value of SQL; \
            write text, a number, true or false, {} for null, or { hex = \"00ff\" } for bytes";
        Ok(Self(match value {
            Value::String(text) => SqlValue::Text(text),
            Value::Integer(number) => SqlValue::Integer(number),
            Value::Float(number) => SqlValue::Real(number),
            Value::Boolean(value) => SqlValue::Boolean(value),
            Value::Table(table) => match Vec::from_iter(table).as_slice() {
                [] => SqlValue::Null,
                [(kind, Value::String(digits))] if kind == "hex" => {
                    SqlValue::Bytes(hex::decode(digits).map_err(|_| WRONG)?)
                }
                _ => return Err(WRONG),
            },
            Value::Datetime(_) | Value::Array(_) => return Err(WRONG),
        }))
    }
}

impl SqlExchange {
    pub fn matches(&self, database: &str, statement: &str) -> bool {
        let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ").to_lowercase();
        self.database.as_ref().is_none_or(|name| name == database)
            && words(statement).contains(&words(&self.statement))
    }
}

/// `is_real` is the case's `database`.
pub(super) fn fit_to<'a>(
    (name, pipeline): (&str, &Pipeline),
    is_real: bool,
    exchanges: impl Iterator<Item = &'a SqlExchange>,
    checks: impl Iterator<Item = &'a SqlCheck>,
) -> Result<(), Fault> {
    let may_use = |database: Option<&str>| match database {
        Some(database) if !pipeline.allow.has_database(database) => Err((
            format!("pipeline `{name}` may not use database `{database}`"),
            "correct the name, or list it under `allow.sql`",
        )),
        None if !pipeline.has_databases() => {
            Err((format!("pipeline `{name}` has no database"), "list one under `allow.sql`"))
        }
        _ => Ok(()),
    };
    if is_real {
        may_use(None)?;
    }
    for SqlExchange { database, columns, rows, affected, sqlstate, no_answer, .. } in exchanges {
        may_use(database.as_deref())?;
        let answers = [!columns.is_empty() || affected.is_some(), sqlstate.is_some(), *no_answer];
        if is_real {
            let help = "remove `sql`, or `database = true`";
            return Err((
                "`sql` gives made-up answers, but this case uses a real database".into(),
                help,
            ));
        } else if answers.into_iter().filter(|is_given| *is_given).count() > 1 {
            let help = "keep only one of `rows`, `sqlstate` and `no_answer`";
            return Err(("a statement has two answers".into(), help));
        } else if rows.iter().any(|row| row.len() != columns.len()) {
            return Err(("a row does not fit `columns`".into(), "give it one value for each"));
        }
    }
    for check in checks {
        may_use(check.database.as_deref())?;
        if !is_real {
            let problem = "`sql_before` and `sql_after` need a real database";
            return Err((problem.into(), "add `database = true` to the case"));
        }
    }
    Ok(())
}
