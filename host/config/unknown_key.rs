//! Guesses what an unknown key was meant to be: a slip, a key of another table, or a NATS habit.

use serde_json::Value;

use super::diagnostic::suggest;
use super::{Config, habits};

/// The tables whose next key is a name that the user chooses.
const NAMED: [&str; 6] = ["pipelines", "streams", "buckets", "databases", "cron", "webhooks"];

/// `path` leads to the unknown key, and `known` has the keys of its table. `written` is its value.
pub(super) fn help(path: &[String], given: &str, written: &str, known: &[&str]) -> String {
    // A file of cases is a list of tables, and no path leads into a list.
    if path.first().is_none_or(|first| first == "case") || known == ["case"] {
        return in_a_case(given, known);
    }
    let mut table = Vec::from_iter(path.iter().map(String::as_str));
    table.pop();
    let mut own = None;
    if let [kind, name, ..] = &mut table[..]
        && NAMED.contains(kind)
    {
        own = Some((*kind, std::mem::replace(name, "NAME")));
    }
    if let Some(hint) = habits::for_key(&table.join("."), given, written) {
        let Some((kind, name)) = own else { return hint };
        return hint.replace(&format!("under [{kind}.NAME]"), &format!("under [{kind}.{name}]"));
    }
    let is_slip =
        |key: &&&str| habits::is_same_name(key.trim_end_matches('s'), given.trim_end_matches('s'));
    if let Some(meant) = known.iter().find(is_slip) {
        return format!("did you mean `{meant}`?");
    }
    home(given, table.first().copied()).unwrap_or_else(|| suggest("keys", given, known))
}

fn in_a_case(given: &str, known: &[&str]) -> String {
    let is_expectation = given.ends_with("_after")
        || ["outputs", "failure", "timers", "cancelled", "state_cleared"].contains(&given);
    if is_expectation && known.contains(&"no_answer") {
        "move it above [[case.http]], since a key below that header belongs to its table".into()
    } else {
        suggest("keys", given, known)
    }
}

/// Says which tables have this key. If some are of the kind that it stands in, only those are named.
fn home(given: &str, kind: Option<&str>) -> Option<String> {
    let (schema, mut keys) = (Config::schema().to_value(), Vec::new());
    list_keys(&schema, &schema, &[], &mut keys);
    keys.retain(|(_, key)| habits::is_same_name(key, given));
    let is_near = |(table, _): &(Vec<&str>, &str)| table.first().copied() == kind;
    if keys.iter().any(is_near) {
        keys.retain(is_near);
    }
    let places = keys.iter().map(|(table, _)| match table.is_empty() {
        true => "at the top of the file, before the first table".into(),
        false => format!("under [{}]", table.join(".")),
    });
    Some(format!("`{}` belongs {}", keys.first()?.1, Vec::from_iter(places).join(", or ")))
}

