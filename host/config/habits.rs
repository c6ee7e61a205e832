//! Hints for keys that are right in NATS, and have another name or no use in the config.

/// The table that a hint applies in, or `ANY`; the keys; and the hint. The first row that fits counts.
/// An example in `<` and `>` gives way to the user's own value.
pub(super) const HABITS: &[(&str, &[&str], &str)] = &[
    // A consumer's settings.
    (
        ANY,
        &["max_deliver", "max_deliveries"],
        "Caddis counts attempts itself, and then stores a dead letter; \
         write `retry.max_attempts = <5>` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["max_retries", "retries"],
        "Caddis counts the first attempt too; \
         for four retries, write `retry.max_attempts = 5` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["backoff", "nak_delay"],
        "Caddis computes the retry delays itself; \
         for example, write `retry = { initial_delay = \"1s\", factor = 2, max_delay = \"5m\" }` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["filter_subject", "filter_subjects", "filter", "filters"],
        "write `subjects = <[\"orders.created\"]>` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["durable_name", "durable", "consumer_name"],
        "the durable consumer has the pipeline's name; \
         for another name, write `consumer = <\"billing\">` under [pipelines.NAME]",
    ),
    (ANY, &["stream_name"], "write `stream = <\"ORDERS\">` under [pipelines.NAME]"),
    (
        ANY,
        &["deliver_policy", "deliver"],
        "write `start = <\"new\">` under [pipelines.NAME]; \
         it takes \"all\", \"new\", \"last\", \"last-per-subject\", a sequence or a time",
    ),
    (
        ANY,
        &["opt_start_seq", "start_seq", "start_sequence"],
        "write `start = <42>` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["opt_start_time", "start_time"],
        "write `start = <2026-01-31T09:00:00Z>` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["ack_policy"],
        "write `ack = <\"explicit\">` under [pipelines.NAME]; it takes \"explicit\", \"all\" or \"none\"",
    ),
    (ANY, &["max_pending"], "write `max_ack_pending = <1000>` under [pipelines.NAME]"),
    (
        ANY,
        &["queue_group", "queue", "deliver_group"],
        "all hosts share a pipeline's consumer, so a stream needs no queue group; for a core NATS \
         queue group, set mode = \"core\" and write `consumer = <\"workers\">` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["deliver_subject", "flow_control", "idle_heartbeat"],
        "remove it, since Caddis uses only pull consumers",
    ),
    (
        ANY,
        &["rate_limit", "rate_limit_bps"],
        "Caddis limits messages, not bits; for example, write `rate = \"100/s\"` under [pipelines.NAME]",
    ),
    (
        "pipelines.NAME",
        &["max_waiting", "max_batch", "max_expires", "max_bytes"],
        "Caddis sizes its pulls itself; \
         to limit how many calls run at once, write `concurrency = 16` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["inactive_threshold", "ephemeral"],
        "for a consumer that is deleted when its host stops, write `mode = \"ephemeral\"` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["headers_only", "priority_groups", "priority_policy"],
        "remove it, since Caddis cannot read from such a consumer",
    ),
    (ANY, &["pause_until"], "stop a pipeline with `caddis pause`, and go on with `caddis resume`"),
    (ANY, &["replay_policy", "sample_freq"], ADOPT),
    (
        "pipelines.NAME",
        &["num_replicas", "replicas", "mem_storage", "description", "metadata"],
        ADOPT,
    ),
    (
        "pipelines.NAME",
        &["name"],
        "the name is in the table's header, as in [pipelines.price], and the consumer has it too; \
         for another name, write `consumer = <\"billing\">` under [pipelines.NAME]",
    ),
    (
        ANY,
        &["consumers"],
        "Caddis creates a consumer for each pipeline; add a table [pipelines.NAME] with a `handler` and a `stream`",
    ),
    // A bucket's.
    ("buckets.NAME", &["max_age"], "write `ttl = <\"1h\">` under [buckets.NAME]"),
    ("buckets.NAME", &["max_msgs_per_subject"], "write `history = <5>` under [buckets.NAME]"),
    ("buckets.NAME", &["max_bucket_size"], "write `max_bytes = <\"1GiB\">` under [buckets.NAME]"),
    ("buckets.NAME", &["num_replicas"], "write `replicas = <3>` under [buckets.NAME]"),
    (
        "buckets.NAME",
        &["name", "bucket"],
        "remove it, since the name is in the table's header, as in [buckets.stock]",
    ),
    (
        "buckets.NAME",
        &[
            "storage",
            "max_value_size",
            "compression",
            "placement",
            "mirror",
            "sources",
            "republish",
        ],
        "Caddis does not set this; remove it, and create the bucket yourself with `nats kv add`",
    ),
    ("", &["kv", "key_value"], "declare a bucket with a table such as [buckets.stock]"),
    // A stream's.
    ("dlq", &["num_replicas"], "write `replicas = <3>` under [dlq]"),
    (ANY, &["num_replicas"], "write `replicas = <3>` under [streams.NAME]"),
    (ANY, &["max_msgs"], "write `max_messages = <1000000>` under [streams.NAME]"),
    (
        ANY,
        &["dupe_window", "duplicates"],
        "write `duplicate_window = <\"2m\">` under [streams.NAME]",
    ),
    ("streams.NAME", &["ttl"], "write `max_age = <\"7d\">` under [streams.NAME]"),
    (
        "streams.NAME",
        &["name"],
        "remove it, since the name is in the table's header, as in [streams.ORDERS]",
    ),
    (
        ANY,
        &[
            "max_msg_size",
            "max_msgs_per_subject",
            "max_consumers",
            "discard_new_per_subject",
            "mirror",
            "sources",
            "placement",
            "republish",
            "subject_transform",
            "compression",
            "deny_delete",
            "deny_purge",
            "allow_direct",
            "allow_rollup_hdrs",
            "allow_msg_ttl",
            "first_seq",
        ],
        "the config has no key for this stream setting; create the stream yourself with \
         `nats stream add`, and leave its table out of the config",
    ),
    // A connection's.
    (
        "databases.NAME",
        &["host", "port", "server", "user", "username"],
        "it is part of the URL; write `url = \"postgres://USER@HOST:5432/DATABASE\"` under [databases.NAME]",
    ),
    ("admin", &["host", "port"], "write `listen = \"127.0.0.1:9464\"` under [admin]"),
    ("ingress", &["host", "port"], "write `listen = \"127.0.0.1:8080\"` under [ingress]"),
    (
        ANY,
        &["servers", "server", "urls", "nats_url", "host", "port"],
        "write `url = \"nats://127.0.0.1:4222\"` under [nats]; it also takes a list",
    ),
    (
        ANY,
        &["creds", "creds_file", "user_credentials"],
        "write `credentials_file = <\"user.creds\">` under [nats]",
    ),
    (ANY, &["username"], "write `user = <\"worker\">` under [nats]"),
    (ANY, &["pass"], "write `password = { env = \"NATS_PASSWORD\" }` under [nats]"),
    (
        ANY,
        &["seed", "nkey_seed", "nkeys_seed"],
        "write `nkey = { file = \"user.nk\" }` under [nats]",
    ),
    (
        ANY,
        &["jwt", "user_jwt"],
        "put the JWT and its seed into a .creds file, and write `credentials_file = \"user.creds\"` under [nats]",
    ),
    ("http", &["ca_file"], "write `ca = <\"ca.pem\">` under [http]"),
    (ANY, &["tls_ca", "ca_file"], "write `tls.ca = <\"ca.pem\">` under [nats]"),
    (
        ANY,
        &["tls_cert", "tls_key", "cert_file", "key_file"],
        "write `tls = { cert = \"cert.pem\", key = \"key.pem\" }` under [nats]",
    ),
    (ANY, &["tls_first", "handshake_first"], "write `tls.first = true` under [nats]"),
    (ANY, &["js_domain", "jetstream_domain"], "write `domain = <\"hub\">` under [nats]"),
    (
        ANY,
        &["js_api_prefix", "jetstream_api_prefix"],
        "write `api_prefix = <\"JS.hub.API\">` under [nats]",
    ),
    (
        ANY,
        &["context"],
        "name a context of the `nats` command in the environment variable NATS_CONTEXT",
    ),
    (
        "nats",
        &["timeout", "connect_timeout", "max_reconnects", "reconnect_wait", "ping_interval"],
        "remove it, since Caddis sets its own timeouts and always reconnects",
    ),
];

