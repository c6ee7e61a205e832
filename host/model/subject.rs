//! NATS subjects and their wildcards.

/// The server closes a connection whose protocol line passes 4 KiB; the rest of the line needs room.
pub const MAX_BYTES: usize = 3_800;

/// Checks a subject that may hold `*` and `>`.
pub fn validate_filter(filter: &str) -> Result<(), &'static str> {
    if filter.len() > MAX_BYTES {
        return Err("it is longer than 3,800 bytes");
    }
    if filter.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err("it holds a space or a control character");
    }
    if filter.split('.').any(str::is_empty) {
        return Err("it has an empty token: check the dots");
    }
    if filter.rsplit('.').skip(1).any(|token| token == ">") {
        return Err("`>` may only be the last token");
    }
    Ok(())
}

/// Checks a subject to publish on.
pub fn validate(subject: &str) -> Result<(), &'static str> {
    // Each output comes through here, and nearly all pass this one quick scan.
    let is_plain = |token: &[u8]| {
        !token.is_empty()
            && token.iter().all(|byte| byte.is_ascii_graphic() && !b"*>".contains(byte))
    };
    if subject.len() <= MAX_BYTES && subject.as_bytes().split(|byte| *byte == b'.').all(is_plain) {
        return Ok(());
    }
    validate_filter(subject)?;
    if subject.split('.').any(|token| matches!(token, "*" | ">")) {
        return Err("it holds a wildcard");
    }
    Ok(())
}

/// Whether every subject that `inner` matches is matched by `filter`.
pub fn covers(filter: &str, inner: &str) -> bool {
    let mut inner = inner.as_bytes().split(|byte| *byte == b'.');
    for token in filter.as_bytes().split(|byte| *byte == b'.') {
        match (token, inner.next()) {
            (b">", Some(_)) => return true,
            (_, None | Some(b">")) => return false,
            (token, Some(other)) if token != b"*" && token != other => return false,
            _ => {}
        }
    }
    inner.next().is_none()
}

pub fn any_covers(filters: &[impl AsRef<str>], inner: &str) -> bool {
    filters.iter().any(|filter| covers(filter.as_ref(), inner))
}

/// Whether a subject is the system's, an inbox or one of `own`, which no handler may publish on.
pub fn is_reserved(subject: &str, own: &[String]) -> bool {
    subject.starts_with('$') || subject.starts_with("_INBOX") || any_covers(own, subject)
}

/// The filter for the subjects that both match, if there are any.
pub fn intersection(a: &str, b: &str) -> Option<String> {
    let (mut a, mut b) = (a.split('.'), b.split('.'));
    let mut shared = Vec::new();
    loop {
        match (a.next(), b.next()) {
            (None, None) => break,
            (Some(">"), Some(token)) => shared.extend([token].into_iter().chain(&mut b)),
            (Some(token), Some(">")) => shared.extend([token].into_iter().chain(&mut a)),
            (Some("*"), Some(token)) | (Some(token), Some("*")) => shared.push(token),
            (Some(token), Some(other)) if token == other => shared.push(token),
            _ => return None,
        }
    }
    Some(shared.join("."))
}

/// The filter with any first token, if it has more than one.
pub fn widen(filter: &str) -> String {
    filter.split_once('.').map_or(filter.into(), |(_, rest)| format!("*.{rest}"))
}

pub fn overlap(a: &str, b: &str) -> bool {
    intersection(a, b).is_some()
}

pub fn any_overlap(these: &[impl AsRef<str>], those: &[impl AsRef<str>]) -> bool {
    these.iter().any(|a| those.iter().any(|b| overlap(a.as_ref(), b.as_ref())))
}

