//! What is stored of a webhook's request, and what a running host says about its webhooks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Blocker, headers};

/// Names the webhook that stored a message.
pub const NAME: &str = "Caddis-Webhook";

/// Whether a sender's header may become a message's. The name is in lower case.
pub fn may_store(name: &str) -> bool {
    let is_credential = matches!(name, "authorization" | "proxy-authorization" | "cookie");
    // Readers of a stream would take the message for a delete marker or a control message.
    let steers_readers = matches!(name, "kv-operation" | "status");
    !is_credential && !steers_readers && !headers::is_hosts(name)
}

/// How a request ended.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumCount, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Ending {
    Stored,
    Repeated,
    BadSignature,
    Stale,
    TooLarge,
    TooSlow,
    Malformed,
    NotFound,
    WrongMethod,
    /// The host had no memory for it.
    Busy,
    /// The broker did not store it.
    Unavailable,
}

impl Ending {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The counts are those since the host started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub host: String,
    pub address: String,
    pub blocker: Option<Blocker>,
    pub stored: u64,
    pub repeated: u64,
    /// By the name of each [`Ending`] that there has been.
    pub refused: BTreeMap<String, u64>,
    pub last_accepted: Option<Timestamp>,
    pub last_refusal: Option<Refused>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refused {
    pub at: Timestamp,
    pub reason: String,
}
