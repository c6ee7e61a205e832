//! Does what the payload's `do` says, as the probes in the other languages do.

mod values;

use std::hash::{BuildHasher as _, RandomState};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use caddis_sdk::kv::Bucket;
use caddis_sdk::{Failure, Message, Output, Result, Timer, config, http, info, requests};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

const COUNTS: Bucket = Bucket::new("counts");

#[derive(Default, Deserialize)]
#[serde(default)]
struct Order {
    r#do: String,
    url: String,
    subject: String,
    then: String,
    n: i64,
    price: f64,
    kept: Option<Box<RawValue>>,
    items: Vec<Value>,
    cases: Vec<[String; 3]>,
}

#[caddis_sdk::batch_handler]
fn handle_batch(messages: Vec<Message>) -> Result<Vec<Result<Vec<Output>>>> {
    let size = Output::new("out.size", messages.len().to_string());
    let mut results = Vec::new();
    for message in messages {
        results.push(match message.json::<Order>()?.r#do.as_str() {
            "share" => return Err(Failure::retry("for all").code("asked")), // fails: share
            "spoil" => panic!("the batch is spoilt"),                       // fails: spoil
            "overfill" => {
                message.set_state(&10_000)?; // fails: overfill
                Ok(Vec::new())
            }
            "list" => Err(Failure::from("only listed")), // fails: list
            _ => handle(message).map(|outputs| [outputs, vec![size.clone()]].concat()),
        });
    }
    Ok(results)
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Vec<Output>> {
    if let Some(reminder) = message.reminder() {
        let due = reminder.due.duration_since(UNIX_EPOCH)?.as_secs_f64();
        let told = (reminder.key, reminder.name, due, message.text()?, message.state::<i64>()?);
        return answer("kept.reminded", &told);
    }
    let order: Order = message.json()?; // fails: json
    match order.r#do.as_str() {
        "none" => {}
        "many" => {
            let first = Output::new("out.many", "a").header("Kind", "first");
            return Ok(vec![first, Output::new("out.many", "b")]);
        }
        "retry" => return Err(Failure::retry("as asked").code("asked")), // fails: retry
        "reject" => return Err(Failure::reject("as asked").code("asked")), // fails: reject
        "long" => return Err(Failure::reject("so long ".repeat(999))),   // fails: long
        "plain" => return Err("the kettle is empty".into()),             // fails: plain
        "foreign" => return answer("out.never", &read_number("x")?),
        "crash" => return answer("out.never", &order.items[7]), // fails: crash
        "later" => panic!("it failed later"),                   // fails: later
        "count" => {
            let count = COUNTS.modify("n", |n| Ok(*n.insert(n.unwrap_or(0) + 1)))?;
            return answer::<u32>("out.count", &count);
        }
        "conflict" => {
            COUNTS.put("once", "1")?;
            COUNTS.create("once", "2")?; // fails: conflict
        }
        "modify" => COUNTS.modify("no key", |_: &mut Option<u8>| Ok(()))?, // fails: modify
        "fetch" => {
            let response = http::Request::post(order.url).json(&json!({ "q": 1 }))?.send()?;
            return Ok(vec![Output::new("out.fetched", response.error_for_status()?.body)]);
        }
        "speak" => {
            info!("logged");
            println!("printed");
        }
        "random" => {
            let now = UNIX_EPOCH.elapsed()?.as_nanos();
            return answer("out.random", &(RandomState::new().hash_one(0), now));
        }
        "numbers" => {
            COUNTS.put_json("numbers", &order.kept)?;
            let kept: Option<Box<RawValue>> = COUNTS.get_json("numbers")?;
            let ids = Vec::from_iter(order.items.iter().rev());
            let id = &ids[0]["id"];
            let computed = (order.price * 2.0, id.to_string(), id.as_f64().map(|id| id / 1e18));
            return answer("out.numbers", &(kept, ids, computed));
        }
        "fields" => return fields(&message),
        "add" => {
            let sum = message.state()?.unwrap_or(0) + order.n; // fails: state
            message.set_state(&sum)?; // fails: set-state
            if order.n < 0 {
                return Err(Failure::reject("as asked").code("asked")); // fails: negative
            }
            return Ok(vec![Output::new("kept.sum", message.state_bytes()?.unwrap_or_default())]);
        }
        "clear" => message.clear_state()?,
        "timers" => {
            message.remind(Timer::after(Duration::ZERO).named("cancelled"), "")?; // fails: timers
            message.cancel_timer("cancelled")?;
            let long_ago = Timer::at(UNIX_EPOCH + Duration::from_millis(1500));
            message.remind(long_ago.named("ü %"), "note")?;
            let late = Output::new("kept.later", "é").header("Kind", "late");
            message.schedule(Timer::after(Duration::from_secs(1)), late)?;
        }
        "round-trip" => return answer("kept.values", &values::round_trip(order.cases)?),
        "insert" => return answer("kept.inserted", &values::insert(&message.id, &order.then)?),
        "ask" => {
            let request = requests::Request::json(order.subject, &[1])?.header("Shop", "é");
            let reply = request.send()?; // fails: ask
            return answer("kept.reply", &(reply.json::<u32>()?, reply.header("kind")));
        }
        "echo" => {
            let seen = (&message.subject, message.header("x-who"), config::get("greeting"));
            return answer("out.echo", &seen);
        }
        word => return Err(Failure::reject(format!("cannot do {word}")).code("unknown-word")),
    }
    Ok(Vec::new())
}

fn answer<T: serde::Serialize>(subject: &str, value: &T) -> Result<Vec<Output>> {
    Ok(vec![Output::json(subject, value)?])
}

fn read_number(text: &str) -> Result<u8> {
    Ok(text.parse()?) // fails: foreign
}

fn fields(message: &Message) -> Result<Vec<Output>> {
    let Message { id, position, reply_to, attempt, replays, headers, .. } = message;
    let position = position.as_ref().ok_or("no position")?;
    let is_recent = message.stored_at() > SystemTime::now().checked_sub(Duration::from_secs(600));
    let pairs = Vec::from_iter(headers.iter().map(|header| [&header.name, &header.value]));
    let (stream, sequence) = (&position.stream_name, position.sequence);
    let fields = (id.len(), stream, sequence, is_recent, reply_to, attempt, replays, pairs);
    let told = Output { headers: headers.clone(), ..Output::json("out.fields", &fields)? };
    let once = Output::new("out.é", "").dedupe_id("once");
    Ok(vec![told, once.clone(), once])
}
