//! Books each of Stripe's `payment_intent.succeeded` events as a row of the table `payments`.
//!
//! ```text
//! in  {"id":"evt_1","type":"payment_intent.succeeded",
//!      "data":{"object":{"id":"pi_1","customer":"cus_ada","amount":4200,"currency":"eur"}}}
//! ```
//!
//! Other events are passed over. The insert is a plain one, since the pipeline's `once` keeps an
//! event from being booked twice.
//!
//! Rejects with `invalid-json`.

#![forbid(unsafe_code)]

use caddis_sdk::sql::Database;
use caddis_sdk::{Message, Output, Result};
use serde::Deserialize;

const SHOP: Database = Database::new("shop");

#[derive(Deserialize)]
struct Event {
    id: String,
    #[serde(rename = "type")]
    kind: String,
}

#[derive(Deserialize)]
struct Paid {
    data: Data,
}

#[derive(Deserialize)]
struct Data {
    object: Payment,
}

#[derive(Deserialize)]
struct Payment {
    id: String,
    customer: Option<String>,
    amount: i64,
    currency: String,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Vec<Output>> {
    let event: Event = message.json()?;
    if event.kind == "payment_intent.succeeded" {
        let Payment { id, customer, amount, currency } = message.json::<Paid>()?.data.object;
        SHOP.execute(
            "insert into payments (event, payment, customer, amount, currency) values ($1, $2, $3, $4, $5)",
            &[&event.id, &id, &customer, &amount, &currency],
        )?;
    }
    Ok(Vec::new())
}

#[test]
fn only_a_payment_is_booked() {
    use caddis_sdk::sql::ToValue as _;
    use caddis_sdk::testing::{deliver, sql};

    let run = |kind: &str, object: &str| {
        let event = format!(r#"{{"id":"e","type":"{kind}","data":{{"object":{object}}}}}"#);
        deliver(handle, Message::new("stripe.events", event))
    };
    assert!(run("customer.created", "{}").is_ok());
    assert!(run("payment_intent.succeeded", "{}").is_err_and(|failure| failure.is_reject()));
    assert!(sql::statements().is_empty());
    run("payment_intent.succeeded", r#"{"id":"p","amount":5,"currency":"eur"}"#).unwrap();
    assert_eq!(sql::statements()[0].parameters[3], 5_i64.to_value().unwrap());
}
