//! From one value of a row to a Rust type. Most types come as text, and the type that is wanted
//! says how to read that.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{Error, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Error as _, IntoDeserializer, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};

use super::{Json, Value, array, time};
use crate::json::from_json;

/// By this name a [`Json`] asks a [`Cell`] for its text.
const JSON: &str = "caddis_sdk::sql::Json";
/// The name under which serde reads one.
pub const SYSTEM_TIME: &str = "SystemTime";

#[derive(Clone, Copy)]
pub struct Cell<'a>(pub &'a Value);

impl<'de> IntoDeserializer<'de, Error> for Cell<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn visit_all<'de, V: Visitor<'de>>(
    items: impl IntoIterator<Item: IntoDeserializer<'de, Error>>,
    visitor: V,
) -> Result<V::Value, Error> {
    SeqDeserializer::new(items.into_iter()).deserialize_any(visitor)
}

fn unreadable(text: &str, wanted: &dyn de::Expected) -> Error {
    Error::invalid_value(Unexpected::Str(&text[..text.floor_char_boundary(100)]), wanted)
}

/// A `numeric`, or an item of an array.
macro_rules! numbers_from_text {
    ($($method:ident $visit:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let Value::Text(text) = self.0 else { return self.deserialize_any(visitor) };
            let number = text.parse().map_err(|_| unreadable(text, &visitor))?;
            visitor.$visit(number)
        }
    )*};
}

impl<'de> Deserializer<'de> for Cell<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Boolean(value) => visitor.visit_bool(*value),
            Value::Integer(value) => visitor.visit_i64(*value),
            Value::Real(value) => visitor.visit_f64(*value),
            Value::Text(text) => visitor.visit_str(text),
            Value::Bytes(bytes) => visitor.visit_bytes(bytes),
        }
    }

    numbers_from_text! {
        deserialize_i8 visit_i8 deserialize_i16 visit_i16 deserialize_i32 visit_i32
        deserialize_i64 visit_i64 deserialize_i128 visit_i128 deserialize_u8 visit_u8
        deserialize_u16 visit_u16 deserialize_u32 visit_u32 deserialize_u64 visit_u64
        deserialize_u128 visit_u128 deserialize_f32 visit_f32 deserialize_f64 visit_f64
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Text(text) if matches!(&**text, "t" | "true") => visitor.visit_bool(true),
            Value::Text(text) if matches!(&**text, "f" | "false") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if *self.0 == Value::Null { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Bytes(bytes) => visit_all(bytes.iter().copied(), visitor),
            Value::Text(text) => match (array::read(text), array::read_bytes(text)) {
                (Some(items), _) => visit_all(items.iter().map(Cell), visitor),
                (_, Some(bytes)) => visit_all(bytes, visitor),
                _ => Err(unreadable(text, &"an array; for JSON, use `sql::Json`")),
            },
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if name == JSON {
            self.deserialize_any(visitor)
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::Text(text) if name == SYSTEM_TIME => {
                let since =
                    time::read(text).ok_or_else(|| unreadable(text, &"a time from 1970"))?;
                visit_all([since.as_secs(), since.subsec_nanos().into()], visitor)
            }
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("to read a column of JSON, wrap its type in `sql::Json`"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0 {
            Value::Text(label) => visitor.visit_enum(label.as_str().into_deserializer()),
            _ => self.deserialize_any(visitor),
        }
    }

    forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct tuple_struct identifier ignored_any
    }
}

/// From a row it parses the column's text. In any other format it is just a `T`.
impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_newtype_struct(JSON, JsonVisitor(PhantomData)).map(Json)
    }
}

struct JsonVisitor<T>(PhantomData<T>);

impl<'de, T: DeserializeOwned> Visitor<'de> for JsonVisitor<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        from_json(text.as_bytes()).map_err(E::custom)
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<T, D::Error> {
        T::deserialize(from)
    }
}
