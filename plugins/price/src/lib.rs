//! Totals an order from `orders.created` and publishes the price on `priced.orders`.
//!
//! ```text
//! in   {"id":"A-1001","customer":"c-42","items":[{"sku":"TEA-1","quantity":2,"unit_cents":450}]}
//! out  {"id":"A-1001","total_cents":900,"currency":"EUR"}
//! ```
//!
//! Config: `currency`, by default `EUR`. Rejects with `invalid-json`, `empty-order` or
//! `total-overflow`.

#![forbid(unsafe_code)]

use caddis_sdk::{Failure, Message, Output, Result, config};
use serde::{Deserialize, Serialize};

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
struct PricedOrder<'a> {
    id: &'a str,
    total_cents: u64,
    currency: &'a str,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Output> {
    let order: Order = message.json()?;
    if order.items.iter().all(|item| item.quantity == 0) {
        return Err(Failure::reject(format!("order {} has no items", order.id)).code("empty-order"));
    }
    let total_cents = total_cents(&order.items).ok_or_else(|| {
        Failure::reject(format!("the total of order {} is too large", order.id))
            .code("total-overflow")
    })?;
    let currency = config::get("currency");
    let priced =
        PricedOrder { id: &order.id, total_cents, currency: currency.as_deref().unwrap_or("EUR") };
    Ok(Output::json("priced.orders", &priced)?)
}

fn total_cents(items: &[Item]) -> Option<u64> {
    items
        .iter()
        .try_fold(0, |total, item| item.quantity.checked_mul(item.unit_cents)?.checked_add(total))
}

#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn price(items: &[(i64, u64)]) -> Result<Output> {
        let items: Vec<Value> =
            items.iter().map(|(quantity, cents)| json!({"sku": "TEA-1", "quantity": quantity, "unit_cents": cents})).collect();
        handle(Message::new(
            "orders.created",
            json!({"id": "A-1001", "customer": "c-42", "items": items}).to_string(),
        ))
    }

    #[test]
    fn totals_an_order() {
        let expected =
            Output::new("priced.orders", r#"{"id":"A-1001","total_cents":1150,"currency":"EUR"}"#);
        assert_eq!(price(&[(2, 450), (1, 250)]), Ok(expected));
    }

    #[test]
    fn takes_the_currency_from_config() {
        caddis_sdk::testing::config::set("currency", "CHF");
        assert_eq!(
            price(&[(1, 5)]).unwrap().payload,
            br#"{"id":"A-1001","total_cents":5,"currency":"CHF"}"#
        );
    }

    #[test]
    fn rejects_what_can_never_be_priced() {
        for (items, code) in [
            (vec![], "empty-order"),
            (vec![(0, 450)], "empty-order"),
            (vec![(-1, 450)], "invalid-json"),
            (vec![(2, u64::MAX)], "total-overflow"),
            (vec![(1, u64::MAX), (1, 1)], "total-overflow"),
        ] {
            let failure = price(&items).unwrap_err();
            assert!(failure.is_reject());
            assert_eq!(failure.problem().code, code);
        }
    }
}
