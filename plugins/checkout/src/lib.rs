//! Reserves an order's stock, charges for it, and publishes it on `paid.orders`.
//!
//! ```text
//! in   {"id":"A-1001","customer":"c-42","items":[{"sku":"TEA-1","quantity":2,"unit_cents":450}]}
//! out  {"id":"A-1001","total_cents":900,"charge_id":"ch_1"}
//! ```
//!
//! Rejects with `invalid-json`, `empty-order`, `total-overflow`, `invalid-sku`, `out-of-stock` or
//! `card-declined`.
//!
//! # Stock
//!
//! The bucket `stock` has a key for each SKU. Start it as `{"available":10}`; it becomes
//!
//! ```text
//! {"available":7,"held":{"<message id>":2},"sold":["<message id>"]}
//! ```
//!
//! A message's id is written by the same compare-and-set that takes its units, so a rerun finds it
//! and takes nothing. `held` has the orders that await payment, and `sold` the latest paid ones.
//! Both stop at 1,000 ids, which has two consequences:
//!
//! - A rerun after 1,000 later sales of a SKU reserves it again. It is still charged once.
//! - While `held` is full, new orders for that SKU wait as `unavailable`. A message that runs out
//!   of attempts keeps its hold, since it may have been charged; replaying it settles the hold.
//!
//! # Payment
//!
//! ```text
//! POST <config payments_url>
//! Authorization: Bearer <config api_key>
//! Idempotency-Key: <message id>
//! Content-Type: application/json
//!
//! {"order":"A-1001","customer":"c-42","amount_cents":900}
//! ```
//!
//! The API answers 2xx with `{"id":"ch_1"}`, or 402 for a declined card, and repeats its answer for
//! a repeated key. An outage pauses the pipeline, and any other answer means retry.

#![forbid(unsafe_code)]

mod order;
mod payments;
mod stock;
#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests;

use caddis_sdk::{Message, Output, Result};
use serde::Serialize;

use crate::order::Order;
use crate::payments::{Charge, Payments};

#[derive(Serialize)]
struct PaidOrder<'a> {
    id: &'a str,
    total_cents: u64,
    charge_id: &'a str,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Output> {
    let order = Order::parse(&message)?;
    let payments = Payments::from_config()?;

    let charge = match reserve_and_charge(&order, &payments, &message.id) {
        Ok(charge) => charge,
        Err(failure) => {
            // After anything but a reject the card may have been charged, so the holds stay.
            if failure.is_reject() {
                order.quantities.keys().try_for_each(|sku| stock::release(sku, &message.id))?;
            }
            return Err(failure);
        }
    };
    for (sku, &quantity) in &order.quantities {
        stock::sell(sku, quantity, &message.id)?;
    }
    let paid = PaidOrder { id: &order.id, total_cents: order.total_cents, charge_id: &charge.id };
    Ok(Output::json("paid.orders", &paid)?)
}

fn reserve_and_charge(order: &Order, payments: &Payments, message_id: &str) -> Result<Charge> {
    for (sku, &quantity) in &order.quantities {
        stock::reserve(sku, quantity, message_id)?;
    }
    payments.charge(order, message_id)
}
