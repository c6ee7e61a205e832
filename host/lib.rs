//! Caddis runs sandboxed WebAssembly components as message handlers on NATS JetStream.
//!
//! This library is the inside of the `caddis` binary, and has no stable interface.
//! `docs/architecture.md` describes its layers.

pub mod admin;
pub mod broker;
pub mod cli;
pub mod config;
pub mod cron;
pub mod daemon;
pub mod dead_letter;
pub mod execute;
pub mod flow;
#[cfg(test)]
mod fuzz;
pub mod ingress;
pub mod letter_store;
pub mod model;
pub mod ops;
pub mod outbound;
pub mod pipeline;
pub mod postgres;
pub mod rehearse;
pub mod sandbox;
pub mod stored;
pub mod telemetry;
mod tls;
