//! Sends Rust's values to PostgreSQL and reads them back.

use std::time::{Duration, UNIX_EPOCH};

use caddis_sdk::Result;
use caddis_sdk::sql::{Database, Json, Row, ToValue};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const MAIN: Database = Database::new("main");

/// A native value, and whether a row's column `v` reads as that.
trait Native: ToValue {
    fn is_in(&self, row: &Row) -> Result<bool>;
}

impl<T: ToValue + DeserializeOwned + PartialEq> Native for T {
    fn is_in(&self, row: &Row) -> Result<bool> {
        Ok(row.get::<T>("v")? == *self)
    }
}

fn native(name: &str) -> Result<Box<dyn Native>> {
    let text = |text: &str| Box::new(text.to_owned());
    let time = UNIX_EPOCH + Duration::from_millis(1_709_202_896_780);
    Ok(match name {
        "least" => Box::new(i64::MIN),
        "most" => Box::new(i64::MAX),
        "odd" => Box::new(9_007_199_254_740_993_i64),
        "small" => Box::new(-7_i16),
        "unsigned" => Box::new(u64::MAX),
        "decimal" => text("-12345678901234567890.1234567890"),
        "long" => Box::new(1_234_567_890.123_456_7),
        "real" => Box::new(0.1),
        "infinite" => Box::new(f64::NEG_INFINITY),
        "text" => text("é'\"\\{😀}\n"),
        "no text" => text(""),
        "bytes" => Box::new(vec![0_u8, 255, 92]),
        "no bytes" => Box::new(Vec::<u8>::new()),
        "yes" => Box::new(true),
        "no" => Box::new(false),
        "time" => Box::new(time),
        "microseconds" => Box::new(time + Duration::from_micros(12)),
        "date" => text("1969-07-20"),
        "uuid" => text("0af76519-16cd-43dd-8448-eb211c80319c"),
        "object" => Box::new(Json(json!({ "id": 1_800_000_000_000_000_001_i64, "é": [null] }))),
        "list" => Box::new(Json(json!([1.5, "a"]))),
        "integers" => Box::new(vec![Some(i64::MIN), None, Some(7)]),
        "texts" => Box::new(["NULL", "", "a,b", "\"{\\} "].map(String::from)),
        "grid" => Box::new([[1.5, f64::INFINITY], [-2.0, 1e300]]),
        "booleans" => Box::new([true, false]),
        "blobs" => Box::new([vec![0_u8, 255], vec![]]),
        "times" => Box::new([time]),
        "nothing" => Box::new(Vec::<i64>::new()),
        "null" => Box::new(None::<i64>),
        _ => return Err(format!("no value is called {name}").into()),
    })
}

pub fn round_trip(cases: Vec<[String; 3]>) -> Result<Vec<Value>> {
    let mut results = Vec::new();
    for [name, going_in, coming_out] in cases {
        let value = native(&name)?;
        let arrived: Option<String> = MAIN.first_as(&going_in, &[&&*value])?.flatten();
        let row = MAIN.first(&coming_out, &[])?.ok_or("no row")?;
        results.push(json!([name, arrived, value.is_in(&row)?]));
    }
    Ok(results)
}

/// Goes on after a duplicate, and then fails as the order's statement does.
pub fn insert(id: &str, then: &str) -> Result<Value> {
    let insert = || MAIN.execute("insert into once values ($1)", &[&id]);
    let counts = match (insert()?, insert()) {
        (count, Err(error)) if error.is_unique_violation() => json!([count, error.sqlstate()]),
        (count, second) => json!([count, second?]),
    };
    MAIN.execute(then, &[])?; // fails: sql
    Ok(counts)
}
