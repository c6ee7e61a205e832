//! A handler's request to a NATS service.

use std::time::Duration;

use async_trait::async_trait;
use strum::{IntoStaticStr, VariantNames};

use super::{Header, Write};

pub struct ServiceRequest {
    pub message: Write,
    /// The filter under `allow.request` that lets it go.
    pub grant: String,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct ServiceReply {
    pub headers: Vec<Header>,
    pub payload: Vec<u8>,
}

/// Why a request got no reply. The names label a metric.
#[derive(Clone, Debug, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum NoReply {
    NoResponders,
    Timeout,
    /// The broker cannot be reached, or does not let this user ask.
    Broker(String),
    /// It was not sent, since the stream with this name would store it.
    Stream(String),
    /// The request or its reply is too large or malformed.
    Invalid(String),
}

#[async_trait]
pub trait Requester: Send + Sync {
    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, NoReply>;
}
