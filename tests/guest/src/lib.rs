//! A handler that does what its payload says: commands separated by `;`, up to a `#`. A payload
//! that is no command is rejected.

mod abuse;
mod runs;
mod sql;
mod stores;
mod world;

use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use caddis_sdk::{Failure, Message, Output, Result, config, info};
use serde_json::{Value, json};

static CALLS: AtomicUsize = AtomicUsize::new(0);
static BATCH: AtomicUsize = AtomicUsize::new(0);

#[caddis_sdk::batch_handler]
fn handle_batch(messages: Vec<Message>) -> Vec<Result<Vec<Output>>> {
    BATCH.store(messages.len(), Relaxed);
    messages.into_iter().filter(|message| message.payload != b"no-result").map(handle).collect()
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Vec<Output>> {
    follow_script(message).map_err(without_place)
}

/// So that a script decides the whole reason.
fn without_place(mut failure: Failure) -> Failure {
    let (Failure::Retry(problem) | Failure::Unavailable(problem) | Failure::Reject(problem)) =
        &mut failure;
    problem.place = None;
    failure
}

fn follow_script(message: Message) -> Result<Vec<Output>> {
    CALLS.fetch_add(1, Relaxed);
    // A reminder has no subject, and brings its own script.
    let script = match config::get("script").filter(|_| !message.subject.is_empty()) {
        Some(script) => script,
        None => text(&message)?,
    };
    let mut outputs = Vec::new();
    for command in script.split('#').next().unwrap_or_default().split(';') {
        let (verb, rest) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
        obey(&message, verb, Words(rest), &mut outputs)?;
    }
    Ok(outputs)
}

/// The payload, or its field `script` if it is JSON that has one.
fn text(message: &Message) -> Result<String> {
    let text = message.text()?;
    let json = text.starts_with('{').then(|| serde_json::from_str::<Value>(text).ok()).flatten();
    Ok(json.as_ref().and_then(|json| json["script"].as_str()).unwrap_or(text).to_owned())
}

/// A command's arguments.
#[derive(Clone, Copy)]
struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    fn text(self, index: usize) -> &'a str {
        self.0.split(' ').nth(index).unwrap_or_default()
    }

    fn number<T: FromStr>(self, index: usize) -> Option<T> {
        self.text(index).parse().ok()
    }
}

fn obey(message: &Message, verb: &str, words: Words<'_>, outputs: &mut Vec<Output>) -> Result<()> {
    let delayed = |failure: Failure| match words.number(0) {
        Some(millis) => failure.after(Duration::from_millis(millis)),
        None => failure,
    };
    match verb {
        "ok" => {}
        "echo" => outputs.push(echo(message, Value::Null)?),
        "mark" => info!("mark {}", describe(message, Value::Null)),
        "stamp" => outputs.push(runs::stamp(message)?),
        "tell" => runs::tell(message)?,
        "retry" => return Err(delayed(Failure::retry("asked to retry").code("again"))),
        "retry-until" if Some(message.attempt) < words.number(0) => {
            return Err(Failure::retry("too early"));
        }
        "retry-until" => {}
        "unavailable" => return Err(delayed(Failure::unavailable("asked to wait"))),
        "reject" => return Err(Failure::reject(with_secret(words.0)).code("asked")),
        "reject-as" => return Err(Failure::reject(words.0).code(words.0)),
        "panic" => explode(&with_secret(words.0)),
        "sleep" => std::thread::sleep(Duration::from_millis(words.number(0).unwrap_or(0))),
        "log" => info!("{}", with_secret(words.0)),
        "print" => with_secret(words.0).chars().for_each(|c| eprint!("{c}")),
        "output" => {
            let output =
                Output::new(with_secret(words.text(0)), vec![b'x'; words.number(1).unwrap_or(0)]);
            outputs.extend(std::iter::repeat_n(output, words.number(2).unwrap_or(1)));
        }
        "reply" => outputs.extend(message.reply(words.0)),
        "forward" => outputs.push(Output::new(words.text(0), message.payload.clone())),
        "header" => {
            *outputs = outputs.drain(..).map(|o| o.header(words.text(0), words.text(1))).collect()
        }
        "dedupe-id" => *outputs = outputs.drain(..).map(|o| o.dedupe_id(words.text(0))).collect(),
        "repeat" => {
            let mut parts = words.0.splitn(3, ' ').skip(1);
            let (verb, rest) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            for round in 0..words.number(0).unwrap_or(0_u32) {
                obey(message, verb, Words(&rest.replace("ROUND", &round.to_string())), outputs)?;
            }
        }
        _ if stores::obey(message, verb, words, outputs)? => {}
        _ if sql::obey(message, verb, words, outputs)? => {}
        _ => match world::obey(verb, words)? {
            Some(result) => outputs.push(echo(message, result)?),
            None => abuse::obey(verb, words)?,
        },
    }
    Ok(())
}

#[inline(never)]
fn explode(text: &str) {
    if std::hint::black_box(true) {
        panic!("{text}");
    }
}

fn with_secret(text: &str) -> String {
    text.replace("SECRET", &config::get("secret").unwrap_or_default())
}

fn echo(message: &Message, result: Value) -> Result<Output> {
    let subject = config::get("out").unwrap_or_else(|| "out.echo".into());
    Ok(Output::json(subject, &describe(message, result))?)
}

fn describe(message: &Message, result: Value) -> Value {
    let position = message.position.as_ref();
    json!({
        "id": message.id,
        "subject": message.subject,
        "headers": message.headers.iter().map(|h| [&h.name, &h.value]).collect::<Vec<_>>(),
        "payload": String::from_utf8_lossy(&message.payload[..message.payload.len().min(200)]),
        "stream": position.map(|position| &position.stream_name),
        "seq": position.map(|position| position.sequence),
        "attempt": message.attempt,
        "batch": BATCH.load(Relaxed),
        "calls": CALLS.load(Relaxed),
        "at": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        "result": result,
    })
}
