//! The pipeline's `config` table.
//!
//! ```
//! use caddis_sdk::{config, testing};
//!
//! testing::config::set("region", "eu");
//! assert_eq!(config::require("region")?, "eu");
//! assert_eq!(config::parse_or("max_items", 100)?, 100);
//! # Ok::<(), caddis_sdk::Error>(())
//! ```

use std::fmt::Display;
use std::str::FromStr;

use crate::{Error, ErrorKind, host};

/// The value, if it is set.
pub fn get(key: &str) -> Option<String> {
    host::config::get(key)
}

/// The value. Through `?`, an unset key means retry with code `config-missing`.
pub fn require(key: &str) -> Result<String, Error> {
    get(key).ok_or_else(|| {
        Error::new(
            ErrorKind::Invalid,
            "config-missing",
            format!("`{key}` is not set in the pipeline's config"),
        )
    })
}

/// The parsed value, or `default` if it is unset. Through `?`, a value that does not parse means
/// retry with code `config-invalid`.
pub fn parse_or<T: FromStr<Err: Display>>(key: &str, default: T) -> Result<T, Error> {
    get(key).map_or(Ok(default), |value| value.parse()).map_err(|error| {
        Error::new(
            ErrorKind::Invalid,
            "config-invalid",
            format!("`{key}` in the pipeline's config: {error}"),
        )
    })
}
