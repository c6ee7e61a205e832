//! Posts each event on `hooks.<customer>` to that customer's URL. docs/delivering.md explains it.
//!
//! The bucket `destinations` has a value for each customer:
//!
//! ```text
//! {"url":"https://hooks.example.com:8443/in","secret":"whsec_<base64>"}
//! ```
//!
//! The body is the payload, signed in the format of Standard Webhooks. Rejects with
//! `no-destination`, `bad-destination` or `gone`.

#![forbid(unsafe_code)]

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use caddis_sdk::http::Request;
use caddis_sdk::kv::Bucket;
use caddis_sdk::{ErrorKind, Failure, Message, Result};
use hmac::{Hmac, Mac as _};
use sha2::Sha256;

const DESTINATIONS: Bucket = Bucket::new("destinations");

#[derive(serde::Deserialize)]
struct Destination {
    url: String,
    secret: String,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<()> {
    let customer = message.subject.split('.').nth(1).unwrap_or_default();
    let Some(Destination { url, secret }) = DESTINATIONS.get_json(customer)? else {
        return Err(Failure::reject("the customer has no destination").code("no-destination"));
    };
    let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs().to_string();
    let request = Request::post(url)
        .header("Content-Type", "application/json")
        .header("Webhook-Signature", sign(&secret, &message, &now)?)
        .header("Webhook-Timestamp", now)
        .header("Webhook-Id", message.id)
        .body(message.payload);

    let response = request.send().map_err(|error| match error.kind() {
        ErrorKind::Denied | ErrorKind::Invalid => bad_destination(error.to_string()),
        _ => error.into(),
    })?;
    match response.status {
        410 => Err(Failure::reject("the destination answered 410").code("gone")),
        _ => Ok(response.error_for_status().map(drop)?),
    }
}

fn sign(secret: &str, message: &Message, timestamp: &str) -> Result<String> {
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok();
    let key = key.filter(|key| !key.is_empty());
    let key = key.ok_or_else(|| bad_destination("the secret is empty or not base64"))?;
    let mac = Hmac::<Sha256>::new_from_slice(&key)
        .map_err(|error| error.to_string())?
        .chain_update(format!("{}.{timestamp}.", message.id))
        .chain_update(&message.payload);
    Ok(format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes())))
}

fn bad_destination(reason: impl Into<String>) -> Failure {
    Failure::reject(reason).code("bad-destination")
}

#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests {
    use caddis_sdk::http::Response;
    use caddis_sdk::testing::http;

    use super::*;

    fn deliver(secret: &str) -> Result<()> {
        DESTINATIONS.put("a", format!(r#"{{"url":"https://a.test/in","secret":"{secret}"}}"#))?;
        handle(Message::new("hooks.a", "{}"))
    }

    /// The expected value is from Python's `hmac`.
    #[test]
    fn signs_the_id_the_time_and_the_body() {
        let message = Message { id: "m1".into(), ..Message::new("hooks.a", r#"{"n":1}"#) };
        let signature = sign("whsec_c2VjcmV0", &message, "1800000000");
        assert_eq!(signature.as_deref(), Ok("v1,Ocos8XGfZA4aQIj9kOVQcjrdFKP+ROe+tvFDFBZ5W+0="));
    }

    #[test]
    fn a_status_decides_the_outcome() {
        let outcome = |status| {
            http::respond(Response::new(status, ""));
            deliver("c2VjcmV0")
        };
        assert_eq!(outcome(204), Ok(()));
        assert!(outcome(410).is_err_and(|failure| failure.is_reject()));
        assert!(outcome(429).is_err_and(|failure| failure.is_unavailable()));
        assert!(outcome(302).is_err_and(|failure| failure.is_retry()));
    }

    #[test]
    fn a_destination_that_cannot_work_is_rejected() {
        http::deny();
        for secret in ["", "not base64", "c2VjcmV0"] {
            let failure = deliver(secret).unwrap_err();
            assert!(failure.is_reject() && failure.problem().code == "bad-destination");
        }
        assert_eq!(http::requests().len(), 1);
    }
}
