//! Lines for the host's log, which adds the pipeline and the message.
//!
//! ```
//! use caddis_sdk::{log::Level, testing};
//!
//! caddis_sdk::warn!("only {} left", 3);
//! assert_eq!(testing::log::lines(), [(Level::Warn, "only 3 left".to_owned())]);
//! ```

use std::fmt::Arguments;

pub use crate::bindings::caddis::handler::log::Level;
use crate::host;

/// Logs at a level chosen at run time. The macros, such as [`info!`](crate::info), call this.
pub fn write(level: Level, text: Arguments<'_>) {
    match text.as_str() {
        Some(literal) => host::log::write(level, literal),
        None => host::log::write(level, &text.to_string()),
    }
}

/// Logs at the trace level, with the arguments of `format!`.
#[macro_export]
macro_rules! trace {
    ($($argument:tt)+) => {
        $crate::log::write($crate::log::Level::Trace, ::std::format_args!($($argument)+))
    };
}

/// Logs at the debug level, with the arguments of `format!`.
#[macro_export]
macro_rules! debug {
    ($($argument:tt)+) => {
        $crate::log::write($crate::log::Level::Debug, ::std::format_args!($($argument)+))
    };
}

/// Logs at the info level, with the arguments of `format!`.
#[macro_export]
macro_rules! info {
    ($($argument:tt)+) => {
        $crate::log::write($crate::log::Level::Info, ::std::format_args!($($argument)+))
    };
}

/// Logs at the warn level, with the arguments of `format!`.
#[macro_export]
macro_rules! warn {
    ($($argument:tt)+) => {
        $crate::log::write($crate::log::Level::Warn, ::std::format_args!($($argument)+))
    };
}

/// Logs at the error level, with the arguments of `format!`.
#[macro_export]
macro_rules! error {
    ($($argument:tt)+) => {
        $crate::log::write($crate::log::Level::Error, ::std::format_args!($($argument)+))
    };
}
