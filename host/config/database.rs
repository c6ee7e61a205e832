//! The `[databases.NAME]` table, and a pipeline's `once`.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::diagnostic::closest;
use super::stores::Switched;
use super::values::between;
use super::{
    Config, ConfigError, Key, Mistake, Mode, Period, Pipeline, PostgresUrl, Setting, read_text,
};
use crate::model::Secret;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table, such as [databases.main]")]
pub struct Database {
    /// The address, as postgres://USER:PASSWORD@HOST/DATABASE. It may have libpq's parameters.
    url: Setting,
    /// The password, which replaces any in the URL.
    password: Option<Setting>,
    /// The most connections that each host opens. Pipelines share them in proportion to their
    /// `concurrency`.
    #[serde(default = "usual_connections", deserialize_with = "between::<_, _, 1, 10_000>")]
    #[schemars(range(min = 1, max = 10_000))]
    max_connections: usize,
    /// The isolation level of every transaction. The default is the server's.
    isolation: Option<Isolation>,
}

fn usual_connections() -> usize {
    32
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Once {
    /// The part of a message that identifies its work. Only one call commits for each key. By
    /// default each stored message counts separately.
    pub key: Key,
    /// How long the database remembers a key.
    pub keep: Period,
}

impl Default for Once {
    fn default() -> Self {
        Self { key: Key::Id, keep: Period::from_secs(30 * 86_400) }
    }
}

impl Switched for Once {
    const EXAMPLE: &str = "{ key = \"json:/id\" }";
}

impl fmt::Display for Once {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {}, for {}", self.key, self.keep)
    }
}

/// How one pipeline reaches one database, with the secrets and files read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatabaseAccess {
    pub name: String,
    /// The namespace and the pipeline, as `caddis_handled` has them.
    pub owner: String,
    pub url: PostgresUrl,
    /// PEM texts.
    pub roots: Option<Secret>,
    pub identity: Option<(Secret, Secret)>,
    /// The pipeline's share.
    pub max_connections: usize,
    pub isolation: Option<Isolation>,
    /// That of the pipeline's calls.
    pub timeout: Duration,
    pub may_create_table: bool,
}

impl Pipeline {
    /// Whether a call that succeeds may have committed to a database.
    pub fn has_databases(&self) -> bool {
        !self.allow.sql.is_empty()
    }
}

impl Config {
    /// One for each of the pipeline's grants.
    pub fn database_accesses(&self, pipeline: &str) -> Result<Vec<DatabaseAccess>, ConfigError> {
        let Some(settings) = self.pipelines.get(pipeline) else { return Ok(Vec::new()) };
        let granted = self.databases.iter().filter(|(name, _)| settings.allow.sql.contains(name));
        granted.map(|(name, database)| self.access(name, database, pipeline, settings)).collect()
    }

    fn access(
        &self,
        name: &str,
        database: &Database,
        pipeline: &str,
        settings: &Pipeline,
    ) -> Result<DatabaseAccess, ConfigError> {
        let key = ["databases", name, "url"];
        let mut url = PostgresUrl::parse(self.resolve(&key, &database.url)?.expose())
            .map_err(|problem| self.explain(wrong_url(name, problem)))?;
        if let Some(password) = &database.password {
            url.password = Some(self.resolve(&["databases", name, "password"], password)?);
        }
        let read = |parameter: &str, file: &Path| {
            read_text(&self.locate(file)).map(Secret::new).map_err(|problem| {
                let problem = format!("cannot read the file of {parameter}: {problem}");
                self.explain(Mistake::new(&key, problem, "paths are relative to the config file"))
            })
        };
        let identity = match &url.identity_files {
            Some((certificate, key)) => Some((read("sslcert", certificate)?, read("sslkey", key)?)),
            None => None,
        };
        let wanted: usize = self.users_of(name).map(|user| user.concurrency).sum();
        // Each has one, and the rest go by concurrency.
        let users = self.users_of(name).count();
        let spare = database.max_connections.min(wanted).saturating_sub(users);
        let share = spare * (settings.concurrency - 1) / (wanted - users).max(1);
        Ok(DatabaseAccess {
            name: name.into(),
            owner: format!("{}.{pipeline}", self.namespace.as_str()),
            roots: url.root_file.as_deref().map(|file| read("sslrootcert", file)).transpose()?,
            identity,
            url,
            max_connections: 1 + share,
            isolation: database.isolation,
            timeout: settings.limits.timeout.0,
            may_create_table: self.provision,
        })
    }

    fn users_of(&self, database: &str) -> impl Iterator<Item = &Pipeline> {
        self.pipelines.values().filter(move |it| it.allow.has_database(database))
    }
}

fn wrong_url(name: &str, problem: &str) -> Mistake {
    let (problem, help) = problem.split_once("; ").unwrap_or((problem, "correct the URL"));
    Mistake::new(&["databases", name, "url"], problem, help)
}

pub(super) fn mistakes(config: &Config) -> Vec<Mistake> {
    let mut found = Vec::new();
    for (name, database) in &config.databases {
        if let Setting::Plain(url) = &database.url {
            found.extend(PostgresUrl::parse(url).err().map(|problem| wrong_url(name, problem)));
        }
        let users = config.users_of(name).count();
        if database.max_connections < users {
            found.push(Mistake::new(
                &["databases", name, "max_connections"],
                format!("{users} pipelines use this database, and each needs a connection"),
                format!("write max_connections = {users} or more"),
            ));
        }
    }
    for (name, pipeline) in &config.pipelines {
        let mut at = |key: &[&str], problem: &str, help: &str| {
            found.push(Mistake::new(&[&["pipelines", &**name], key].concat(), problem, help));
        };
        let declared = Vec::from_iter(config.databases.keys().map(|name| &**name));
        for database in pipeline.allow.sql.iter().filter(|it| !config.databases.contains_key(*it)) {
            let add = format!("add a table [databases.{database}] with its `url`");
            let help = closest(database, &declared)
                .map_or(add.clone(), |meant| format!("did you mean `{meant}`? If not, {add}"));
            at(&["allow", "sql"], &format!("database `{database}` is not declared"), &help);
        }
        if pipeline.has_databases() && !config.states(name, "once") {
            at(
                &["allow", "sql"],
                "a message may be delivered twice, so a pipeline with a database must set `once`",
                "add `once = true` to commit once for each message, `once = { key = \"json:/id\" }` \
                 for each key, or `once = false` if the statements are safe to repeat",
            );
        }
        let Some(once) = &pipeline.once else { continue };
        if let Some(problem) = obstacle_to_once(pipeline) {
            at(&["once"], problem, "write `once = false`, or remove what it conflicts with");
        }
        if once.keep < Period::from_secs(1) {
            at(&["once", "keep"], &format!("{} is too short", once.keep), "write \"1s\" or more");
        }
    }
    found
}

fn obstacle_to_once(pipeline: &Pipeline) -> Option<&'static str> {
    Some(match pipeline.allow.sql.len() {
        0 => "`once` records what has committed in a database, and `allow.sql` names none",
        2.. => "`once` needs one transaction, and two databases cannot commit together",
        _ if pipeline.state.is_some() => {
            "`state` is kept on the broker, which cannot commit together with a database"
        }
        _ if !pipeline.has_retries() => {
            "this pipeline never gets a message again, so a crash after a commit would lose its outputs"
        }
        _ if pipeline.mode == Mode::Ephemeral => {
            "mode = \"ephemeral\" delivers each message to every host, but `once` would let only \
             one host run it"
        }
        _ => return None,
    })
}
