use std::time::Duration;

use super::*;

const BASE: &str =
    "[streams.IN]\nsubjects = [\"in.>\"]\n\n[pipelines.p]\nhandler = \"p.wasm\"\nstream = \"IN\"\n";

fn parse(more: &str) -> Result<Config, ConfigError> {
    Config::parse(Path::new("etc/config.toml"), &format!("{BASE}{more}\n"))
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!("\u{feff}{BASE}ack_wait = \"1m 30s\"\nlimits.memory = \"64 MB\"\n");
    let text = text + "config.a = '''one\ntwo'''";
    std::fs::write(&file, text.replace('\n', "\r\n")).unwrap();
    let config = Config::load(file.path()).unwrap();
    assert_eq!(config.guest_config("p").unwrap().get("a"), Some("one\ntwo"));
    let pipeline = &config.pipelines["p"];
    assert_eq!(pipeline.ack_wait.0, Duration::from_secs(90));
    assert_eq!(pipeline.limits.memory, Size(64_000_000));
}

#[test]
fn reads_values_as_people_type_them() {
    for (written, seconds) in [("1.5h", 5400), ("2 Minutes", 120), (" 30S ", 30), ("7d", 604_800)] {
        let config = parse(&format!("ack_wait = \"{written}\"")).unwrap();
        assert_eq!(config.pipelines["p"].ack_wait, Period::from_secs(seconds));
    }
    let time = Start::Time("2026-01-31T08:00:00Z".parse().unwrap());
    for (written, start) in [
        ("7", Start::Sequence(7)),
        ("\"last-per-subject\"", Start::LastPerSubject),
        ("2026-01-31T09:00:00+01:00", time),
        ("\"2026-01-31 08:00:00Z\"", time),
    ] {
        assert_eq!(parse(&format!("start = {written}")).unwrap().pipelines["p"].start, start);
    }
    let config =
        parse("retry.factor = 3\nlimits.fuel = 1e6\nconfig = { n = 1.10, on = true }").unwrap();
    assert_eq!(config.pipelines["p"].limits.fuel, 1_000_000);
    let guest = config.guest_config("p").unwrap();
    assert_eq!((guest.get("n"), guest.get("on")), (Some("1.10"), Some("true")));
}

#[test]
fn config_values_reach_the_handler_as_they_were_typed() {
    let bare = ["+4930123", "0o755", "0xFF", "1_000", "1e3", "-0", "2026-01-31 09:00:00z"];
    let quoted = ["$JS.API", "${name}", "costs $5", "pa$SWORD"];
    let pairs = bare.map(|text| (text.to_owned(), text)).into_iter();
    let pairs = pairs.chain(quoted.map(|text| (format!("{text:?}"), text)));
    for (written, read) in pairs.chain([("{ text = \"${A}\" }".into(), "${A}")]) {
        let config = parse(&format!("config.a = {written} # a comment")).unwrap();
        assert_eq!(config.guest_config("p").unwrap().get("a"), Some(read));
    }
}

#[test]
fn a_line_that_holds_no_secret_stays_readable() {
    for more in [
        "order = { key = \"subjects\" }",
        "ordr = { key = \"subject\" }",
        "dedupe = { key = \"header:Idempotency-Key\", tll = \"1h\" }",
        "[pipelines.p.dedupe]\nkey = \"json:token\"",
        "per_key = { key = \"subject\", max_wating = 5 }",
        "[pipelines.p.per_key]\nmax_wating = 5",
        "[cron.c]\nschedule = \"@every 5m\"",
        "subjects = [\"webhooks.auth\"]",
        "[pipelines.webhook]\nconcurrency = 0",
    ] {
        assert_eq!(parse(more).unwrap_err().to_string().find("**"), None, "{more}");
    }
}

#[test]
fn a_line_that_holds_a_secret_still_shows_its_keys() {
    for (more, shown) in [
        (
            "[webhooks.w]\nverify = { scheme = 'github', secrte = { env = \"A\" } }",
            "verify = { scheme = '******', secrte = { env = \"*\" } }",
        ),
        ("[nats]\ntoken = { env = NAME }", "token = { env = **** }"),
        ("[nats]\ntls = {kye=\"k\",a.b = 1}", "tls = {kye=\"*\",a.b = *}"),
    ] {
        let error = parse(more).unwrap_err().to_string();
        assert!(error.contains(shown), "{error}");
    }
}

