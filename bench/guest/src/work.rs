//! The work itself, which the handler and the native workers share.

use serde::{Deserialize, Serialize};

pub const OUTPUT_SUBJECT: &str = "out.priced";

#[derive(Deserialize)]
struct Order {
    id: String,
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    quantity: u64,
    unit_cents: u64,
}

#[derive(Serialize)]
struct Priced {
    id: String,
    total_cents: u64,
}

/// Parses and totals an order. On a subject that ends in `transform` there is an output.
pub fn total(subject: &str, payload: &[u8]) -> serde_json::Result<Option<Vec<u8>>> {
    let Order { id, items } = serde_json::from_slice(payload)?;
    let total_cents = items.iter().map(|item| item.quantity * item.unit_cents).sum();
    let priced = std::hint::black_box(Priced { id, total_cents });
    subject.ends_with("transform").then(|| serde_json::to_vec(&priced)).transpose()
}
