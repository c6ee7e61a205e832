//! Commands that let the fault suite count runs. An input's number follows the `#` in its payload.

use std::time::SystemTime;

use caddis_sdk::http::Request;
use caddis_sdk::{Message, Output, Result, config};

use crate::{BATCH, Relaxed};

/// A small output. Its time tells a second run from a write that was only sent again.
pub fn stamp(message: &Message) -> Result<Output> {
    let sequence = message.position.as_ref().map_or(0, |position| position.sequence);
    let (number, batch) = (number(message)?, BATCH.load(Relaxed));
    let time = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos();
    Ok(Output::new("out.stamp", format!("ran {number} {sequence} {batch} {time}")))
}

/// Reports the run to the URL in `config.tell`, since a run that fails has no output.
pub fn tell(message: &Message) -> Result<()> {
    let url = config::get("tell").unwrap_or_default();
    Request::post(format!("{url}/{}", number(message)?)).send()?.error_for_status()?;
    Ok(())
}

pub fn number(message: &Message) -> Result<String> {
    Ok(crate::text(message)?.rsplit('#').next().unwrap_or_default().to_owned())
}
