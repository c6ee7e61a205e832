//! Text that stands in the file, or is a secret kept in the environment or in another file.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;
use toml::Value;

use super::{Config, ConfigError, DatabaseAccess, Mistake, read_text};
use crate::model::{Mask, Secret, concealed};

#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
pub enum Setting {
    Plain(String),
    /// A number, a date or a boolean, which means what was typed: 1.10 is not 1.1, nor +49 49.
    Bare(String),
    Env(String),
    File(PathBuf),
}

impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Mask::HIDDEN)
    }
}

impl TryFrom<Value> for Setting {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const WRONG: &str = "this is neither text nor a secret; \
                             write \"text\", { env = \"NAME\" } or { file = \"path\" }";
        match value {
            Value::String(text) => Ok(Self::Plain(text)),
            Value::Table(table) => match Vec::from_iter(table).as_slice() {
                [(kind, Value::String(name))] if kind == "env" => Ok(Self::Env(name.clone())),
                [(kind, Value::String(path))] if kind == "file" => Ok(Self::File(path.into())),
                [(kind, Value::String(text))] if kind == "text" => Ok(Self::Plain(text.clone())),
                _ => Err(WRONG),
            },
            Value::Array(_) => Err(WRONG),
            Value::Datetime(time) => Ok(Self::Bare(time.to_string())),
            scalar => Ok(Self::Bare(scalar.to_string())),
        }
    }
}

impl Setting {
    pub fn is_secret(&self) -> bool {
        matches!(self, Self::Env(_) | Self::File(_))
    }
}

/// A pipeline's `config` table and its databases, with their secrets read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GuestConfig {
    values: BTreeMap<String, Secret>,
    pub mask: Mask,
    /// The handler never sees these.
    pub databases: Vec<DatabaseAccess>,
}

impl GuestConfig {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(Secret::expose)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(key, value)| (&**key, value.expose()))
    }
}

impl Config {
    /// Secrets are read only here, so a command needs none that it does not use.
    pub(super) fn resolve(&self, key: &[&str], setting: &Setting) -> Result<Secret, ConfigError> {
        let fail = |problem: String, help: &str| self.explain(Mistake::new(key, problem, help));
        let text = match setting {
            Setting::Plain(text) => Ok(text.clone()),
            Setting::Bare(text) => Ok(self.source.written(key).unwrap_or(text).to_owned()),
            Setting::Env(name) => env::var(name).map_err(|error| {
                let state = match error {
                    VarError::NotPresent => "not set",
                    VarError::NotUnicode(_) => "not UTF-8",
                };
                let problem = format!("the environment variable {name} is {state}");
                fail(problem, "set it where Caddis runs")
            }),
            Setting::File(path) => {
                let path = self.locate(path);
                let text = read_text(&path).map_err(|problem| {
                    let problem = format!("cannot read {}: {problem}", path.display());
                    fail(problem, "paths are relative to the config file")
                })?;
                Ok(text.trim_end_matches(['\r', '\n']).to_owned())
            }
        }?;
        if text.is_empty() && setting.is_secret() {
            return Err(fail("the secret is empty".into(), "give it its value, or remove the key"));
        }
        if setting.is_secret() && matches!(key, ["nats", "domain" | "api_prefix" | "inbox_prefix"])
        {
            concealed::add(text.trim_end_matches('.'));
        }
        Ok(Secret::new(text))
    }

    pub fn guest_config(&self, pipeline: &str) -> Result<GuestConfig, ConfigError> {
        let databases = self.database_accesses(pipeline)?;
        Ok(GuestConfig { databases, ..self.read_config(pipeline, |_| true)? })
    }

    /// The table without its secrets, and with these values in place of the file's.
    pub fn test_config(
        &self,
        pipeline: &str,
        values: &BTreeMap<String, String>,
    ) -> Result<GuestConfig, ConfigError> {
        let mut config = self.read_config(pipeline, |setting| !setting.is_secret())?;
        config.values.extend(values.iter().map(|(key, value)| (key.clone(), Secret::new(value))));
        Ok(config)
    }

    fn read_config(
        &self,
        pipeline: &str,
        is_wanted: fn(&Setting) -> bool,
    ) -> Result<GuestConfig, ConfigError> {
        let mut values = BTreeMap::new();
        let mut secrets = Vec::new();
        let table = self.pipelines.get(pipeline).into_iter().flat_map(|p| &p.config);
        for (key, setting) in table.filter(|(_, setting)| is_wanted(setting)) {
            let value = self.resolve(&["pipelines", pipeline, "config", key], setting)?;
            if setting.is_secret() {
                secrets.push(value.clone());
            }
            values.insert(key.clone(), value);
        }
        Ok(GuestConfig { values, mask: Mask::new(&secrets), databases: Vec::new() })
    }
}
