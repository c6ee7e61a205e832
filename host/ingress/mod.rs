//! Takes webhooks over HTTP, and stores them.
//!
//! A request goes from `server` through `connection` to `request`, which has its whole way.

mod body;
mod connection;
mod counts;
mod damper;
mod hook;
mod message;
mod refusal;
mod request;
mod sample;
mod server;
mod signature;
mod webhooks;

pub use counts::Counts;
pub use hook::Hook;
pub use server::{Server, threads};
pub use webhooks::Webhooks;
