//! The handler of docs/requests.md. A test keeps the two alike.

use caddis_sdk::requests::Request;
use caddis_sdk::{Message, Output, Result};

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Output> {
    let (sku, count): (String, u64) = message.json()?;
    let cents: u64 = Request::new("prices.get", sku).send()?.json()?;
    Ok(Output::json("totals.new", &(cents * count))?)
}
