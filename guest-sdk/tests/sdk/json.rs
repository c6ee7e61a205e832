use caddis_sdk::http::Response;
use caddis_sdk::kv::Bucket;
use caddis_sdk::{Failure, Message, Output};
use serde_json::Value;

const NUMBERS: &str = r#"[1800000000000000001,-123456789012345678901234567890,"\"2.50",2.5,1.50,1E3,-0,1e-400,0.12345678901234567890123,51.248178375505404,7]"#;

fn written(value: &impl serde::Serialize) -> String {
    String::from_utf8(Output::json("out", value).unwrap().payload).unwrap()
}

#[test]
fn numbers_of_a_message_come_out_as_they_went_in() {
    let value: Value = Message::new("in", NUMBERS).json().unwrap();
    assert_eq!(written(&value), NUMBERS);
    assert_eq!(value[9], 51.248178375505404);
    assert_eq!(written(&(value[4].as_f64().unwrap() * 3.0)), "4.5");
}

#[test]
fn so_do_those_of_a_large_response() {
    let body = format!("{NUMBERS}{}", " ".repeat(100_000));
    assert_eq!(written(&Response::new(200, body).json::<Value>().unwrap()), NUMBERS);
}

#[test]
fn so_do_those_of_a_bucket() {
    let bucket = Bucket::new("b");
    let revision = bucket.put("k", NUMBERS).unwrap();
    bucket.modify("k", |_: &mut Option<Value>| Ok(())).unwrap();
    assert_eq!(bucket.get("k").unwrap().unwrap().revision, revision);
}

#[test]
fn a_tagged_enum_still_takes_a_float() {
    #[derive(serde::Deserialize, serde::Serialize)]
    #[serde(tag = "type")]
    enum Event {
        Paid { sum: f64 },
    }
    let payload = r#"{"type":"Paid","sum":10.50}"#;
    assert_eq!(written(&Message::new("in", payload).json::<Event>().unwrap()), payload);
}

#[test]
fn numbers_that_became_one_double_are_never_written_as_each_other() {
    let read = |payload| Message::new("in", payload).json::<Value>().unwrap();
    assert_eq!(written(&read("[0.10,0.1,0.10000000000000001]")), "[0.1,0.1,0.1]");
    let ids = read("[100000000000000000001,100000000000000000002]");
    let failure = Failure::from(Output::json("out", &ids).unwrap_err());
    assert_eq!(failure.problem().code, "json-encode");
}
