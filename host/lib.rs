//! Caddis.
