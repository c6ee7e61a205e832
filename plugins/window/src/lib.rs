//! A total for each customer and minute. docs/state.md walks through it.
//!
//! ```text
//! in   {"customer":"c-42","at":1800000015,"cents":250}
//! out  {"customer":"c-42","minute":1800000000,"cents":250}
//! ```
//!
//! Times are seconds since the Unix epoch. A minute closes `grace_seconds` after its end, and its
//! total goes to `totals.minute`. Rejects with `invalid-json`, `late` or `future`.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use caddis_sdk::{Failure, Message, Output, Result, Timer, config};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Sale {
    customer: String,
    at: u64,
    cents: i64,
}

#[derive(Serialize)]
struct Total<'a> {
    customer: &'a str,
    minute: u64,
    cents: i128,
}

#[derive(Default, Deserialize, Serialize)]
struct Windows {
    /// Every minute that starts earlier is closed.
    open_from: u64,
    totals: BTreeMap<u64, i128>,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Vec<Output>> {
    let grace: u64 = config::parse_or("grace_seconds", 30)?;
    let reminder = message.reminder();
    let time = reminder.as_ref().map(|reminder| reminder.due).or(message.stored_at());
    let now = time.ok_or("the message has no stored time")?.duration_since(UNIX_EPOCH)?.as_secs();

    let mut windows: Windows = message.state()?.unwrap_or_default();
    let awaited = windows.totals.keys().next().copied().filter(|_| reminder.is_none());
    windows.open_from = windows.open_from.max(now.saturating_sub(grace) / 60 * 60);
    let closed: Vec<_> = windows.totals.extract_if(..windows.open_from, |_, _| true).collect();

    let customer = &match reminder {
        Some(reminder) => reminder.key,
        None => add(&mut windows, message.json()?, now)?,
    };
    if let Some(&oldest) = windows.totals.keys().next().filter(|&&it| Some(it) != awaited) {
        let due = UNIX_EPOCH + Duration::from_secs(oldest + 60 + grace);
        message.remind(Timer::at(due).named("close"), "")?;
    }
    message.set_state(&windows)?;
    let total = |(minute, cents)| Output::json("totals.minute", &Total { customer, minute, cents });
    Ok(closed.into_iter().map(total).collect::<Result<_, _>>()?)
}

/// Returns the sale's customer.
fn add(windows: &mut Windows, sale: Sale, now: u64) -> Result<String> {
    if sale.at < windows.open_from {
        return Err(Failure::reject("the sale's minute is closed").code("late"));
    }
    if sale.at > now + 60 {
        return Err(Failure::reject("the sale is over a minute ahead").code("future"));
    }
    *windows.totals.entry(sale.at / 60 * 60).or_default() += i128::from(sale.cents);
    Ok(sale.customer)
}

#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests;
