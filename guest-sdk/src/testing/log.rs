//! A fake log.

use std::cell::RefCell;

use crate::log::Level;

thread_local! {
    pub(super) static LINES: RefCell<Vec<(Level, String)>> = RefCell::default();
}

/// Everything logged so far, oldest first.
pub fn lines() -> Vec<(Level, String)> {
    LINES.with_borrow(Vec::clone)
}

pub(crate) fn write(level: Level, text: &str) {
    // `cargo test` shows this beside a failing test.
    eprintln!("{level:?} {text}");
    LINES.with_borrow_mut(|lines| lines.push((level, text.to_owned())));
}
