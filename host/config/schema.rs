//! The file's JSON Schema. Tables derive theirs; these are the values that parse themselves.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Serialize, Serializer};

use super::nats::Urls;
use super::{
    Config, Filter, Key, Name, Order, Origin, Period, Rate, Setting, Size, Start, StreamName,
};

impl Config {
    /// In draft 7, which every TOML editor reads.
    pub fn schema() -> Schema {
        SchemaSettings::draft07().into_generator().into_root_schema_for::<Self>()
    }
}

macro_rules! schemas {
    ($generator:ident: $($name:ident => $schema:tt)*) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            #[allow(unused_variables, reason = "only some refer to others")]
            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

schemas! { generator:
    Period => { "type": "string", "pattern": "[0-9] *[A-Za-zµ]", "examples": ["500ms", "30s", "1m 30s", "7d"] }
    Size => { "type": ["string", "integer"], "examples": ["64 MB", "128MiB"] }
    Rate => { "type": "string", "pattern": "/", "examples": ["100/s", "20/min", "5/10s"] }
    Name => { "type": "string", "pattern": "^[A-Za-z0-9_-]{1,128}$" }
    StreamName => { "type": "string", "pattern": r"^[^\s.*>/\\]{1,255}$" }
    Filter => { "type": "string", "pattern": r"^[^\s,]+$", "examples": ["orders.created", "orders.>"] }
    Origin => { "type": "string", "pattern": "://", "examples": ["https://api.example.com", "https://*.example.com", "https://*:*"] }
    Key => {
        "type": "string",
        "pattern": "^(id$|subject$|subject:|header:|json:)",
        "examples": ["id", "subject", "subject:2", "header:Idempotency-Key", "json:/customer/id"],
    }
    Start => { "type": ["string", "integer"], "examples": ["all", "new", "last", "last-per-subject"] }
    Order => { "anyOf": [{ "const": "strict" }, only("key", generator.subschema_for::<Key>())] }
    Setting => { "anyOf": [
        { "type": ["string", "number", "boolean"] },
        only("env", generator.subschema_for::<String>()),
        only("text", generator.subschema_for::<String>()),
        only("file", generator.subschema_for::<String>()),
    ] }
    Urls => { "anyOf": [generator.subschema_for::<Setting>(), generator.subschema_for::<Vec<Setting>>()] }
}

/// A table with this one key.
fn only(key: &str, value: Schema) -> Schema {
    json_schema!({
        "type": "object",
        "properties": { key: value },
        "required": [key],
        "additionalProperties": false,
    })
}

// These two give the schema its defaults.
impl Serialize for Period {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}
