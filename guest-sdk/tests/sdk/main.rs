//! The SDK as a handler's author sees it.

#![cfg(not(target_arch = "wasm32"))]
#![forbid(unsafe_code)]

mod config;
mod failure;
mod handler;
mod http;
mod kv;

#[test]
fn the_sdk_holds_a_true_copy_of_the_interface() {
    assert_eq!(include_str!("../../wit/handler.wit"), include_str!("../../../wit/handler.wit"));
}
