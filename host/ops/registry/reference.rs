//! `oci://HOST/REPOSITORY:TAG`, or `@sha256:DIGEST` after either.

use url::Url;

pub const SCHEME: &str = "oci://";

#[derive(Debug)]
pub struct Reference {
    /// The host and port as they were written, by which Docker's config knows a registry.
    pub registry: String,
    pub repository: String,
    /// The manifest's digest if there is one, else the tag.
    pub version: String,
    pub(super) origin: Url,
}

impl Reference {
    /// The error quotes nothing, since a mistaken reference may hold a password.
    pub fn parse(written: &str) -> Result<Self, &'static str> {
        let rest = written.strip_prefix(SCHEME).ok_or("it does not start with oci://")?;
        let (registry, rest) = rest.split_once('/').ok_or("it lacks a registry or a repository")?;
        if registry.contains('@') {
            return Err("it holds credentials, which belong in Docker's config file");
        }
        let origin = Url::parse(&format!("https://{registry}/")).ok();
        let origin = origin.filter(|_| is_made_of(registry, u8::is_ascii_alphanumeric, b"._-:[]"));
        let origin = origin.ok_or("its registry is not a host, or a host and a port")?;

        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(a, b)| (a, Some(b)));
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let is_plain = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let is_part = |part: &str| {
            part.as_bytes().first().is_some_and(is_plain) && is_made_of(part, is_plain, b"._-")
        };
        if !repository.split('/').all(is_part) {
            return Err("its repository is not made of lower-case names with `/` between them");
        }
        let is_tag = is_made_of(tag, u8::is_ascii_alphanumeric, b"._-");
        if !is_tag || tag.len() > 128 || tag.starts_with(['.', '-']) {
            return Err("its tag is not a name of up to 128 letters, digits, `.`, `_` and `-`");
        }
        if digest.is_some_and(|digest| !is_digest(digest)) {
            return Err("its digest is not `sha256:` and 64 lower-case hex digits");
        }
        Ok(Self {
            registry: registry.into(),
            repository: repository.into(),
            version: digest.unwrap_or(tag).into(),
            origin,
        })
    }
}

pub fn is_digest(text: &str) -> bool {
    let is_hash = |hex: &str| hex.len() == 64 && is_made_of(hex, u8::is_ascii_digit, b"abcdef");
    text.strip_prefix("sha256:").is_some_and(is_hash)
}

fn is_made_of(text: &str, class: impl Fn(&u8) -> bool, others: &[u8]) -> bool {
    !text.is_empty() && text.bytes().all(|byte| class(&byte) || others.contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_outranks_a_tag_which_is_latest_by_default() {
        let digest = format!("sha256:{}", "a0".repeat(32));
        for (end, version) in [
            (String::new(), "latest"),
            (":V1.2_b".into(), "V1.2_b"),
            (format!("@{digest}"), digest.as_str()),
            (format!(":1@{digest}"), digest.as_str()),
        ] {
            let it = Reference::parse(&format!("oci://[::1]:5000/shop/price{end}")).unwrap();
            assert_eq!(
                [it.registry, it.repository, it.version],
                ["[::1]:5000", "shop/price", version]
            );
        }
    }

    #[test]
    fn each_part_is_checked() {
        for (written, part) in [
            ("price:1", "lacks"),
            ("ana:pw@r.test/price", "holds credentials"),
            ("/price", "its registry"),
            ("r.test:99999/price", "its registry"),
            ("r.test?x/price", "its registry"),
            ("r.test/Price", "its repository"),
            ("r.test/../price", "its repository"),
            ("r.test/", "its repository"),
            ("r.test/price:", "its tag"),
            ("r.test/price:..", "its tag"),
            ("r.test/price:1?x", "its tag"),
            ("r.test/price@sha256:abc", "its digest"),
        ] {
            let problem = Reference::parse(&format!("{SCHEME}{written}")).unwrap_err();
            assert!(problem.contains(part), "{written}: {problem}");
        }
    }
}
