//! Values that must never be shown.

use std::fmt;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine as _};
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Has no `Display`, and a `Debug` that hides it.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// 128 bits from the system's generator.
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
        Ok(Self(hex::encode(bytes)))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Mask::HIDDEN)
    }
}

/// Hides secrets in a guest's text, also as they look inside a quoted string, a URL or base64.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mask(Vec<Secret>);

impl Mask {
    pub const HIDDEN: &str = "[secret]";

    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        const URL: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
        let mut forms = Vec::new();
        for secret in secrets.into_iter().map(Secret::expose) {
            let quoted = format!("{secret:?}");
            // A URL's host is shown in lower case.
            forms.extend([secret.to_owned(), secret.to_lowercase()]);
            forms.push(quoted[1..quoted.len() - 1].to_owned());
            let encoded = utf8_percent_encode(secret, URL).to_string();
            forms.extend([encoded.replace("%20", "+"), encoded]);
            forms.extend(in_base64(secret.as_bytes()));
        }
        forms.retain(|form| !form.is_empty());
        forms.sort();
        forms.dedup();
        Self(forms.into_iter().map(Secret).collect())
    }

    /// How far beyond a cut the text must reach for a secret across the cut to be recognised.
    pub fn margin(&self) -> usize {
        self.0.iter().map(|form| form.0.len()).max().unwrap_or(0)
    }

    /// The beginning of the text, masked, with an ellipsis if there was more.
    pub fn head(&self, text: impl AsRef<[u8]>, max_bytes: usize) -> String {
        let text = text.as_ref();
        let seen = &text[..text.len().min(max_bytes + self.margin())];
        let shown = self.show(seen, 0..text.len().min(max_bytes));
        shown + if text.len() > max_bytes { "…" } else { "" }
    }

    /// The end of the text, masked, after an ellipsis if there was more.
    pub fn tail(&self, text: &[u8], max_bytes: usize) -> String {
        let start = text.len().saturating_sub(max_bytes);
        let mark = if start > 0 { "…" } else { "" };
        format!("{mark}{}", self.show(text, start..text.len()))
    }

    fn show(&self, text: &[u8], part: Range<usize>) -> String {
        let mut hidden = vec![false; text.len()];
        for form in &self.0 {
            for start in memmem::find_iter(text, &form.0) {
                hidden[start..start + form.0.len()].fill(true);
            }
        }
        let mut shown = String::new();
        let mut rest = &text[part.clone()];
        for run in hidden[part].chunk_by(PartialEq::eq) {
            let (bytes, after) = rest.split_at(run.len());
            if run[0] {
                shown.push_str(Self::HIDDEN);
            } else {
                shown.push_str(&String::from_utf8_lossy(bytes));
            }
            rest = after;
        }
        shown
    }
}

/// What base64 makes of a secret inside other text, as in a Basic `Authorization` header. That
/// depends on where it begins. The characters at its ends depend on its neighbours too, and are left
/// out. A short rest would match by chance.
fn in_base64(secret: &[u8]) -> impl Iterator<Item = String> {
    let form = |before: usize| {
        let bytes = [&[0; 2][..before], secret].concat();
        let own = (8 * before).div_ceil(6)..8 * bytes.len() / 6;
        BASE64_STANDARD_NO_PAD.encode(bytes).get(own).map(String::from)
    };
    (0..3).filter_map(form).filter(|form| form.len() >= 6)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(secrets: &[&str]) -> Mask {
        Mask::new(&secrets.iter().copied().map(Secret::new).collect::<Vec<_>>())
    }

    #[test]
    fn hides_a_secret_across_a_cut() {
        let mask = mask(&["hunter2"]);
        assert_eq!(mask.head("key=hunter2;", 7), "key=[secret]…");
        assert_eq!(mask.tail(b"key=hunter2;", 4), "…[secret];");
    }

    #[test]
    fn hides_a_secret_in_a_basic_login() {
        for user in ["", "a", "ab"] {
            let login = BASE64_STANDARD_NO_PAD.encode(format!("{user}:correct horse"));
            let shown = mask(&["correct horse"]).head(login, 99);
            assert!(shown.replace(Mask::HIDDEN, "").len() <= 5, "{shown}");
        }
    }

    #[test]
    fn hides_overlapping_quoted_and_encoded_secrets() {
        let mask = mask(&["abcd", "cdef", "p\"w d", ""]);
        let text = r#"abcdef, "p\"w d", ?k=p%22w%20d"#;
        assert_eq!(mask.head(text, 99), r#"[secret], "[secret]", ?k=[secret]"#);
    }
}
