//! Stands in for a pipeline's databases, and notes each statement. Nothing is ever committed.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::difference::Change;
use crate::config::Allow;
use crate::config::cases::{Cell, SqlCheck, SqlExchange};
use crate::model::{
    Database, Databases, Handled, Mask, Room, Rows, SqlError, SqlValue, Transaction,
};
use crate::postgres::{Pool, Rehearsal, check_statement};

/// Of the statements that are noted. Those beyond it still run.
const MAX_NOTED_BYTES: usize = 64 << 20;
const CHECK_MAY_TAKE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Sql {
    databases: Vec<Arc<StandIn>>,
    notes: Arc<Mutex<Notes>>,
}

#[derive(Default)]
struct Notes {
    statements: Vec<Statement>,
    bytes: usize,
    /// Each is used once.
    unused: Vec<SqlExchange>,
    changes: Vec<Change>,
    outage: Option<String>,
}

pub struct Statement {
    pub database: String,
    pub text: String,
    pub parameters: Vec<SqlValue>,
    /// The rows that it changed or returned.
    pub result: Result<u64, SqlError>,
}

struct StandIn {
    name: String,
    /// Without one, the answers are canned.
    real: Option<Arc<Rehearsal>>,
    notes: Arc<Mutex<Notes>>,
}

struct Noted {
    database: Arc<StandIn>,
    real: Option<Box<dyn Transaction>>,
}

fn show<'a>(values: impl IntoIterator<Item = &'a SqlValue>) -> String {
    format!("[{}]", Vec::from_iter(values.into_iter().map(ToString::to_string)).join(", "))
}

fn show_cells(cells: &[Cell]) -> String {
    show(cells.iter().map(|cell| &cell.0))
}

impl Sql {
    pub fn real(pools: &[Arc<Pool>]) -> Self {
        let real = |pool: &Arc<Pool>| Some(Arc::new(Rehearsal::new(pool.clone())));
        Self::of(pools.iter().map(|pool| (pool.access().name.clone(), real(pool))))
    }

    pub fn canned(allow: &Allow) -> Self {
        Self::of(allow.sql.iter().map(|name| (name.to_string(), None)))
    }

    fn of(databases: impl Iterator<Item = (String, Option<Arc<Rehearsal>>)>) -> Self {
        let notes = Arc::<Mutex<Notes>>::default();
        let stand_in = |(name, real)| Arc::new(StandIn { name, real, notes: notes.clone() });
        Self { databases: databases.map(stand_in).collect(), notes }
    }

    pub(super) fn databases(&self) -> Databases {
        self.databases.iter().map(|database| database.clone() as _).collect()
    }

    /// Forgets what it has noted.
    pub fn expect(&self, exchanges: &[SqlExchange]) {
        *self.notes.lock() = Notes { unused: exchanges.to_vec(), ..Notes::default() };
    }

    /// How the statements differed from those expected. After an early end, more would only follow.
    pub fn differences(&self, has_ended_well: bool) -> Vec<Change> {
        let notes = self.notes.lock();
        let unused = notes.unused.iter().filter(|_| has_ended_well);
        let unused =
            unused.filter_map(|it| Change::between("statement", Some(&it.statement), None));
        notes.changes.iter().cloned().chain(unused).collect()
    }

    /// Why a real database let a call down, if one did.
    pub fn outage(&self) -> Option<String> {
        self.notes.lock().outage.clone()
    }

    /// Runs a case's own statements. Their changes last until the end.
    pub async fn check(&self, checks: &[SqlCheck]) -> Vec<Change> {
        let mut changes = Vec::new();
        for SqlCheck { statement, database, rows } in checks {
            let is_it = |it: &&Arc<StandIn>| database.as_ref().is_none_or(|name| *name == it.name);
            let Some(real) = self.databases.iter().find(is_it).and_then(|it| it.real.clone())
            else {
                continue;
            };
            let running = async {
                let mut transaction = real.begin().await?;
                let found = transaction.query(statement, &[], None).await;
                transaction.commit(&[]).await.and(found)
            };
            let wanted =
                rows.as_ref().map(|rows| Vec::from_iter(rows.iter().map(|it| show_cells(it))));
            let wanted = wanted.map(|rows| format!("[{}]", rows.join(", ")));
            let Ok(found) = tokio::time::timeout(CHECK_MAY_TAKE, running).await else {
                changes.extend(Change::between(
                    statement,
                    Some("an answer"),
                    Some("none within 30s"),
                ));
                break;
            };
            let found = match found {
                Ok(_) if wanted.is_none() => continue,
                Ok(found) => {
                    format!("[{}]", Vec::from_iter(found.rows.iter().map(show)).join(", "))
                }
                Err(error) => error.to_string(),
            };
            changes.extend(Change::between(
                statement,
                wanted.as_deref().or(Some("ok")),
                Some(&found),
            ));
        }
        changes
    }

