//! The settings `state` and `timers`. Each is a switch or a table, as is `once`.

use std::fmt;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Key, Order, Period, Pipeline, Size};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StateSettings {
    /// How long a value is kept after it was set. By default it never expires.
    pub ttl: Option<Period>,
    /// The largest size of one value, up to 8 MiB.
    pub max_value: Size,
    /// The size limit of the stream that stores the values. By default it has none.
    pub max_bytes: Option<Size>,
}

impl StateSettings {
    pub const LARGEST_VALUE: Size = Size(8 << 20);
}

impl Default for StateSettings {
    fn default() -> Self {
        Self { ttl: None, max_value: Size(256 << 10), max_bytes: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TimerSettings {
    /// The size limit of the stream that stores waiting timers. By default it has none.
    pub max_bytes: Option<Size>,
}

impl Pipeline {
    pub fn order_key(&self) -> Option<&Key> {
        if let Some(Order::By(key)) = &self.order { Some(key) } else { None }
    }

    /// From one look at the stream of timers to the next, a flow may use one share of its room, since
    /// others write too.
    pub fn timer_shares(&self) -> u64 {
        32 + u64::from(self.partitions.unwrap_or(0))
    }

    /// A larger one might never fit in a share.
    pub fn largest_timer(&self) -> Option<Size> {
        Some(Size(self.timers?.max_bytes?.0 / (2 * self.timer_shares())))
    }

    pub fn has_state_or_timers(&self) -> bool {
        self.state.is_some() || self.timers.is_some()
    }

    /// Whether each key has a record, for its value or for its named timers and reminders.
    pub fn has_records(&self) -> bool {
        self.state.is_some() || self.timers.is_some() && self.order_key().is_some()
    }
}

impl fmt::Display for StateSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "values up to {}", self.max_value)?;
        self.ttl.iter().try_for_each(|ttl| write!(f, ", for {ttl}"))?;
        self.max_bytes.iter().try_for_each(|most| write!(f, ", {most} in all"))
    }
}

impl fmt::Display for TimerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("on")?;
        self.max_bytes.iter().try_for_each(|most| write!(f, ", {most} in all"))
    }
}

/// The settings of something that `true` turns on with its defaults.
pub(super) trait Switched: Default {
    /// A table of these settings, for an error to show.
    const EXAMPLE: &str;
}

impl Switched for StateSettings {
    const EXAMPLE: &str = "{ ttl = \"30d\" }";
}

impl Switched for TimerSettings {
    const EXAMPLE: &str = "{ max_bytes = \"1GiB\" }";
}

/// Reads `true` as the defaults, and `false` as nothing.
pub(super) fn switch<'de, D, T>(from: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Switched,
{
    struct Switch<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de> + Switched> Visitor<'de> for Switch<T> {
        type Value = Option<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "true, false or a table such as {}", T::EXAMPLE)
        }

        fn visit_bool<E: Error>(self, is_on: bool) -> Result<Self::Value, E> {
            Ok(is_on.then(T::default))
        }

        fn visit_map<M: MapAccess<'de>>(self, table: M) -> Result<Self::Value, M::Error> {
            T::deserialize(MapAccessDeserializer::new(table)).map(Some)
        }
    }

    from.deserialize_any(Switch(PhantomData))
}

pub(super) fn switch_schema<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({ "anyOf": [{ "type": "boolean" }, generator.subschema_for::<T>()] })
}
