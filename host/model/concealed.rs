//! Secrets that are part of subjects, which any message about the broker may name.

use std::borrow::Cow;

use parking_lot::RwLock;

use super::Mask;

/// One list for the process, since a reload cannot change `[nats]`.
static NAMES: RwLock<Vec<String>> = RwLock::new(Vec::new());

pub fn add(name: &str) {
    let mut names = NAMES.write();
    if !name.is_empty() && !names.iter().any(|known| known == name) {
        names.push(name.into());
    }
}

/// Leaves alone a longer word that has such a name in it.
pub fn hide<'a>(text: impl Into<Cow<'a, str>>) -> Cow<'a, str> {
    let mut text = text.into();
    for name in NAMES.read().iter() {
        let (mut shown, mut from) = (String::new(), 0);
        for (at, _) in text.match_indices(name) {
            let end = at + name.len();
            if !text[..at].ends_with(char::is_alphanumeric)
                && !text[end..].starts_with(char::is_alphanumeric)
            {
                shown.extend([&text[from..at], Mask::HIDDEN]);
                from = end;
            }
        }
        if from > 0 {
            text = (shown + &text[from..]).into();
        }
    }
    text
}
