use std::time::{Duration, SystemTime, UNIX_EPOCH};

use caddis_sdk::sql::{Database, Json, Row, ToValue, Value};
use caddis_sdk::{Failure, Message, Result, testing};
use serde::Deserialize;

const DB: Database = Database::new("main");

fn row_of(value: impl ToValue) -> Row {
    testing::sql::respond("", &["v"], &[&[&value]]);
    DB.first("select", &[]).unwrap().unwrap()
}

fn text(value: impl ToValue) -> String {
    row_of(value).get("v").unwrap()
}

#[test]
fn the_first_of_two_columns_with_one_name_counts() {
    testing::sql::respond("join", &["id", "id", "n", "id"], &[&[&1, &2, &3, &4]]);
    let row = DB.first("select * from a join b on true", &[]).unwrap().unwrap();
    assert_eq!(row.get::<i64>("id").unwrap(), 1);
    assert_eq!(row.parse::<serde_json::Value>().unwrap(), serde_json::json!({ "id": 1, "n": 3 }));
    assert_eq!(row.parse::<(i64, i64)>().unwrap(), (1, 2));
}

#[test]
fn a_row_is_read_by_name_as_a_struct_or_as_a_tuple() {
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Status {
        Paid,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct Order {
        status: Status,
        id: u64,
        note: Option<String>,
        lines: Json<Vec<u8>>,
    }
    let columns = ["id", "status", "note", "lines", "unread"];
    testing::sql::respond("orders", &columns, &[&[&7, &"paid", &Value::Null, &"[1, 2]", &b"x"]]);
    assert_eq!(DB.first_as::<Order>("select * from others", &[]).unwrap(), None);
    let row = DB.first("select * from orders", &[]).unwrap().unwrap();
    let order = Order { status: Status::Paid, id: 7, note: None, lines: Json(vec![1, 2]) };
    assert_eq!(row.parse::<Order>().unwrap(), order);
    assert_eq!(row.parse::<(i8, String)>().unwrap(), (7, "paid".into()));
    assert_eq!(row_of("18446744073709551615").parse::<u64>().unwrap(), u64::MAX);

    for (error, words) in [
        (row.get::<i64>("di").unwrap_err(), "no `di`"),
        (row.get::<String>("note").unwrap_err(), "column `note`"),
        (row.get::<Vec<u8>>("lines").unwrap_err(), "sql::Json"),
        (row.parse::<(i8, i8)>().unwrap_err(), "column `status`"),
        (row.parse::<i64>().unwrap_err(), "5 columns"),
        (row_of("1.5").get::<i64>("v").unwrap_err(), "1.5"),
    ] {
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!((error.code(), error.sqlstate()), ("sql-invalid-row", None));
    }
}

#[test]
fn a_list_of_u8_is_bytes_even_when_it_is_empty() {
    DB.execute("insert", &[&Vec::<u8>::new(), &Vec::<i16>::new(), &0.1_f32, &u64::MAX]).unwrap();
    let [empty, most] = ["{}", "18446744073709551615"].map(|it| Value::Text(it.into()));
    let expected = [Value::Bytes(vec![]), empty, Value::Real(0.1), most];
    assert_eq!(testing::sql::statements()[0].parameters, expected);
}

#[test]
fn text_in_an_array_stays_text() {
    let items = [[Some("NULL"), None], [Some(r#"a",{\"#), Some("")]];
    assert_eq!(text(items), r#"{{"NULL",NULL},{"a\",{\\",""}}"#);
    let read: [[Option<String>; 2]; 2] = row_of(items).get("v").unwrap();
    assert_eq!(read, items.map(|inner| inner.map(|it| it.map(String::from))));
    assert_eq!(row_of("[0:1]={7,8}").get::<Vec<i32>>("v").unwrap(), [7, 8]);
    assert!(row_of(r#"{"a": 1}"#).get::<Vec<String>>("v").is_err());
}

#[test]
fn a_time_is_the_same_in_any_zone() {
    let time = UNIX_EPOCH + Duration::from_micros(1_709_164_800_120_000);
    assert_eq!(text(time), "2024-02-29T00:00:00.120000Z");
    assert_eq!(text(UNIX_EPOCH - Duration::from_micros(1)), "1969-12-31T23:59:59.999999Z");
    for written in
        ["2024-02-29 00:00:00.12", "2024-02-29 05:30:00.12+05:30", "2024-02-28 21:00:00.12-03"]
    {
        assert_eq!(row_of(written).parse::<SystemTime>().unwrap(), time, "{written}");
    }
    assert_eq!(row_of("1970-01-01").parse::<SystemTime>().unwrap(), UNIX_EPOCH);
    for unfit in ["infinity", "2024-01-01 00:00:00+00 BC", "2024-01-01 BC", "1969-12-31"] {
        assert!(row_of(unfit).parse::<SystemTime>().is_err(), "{unfit}");
    }
}

#[test]
fn only_bad_data_rejects_the_message() {
    for (sqlstate, is_reject) in
        [("23505", true), ("22003", true), ("23503", false), ("40001", false), ("42P01", false)]
    {
        testing::sql::refuse("insert", sqlstate);
        let error = DB.execute("insert", &[]).unwrap_err();
        assert_eq!(error.sqlstate(), Some(sqlstate));
        assert_eq!(error.is_unique_violation(), sqlstate == "23505");
        let failure = Failure::from(error);
        assert_eq!((failure.is_reject(), failure.is_retry()), (is_reject, !is_reject));
        assert_eq!(failure.problem().code, format!("sql-{sqlstate}"));
    }
    testing::sql::no_answer("");
    assert!(Failure::from(DB.execute("insert", &[]).unwrap_err()).is_unavailable());
}

#[test]
fn a_failure_undoes_the_calls_statements() {
    let handle = |message: Message| -> Result<u64> {
        let changed = DB.execute("insert", &[&message.subject])?;
        message.json::<u8>()?;
        Ok(changed)
    };
    testing::sql::affect("insert", 0);
    assert_eq!(testing::deliver(handle, Message::new("a", "1")), Ok(0));
    assert!(testing::deliver(handle, Message::new("b", "x")).is_err());
    assert_eq!(testing::deliver(handle, Message::new("c", "1")), Ok(1));
    let kept = testing::sql::statements().into_iter().flat_map(|it| it.parameters);
    assert_eq!(Vec::from_iter(kept), ["a", "c"].map(|it| Value::Text(it.into())));
}
