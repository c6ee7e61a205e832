//! Hints for commands and flags that someone types out of habit from the `nats` command.

use std::ffi::OsString;

use clap::CommandFactory as _;
use clap::error::{ContextKind, ContextValue};

use super::Cli;

const ANY: &str = "*";

/// The command that a hint applies after, or `ANY`; the words typed; and the hint.
const HABITS: &[(&str, &[&str], &str)] = &[
    ("", &["pub"], "use `caddis publish SUBJECT FILE`, or `nats pub`"),
    (
        "",
        &["sub", "subscribe"],
        "use `nats sub` to watch a subject; `caddis dev` prints what your handlers publish",
    ),
    ("", &["req", "request"], "use `nats request`"),
    (
        "",
        &["reply"],
        "to answer requests with a handler, give its pipeline mode = \"core\" in the config",
    ),
    (
        "",
        &["consumer", "consumers", "con"],
        "Caddis creates a consumer for each pipeline in the config; \
         `caddis status` shows their backlogs, and `nats consumer` shows the rest",
    ),
    (
        "",
        &["stream", "streams", "str"],
        "declare a stream under [streams.NAME] in the config, and read it with `nats stream`",
    ),
    (
        "",
        &["kv", "bucket"],
        "use `nats kv` for buckets, and `caddis state` for the values of a pipeline with `state`",
    ),
    ("", &["object", "obj"], "use `nats object`"),
    (
        "",
        &["context", "ctx"],
        "use `nats context`; Caddis reads the selected context, or the one in NATS_CONTEXT",
    ),
    (
        "",
        &["server", "account", "rtt"],
        "the `nats` command has that; `caddis check` tests the connection and the account's limits",
    ),
    ("", &["info", "report", "ls", "list"], "`caddis status` shows every pipeline"),
    ("dlq", &["ls"], "use `caddis dlq list`"),
    ("dlq", &["get", "view"], "use `caddis dlq show SEQ`"),
    ("dlq", &["info", "report"], "use `caddis dlq summary`"),
    (
        "dlq",
        &["rm", "rmm", "del", "purge"],
        "use `caddis dlq drop SEQ`, or `caddis dlq drop --all`",
    ),
    ("state", &["ls", "keys"], "use `caddis state list PIPELINE`"),
    ("state", &["put"], "use `caddis state set PIPELINE KEY VALUE`"),
    ("state", &["rm", "del"], "use `caddis state delete PIPELINE KEY`"),
    ("state", &["backup"], "use `caddis state export PIPELINE FILE`"),
    ("state", &["restore"], "use `caddis state import PIPELINE FILE`"),
    ("timers", &["ls"], "use `caddis timers list PIPELINE`"),
    ("timers", &["rm", "del"], "use `caddis timers cancel PIPELINE --key KEY`"),
    (
        "publish",
        &["--count"],
        "`caddis publish SUBJECT FILE --lines` sends one message for each line",
    ),
    (
        "publish",
        &["--jetstream", "-J"],
        "leave it out, since Caddis waits for the stream's confirmation anyway",
    ),
    (ANY, &["--server", "--servers", "--url", "-s"], "use `--nats-url URL`, or set NATS_URL"),
    (ANY, &["--creds"], "set NATS_CREDS, or `credentials_file` under [nats] in the config"),
    (
        ANY,
        &["--user", "--password"],
        "set NATS_USER and NATS_PASSWORD, or `user` and `password` under [nats] in the config",
    ),
    (ANY, &["--token"], "set NATS_TOKEN, or `token` under [nats] in the config"),
    (ANY, &["--nkey"], "set NATS_NKEY, or `nkey` under [nats] in the config"),
    (ANY, &["--tlsca"], "set NATS_CA, or `tls.ca` under [nats] in the config"),
    (
        ANY,
        &["--tlscert", "--tlskey"],
        "set NATS_CERT and NATS_KEY, or `tls.cert` and `tls.key` under [nats] in the config",
    ),
    (ANY, &["--tlsfirst"], "set `tls.first = true` under [nats] in the config"),
    (ANY, &["--context"], "set NATS_CONTEXT"),
    (ANY, &["--js-domain", "--domain"], "set `domain` under [nats] in the config"),
    (ANY, &["--js-api-prefix"], "set `api_prefix` under [nats] in the config"),
    (ANY, &["--inbox-prefix"], "set `inbox_prefix` under [nats] in the config"),
    (
        ANY,
        &["--stream", "--consumer"],
        "commands work on pipelines; the config names each pipeline's `stream` and `consumer`",
    ),
    (ANY, &["--trace"], "set CADDIS_LOG=debug for more log lines"),
    (ANY, &["-j"], "commands that print JSON take `--json`"),
    (ANY, &["--force", "-f"], "commands that ask before they act take `--yes`"),
];

/// Puts the hint for a habit in place of clap's guesses, which go by spelling alone.
pub fn with_hint(mut error: clap::Error, args: impl Iterator<Item = OsString>) -> clap::Error {
    let typed = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg));
    let Some(ContextValue::String(typed)) = typed else { return error };
    let cli = Cli::command();
    let mut before = args.skip(1).take_while(|arg| arg != typed.as_str());
    let command = before.find_map(|arg| cli.find_subcommand(arg));
    let command = command.map_or("", clap::Command::get_name);
    let fits = |(after, words, _): &&(&str, &[&str], &str)| {
        [ANY, command].contains(after) && words.contains(&typed.as_str())
    };
    if let Some((_, _, hint)) = HABITS.iter().find(fits) {
        error.remove(ContextKind::SuggestedSubcommand);
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![(*hint).into()]));
    }
    error
}

#[cfg(test)]
mod tests {
    use clap::Parser as _;
    use clap::error::ErrorKind;

    use super::*;

    fn error(call: &str) -> Option<clap::Error> {
        let args = || call.split_whitespace().map(OsString::from);
        Cli::try_parse_from(args()).err().map(|error| with_hint(error, args()))
    }

    fn tips(call: &str) -> Vec<String> {
        let shown = error(call).unwrap().to_string();
        shown.lines().filter_map(|line| line.strip_prefix("  tip: ")).map(Into::into).collect()
    }

    #[test]
    fn every_habit_gets_its_hint_alone_and_the_calls_in_a_hint_exist() {
        for (after, words, hint) in HABITS {
            let after = if *after == ANY { "status" } else { after };
            for word in *words {
                assert_eq!(tips(&format!("caddis {after} {word}")), [*hint]);
            }
            for call in hint.split('`').filter(|part| part.starts_with("caddis ")) {
                let kind = error(&call.replace("SEQ", "1")).map(|error| error.kind());
                let shows_help = kind == Some(ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand);
                assert!(kind.is_none() || shows_help, "{call}");
            }
        }
    }

    #[test]
    fn a_habit_is_found_wherever_it_stands_and_a_slip_keeps_its_guess() {
        for (call, tip) in [
            ("caddis --server=nats://a.test status", "--nats-url"),
            ("caddis dlq list -s nats://a.test", "--nats-url"),
            ("caddis publish a.b --creds user.creds", "NATS_CREDS"),
            ("caddis -c other.toml dlq ls", "caddis dlq list"),
            ("caddis consumer pause ORDERS price", "nats consumer"),
            ("caddis stauts", "'status'"),
        ] {
            assert!(tips(call).concat().contains(tip), "{call}: {:?}", tips(call));
        }
    }
}
