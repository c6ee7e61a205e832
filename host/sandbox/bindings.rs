//! The generated glue for `wit/handler.wit`, and conversions to and from the model.

use super::outputs::Breach;
use crate::model;

wasmtime::component::bindgen!({
    path: "wit",
    world: "plugin",
    imports: {
        "caddis:handler/kv": async,
        "caddis:handler/http": async,
        "caddis:handler/sql": async,
        "caddis:handler/requests": async,
    },
    exports: { default: async },
});

pub use self::caddis::handler::{config, http, kv, log, requests, sql, state, timers, types};

pub mod batch {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "batch-plugin",
        with: { "caddis:handler": super::caddis::handler },
        exports: { default: async },
    });
}

pub fn headers_in(headers: Vec<model::Header>) -> Vec<types::Header> {
    headers.into_iter().map(|model::Header { name, value }| types::Header { name, value }).collect()
}

pub fn headers_out(headers: Vec<types::Header>) -> Vec<model::Header> {
    headers.into_iter().map(|types::Header { name, value }| model::Header { name, value }).collect()
}

impl From<types::Output> for model::Output {
    fn from(types::Output { subject, headers, payload, dedupe_id }: types::Output) -> Self {
        Self { subject, headers: headers_out(headers), payload, dedupe_id }
    }
}

impl From<model::CapabilityError> for kv::Error {
    fn from(error: model::CapabilityError) -> Self {
        match error {
            model::CapabilityError::Denied(text) => Self::Denied(text),
            model::CapabilityError::Conflict => Self::Conflict,
            model::CapabilityError::Invalid(text) => Self::Invalid(text),
            model::CapabilityError::Unavailable(text) => Self::Unavailable(text),
            model::CapabilityError::Other(text) => Self::Other(text),
        }
    }
}

macro_rules! from_capability_error {
    ($($error:ty),*) => {$(
        impl From<model::CapabilityError> for $error {
            fn from(error: model::CapabilityError) -> Self {
                match error {
                    model::CapabilityError::Denied(text) => Self::Denied(text),
                    model::CapabilityError::Invalid(text) => Self::Invalid(text),
                    model::CapabilityError::Unavailable(text) => Self::Unavailable(text),
                    other => Self::Other(other.to_string()),
                }
            }
        }
    )*};
}

from_capability_error!(http::Error, requests::Error);

macro_rules! from_breach {
    ($($error:ty),*) => {$(
        impl From<Breach> for $error {
            fn from((code, text): Breach) -> Self {
                match code {
                    "denied" => Self::Denied(text),
                    "invalid" | "too-large" => Self::Invalid(text),
                    _ => Self::Other(text),
                }
            }
        }
    )*};
}

from_breach!(state::Error, timers::Error);
