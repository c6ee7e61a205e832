//! What `caddis check` finds in each database that a pipeline may use. It changes nothing.

use std::net::IpAddr;

use futures_util::future::join_all;
use tokio::runtime::Handle;

use super::check::{Finding, Level};
use crate::config::{Config, DatabaseAccess, SslMode};
use crate::model::text;
use crate::postgres::{Inspection, Ledger, Pool};

/// The first with `ROLLBACK AND CHAIN`.
const OLDEST_VERSION: i64 = 120_000;

/// A database whose secrets cannot be read here is left out. `check` has said so already.
pub async fn check(config: &Config) -> Vec<Finding> {
    let is_granted = |name: &&str| config.pipelines.values().any(|it| it.allow.has_database(name));
    let unused = config.databases.keys().map(|name| &**name).filter(|name| !is_granted(name));
    let mut findings = Vec::from_iter(unused.map(|name| {
        Level::Warning.says(format!("no pipeline lists database `{name}` under `allow.sql`"))
    }));
    let mut uses = Vec::new();
    for (name, pipeline) in &config.pipelines {
        let accesses = config.database_accesses(name).unwrap_or_default();
        uses.extend(accesses.into_iter().map(|access| (access, pipeline.once.is_some())));
    }
    let each = config.databases.keys().map(async |name| {
        let uses = Vec::from_iter(uses.iter().filter(|(access, _)| access.name == **name));
        let (access, _) = uses.first()?;
        let connections = uses.iter().map(|(access, _)| access.max_connections).sum();
        let has_once = uses.iter().any(|(_, has_once)| *has_once);
        Some(match Pool::shared(access, &Handle::current()).inspect().await {
            Ok(found) => judge(access, &found, connections, has_once),
            Err(error) => vec![Level::Error.says(error.to_string())],
        })
    });
    findings.extend(join_all(each).await.into_iter().flatten().flatten());
    findings
}

fn is_local(host: &str) -> bool {
    host == "localhost"
        || host.starts_with('/')
        || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

fn judge(
    access: &DatabaseAccess,
    found: &Inspection,
    connections: usize,
    has_once: bool,
) -> Vec<Finding> {
    let (url, Inspection { role, version, max_connections, .. }) = (&access.url, found);
    let mut findings = Vec::new();
    let mut add = |level: Level, text: String| {
        findings.push(level.says(format!("database `{}` {text}", access.name)));
    };
    let (tls, count) = (
        if found.is_encrypted { "with" } else { "without" },
        text::count(connections, "connection"),
    );
    add(
        Level::Ok,
        format!("is PostgreSQL {version}, reached as {role} {tls} TLS; a host opens up to {count}"),
    );
    if found.version_number < OLDEST_VERSION {
        add(Level::Error, "is too old; Caddis needs PostgreSQL 12 or later".into());
    }
    if connections as i64 > *max_connections {
        let fix = "lower `max_connections`, unless you connect through a pooler";
        add(Level::Warning, format!("takes only {max_connections} connections; {fix}"));
    }
    let is_verified = url.ssl_mode >= SslMode::Require && access.roots.is_some()
        || url.ssl_mode == SslMode::VerifyFull;
    if !is_verified && !url.hosts.iter().all(|(host, _)| is_local(host)) {
        let fix = "add sslmode=verify-full to its URL";
        add(
            Level::Warning,
            format!(
                "is not verified by its certificate, so anyone on the network path can impersonate \
             it; {fix}"
            ),
        );
    }
    if found.is_superuser {
        let fix = "give Caddis a role with only the privileges that the handlers need";
        add(
            Level::Warning,
            format!("lets handlers do anything, since {role} is a superuser; {fix}"),
        );
    }
    if found.is_read_only {
        let level = if has_once { Level::Error } else { Level::Note };
        add(level, "takes no writes; to write, point its URL at the primary".into());
    }
    let grant = |what: &str, table: &str| format!("GRANT {what} ON {table} TO {role};");
    match &found.ledger {
        _ if !has_once => {}
        Ledger::Missing { may_create: true } if access.may_create_table => {
            add(Level::Note, "has no table caddis_handled yet; a host will create it".into());
        }
        Ledger::Missing { .. } => {
            let why = match access.may_create_table {
                true => format!("{role} lacks the privilege CREATE on its schema"),
                false => "provision = false".into(),
            };
            let (create, grant) =
                (Ledger::CREATE.join("; "), grant(Ledger::PRIVILEGES, "caddis_handled"));
            add(
                Level::Error,
                format!("has no table caddis_handled, and {why}; run: {create}; {grant}"),
            );
        }
        Ledger::Present { name, lacking_columns, .. } if !lacking_columns.is_empty() => {
            add(
                Level::Error,
                format!("has a table {name} that lacks {lacking_columns}; rename it"),
            );
        }
        Ledger::Present { name, lacking_privileges: lacking, .. } if !lacking.is_empty() => {
            add(Level::Error, format!("denies {lacking} on {name}; run: {}", grant(lacking, name)));
        }
        Ledger::Present { .. } => {}
    }
    findings
}
