//! Write a Caddis message handler as one function.
//!
//! ```
//! use caddis_sdk::{Failure, Message, Output, Result};
//!
//! #[caddis_sdk::handler]
//! fn handle(message: Message) -> Result<Output> {
//!     let name = message.text()?;
//!     if name.is_empty() {
//!         return Err(Failure::reject("there is nobody to greet").code("no-name"));
//!     }
//!     Ok(Output::new("greetings", format!("Hello, {name}")))
//! }
//!
//! // It is still a plain function, so a test needs no WebAssembly and no broker.
//! let output = handle(Message::new("names", "world")).unwrap();
//! assert_eq!(output.payload, b"Hello, world");
//! ```
//!
//! Build the crate as a `cdylib` for `wasm32-wasip2`. [`Failure`] says what becomes of a message
//! that fails. [`config`], [`log`], [`kv`], [`http`], [`sql`], [`requests`], [`Message::state`] and
//! [`Message::schedule`] call the host; in a native build they call the fakes in `testing`.

#![warn(missing_docs)]

mod batch;
#[doc(hidden)]
pub mod bindings;
pub mod config;
mod error;
mod failure;
mod header;
pub mod http;
mod json;
pub mod kv;
pub mod log;
mod message;
mod output;
mod problem;
pub mod requests;
pub mod sql;
mod state;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
mod timers;

pub use batch::BatchResult;
pub use bindings::caddis::handler::types::{Header, Message, Output, Position};
/// ```
/// # use caddis_sdk::{Message, Result};
/// #[caddis_sdk::batch_handler]
/// fn handle(messages: Vec<Message>) -> Vec<Result<()>> {
///     messages.iter().map(|message| message.text().map(|_| ()).map_err(Into::into)).collect()
/// }
/// # assert!(handle(vec![Message::new("a", ""), Message::new("a", [0xff])])[1].is_err());
/// ```
///
/// The function returns a [`BatchResult`].
///
pub use caddis_sdk_macros::batch_handler;
/// ```
/// # use caddis_sdk::{Message, Result};
/// #[caddis_sdk::handler]
/// fn handle(message: Message) -> Result<()> {
///     caddis_sdk::info!("saw {}", message.subject);
///     Ok(())
/// }
/// # assert_eq!(handle(Message::new("a", "")), Ok(()));
/// ```
///
/// The function takes a [`Message`] and returns a [`HandlerResult`]. Nothing else compiles:
///
/// ```compile_fail,E0277
/// #[caddis_sdk::handler]
/// fn handle(message: caddis_sdk::Message) -> String {
///     message.subject
/// }
/// ```
///
pub use caddis_sdk_macros::handler;
pub use error::{Error, ErrorKind};
pub use failure::Failure;
#[doc(hidden)]
pub use json::NumberScope;
pub use output::HandlerResult;
pub use problem::Problem;
pub use timers::{Reminder, Timer};

// The one seam between the real host and the fakes, whose functions have the same signatures.
#[cfg(target_arch = "wasm32")]
use bindings::caddis::handler as host;
#[cfg(not(target_arch = "wasm32"))]
use testing as host;

/// What a handler and its helpers return.
pub type Result<T, E = Failure> = std::result::Result<T, E>;
