//! The real binary, real components and real servers. Each test starts its own.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod authoring;
mod blockers;
mod capabilities;
mod changes;
mod commands;
mod connection_limits;
mod connections;
mod console;
mod containment;
mod dead_letters;
mod deletions;
mod docs;
mod examples;
mod faults;
mod fence;
mod flow;
mod hand_backs;
mod leadership;
mod leaves;
mod limits;
mod link;
mod loading;
mod memory;
mod mending;
mod observing;
mod outages;
mod outcomes;
mod ownership;
mod patterns;
mod pausing;
mod purges;
mod refused_outputs;
mod rehearsing;
mod reloading;
mod replays;
mod resets;
mod sender;
mod setups;
mod shutdown;
mod signing_in;
mod silences;
mod starting;
mod state;
mod support;
