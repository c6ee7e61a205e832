//! What `caddis check` asks a database. It changes nothing.

use std::sync::Arc;

use tokio::time::timeout;

use super::answer::Trouble;
use super::connection::Connection;
use super::handled;
use super::pool::Pool;
use crate::model::{SqlError, SqlValue};

pub struct Inspection {
    pub version: String,
    /// Such as 150004 for 15.4.
    pub version_number: i64,
    /// Quoted for a statement.
    pub role: String,
    pub is_superuser: bool,
    pub is_read_only: bool,
    pub is_encrypted: bool,
    /// The least of the server's, the database's and the role's limits.
    pub max_connections: i64,
    pub ledger: Ledger,
}

/// The table `caddis_handled`.
pub enum Ledger {
    Missing { may_create: bool },
    Present { name: String, lacking_privileges: String, lacking_columns: String },
}

impl Ledger {
    pub const CREATE: [&str; 2] = handled::CREATE;
    pub const PRIVILEGES: &str = "SELECT, INSERT, UPDATE, DELETE";
}

const ABOUT_THE_SERVER: &str = "SELECT split_part(current_setting('server_version'), ' ', 1), \
    current_setting('server_version_num')::int, quote_ident(current_user), rolsuper, \
    current_setting('transaction_read_only') = 'on', \
    least(current_setting('max_connections')::int, nullif(rolconnlimit, -1), nullif(datconnlimit, -1)), \
    coalesce(has_schema_privilege(current_schema(), 'CREATE'), false) \
    FROM pg_roles, pg_database WHERE rolname = current_user AND datname = current_database()";

const ABOUT_THE_TABLE: &str = "SELECT array_to_string(ARRAY (\
    SELECT p FROM unnest(string_to_array($2, ', ')) p WHERE NOT has_table_privilege($1::text, p)), ', '), \
    array_to_string(ARRAY (SELECT c FROM unnest('{pipeline,key,message,handled_at,version,outputs}'::text[]) c \
    WHERE c NOT IN (SELECT attname::text FROM pg_attribute WHERE attrelid = $1::text::regclass)), ', ')";

impl Pool {
    pub async fn inspect(self: &Arc<Self>) -> Result<Inspection, SqlError> {
        let mut transaction = self.transaction().await?;
        let limit = self.access().url.connect_timeout;
        let found = timeout(limit, inspect(&mut transaction.connection)).await;
        found.map_err(|_| self.outage("it does not answer"))?.map_err(|it| self.outage(it))
    }
}

async fn inspect(connection: &mut Connection) -> Result<Inspection, Trouble> {
    use SqlValue::{Boolean, Integer, Text};
    let strange = || Trouble::Lost(std::io::Error::other("it does not answer as PostgreSQL does"));
    let row = connection.run(ABOUT_THE_SERVER, &[]).await?.rows.concat();
    let [
        Text(version),
        Integer(version_number),
        Text(role),
        Boolean(is_superuser),
        Boolean(is_read_only),
        Integer(max_connections),
        Boolean(may_create),
    ] = <[_; 7]>::try_from(row).map_err(|_| strange())?
    else {
        return Err(strange());
    };
    let ledger = match handled::find(connection).await? {
        None => Ledger::Missing { may_create },
        Some(name) => {
            let parameters = [(*name).into(), Ledger::PRIVILEGES.into()];
            let row = connection.run(ABOUT_THE_TABLE, &parameters).await?.rows.concat();
            let Ok([Text(lacking_privileges), Text(lacking_columns)]) = <[_; 2]>::try_from(row)
            else {
                return Err(strange());
            };
            Ledger::Present { name: name.to_string(), lacking_privileges, lacking_columns }
        }
    };
    Ok(Inspection {
        version,
        version_number,
        role,
        is_superuser,
        is_read_only,
        is_encrypted: connection.is_encrypted,
        max_connections,
        ledger,
    })
}
