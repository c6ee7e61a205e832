//! Commands for state and timers, through the raw interface. A due time is `+MS` from now or `MS`
//! from the epoch, and a name of `-` is none. An error is a rejection, with its kind as the code.

use std::hash::{BuildHasher as _, RandomState};
use std::time::SystemTime;

use caddis_sdk::bindings::caddis::handler::{state, timers};
use caddis_sdk::{Failure, Message, Output, Result};
use serde_json::{Value, json};

use crate::{Words, echo, runs};

/// Says whether the verb is one of these.
pub fn obey(
    message: &Message,
    verb: &str,
    words: Words<'_>,
    outputs: &mut Vec<Output>,
) -> Result<bool> {
    let id = &*message.id;
    match verb {
        "state-get" => {
            let value = get(if words.0.is_empty() { id } else { words.0 })?;
            outputs.push(echo(message, json!(value.as_deref().map(String::from_utf8_lossy)))?);
        }
        "state-set" => set(id, Some(words.0.as_bytes()))?,
        "state-fill" => set(id, Some(&vec![b'x'; words.number(0).unwrap_or(0)]))?,
        "state-clear" => set(id, None)?,
        "add" => outputs.push(add(message, words.number(0).unwrap_or(1))?),
        // timer SUBJECT DUE [NAME]
        "timer" => {
            let (due, number) = (due(words.text(1))?, runs::number(message)?);
            let body = json!({ "id": id, "number": number, "due": due, "nonce": nonce() });
            schedule(id, &Output::json(words.text(0), &body)?, due, words.text(2))?;
        }
        // remind DUE [NAME [SCRIPT]]. The script has `,` in place of `;`, and is `echo` by default.
        "remind" => {
            let script = words.0.splitn(3, ' ').nth(2).unwrap_or("echo").replace(',', ";");
            let payload = format!("{script} #{}", runs::number(message)?);
            schedule(id, &Output::new("", payload), due(words.text(0))?, words.text(1))?;
        }
        // delay DUE [NAME] turns the outputs so far into timers.
        "delay" => {
            for output in outputs.drain(..) {
                schedule(id, &output, due(words.text(0))?, words.text(1))?;
            }
        }
        "cancel" => timers::cancel(id, words.0).map_err(of_timers)?,
        // Rejects one run in three.
        "chance" if random().is_multiple_of(3) => {
            return Err(Failure::reject("bad luck").code("chance"));
        }
        "chance" => {}
        _ => return Ok(false),
    }
    Ok(true)
}

/// Each run draws a nonce, and the next names it as `previous`. So a key's outputs form one chain
/// only if they are those of the runs that were committed.
fn add(message: &Message, amount: i64) -> Result<Output> {
    let before = get(&message.id)?.map_or(Ok(Value::Null), |it| serde_json::from_slice(&it))?;
    let plus = |field: &str, more: i64| before[field].as_i64().unwrap_or(0) + more;
    let mut after =
        json!({ "total": plus("total", amount), "count": plus("count", 1), "nonce": nonce() });
    set(&message.id, Some(after.to_string().as_bytes()))?;
    after["previous"] = before["nonce"].clone();
    after["id"] = json!(message.id);
    after["subject"] = json!(message.subject);
    after["number"] = json!(runs::number(message)?);
    after["at"] = json!(due("+0")?);
    Ok(Output::json("out.total", &after)?)
}

pub fn nonce() -> String {
    format!("{:016x}", random())
}

fn random() -> u64 {
    RandomState::new().hash_one(SystemTime::now())
}

fn due(written: &str) -> Result<u64> {
    let from =
        if written.starts_with('+') { SystemTime::UNIX_EPOCH.elapsed()?.as_millis() } else { 0 };
    Ok(u64::try_from(from)? + written.parse::<u64>()?)
}

fn get(id: &str) -> Result<Option<Vec<u8>>> {
    state::get(id).map_err(of_state)
}

fn set(id: &str, value: Option<&[u8]>) -> Result<()> {
    state::set(id, value).map_err(of_state)
}

fn schedule(id: &str, output: &Output, due: u64, name: &str) -> Result<()> {
    let name = Some(name).filter(|name| !matches!(*name, "" | "-"));
    timers::set(id, output, due, name).map_err(of_timers)
}

fn of_state(error: state::Error) -> Failure {
    match error {
        state::Error::Denied(text) => Failure::reject(text).code("denied"),
        state::Error::Invalid(text) => Failure::reject(text).code("invalid"),
        state::Error::Other(text) => Failure::reject(text).code("other"),
    }
}

fn of_timers(error: timers::Error) -> Failure {
    match error {
        timers::Error::Denied(text) => Failure::reject(text).code("denied"),
        timers::Error::Invalid(text) => Failure::reject(text).code("invalid"),
        timers::Error::Other(text) => Failure::reject(text).code("other"),
    }
}
