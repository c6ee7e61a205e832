//! A fake `config` table.

use std::cell::RefCell;
use std::collections::HashMap;

thread_local! {
    pub(super) static VALUES: RefCell<HashMap<String, String>> = RefCell::default();
}

/// Sets a value.
pub fn set(key: impl Into<String>, value: impl Into<String>) {
    VALUES.with_borrow_mut(|values| values.insert(key.into(), value.into()));
}

pub(crate) fn get(key: &str) -> Option<String> {
    VALUES.with_borrow(|values| values.get(key).cloned())
}
