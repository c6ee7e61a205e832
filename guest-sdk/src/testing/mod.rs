//! In-memory stand-ins for the host, which every native build of a handler calls.
//!
//! ```
//! use caddis_sdk::{Message, Result, kv::Bucket, testing};
//!
//! fn handle(message: Message) -> Result<()> {
//!     Bucket::new("latest").put(&message.subject, &message.payload)?;
//!     Ok(())
//! }
//!
//! testing::kv::set_unavailable(true);
//! assert!(handle(Message::new("pump.1", "on")).unwrap_err().is_unavailable());
//! ```
//!
//! The state belongs to the thread, so each `#[test]` starts empty and tests can run in parallel.

pub mod config;
pub mod http;
pub mod kv;
pub mod log;

/// Empties all of this thread's fakes, for a test that runs several cases.
pub fn reset() {
    config::VALUES.take();
    http::EXCHANGES.take();
    kv::STORE.take();
    log::LINES.take();
}
