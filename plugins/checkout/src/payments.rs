//! The payment API.

use caddis_sdk::http::Request;
use caddis_sdk::{Failure, Result, config};
use serde::{Deserialize, Serialize};

use crate::order::Order;

const PAYMENT_REQUIRED: u16 = 402;

pub struct Payments {
    url: String,
    api_key: String,
}

#[derive(Serialize)]
struct NewCharge<'a> {
    order: &'a str,
    customer: &'a str,
    amount_cents: u64,
}

#[derive(Deserialize)]
pub struct Charge {
    pub id: String,
}

impl Payments {
    pub fn from_config() -> Result<Self> {
        Ok(Self { url: config::require("payments_url")?, api_key: config::require("api_key")? })
    }

    pub fn charge(&self, order: &Order, idempotency_key: &str) -> Result<Charge> {
        let response = Request::post(&self.url)
            .bearer(&self.api_key)
            .header("Idempotency-Key", idempotency_key)
            .json(&NewCharge {
                order: &order.id,
                customer: &order.customer,
                amount_cents: order.total_cents,
            })?
            .send()?;
        if response.status == PAYMENT_REQUIRED {
            return Err(Failure::reject(format!("the card for order {} was declined", order.id))
                .code("card-declined"));
        }
        Ok(response.error_for_status()?.json()?)
    }
}
