//! Connections to NATS. A pipeline drives a [`Connection`] of its own; everything else travels on
//! a few that the process shares, each driven by a task.

mod addresses;
mod complaint;
mod connection;
mod core_writes;
mod dial;
mod failure;
#[cfg(test)]
mod fuzz;
mod identity;
mod mentions;
mod request;
mod router;
mod send_buffer;
mod shared;
mod socket;
mod subscription;
#[cfg(test)]
mod tests;
pub mod wire;
mod writer;

pub use connection::{Connection, Event};
pub(super) use dial::{ANSWER_WITHIN, Dialer};
pub use failure::ConnectError;
pub(super) use request::{Request, Unanswered};
pub use router::Notice;
pub(super) use shared::{Pool, SharedConnection};
pub use subscription::{Received, Subscription};
pub use wire::{MAX_MESSAGE_BYTES, RawMessage};
pub use writer::Writer;
