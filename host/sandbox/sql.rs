//! The host's side of `caddis:handler/sql`.

use super::bindings::sql;
use super::state::State;

impl sql::Host for State {
    async fn query(
        &mut self,
        database: String,
        _statement: String,
        _parameters: Vec<sql::Value>,
    ) -> Result<sql::Rows, sql::Error> {
        Err(sql::Error::Denied(self.calls.deny("database", "sql", &database).to_string()))
    }
}
