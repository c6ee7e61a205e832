//! From Rust's values to a statement's parameters.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::{Value, array, time};
use crate::Error;
use crate::json::to_json;

/// What can be a parameter. Text is read as whatever type the statement needs, so pass a UUID, a
/// decimal or another crate's time as its `to_string()`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a parameter of a statement",
    label = "pass its `to_string()`, or wrap it in `sql::Json`"
)]
pub trait ToValue {
    /// The value as the host receives it.
    fn to_value(&self) -> Result<Value, Error>;

    /// Inside another array, it is one more dimension and takes no quotes.
    #[doc(hidden)]
    fn is_array(&self) -> bool {
        false
    }
}

/// A `json` or `jsonb` value, as a parameter or as a column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(to)
    }
}

impl<T: Serialize> ToValue for Json<T> {
    fn to_value(&self) -> Result<Value, Error> {
        String::from_utf8_lossy(&to_json(&self.0)?).to_value()
    }
}

macro_rules! convert {
    ($($($kind:ty),+ => |$it:ident| $value:expr;)*) => {$($(
        impl ToValue for $kind {
            fn to_value(&self) -> Result<Value, Error> {
                let $it = self;
                Ok($value)
            }
        }
    )+)*};
}

// `u8` is missing so that a list of them can be bytes, and not an array.
convert! {
    Value => |it| it.clone();
    bool => |it| Value::Boolean(*it);
    i8, i16, i32, u16, u32 => |it| Value::Integer((*it).into());
    i64 => |it| Value::Integer(*it);
    i128, isize, u64, u128, usize =>
        |it| i64::try_from(*it).map_or_else(|_| Value::Text(it.to_string()), Value::Integer);
    f64 => |it| Value::Real(*it);
    // Widened directly, 0.1 would become 0.10000000149011612.
    f32 => |it| Value::Real(it.to_string().parse().unwrap_or((*it).into()));
    str, String, Cow<'_, str>, char => |it| Value::Text(it.to_string());
    [u8], Vec<u8> => |it| Value::Bytes(it.to_vec());
    SystemTime => |it| Value::Text(time::write(*it));
    Duration => |it| Value::Text(format!("{}.{:06} seconds", it.as_secs(), it.subsec_micros()));
    serde_json::Value => |it| Json(it).to_value()?;
}

impl<const N: usize> ToValue for [u8; N] {
    fn to_value(&self) -> Result<Value, Error> {
        self[..].to_value()
    }
}

impl<T: ToValue + ?Sized> ToValue for &T {
    fn to_value(&self) -> Result<Value, Error> {
        T::to_value(self)
    }

    fn is_array(&self) -> bool {
        T::is_array(self)
    }
}

impl<T: ToValue> ToValue for Option<T> {
    fn to_value(&self) -> Result<Value, Error> {
        self.as_ref().map_or(Ok(Value::Null), T::to_value)
    }

    fn is_array(&self) -> bool {
        self.as_ref().is_some_and(T::is_array)
    }
}

macro_rules! arrays {
    ($($list:ty $(, $length:ident)?;)*) => {$(
        impl<T: ToValue $(, const $length: usize)?> ToValue for $list {
            fn to_value(&self) -> Result<Value, Error> {
                array::write(self).map(Value::Text)
            }

            fn is_array(&self) -> bool {
                true
            }
        }
    )*};
}

arrays!([T]; Vec<T>; [T; N], N;);

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Boolean(one), Self::Boolean(other)) => one == other,
            (Self::Integer(one), Self::Integer(other)) => one == other,
            (Self::Real(one), Self::Real(other)) => one == other,
            (Self::Text(one), Self::Text(other)) => one == other,
            (Self::Bytes(one), Self::Bytes(other)) => one == other,
            _ => false,
        }
    }
}
