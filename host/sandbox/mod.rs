//! Runs components under limits. The only code that names wasmtime.

mod bindings;
mod cache;
mod calls;
mod compile;
mod component;
mod encoding;
mod engine;
mod failure;
mod imports;
mod input;
mod instance;
mod limiter;
mod schedule;
mod thread_engine;
mod transcript;
mod wasi_http;
mod watchdog;

pub use compile::{COMPILE_COMMAND, Compiler, compile_from_stdin};
pub use component::{Grants, Handler, LoadError, Settings};
pub use engine::Layout;
pub use instance::Sandbox;
pub use schedule::GuestRuntime;
pub use transcript::LogLine;