#[test]
fn a_pipeline_on_one_line_hides_its_config() {
    for name in ["q", "order"] {
        let rest = "order = { key = \"subject\" }, config = { a = \"hunter2\" }, concurency = 3";
        let error = parse(&format!("[pipelines]\n{name} = {{ {rest} }}")).unwrap_err().to_string();
        assert!(error.contains("unknown key") && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_mistake_shows_file_line_key_and_fix() {
    for (line, key, fix) in [
        ("concurency = 4", "pipelines.p.concurency", "did you mean `concurrency`?"),
        ("timeout = \"1s\"", "pipelines.p.timeout", "belongs under [pipelines.NAME.limits]"),
        ("concurrency = 0", "pipelines.p.concurrency", "from 1 to 2000"),
        ("concurrency = \"4\"", "pipelines.p.concurrency", "without quotes"),
        ("ack_wait = 30", "pipelines.p.ack_wait", "\"30s\""),
        ("ack_wait = \"5M\"", "pipelines.p.ack_wait", "minutes or months"),
        ("ack_wait = \"1ms\"", "pipelines.p.ack_wait", "\"100ms\" or more"),
        ("ack_wait = 30s", "pipelines.p.ack_wait", "in quotes"),
        ("consumer = “c”", "pipelines.p.consumer", "curly quotes"),
        ("limits.memory = 128", "pipelines.p.limits.memory", "with its unit"),
        ("limits.memory = \"lots\"", "pipelines.p.limits.memory", "\"64 MB\""),
        ("instance = \"reused\"", "pipelines.p.instance", "did you mean `reuse`?"),
        ("start = 2026-01-31", "pipelines.p.start", "with its zone"),
        ("subjects = \"in.a\"", "pipelines.p.subjects", "write a list"),
        ("subjects = [\"in.a*\"]", "pipelines.p.subjects", "whole token"),
        ("subjects = [\"out.a\"]", "pipelines.p.subjects", "its subjects are: in.>"),
        ("retry.jitter = 20", "pipelines.p.retry.jitter", "from 0 to 1"),
        ("retry.factor = nan", "pipelines.p.retry.factor", "from 1 to 1000"),
        (
            "retry.skip_retries_on = [\"timeouts\"]",
            "pipelines.p.retry.skip_retries_on",
            "`timeout`?",
        ),
        ("allow.publish = [\"$JS.API.>\"]", "pipelines.p.allow.publish", "no handler may use it"),
        ("allow.request = [\"$SYS.>\"]", "pipelines.p.allow.request", "no handler may use it"),
        ("allow.request = [\"_R_.a\"]", "pipelines.p.allow.request", "belongs to NATS"),
        ("allow.kv = [\"stock\"]", "pipelines.p.allow.kv", "[buckets.stock]"),
        ("allow.http = [\"https://a.test/v1\"]", "pipelines.p.allow.http", "no path"),
        ("consumer =\u{a0}\"c\"", "pipelines.p.consumer", "non-breaking"),
        ("subjects = [\"in.a,in.b\"]", "pipelines.p.subjects", "a comma"),
        ("config.key = \"${KEY}\"", "pipelines.p.config.key", "{ env = "),
        ("config.a = \"Bearer ${TOKEN}\"", "pipelines.p.config.a", "{ env = "),
        ("config.a = \"Bearer $TOKEN\"", "pipelines.p.config.a", "{ text = "),
        ("config.a = \"${PORT:-80}\"", "pipelines.p.config.a", "not expanded"),
        ("subjects = [\"in.${ENV}.>\"]", "pipelines.p.subjects", "not expanded"),
        ("order.key = \"subject:3\"\nsubjects = [\"in.*\"]", "pipelines.p.order", "are in.*"),
        ("dedupe.key = \"subject:3\"\nsubjects = [\"in.a\"]", "pipelines.p.dedupe", "from 1"),
        ("order = \"subject\"", "pipelines.p.order", "{ key = \"subject\" }"),
        ("dedupe.key = \"json:id\"", "pipelines.p.dedupe.key", "json:/customer/id"),
        ("state = true", "pipelines.p.state", "add a line such as `order = { key"),
        ("state = true\norder = \"strict\"", "pipelines.p.state", "replace it with a key"),
        ("state = \"yes\"", "pipelines.p.state", "true, false or a table"),
        ("once = \"json:/id\"", "pipelines.p.once", "a table such as { key = \"json:/id\" }"),
        ("state.max_valu = 1", "pipelines.p.state.max_valu", "did you mean `max_value`?"),
        ("state.max_value = \"9MiB\"", "pipelines.p.state.max_value", "\"8MiB\" or less"),
        ("state.max_bytes = 100", "pipelines.p.state.max_bytes", "no room for one value"),
        ("timers = true\nmode = \"ephemeral\"", "pipelines.p.timers", "remove `timers`"),
        ("partitions = 4", "pipelines.p.partitions", "add `per_key`, or a line"),
        ("partitions = 0\norder.key = \"id\"", "pipelines.p.partitions", "from 1"),
        ("partitions = 257\norder.key = \"id\"", "pipelines.p.partitions", "256 or fewer"),
        ("partitions = 2\norder.key = \"id\"\nack = \"all\"", "pipelines.p.partitions", "or `ack`"),
        (
            "partitions = 2\norder.key = \"id\"\nmode = \"ephemeral\"",
            "pipelines.p.partitions",
            "or `mode`",
        ),
        ("per_key.rate = \"5/s\"", "pipelines.p.per_key", "{ key = \"subject:2\" }"),
        ("per_key.key = \"id\"\norder.key = \"subject\"", "pipelines.p.per_key.key", "the same"),
        ("per_key.key = \"id\"\norder = \"strict\"", "pipelines.p.per_key", "order by a key"),
        ("per_key.key = \"id\"\nack = \"all\"", "pipelines.p.per_key", "remove `ack`"),
        ("per_key.key = \"id\"\nmode = \"adopt\"", "pipelines.p.per_key", "one owner"),
        (
            "per_key.concurrency = 2\norder.key = \"id\"",
            "pipelines.p.per_key.concurrency",
            "one at",
        ),
        (
            "per_key = { key = \"id\", concurrency = 17 }",
            "pipelines.p.per_key.concurrency",
            "raise",
        ),
        ("rate_per_host = 100", "pipelines.p.rate_per_host", "\"100/s\""),
        ("rate_per_host = \"0/s\"", "pipelines.p.rate_per_host", "one a day or more"),
        ("[pipelines.q]", "pipelines.q", "add a line `handler = ...`"),
        ("[pipeline.q]", "pipeline", "did you mean `pipelines`?"),
    ] {
        let shown = parse(line).unwrap_err().to_string();
        for part in ["etc/config.toml:7:", &format!("error: {key}:"), fix] {
            assert!(shown.contains(part), "no {part:?} in:\n{shown}");
        }
    }
}

#[test]
fn state_and_timers_are_switches_and_turning_one_restarts_the_pipeline() {
    let keyed = |more: &str| {
        parse(&format!("order.key = \"subject\"\n{more}")).unwrap().pipelines["p"].clone()
    };
    let (off, on) = (keyed("state = false\ntimers = false"), keyed("state = true"));
    let (tuned, timed) = (keyed("state = { ttl = \"1d\" }"), keyed("timers = true"));
    assert_eq!(on.state.unwrap().max_value, Size(262_144));
    assert_eq!(tuned.state.unwrap().ttl, Some(Period::from_secs(86_400)));
    assert_eq!([&off, &on, &timed].map(Pipeline::has_records), [false, true, true]);
    assert!(!parse("timers = true").unwrap().pipelines["p"].has_records());
    assert!(on.can_hot_swap(&tuned) && !on.can_hot_swap(&off) && !timed.can_hot_swap(&off));
    parse("mode = \"ephemeral\"\nstate = false\ntimers = false").unwrap();
}

#[test]
fn tables_must_agree() {
    let second = "[pipelines.q]\nhandler = \"q.wasm\"\nstream = \"IN\"\n";
    for (more, problem) in [
        (&*format!("{second}consumer = \"p\""), "pipelines `p` and `q` both use consumer `p`"),
        ("[streams.ALL]\nsubjects = [\"*.dlq.>\"]", "would capture `caddis.dlq.>`"),
        ("[streams.TWIN]\nsubjects = [\"in.a\"]", "overlap those of stream IN"),
        ("[nats]\ncredentials = \"a\"\nnkey = \"b\"", "keep one way to sign in"),
        ("[nats]\ntls = { cert = \"c.pem\" }", "go together"),
    ] {
        let shown = parse(more).unwrap_err().to_string();
        assert!(shown.contains(problem), "no {problem:?} in:\n{shown}");
    }
}

#[test]
fn no_error_shows_a_password() {
    for more in [
        "[nats]\nurl = \"http://me:hunter2@host\"",
        "[nats]\nurl = nats://me:hunter2@host",
        "[nats]\npassword = \"hunter2\"",
        "[nats]\npasword = \"hunter2\"",
        "[nats]\npassword = hunter2",
        "[nats]\ntoken = { value = \"hunter2\" }",
        "config.api_key = \"hunter2",
        "key = \"hunter2\"",
        "[nats]\npassword = a,hunter2=b",
        "[nats]\npasword = \"a\\\", hunter2 = b\"",
        "[nats]\npasword = 'a' # or, hunter2 = b",
        "allow.http = [\"https://me:hunter2@host\"]",
        "[pipelines.p.config]\nname = hunter2",
    ] {
        let shown = format!("{:?}", parse(more).unwrap_err());
        assert!(!shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn the_schema_describes_every_key() {
    let schema = Config::schema().to_value();
    let tables = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    let keys = Vec::from_iter(tables.filter_map(|table| table["properties"].as_object()).flatten());
    let bare = keys.iter().filter(|(_, key)| key.get("description").is_none());
    assert_eq!(Vec::from_iter(bare.map(|(name, _)| name.as_str())), [""; 0]);
    assert!(keys.len() > 100);
}

#[test]
fn a_url_gives_up_its_login() {
    let connection = Connection::to("nats://me:p%40ss@a.test, tls://b.test:1").unwrap();
    assert_eq!(connection.describe(), "nats://a.test:4222, nats://b.test:1");
    assert!(connection.tls.is_some());
    assert_eq!(connection.login.user_and_password.unwrap().1.expose(), "p@ss");
}
