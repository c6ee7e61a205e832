//! Runs components under limits. The only code that names wasmtime.

mod bindings;
mod cache;
mod calls;
mod compile;
mod component;
mod engine;
mod failure;
mod imports;
mod instance;
mod lane;
mod limiter;
mod schedule;
mod transcript;
mod wasi_http;

pub use compile::{COMPILE_COMMAND, Compiler, compile_from_stdin};
pub use component::{Grants, Handler, LoadError, Settings};
pub use engine::Layout;
pub use instance::{Ending, Sandbox};
pub use schedule::GuestRuntime;
pub use transcript::LogLine;
