use caddis_sdk::http::Response;
use caddis_sdk::kv::Bucket;
use caddis_sdk::{Failure, Message, Output, Result};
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

#[test]
fn a_long_number_in_two_spellings_keeps_its_digits() {
    let payload = "[100000000000000000001,1.00000000000000000001e20]";
    assert_eq!(
        written(&Message::new("in", payload).json::<Value>().unwrap()),
        "[1.00000000000000000001e20,1.00000000000000000001e20]"
    );
}

#[test]
fn a_long_number_past_what_a_call_remembers_is_not_rounded() {
    let filler = format!("0.5{},", "0".repeat(1 << 20)).repeat(3);
    let payload = format!("[{filler}1.{}1]", "0".repeat(1 << 20));
    let numbers: Vec<f64> = Message::new("in", payload).json().unwrap();
    let failure = Failure::from(Output::json("out", &numbers[3]).unwrap_err());
    assert_eq!(failure.problem().code, "json-encode");
}

/// A number comes out as it is, and a list as its sum.
fn output_of(value: &Value) -> Result<Output> {
    Ok(match value.as_array() {
        Some(terms) => Output::json("out", &terms.iter().filter_map(Value::as_f64).sum::<f64>())?,
        None => Output::json("out", value)?,
    })
}

#[caddis_sdk::handler]
fn single(message: Message) -> Result<Output> {
    output_of(&message.json()?)
}

#[caddis_sdk::batch_handler]
fn batch(messages: Vec<Message>) -> Vec<Result<Output>> {
    let values: Vec<Value> = messages.iter().map(|message| message.json().unwrap()).collect();
    values.iter().map(output_of).collect()
}

fn text_or_code(result: Result<Output>) -> String {
    result.map_or_else(|it| it.problem().code.clone(), |it| String::from_utf8(it.payload).unwrap())
}

/// Halves a batch that traps, as a host does. Returns the results, and how many calls they took.
fn in_a_batch(payloads: &[&str]) -> (Vec<String>, usize) {
    let messages = payloads.iter().map(|payload| Message::new("in", *payload)).collect();
    if let Ok(results) = std::panic::catch_unwind(|| batch(messages)) {
        return (results.into_iter().map(text_or_code).collect(), 1);
    }
    assert!(payloads.len() > 1, "{payloads:?} traps alone");
    let (first, second) = payloads.split_at(payloads.len() / 2);
    let (first, second) = (in_a_batch(first), in_a_batch(second));
    ([first.0, second.0].concat(), 1 + first.1 + second.1)
}

const NEIGHBOURS: [&str; 14] = [
    "1.50",
    "1.5",
    "[1.25,0.25]",
    "0.1",
    "0.1000000000000000000001",
    "[0.05,0.05]",
    "1e20",
    "100000000000000000000",
    "100000000000000000001",
    "123456789012345678901234567890",
    "123456789012345678901234567891",
    "9007199254740993.0",
    "9007199254740992.0",
    r#"{"a":300000000000000000001,"b":300000000000000000002}"#,
];

#[test]
fn no_message_of_a_batch_changes_the_result_of_another() {
    let alone = |payload| in_a_batch(&[payload]).0;
    for first in NEIGHBOURS {
        for second in NEIGHBOURS {
            let expected = [alone(first), alone(second)].concat();
            assert_eq!(in_a_batch(&[first, second]).0, expected, "{first} beside {second}");
        }
    }
    for long in &NEIGHBOURS[7..12] {
        assert_eq!(alone(long), [*long]);
    }
}

#[test]
fn a_batch_with_nothing_in_doubt_takes_one_call() {
    let long = ["123456789012345678901234567890", "0.12345678901234567890123"];
    let (results, calls) = in_a_batch(&["1.50", "1.5", long[0], long[1], long[0]]);
    assert_eq!(results, ["1.5", "1.5", long[0], long[1], long[0]]);
    assert_eq!(calls, 1);
}

#[test]
fn a_handler_that_is_called_again_keeps_each_messages_spelling() {
    for number in NEIGHBOURS.into_iter().filter(|payload| !payload.starts_with(['[', '{'])) {
        assert_eq!(text_or_code(single(Message::new("in", number))), number);
    }
}
