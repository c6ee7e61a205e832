//! Each limit of a server, an account, a stream or a consumer is met or named.

use serde_json::{Value, json};

use super::job::users;
use super::{both_accept, both_refuse, quoted};
use crate::support::*;

fn server(limits: &str) -> String {
    format!("jetstream {{ store_dir: STORE, {limits} }}")
}

fn account(limits: &str) -> String {
    let user = "users: [{ user: a, password: a }]";
    format!("accounts {{ A {{ jetstream {{ {limits} }}, {user} }} }}\nno_auth_user: a")
}

fn config(source: &str, settings: &str) -> String {
    let streams = "[streams.OUT]\nsubjects = [\"out.>\"]\n[streams.IN]\nsubjects = [\"in.>\"]";
    format!("{streams}\n{source}\n{}", pipeline("p", settings))
}

#[track_caller]
fn works(rig: &Rig) -> Process {
    let host = both_accept(rig);
    let before = (rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ"));
    ["echo", "reject no"].iter().for_each(|script| rig.nats.publish("in.p", *script));
    rig.nats.wait_for_count("OUT", before.0 + 1);
    rig.nats.wait_for_count("CADDIS_DLQ", before.1 + 1);
    host
}

#[test]
fn what_the_file_leaves_open_fits_the_server() {
    side_by_side(Version::BOTH, |version| {
        let limits =
            "limits { duplicate_window: \"1m\", max_ack_pending: 300, max_request_batch: 2 }";
        let server = Server::start(version, &server(&format!("max_file_store: 0, {limits}")));
        let rig = Rig::on(server, &config("", "dedupe.key = \"id\""));
        let advice = both_refuse(
            &rig,
            "at the top of the file, if their messages and dead letters may be lost",
        );
        let config = |source, settings| {
            format!("{}\n{}", quoted(&advice, "storage ="), config(source, settings))
        };
        rig.write("config.toml", config("", "dedupe.key = \"id\""));
        rig.caddis("check").succeeded();
        assert_eq!(rig.nats.api("STREAM.NAMES", Value::Null)["total"], 0);
        works(&rig).stop();
        assert_eq!(rig.nats.stream("CADDIS_DLQ")["config"]["duplicate_window"], 60_000_000_000_u64);
        assert_eq!(rig.nats.consumer("IN", "p")["config"]["max_ack_pending"], 300);

        rig.write("config.toml", config("", "max_ack_pending = 301"));
        assert_has(rig.caddis("check").text(), "the server allows a max_ack_pending of 300");
        works(&rig);
    });
}

#[test]
fn required_sizes_fit_a_small_server_evict_nothing_and_stay() {
    side_by_side(Version::BOTH, |version| {
        let settings = server("max_file_store: 40MB") + "\n" + &account("max_bytes_required: true");
        let file = |source| config(source, "") + "[buckets.b]\nmax_bytes = \"30MiB\"";
        let rig = Rig::on(Server::start(version, &settings), &file(""));
        works(&rig).stop();
        let source = rig.nats.stream("IN")["config"].take();
        assert!((1..1 << 20).contains(&source["max_bytes"].as_i64().unwrap()), "{source}");
        assert_eq!(source["discard"], "new");
        assert_eq!(rig.nats.stream("KV_b")["config"]["max_bytes"], 30 << 20);

        rig.write("config.toml", file("max_bytes = 500000"));
        works(&rig);
        assert_eq!(rig.nats.stream("IN")["config"]["max_bytes"], 500_000);
    });
}

#[test]
fn a_stated_value_over_a_limit_is_refused_with_one_that_fits() {
    let cases = [
        (
            server("limits { duplicate_window: \"30s\" }"),
            "duplicate_window = \"1m\"",
            "than the server allows",
        ),
        (account("max_ack_pending: 100"), "max_ack_pending = 101", "the account allows 100"),
        (account("disk_max_stream_bytes: 1MB"), "max_bytes = \"2MiB\"", "one stream to be"),
        (account("max_file: 9MB, max_mem: 0"), "storage = \"memory\"", "0 B of memory storage"),
        (String::new(), "replicas = 3", "on a single server"),
    ];
    side_by_side(cases.into_iter().zip(Version::BOTH.into_iter().cycle()), |(case, version)| {
        let (settings, line, reason) = case;
        let key = line.split_inclusive('=').next().unwrap();
        let file = |line| if key.contains("ack") { config("", line) } else { config(line, "") };
        let rig = Rig::on(Server::start(version, &settings), &file(line));
        let advice = both_refuse(&rig, reason);
        rig.write("config.toml", file(quoted(&advice, key)));
        works(&rig);
    });
}

#[test]
fn sizes_that_fit_only_one_at_a_time_are_refused() {
    let cases =
        [("server", server("max_file_store: 10MB")), ("account", account("max_file: 10MB"))];
    side_by_side(cases, |(owner, settings)| {
        let file = |size| config("", "") + &format!("[dlq]\nmax_bytes = \"{size}MiB\"");
        let rig = Rig::on(Server::start(Version::Newest, &settings), &file(6));
        let advice = both_refuse(&rig, &format!("the {owner} has 10.0 MiB of file storage left"));
        assert_has(advice, "lower `max_bytes` under [dlq]");
        rig.write("config.toml", file(4));
        works(&rig);
    });
}

#[test]
fn check_finds_a_full_stream_of_dead_letters() {
    let file = |size| config("", "") + &format!("[dlq]\nmax_bytes = \"{size}KiB\"");
    let rig = Rig::with_config(Version::Newest, &file(100));
    works(&rig).stop();
    let fill_to = |kibibytes: u64| {
        let used = rig.nats.stream("CADDIS_DLQ")["state"]["bytes"].as_u64().unwrap();
        rig.nats.publish("caddis.dlq.p", vec![b'x'; ((kibibytes << 10) - used) as usize]);
    };
    fill_to(92);
    assert_has(rig.caddis("check").text(), "warning: stream CADDIS_DLQ is nearly full");
    fill_to(99);
    rig.caddis("check").fails(2, &["stream CADDIS_DLQ is full", "`max_bytes` under [dlq]"]);
    rig.write("config.toml", file(200));
    assert_lacks(rig.caddis("check").text(), "full");
}

#[test]
fn check_finds_an_account_with_no_room_for_dead_letters() {
    let rig = Rig::on(Server::start(Version::Oldest, &account("max_file: 100KB")), &config("", ""));
    both_accept(&rig).stop();
    rig.nats.publish("out.x", vec![b'x'; 99 << 10]);
    rig.caddis("check").fails(2, &["the account's file storage is full"]);
}

#[test]
fn too_few_streams_or_consumers_are_named_with_the_number_needed() {
    side_by_side([("max_streams", 5, 6), ("max_consumers", 1, 2)], |(key, few, enough)| {
        let server = Server::start(Version::Oldest, &account(&format!("{key}: {few}")));
        let mut rig = Rig::on(server, &(config("", "") + &pipeline("q", "")));
        rig.caddis("check").fails(2, &[&format!("{key} to {enough}")]);
        let host = rig.spawn("run");
        host.wait_for_log(key);
        drop(host);
        rig.server.stop();
        rig.server.configure(&account(&format!("{key}: {enough}")));
        rig.server.resume();
        let _host = works(&rig);
        wait_until("q to run", || rig.status("q")["state"] == "running");
    });
}

#[test]
fn a_streams_consumer_limits_are_met_and_its_threshold_is_named() {
    side_by_side(["", "mode = \"ephemeral\""], |mode| {
        let rig = Rig::new(mode);
        let limits = json!({ "max_ack_pending": 7, "inactive_threshold": 20_000_000_000_u64 });
        rig.nats.create_stream(
            json!({ "name": "IN", "subjects": ["in.>"], "consumer_limits": limits }),
        );
        let is_named = rig.caddis("check").text().contains("an inactive_threshold of 20s");
        assert_eq!(is_named, mode.is_empty());
        works(&rig);
    });
}

#[test]
fn what_only_the_server_finds_wrong_with_a_stream_is_found_too() {
    let rig = Rig::with_config(
        Version::Newest,
        &config(&format!("description = {:?}", "x".repeat(5_000)), ""),
    );
    both_refuse(&rig, "description is too long");
}

#[test]
fn a_declared_bucket_is_a_source_before_it_exists() {
    let file = |more: &str| {
        let settings =
            format!("stream = \"KV_b\"\nsubjects = []\nconfig.script = \"echo\"\n{more}");
        format!("[buckets.b]\n{}", config_of_p(&settings))
    };
    let rig = Rig::with_config(Version::Newest, &file("ack = \"all\""));
    rig.caddis("check").fails(2, &["does not suit stream KV_b"]);
    rig.write("config.toml", file(""));
    let _host = both_accept(&rig);
    rig.nats.publish("$KV.b.key", "value");
    rig.nats.wait_for_count("OUT", 1);
}

#[test]
fn check_finds_a_permission_that_only_a_running_host_would_miss() {
    let denials = ["out.>", "$JS.ACK.>", "$JS.API.CONSUMER.MSG.NEXT.>", "$JS.API.STREAM.CREATE.>"];
    side_by_side(denials, |denied| {
        let users = users(&json!({ "publish": { "deny": [denied] } }));
        let server = Server::start(Version::Oldest, &format!("authorization {{ {users} }}"));
        let project = Project::at(&server.url().replace("//", "//app:app@"), &config_of_p(""));
        let named = format!("error: permission to publish to `{}", denied.trim_end_matches('>'));
        project.caddis("check").fails(2, &[&named]);
    });
}

#[test]
fn a_denial_in_a_domain_is_named() {
    side_by_side(["$JS.API.CONSUMER.INFO.", "$JS.API.CONSUMER.MSG.NEXT."], |denied| {
        let users = users(&json!({ "publish": { "deny": [format!("{denied}>")] } }));
        let settings = format!("{}\nauthorization {{ {users} }}", server("domain: hub"));
        let server = Server::start(Version::Newest, &settings);
        let file = format!("nats.domain = \"hub\"\n{}", config_of_p(""));
        let project = Project::at(&server.url().replace("//", "//app:app@"), &file);
        let host = project.run();
        host.wait_for_log(&format!("blocked: permission to publish to `{denied}"));
        assert_lacks(host.log(), "no leader");
    });
}
