//! Keeps the folders of the machine that built a Rust handler out of its failures.

use std::borrow::Cow;

use crate::model::Failure;

const MAX_PLACE_BYTES: usize = 4 << 10;

/// The compiler names a dependency's files by their whole paths. If a reason ends with such a
/// place, only the crate and its file stay.
pub fn without_build_folders(reason: &str) -> Cow<'_, str> {
    shortened(reason).map_or(Cow::Borrowed(reason), Cow::Owned)
}

fn shortened(reason: &str) -> Option<String> {
    let (_, file) = Failure::find_place(reason)?;
    let (before, after) = (&reason[..file.start], &reason[file.end..]);
    let path = reason[file].strip_suffix(".rs")?;
    let is_absolute = path.starts_with(['/', '\\']) || matches!(path.get(1..3), Some(":\\" | ":/"));
    if !is_absolute || path.len() > MAX_PLACE_BYTES {
        return None;
    }
    let parts = Vec::from_iter(path.split(['/', '\\']));
    Some(format!("{before}{}.rs{after}", parts[crate_folder(&parts)..].join("/")))
}

fn crate_folder(parts: &[&str]) -> usize {
    let in_cargo_home = |(at, three): (usize, &[&str])| match three {
        ["registry", "src", _] if at + 4 < parts.len() => Some(at + 3),
        ["git", "checkouts", _] => Some(at + 2),
        _ => None,
    };
    (parts.windows(3).enumerate().find_map(in_cargo_home))
        .or_else(|| parts.windows(2).rposition(|two| two[1] == "src"))
        .unwrap_or(parts.len().saturating_sub(2))
}

#[cfg(test)]
mod tests {
    use crate::model::Mask;
    use crate::sandbox::failure::bounded_reason;

    #[test]
    fn a_reason_keeps_only_the_crate_and_its_file() {
        for (path, kept) in [
            ("/home/ann/.cargo/registry/src/index-1/time-0.3.1/src/a/b", "time-0.3.1/src/a/b"),
            ("/home/ann/.cargo/registry/src/index-1/fnv-1.0.7/lib", "fnv-1.0.7/lib"),
            ("/home/ann/.cargo/git/checkouts/tax-1f/9c/src/lib", "tax-1f/9c/src/lib"),
            ("/rustc/9c/library/core/src/option", "core/src/option"),
            ("/home/ann/src/shop (old)/tax/src/lib", "tax/src/lib"),
            ("/home/ann/shop/target/out/made", "out/made"),
            (r"C:\Users\ann\tax\src\lib", "tax/src/lib"),
            ("plugins/price/src/lib", "plugins/price/src/lib"),
        ] {
            for words in ["at", "from the handler at"] {
                let reason = |path| format!("no /etc/rates (at /a) ({words} {path}.rs:7)");
                assert_eq!(bounded_reason(&Mask::default(), &reason(path)), reason(kept));
            }
        }
    }
}