/// Adds each key at or below `node`, with its table.
fn list_keys<'a>(
    root: &'a Value,
    node: &'a Value,
    table: &[&'a str],
    keys: &mut Vec<(Vec<&'a str>, &'a str)>,
) {
    for (key, inner) in node["properties"].as_object().into_iter().flatten() {
        keys.push((table.to_vec(), key));
        list_keys(root, inner, &[table, &[key.as_str()]].concat(), keys);
    }
    let patterns = node["patternProperties"].as_object().into_iter().flat_map(|it| it.values());
    for named in patterns.chain(node.get("additionalProperties")) {
        list_keys(root, named, &[table, &["NAME"]].concat(), keys);
    }
    // The keys of a setting, such as `env`, are part of a value.
    let pointer = node["$ref"].as_str().filter(|pointer| !pointer.ends_with("/Setting"));
    let referred = pointer.and_then(|pointer| root.pointer(pointer.strip_prefix('#')?));
    let choices = ["allOf", "anyOf"].into_iter().filter_map(|word| node[word].as_array()).flatten();
    for same in choices.chain(referred) {
        list_keys(root, same, table, keys);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::habits::{ANY, HABITS};
    use super::*;

    /// The error for a file that has this line in this table, and is valid otherwise.
    fn error(table: &str, line: &str) -> Option<String> {
        let mut text = String::new();
        for (name, usual) in [
            ("", &[][..]),
            ("nats", &["user = 'u'", "password = 'p'"]),
            ("http", &[]),
            ("admin", &[]),
            ("ingress", &[]),
            ("dlq", &[]),
            ("buckets.NAME", &[]),
            ("databases.NAME", &["url = 'postgres://u@h/d'"]),
            ("streams.NAME", &["subjects = ['orders.>']"]),
            ("pipelines.NAME", &["handler = 'p.wasm'", "stream = 'NAME'"]),
        ] {
            let line = if name == table { line } else { "" };
            let kept = usual.iter().filter(|it| it.split(' ').next() != line.split(' ').next());
            let header = if name.is_empty() { String::new() } else { format!("[{name}]") };
            let lines = [&*header, line].into_iter().chain(kept.copied());
            text.extend(lines.map(|line| format!("{line}\n")));
        }
        Config::parse(Path::new("config.toml"), &text).err().map(|error| error.summary().into())
    }

    #[test]
    fn every_habit_gets_its_hint_and_what_a_hint_says_to_write_is_valid() {
        for (table, keys, hint) in HABITS {
            let (table, hint) =
                (if *table == ANY { "dlq" } else { table }, habits::fill(hint, "0"));
            for key in keys.iter().filter(|key| (table, **key) != ("dlq", "num_replicas")) {
                let shown = error(table, &format!("{key} = 0")).unwrap();
                assert!(shown.ends_with(&format!("{key}: unknown key; {hint}")), "{shown}");
            }
            if let Some((_, advice)) = hint.split_once("write `") {
                let (line, rest) = advice.split_once("` under [").unwrap();
                assert_eq!(error(rest.split_once(']').unwrap().0, line), None, "{hint}");
            }
        }
    }

    #[test]
    fn a_hint_suits_the_table_that_the_key_is_in() {
        for (table, line, hint) in [
            ("streams.NAME", "num_replicas = 3", "`replicas = 3` under [streams.NAME]"),
            ("dlq", "num_replicas = 3", "`replicas = 3` under [dlq]"),
            ("pipelines.NAME", "num_replicas = 3", "`nats consumer add`"),
            ("streams.NAME", "max_deliver = 5", "`retry.max_attempts = 5` under [pipelines.NAME]"),
            ("pipelines.NAME", "retry.MaxDeliver = 5", "`retry.max_attempts = 5`"),
            ("pipelines.NAME", "ackWait = '5s'", "did you mean `ack_wait`?"),
            ("pipelines.NAME", "subject = 'a'", "did you mean `subjects`?"),
            ("streams.NAME", "ack_wait = '5s'", "`ack_wait` belongs under [pipelines.NAME]"),
            (
                "pipelines.NAME",
                "limits.max-ack-pending = 5",
                "`max_ack_pending` belongs under [pipelines.NAME]",
            ),
            ("pipelines.NAME", "max_age = '1h'", "belongs under [dlq], or under [streams.NAME]"),
            (
                "pipelines.NAME",
                "ttl = '1h'",
                "belongs under [pipelines.NAME.dedupe], or under [pipelines.NAME.state]",
            ),
            ("nats", "namespace = 'a'", "belongs at the top of the file"),
            ("nats", "ca = 'a'", "`ca` belongs under [nats.tls]"),
            ("pipelines.NAME", "deliver_policy = 'all'", "write `start = \"all\"`"),
            ("pipelines.NAME", "deliver = 'last_per_subject'", "`start = \"last-per-subject\"`"),
            ("pipelines.NAME", "deliver = 'by_start_time'", "NAME], with your own value; it"),
            ("pipelines.NAME", "filter_subject = 'a.>'", "write `subjects = ['a.>']`"),
            ("pipelines.NAME", "max_deliver = 20", "write `retry.max_attempts = 20`"),
            ("pipelines.NAME", "max_deliver = -1", "= 5` under [pipelines.NAME], with your own"),
            ("streams.NAME", "ttl = '90d'", "write `max_age = '90d'`"),
            ("", "pipelines.bill.durable = 'x'", "`consumer = 'x'` under [pipelines.bill]"),
            ("streams.NAME", "max_messages = -1", "for no limit, leave the key out"),
            ("buckets.NAME", "ttl = 0", "for no limit, leave the key out"),
            ("pipelines.NAME", "retry.max_attempts = -1", "a whole number from 1"),
        ] {
            let shown = error(table, line).unwrap();
            assert!(shown.contains(hint), "no {hint:?} in: {shown}");
        }
    }
}
