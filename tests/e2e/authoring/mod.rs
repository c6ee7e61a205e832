//! From `caddis new` to a running handler, in each language. These tests compile a great deal, so
//! `make test` runs them apart from those that watch leases.

mod cases;
mod everyday;
mod languages;
mod probe;
mod tools;
mod tutorials;
mod update;
mod values;
