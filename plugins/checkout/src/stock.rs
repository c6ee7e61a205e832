//! Stock levels. Each step can be repeated for one message with no further effect.

use std::collections::{BTreeMap, VecDeque};

use caddis_sdk::kv::Bucket;
use caddis_sdk::{Failure, Result};
use serde::{Deserialize, Serialize};

pub const STOCK: Bucket = Bucket::new("stock");
pub const MAX_HELD: usize = 1000;
pub const MAX_SOLD: usize = 1000;

#[derive(Default, Deserialize, Serialize)]
pub struct Stock {
    pub available: u64,
    #[serde(default)]
    pub held: BTreeMap<String, u64>,
    #[serde(default)]
    pub sold: VecDeque<String>,
}

impl Stock {
    fn is_sold_to(&self, message_id: &str) -> bool {
        self.sold.iter().any(|id| id == message_id)
    }
}

pub fn reserve(sku: &str, quantity: u64, message_id: &str) -> Result<()> {
    let short = |available| {
        Failure::reject(format!("{sku}: {quantity} wanted, {available} left")).code("out-of-stock")
    };
    STOCK.modify(sku, |stock: &mut Option<Stock>| {
        let stock = stock.as_mut().ok_or_else(|| short(0))?;
        if stock.held.contains_key(message_id) || stock.is_sold_to(message_id) {
            return Ok(());
        }
        stock.available =
            stock.available.checked_sub(quantity).ok_or_else(|| short(stock.available))?;
        if stock.held.len() >= MAX_HELD {
            return Err(Failure::unavailable(format!("{MAX_HELD} orders of {sku} await payment"))
                .code("too-many-holds"));
        }
        stock.held.insert(message_id.to_owned(), quantity);
        Ok(())
    })
}

pub fn release(sku: &str, message_id: &str) -> Result<()> {
    STOCK.modify(sku, |stock: &mut Option<Stock>| {
        if let Some(stock) = stock
            && let Some(quantity) = stock.held.remove(message_id)
        {
            stock.available = stock.available.saturating_add(quantity);
        }
        Ok(())
    })
}

pub fn sell(sku: &str, quantity: u64, message_id: &str) -> Result<()> {
    STOCK.modify(sku, |stock: &mut Option<Stock>| {
        let Some(stock) = stock.as_mut().filter(|stock| !stock.is_sold_to(message_id)) else {
            return Ok(());
        };
        if stock.held.remove(message_id).is_none() {
            // An overlapping run of this message gave the hold back, but the order is paid for.
            stock.available = stock.available.saturating_sub(quantity);
        }
        stock.sold.push_back(message_id.to_owned());
        stock.sold.drain(..stock.sold.len().saturating_sub(MAX_SOLD));
        Ok(())
    })
}
