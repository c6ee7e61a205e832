//! The SDK as a handler's author sees it.

#![cfg(not(target_arch = "wasm32"))]
#![forbid(unsafe_code)]

mod config;
mod failure;
mod handler;
mod http;
mod json;
mod kv;
mod requests;
mod sql;
mod state;
mod timers;