pub(super) const ANY: &str = "*";
const MAX_ECHOED_BYTES: usize = 200;

const ADOPT: &str = "the config has no key for this consumer setting; create the consumer yourself \
                     with `nats consumer add`, and write `mode = \"adopt\"` under [pipelines.NAME]";

/// `table` is as the manual writes it, such as `pipelines.NAME`, and empty for the top of the file.
pub(super) fn for_key(table: &str, key: &str, written: &str) -> Option<String> {
    let fits = |(home, keys, _): &&(&str, &[&str], &str)| {
        [ANY, table].contains(home) && keys.iter().any(|habit| is_same_name(habit, key))
    };
    HABITS.iter().find(fits).map(|(_, _, hint)| fill(hint, written))
}

/// A pasted hint must mean what the user meant, or say that it is only an example.
pub(super) fn fill(hint: &str, written: &str) -> String {
    let slot =
        hint.split_once('<').and_then(|(before, rest)| Some((before, rest.split_once('>')?)));
    let Some((before, (example, after))) = slot else { return hint.into() };
    match in_place_of(example, written) {
        Some(own) => format!("{before}{own}{after}"),
        None => format!("{before}{example}{}", after.replacen(']', "], with your own value", 1)),
    }
}

/// What the user wrote, if it is the same kind of value as the example and means the same here.
fn in_place_of(example: &str, written: &str) -> Option<String> {
    use toml::Value::{Array, Datetime, Integer, String as Text};
    let own = Some(written).filter(|it| it.len() <= MAX_ECHOED_BYTES && !it.contains('\n'))?;
    match (example.parse().ok()?, own.parse().ok()?) {
        (Text(example), Text(policy)) if example == "new" => {
            let policy = policy.replace('_', "-");
            ["all", "new", "last", "last-per-subject"]
                .contains(&&*policy)
                .then(|| format!("{policy:?}"))
        }
        (Array(_), Text(_)) => Some(format!("[{own}]")),
        (Text(_), Text(_))
        | (Array(_), Array(_))
        | (Datetime(_), Datetime(_))
        | (Integer(_), Integer(1..)) => Some(own.into()),
        _ => None,
    }
}

/// In NATS, a limit of -1 or 0 is no limit.
pub(super) fn for_value(key: &[String], written: &str) -> Option<&'static str> {
    let [table, .., last] = key else { return None };
    let is_limit = matches!(&**table, "streams" | "buckets" | "dlq")
        && (last.starts_with("max_") || last == "ttl");
    (is_limit && matches!(written, "-1" | "0")).then_some("for no limit, leave the key out")
}

/// Clients spell one setting as `ack_wait`, `ackWait`, `AckWait` and `ack-wait`.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let letters = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
    letters(a) == letters(b)
}
