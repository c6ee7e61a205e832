//! One table of values, which every SDK sends to a real PostgreSQL and reads back.

use serde_json::{Value, json};

use super::cases::{Ending, send};
use super::probe::Probe;

/// The name under which each probe has a native value, a type, and PostgreSQL's own text for it.
const CASES: [(&str, &str, Option<&str>); 29] = [
    ("least", "bigint", Some("-9223372036854775808")),
    ("most", "bigint", Some("9223372036854775807")),
    ("odd", "bigint", Some("9007199254740993")),
    ("small", "smallint", Some("-7")),
    ("unsigned", "numeric", Some("18446744073709551615")),
    ("decimal", "numeric", Some("-12345678901234567890.1234567890")),
    ("long", "numeric", Some("1234567890.1234567")),
    ("real", "float8", Some("0.1")),
    ("infinite", "float8", Some("-Infinity")),
    ("text", "text", Some("é'\"\\{😀}\n")),
    ("no text", "text", Some("")),
    ("bytes", "bytea", Some(r"\x00ff5c")),
    ("no bytes", "bytea", Some(r"\x")),
    ("yes", "boolean", Some("true")),
    ("no", "boolean", Some("false")),
    ("time", "timestamptz", Some("2024-02-29 10:34:56.78+00")),
    ("microseconds", "timestamp", Some("2024-02-29 10:34:56.780012")),
    ("date", "date", Some("1969-07-20")),
    ("uuid", "uuid", Some("0af76519-16cd-43dd-8448-eb211c80319c")),
    ("object", "json", Some(r#"{"id":1800000000000000001,"é":[null]}"#)),
    ("list", "jsonb", Some(r#"[1.5, "a"]"#)),
    ("integers", "bigint[]", Some("{-9223372036854775808,NULL,7}")),
    ("texts", "text[]", Some(r#"{"NULL","","a,b","\"{\\} "}"#)),
    ("grid", "float8[]", Some("{{1.5,Infinity},{-2,1e+300}}")),
    ("booleans", "boolean[]", Some("{t,f}")),
    ("blobs", "bytea[]", Some(r#"{"\\x00ff","\\x"}"#)),
    ("times", "timestamptz[]", Some(r#"{"2024-02-29 10:34:56.78+00"}"#)),
    ("nothing", "bigint[]", Some("{}")),
    ("null", "bigint", None),
];

pub fn try_all(probe: &Probe) {
    let answer = |order: Value| probe.answer("values", &order).as_array().unwrap().clone();
    // Each way is tried alone, so that two mistakes cannot undo each other.
    let cases = CASES.map(|(name, kind, text)| {
        let literal = text.map_or("null".into(), |text| format!("'{}'", text.replace('\'', "''")));
        json!([
            name,
            format!("select $1::{kind}::text as v"),
            format!("select {literal}::{kind} as v")
        ])
    });
    let results = answer(json!({ "do": "round-trip", "cases": cases[..] }));
    assert_eq!(results, CASES.map(|(name, _, text)| json!([name, text, true])));

    // With no cast, text would be read as an integer, and a `double precision` would be rounded.
    let uncast = json!([["real", "select (3 * $1)::text as v", "select 0.1::float8 as v"]]);
    let results = answer(json!({ "do": "round-trip", "cases": uncast }));
    assert_eq!(results, [json!(["real", "0.3", true])]);

    probe.database.run("create table once (id text primary key)");
    let insert = |then: &str| json!({ "do": "insert", "then": then });
    assert_eq!(answer(insert("select 1")), [json!(1), json!("23505")]);
    let refused = send("values", &[insert("insert into once values (null)")]);
    probe.check(&refused.fails(Ending::Stated("reject", "sql-23502"), "sql", "null value"));
    assert_eq!(probe.database.count("once"), 1);
}