/// A bucket's key becomes part of a subject, so this is also what keeps it inside its bucket.
pub fn validate_key(key: &str) -> Result<(), &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-/_=".contains(c);
    if key.len() <= 1_024
        && key.split('.').all(|token| !token.is_empty() && token.chars().all(allowed))
    {
        return Ok(());
    }
    Err("use up to 1,024 ASCII letters, digits and `- / _ = .`, with text on both sides of a dot")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_of(tokens: &[&str], depth: usize) -> Vec<String> {
        let mut all: Vec<String> = tokens.iter().map(ToString::to_string).collect();
        if depth > 1 {
            for rest in all_of(tokens, depth - 1) {
                all.extend(tokens.iter().map(|token| format!("{token}.{rest}")));
            }
        }
        all.retain(|filter| validate_filter(filter).is_ok());
        all
    }

    #[test]
    fn matches_literal_subjects() {
        assert!(covers("a.*.c", "a.b.c") && covers("a.>", "a.b.c") && covers("a", "a"));
        assert!(!covers("a.>", "a") && !covers("a.*", "a.b.c") && !covers("a.b", "a"));
    }

    #[test]
    fn filters_relate_as_their_sets_of_subjects_do() {
        let filters = all_of(&["a", "b", "*", ">"], 3);
        let subjects = all_of(&["a", "b", "c"], 4);
        for (x, y) in filters.iter().flat_map(|x| filters.iter().map(move |y| (x, y))) {
            let shared = intersection(x, y);
            for s in &subjects {
                let in_shared = shared.as_ref().is_some_and(|shared| covers(shared, s));
                assert_eq!(in_shared, covers(x, s) && covers(y, s), "{x} {y} {s}");
            }
            let subset = subjects.iter().all(|s| covers(x, s) || !covers(y, s));
            assert_eq!(covers(x, y), subset, "{x} {y}");
        }
    }

    #[test]
    fn refuses_what_would_break_the_protocol() {
        for bad in ["", "a..b", ".a", "a b", "a\r\nPUB", "a\u{a0}b", "a.*", "a.>"] {
            assert!(validate(bad).is_err(), "{bad:?}");
        }
        assert!(validate(&"a".repeat(MAX_BYTES + 1)).is_err());
        assert!(validate("café.a*b").is_ok());
    }

    /// Matching as the NATS documentation defines it, one token at a time.
    fn matches(filter: &[&str], subject: &[&str]) -> bool {
        match (filter, subject) {
            ([], []) | ([">"], [_, ..]) => true,
            ([token, filter @ ..], [first, subject @ ..]) => {
                (*token == "*" || token == first) && matches(filter, subject)
            }
            _ => false,
        }
    }

    #[test]
    fn fuzz_checks_agree_with_the_rules() {
        let long = "a".repeat(MAX_BYTES);
        crate::fuzz::text(&["orders.eu.7", "a.*.c.>", "café.a*b", "k/1_=-", &long], |text| {
            let tokens: Vec<&str> = text.split('.').collect();
            let is_filter = text.len() <= MAX_BYTES
                && text.chars().all(|c| !c.is_whitespace() && !c.is_control())
                && !tokens.contains(&"")
                && !tokens[..tokens.len() - 1].contains(&">");
            let is_subject = is_filter && !tokens.contains(&"*") && !tokens.contains(&">");
            assert_eq!(validate_filter(text).is_ok(), is_filter);
            assert_eq!(validate(text).is_ok(), is_subject);
            if validate_key(text).is_ok() {
                assert_eq!(validate(&format!("$KV.bucket.{text}")), Ok(()));
            }
        });
    }

    #[test]
    fn fuzz_matching_agrees_with_the_rules() {
        let samples = ["a.*.c a.> a.b.c", "> *.b a.b", "a.b a.b a.b", "a*.> *.é.* a*.é.>c"];
        crate::fuzz::text(&samples, |text| {
            let [x, y, subject] = text.split(' ').collect::<Vec<_>>()[..] else { return };
            if validate_filter(x).and(validate_filter(y)).and(validate(subject)).is_err() {
                return;
            }
            let tokens: Vec<&str> = subject.split('.').collect();
            let is_in = |filter: &str| matches(&filter.split('.').collect::<Vec<_>>(), &tokens);
            assert_eq!(covers(x, subject), is_in(x));
            let shared = intersection(x, y);
            assert_eq!(shared, intersection(y, x));
            assert_eq!(shared.as_deref().is_some_and(is_in), is_in(x) && is_in(y));
            assert_eq!(covers(x, y), shared.as_deref() == Some(y));
        });
    }
}
