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
pub mod requests;
pub mod sql;
pub mod state;
pub mod timers;

use crate::{Message, Result};

/// Calls a handler as the host does: if it fails, its state, timers and statements are undone.
pub fn deliver<T>(handler: impl FnOnce(Message) -> Result<T>, message: Message) -> Result<T> {
    let values = state::STORE.with_borrow(Clone::clone);
    let pending = timers::STORE.with_borrow(Clone::clone);
    let committed = sql::STATEMENTS.with_borrow(Vec::len);
    handler(message).inspect_err(|_| {
        sql::STATEMENTS.with_borrow_mut(|statements| statements.truncate(committed));
        state::STORE.set(values);
        timers::STORE.set(pending);
    })
}

/// Empties all of this thread's fakes, for a test that runs several cases.
pub fn reset() {
    config::VALUES.take();
    http::EXCHANGES.take();
    kv::STORE.take();
    log::LINES.take();
    requests::SENT.take();
    requests::ANSWERS.take();
    sql::STATEMENTS.take();
    sql::ANSWERS.take();
    state::STORE.take();
    timers::STORE.take();
}
