//! The manual's Rust examples. They are apart from the SDK, whose package holds no manual.

#![cfg(doctest)]

#[doc = include_str!("../../docs/handlers.md")]
struct Handlers;

#[doc = include_str!("../../docs/state.md")]
struct State;

#[doc = include_str!("../../docs/requests.md")]
struct Requests;

#[doc = include_str!("../../docs/postgres.md")]
struct Postgres;

#[doc = include_str!("../../README.md")]
struct Readme;
