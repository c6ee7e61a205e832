//! An order, checked before anything is reserved.

use std::collections::BTreeMap;

use caddis_sdk::{Failure, Message, Result};
use serde::Deserialize;

const MAX_SKU_BYTES: usize = 128;

pub struct Order {
    pub id: String,
    pub customer: String,
    /// By SKU. Lines of one SKU are merged, because a message has one hold on each.
    pub quantities: BTreeMap<String, u64>,
    pub total_cents: u64,
}

#[derive(Deserialize)]
struct Payload {
    id: String,
    customer: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    sku: String,
    quantity: u32,
    unit_cents: u64,
}

impl Order {
    pub fn parse(message: &Message) -> Result<Self> {
        let Payload { id, customer, items } = message.json()?;
        let mut quantities = BTreeMap::new();
        let mut total_cents = 0;
        for item in items.into_iter().filter(|item| item.quantity > 0) {
            if !is_valid_key(&item.sku) {
                return Err(
                    Failure::reject(format!("{:?} is not a SKU", item.sku)).code("invalid-sku")
                );
            }
            let quantity = u64::from(item.quantity);
            total_cents = quantity
                .checked_mul(item.unit_cents)
                .and_then(|cents| cents.checked_add(total_cents))
                .ok_or_else(|| {
                    Failure::reject(format!("the total of order {id} is too large"))
                        .code("total-overflow")
                })?;
            *quantities.entry(item.sku).or_default() += quantity;
        }
        if quantities.is_empty() {
            return Err(Failure::reject(format!("order {id} has no items")).code("empty-order"));
        }
        Ok(Self { id, customer, quantities, total_cents })
    }
}

fn is_valid_key(sku: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-/_=".contains(&byte);
    sku.len() <= MAX_SKU_BYTES
        && sku.split('.').all(|token| !token.is_empty() && token.bytes().all(is_allowed))
}
