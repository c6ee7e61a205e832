//! The benchmark's handler with state and timers.

#[path = "../../guest/src/work.rs"]
mod work;

use std::time::{Duration, SystemTime};

use caddis_sdk::{Message, Output, Result, Timer};

/// An order is totalled and counted. On `remind` and `later`, the payload is a time in milliseconds,
/// at which it comes out on `out.due`.
#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Option<Output>> {
    let due = || -> Result<Timer> {
        Ok(Timer::at(SystemTime::UNIX_EPOCH + Duration::from_millis(message.json()?)))
    };
    let on_time = || Output::new("out.due", message.payload.clone());
    match message.subject.rsplit('.').next() {
        Some("") => return Ok(Some(on_time())),
        Some("remind") => message.remind(due()?.named("due"), message.payload.clone())?,
        Some("later") => message.schedule(due()?, on_time())?,
        _ => {
            let output = work::total(&message.subject, &message.payload)?;
            message.set_state(&(message.state::<u64>()?.unwrap_or(0) + 1))?;
            return Ok(output.map(|payload| Output::new(work::OUTPUT_SUBJECT, payload)));
        }
    }
    Ok(None)
}
