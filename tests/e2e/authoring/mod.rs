//! From `caddis new` to a running handler, in each language. These tests compile a great deal, so
//! `make test` runs them apart from those that watch leases.

mod everyday;
mod languages;
mod tools;
mod tutorials;
mod values;
