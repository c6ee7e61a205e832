//! One row of a result, by its columns' names or as a whole.

use std::sync::Arc;

use serde::de::value::Error as ReadError;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};
use serde::{Deserializer, forward_to_deserialize_any};

use super::Value;
use super::cell::{Cell, SYSTEM_TIME};
use crate::{Error, ErrorKind};

/// One row of a result. Through `?`, a value that does not fit its Rust type means retry with code
/// `sql-invalid-row`, since the message is not at fault.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub(super) columns: Arc<[String]>,
    pub(super) values: Vec<Value>,
}

impl Row {
    /// The first column with this name. One that may be null needs an `Option`.
    pub fn get<T: DeserializeOwned>(&self, column: &str) -> Result<T, Error> {
        let (_, value) = self.iter().find(|(name, _)| *name == column).ok_or_else(|| {
            invalid(ReadError::custom(format!("it has no `{column}`, only {:?}", self.columns)))
        })?;
        T::deserialize(Cell(value)).map_err(|error| invalid(in_column(column, &error)))
    }

    /// The row as a struct, by its columns' names, or as a tuple. A row with one column can also be
    /// read as that column's type.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(Columns { row: self, next: 0 }).map_err(invalid)
    }

    /// Each column's name, and its value as the host gave it.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.columns.iter().map(String::as_str).zip(&self.values)
    }
}

fn invalid(error: ReadError) -> Error {
    Error::new(ErrorKind::Invalid, "sql-invalid-row", format!("cannot read the row: {error}"))
}

fn in_column(name: &str, error: &ReadError) -> ReadError {
    ReadError::custom(format!("column `{name}`: {error}"))
}

struct Columns<'a> {
    row: &'a Row,
    next: usize,
}

impl<'a> Columns<'a> {
    fn peek(&self) -> Option<(&'a String, &'a Value)> {
        self.row.columns.get(self.next).zip(self.row.values.get(self.next))
    }

    fn read<T>(
        &mut self,
        read: impl FnOnce(Cell<'a>) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        let (name, value) = self.peek().ok_or_else(|| ReadError::custom("too few columns"))?;
        self.next += 1;
        read(Cell(value)).map_err(|error| in_column(name, &error))
    }

    fn only<T>(
        mut self,
        read: impl FnOnce(Cell<'a>) -> Result<T, ReadError>,
    ) -> Result<T, ReadError> {
        match self.row.values.len() {
            1 => self.read(read),
            count => Err(ReadError::custom(format!("{count} columns need a struct or a tuple"))),
        }
    }
}

impl<'de> MapAccess<'de> for Columns<'_> {
    type Error = ReadError;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, ReadError> {
        // Of two columns with one name, the first counts.
        while self.peek().is_some_and(|(name, _)| self.row.columns[..self.next].contains(name)) {
            self.next += 1;
        }
        self.peek().map(|(name, _)| seed.deserialize(name.as_str().into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, ReadError> {
        self.read(|cell| seed.deserialize(cell))
    }
}

impl<'de> SeqAccess<'de> for Columns<'_> {
    type Error = ReadError;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, ReadError> {
        self.peek().map(|_| self.next_value_seed(seed)).transpose()
    }
}

macro_rules! from_only_column {
    ($($method:ident$(($($argument:ident: $kind:ty),*))?)*) => {$(
        fn $method<V: Visitor<'de>>(
            self,
            $($($argument: $kind,)*)?
            visitor: V,
        ) -> Result<V::Value, ReadError> {
            self.only(|cell| cell.$method($($($argument,)*)? visitor))
        }
    )*};
}

impl<'de> Deserializer<'de> for Columns<'_> {
    type Error = ReadError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        visitor.visit_map(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        match name {
            SYSTEM_TIME => self.only(|cell| cell.deserialize_struct(name, fields, visitor)),
            _ => visitor.visit_map(self),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        visitor.visit_seq(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        visitor.visit_seq(self)
    }

    from_only_column! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_i128 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_u128 deserialize_f32 deserialize_f64 deserialize_char deserialize_str
        deserialize_string deserialize_bytes deserialize_byte_buf deserialize_option deserialize_seq
        deserialize_newtype_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    forward_to_deserialize_any! { unit unit_struct map identifier ignored_any }
}
