//! Runs components under limits. The only code that names wasmtime.

mod bindings;
mod bodies;
mod budget;
mod cache;
mod caller;
mod calls;
mod code;
mod compile;
mod component;
mod drafts;
mod encoding;
mod engine;
mod failure;
mod imports;
mod input;
mod instance;
mod library;
mod limiter;
mod outputs;
mod raw;
mod reset;
mod schedule;
mod state;
mod timers;
mod transcript;
mod wasi_http;
mod watchdog;

pub use budget::{Budget, Waits};
pub use caller::Sandbox;
pub use compile::{COMPILE_COMMAND, Compiler, compile_from_stdin};
pub use component::{Grants, Handler, LoadError, Settings};
pub use engine::Layout;
pub use library::check_whole;
pub use outputs::OutputRules;
pub use schedule::GuestRuntime;
pub use transcript::LogLine;
