//! The example plugins that have a config of their own, run as the manual shows them.

mod deliver;
mod window;

use std::fs;
use std::path::Path;

use crate::support::*;

/// The plugin's config, with the path that this build gives its component.
fn config_of(plugin: &str) -> String {
    let config = fs::read_to_string(format!("{ROOT}/plugins/{plugin}/config.toml")).unwrap();
    let written = format!("../../target/wasm32-wasip2/release/{plugin}.wasm");
    assert_has(&config, &written);
    config.replace(&written, guest(plugin).to_str().unwrap())
}

/// Checks that one of the page's blocks is a part of the file, word for word.
#[track_caller]
fn assert_quotes(page: &str, language: &str, file: &str) {
    let text = fs::read_to_string(Path::new(ROOT).join(file)).unwrap();
    let blocks = crate::docs::blocks(&Path::new(ROOT).join(page), language);
    assert!(blocks.iter().any(|block| text.contains(block)), "{page} does not match {file}");
}