    /// Rolls everything back, and gives the statements since [`Self::expect`].
    pub async fn end(&self) -> Vec<Statement> {
        for real in self.databases.iter().filter_map(|database| database.real.as_ref()) {
            real.end().await;
        }
        std::mem::take(&mut self.notes.lock().statements)
    }
}

impl Statement {
    /// On one line, with its parameters, which may hold a secret.
    pub fn describe(&self) -> String {
        let text = Vec::from_iter(self.text.split_whitespace()).join(" ");
        let parameters =
            if self.parameters.is_empty() { String::new() } else { show(&self.parameters) };
        format!("{}: {text} {parameters}", self.database).trim_end().into()
    }
}

/// Compares two versions' statements in their order.
pub fn of_statements(old: &[Statement], new: &[Statement], mask: &Mask) -> Vec<Change> {
    const MOST: usize = 20;
    let at = |index: usize| {
        let sides = [old, new].map(|side| side.get(index).map(Statement::describe));
        let masked = sides.clone().map(|side| side.map(|text| mask.head(&text, text.len())));
        let at = format!("statement {}", index + 1);
        let hidden = || Change::between(&at, Some("(a secret)"), Some("(another)"));
        let shown = Change::between(&at, masked[0].as_deref(), masked[1].as_deref());
        shown.or_else(hidden).filter(|_| sides[0] != sides[1])
    };
    (0..old.len().max(new.len())).filter_map(at).take(MOST).collect()
}

impl Notes {
    fn answer(&mut self, database: &str, text: &str, given: &[SqlValue]) -> Result<Rows, SqlError> {
        check_statement(text, given)?;
        let Some(index) = self.unused.iter().position(|it| it.matches(database, text)) else {
            let next = self.unused.first().map(|it| &*it.statement);
            self.changes.extend(Change::between("statement", next, Some(text)));
            let problem = "the case has no answer to this statement; add one under `sql`";
            return Err(SqlError::Unavailable(problem.into()));
        };
        let exchange = self.unused.remove(index);
        if let Some(wanted) = &exchange.parameters {
            let at = format!("parameters of {}", exchange.statement);
            self.changes.extend(Change::between(at, Some(&show_cells(wanted)), Some(&show(given))));
        }
        match exchange {
            SqlExchange { no_answer: true, .. } => {
                Err(SqlError::Unavailable("no answer came".into()))
            }
            SqlExchange { sqlstate: Some(sqlstate), .. } => {
                Err(SqlError::Refused { reason: format!("refused with {sqlstate}"), sqlstate })
            }
            SqlExchange { columns, rows, affected, .. } => Ok(Rows {
                affected: affected.unwrap_or(if columns.is_empty() {
                    1
                } else {
                    rows.len() as u64
                }),
                rows: rows
                    .into_iter()
                    .map(|row| row.into_iter().map(|it| it.0).collect())
                    .collect(),
                columns,
            }),
        }
    }

    fn note_outage<T>(&mut self, result: &Result<T, SqlError>) {
        if let Err(SqlError::Unavailable(why)) = result {
            self.outage.get_or_insert_with(|| why.clone());
        }
    }
}

#[async_trait]
impl Database for StandIn {
    fn name(&self) -> &str {
        &self.name
    }

    async fn begin(self: Arc<Self>) -> Result<Box<dyn Transaction>, SqlError> {
        let Some(real) = self.real.clone() else {
            return Ok(Box::new(Noted { database: self, real: None }));
        };
        let real = real.begin().await;
        self.notes.lock().note_outage(&real);
        Ok(Box::new(Noted { database: self, real: Some(real?) }))
    }
}

#[async_trait]
impl Transaction for Noted {
    async fn query(
        &mut self,
        text: &str,
        parameters: &[SqlValue],
        room: Option<&dyn Room>,
    ) -> Result<Rows, SqlError> {
        let StandIn { name, notes, .. } = &*self.database;
        let answer = match &mut self.real {
            Some(real) => real.query(text, parameters, room).await,
            None => notes.lock().answer(name, text, parameters),
        };
        let notes = &mut *notes.lock();
        notes.note_outage(&answer);
        notes.bytes += text.len() + parameters.iter().map(SqlValue::weight).sum::<usize>();
        if notes.bytes <= MAX_NOTED_BYTES {
            let result = answer.as_ref().map(|rows| rows.affected).map_err(Clone::clone);
            let (database, text, parameters) = (name.clone(), text.into(), parameters.into());
            notes.statements.push(Statement { database, text, parameters, result });
        }
        answer
    }

    async fn claim(&mut self, _: &[Handled], _: &dyn Room) -> Result<Vec<Handled>, SqlError> {
        Ok(Vec::new())
    }

    async fn commit(self: Box<Self>, rows: &[Handled]) -> Result<(), SqlError> {
        let Some(real) = self.real else { return Ok(()) };
        real.commit(rows).await
    }

    async fn roll_back(self: Box<Self>) -> Result<(), SqlError> {
        let Some(real) = self.real else { return Ok(()) };
        real.roll_back().await
    }
}
