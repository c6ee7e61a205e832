//! Finds text that expects a shell to fill in a variable. Caddis would use it as it is typed.

use toml::de::{DeTable, DeValue};

use super::Mistake;
use super::masking::may_be_secret;

pub(super) fn mistakes(text: &str) -> Vec<Mistake> {
    let mut found = Vec::new();
    search(&DeValue::Table(DeTable::parse_recoverable(text).0.into_inner()), &[], &mut found);
    found
}

fn search(value: &DeValue<'_>, key: &[&str], found: &mut Vec<Mistake>) {
    let takes_secrets = matches!(key, ["nats" | "admin", ..] | ["pipelines", _, "config", _]);
    let takes_secrets =
        takes_secrets || matches!(key, ["ingress", "listen"] | ["webhooks", _, "verify", "secret"]);
    match value {
        // A shell does run the first, and the second is only for people.
        _ if matches!(key, ["dev", "build"] | ["streams", _, "description"]) => {}
        // It may be a template for its handler.
        _ if matches!(key, ["cron", _, "payload"]) => {}
        DeValue::Table(table) if takes_secrets && table.contains_key("text") => {}
        DeValue::Table(table) => {
            for (name, value) in table {
                search(value.get_ref(), &[key, &[&**name.get_ref()]].concat(), found);
            }
        }
        DeValue::Array(items) => items.iter().for_each(|item| search(item.get_ref(), key, found)),
        DeValue::String(text) if has_variable(text) => {
            let help = match key {
                [.., "env"] => "write only the variable's name",
                _ if takes_secrets => {
                    "write { env = \"NAME\" } to read the whole value from an environment \
                     variable, or { text = \"...\" } to keep it as it is typed"
                }
                _ => "write the value itself",
            };
            found.push(Mistake::new(key, "variables are not expanded", help));
        }
        _ => {}
    }
}

/// `${NAME}`, `${NAME:-default}`, or `$NAME` as a word or a URL's part, which `$JS.API` is not.
fn has_variable(text: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_uppercase() || c == '_')
            && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    };
    let mut braced = text.split("${").skip(1).filter_map(|rest| rest.split_once(['}', ':', '-']));
    let words = text.split(|c: char| c.is_whitespace() || "/=:@&?".contains(c));
    let mut bare = words.filter_map(|word| word.strip_prefix('$'));
    // A handler's own template may have `${name}`, but hardly `${token}`.
    braced.any(|(name, _)| is_name(name) || may_be_secret(name)) || bare.any(is_name)
}

#[test]
fn variables_are_told_from_other_dollars() {
    for text in ["$A", "${A:-b}", "Bearer ${token}", "https://$API_HOST/v1", "a?token=$TOKEN&b"] {
        assert!(has_variable(text), "{text}");
    }
    for text in ["$JS.API.>", "Dear ${name}", "$2a$10$N9QO", "US$ 5", "a=$5"] {
        assert!(!has_variable(text), "{text}");
    }
}
