//! What a server or an account allows a connection: each limit is met or named.

use async_nats::ConnectOptions;

use crate::support::*;

/// The host signs in as `app`, with these settings, and the test as a user with no restrictions.
fn rig(version: Version, account: &str, user: &str, config: &str) -> Rig {
    let users = format!("{{ user: app, password: p, {user} }}, {{ user: test, password: p }}");
    let settings =
        format!("accounts {{ A {{ jetstream: enabled, users: [{users}], {account} }} }}");
    let server = Server::start(version, &settings);
    let login = ConnectOptions::with_user_and_password("test".into(), "p".into());
    Rig {
        nats: Client::connect_with(&server.url(), login),
        project: Project::at(&server.url().replace("//", "//app:p@"), config),
        server,
    }
}

#[test]
fn a_host_needs_two_connections_and_one_for_each_pipeline() {
    let config = config_of_p("") + &pipeline("q", "");
    // One is the test's own.
    side_by_side([2, 4, 5], |allowed| {
        let limit = format!("limits {{ max_connections: {allowed} }}");
        let rig = rig(Version::Newest, &limit, "", &config);
        let host = rig.spawn("run");
        if allowed < 5 {
            host.wait_for_log("refuses the connection, since the account has as many as it may");
            return assert_lacks(host.log(), "cannot reach");
        }
        host.wait_for_log("INFO running");
        for name in ["p", "q"] {
            rig.nats.publish_numbered(&format!("in.{name}"), "echo", 5);
        }
        rig.nats.wait_for_count("OUT", 10);
    });
}

#[test]
fn a_full_server_is_named_also_behind_tls() {
    let files = Certificates::new();
    let tls =
        format!("tls {{ cert_file: {:?}, key_file: {:?} }}", files.path("cert"), files.path("key"));
    for tls in ["", &tls] {
        let server = Server::start(Version::Oldest, &format!("max_connections: 1\n{tls}"));
        let project = Project::at(&server.url(), &config_of_p(""))
            .with("NATS_CA", if tls.is_empty() { "" } else { "ca" });
        std::fs::copy(files.path("ca"), project.path("ca")).unwrap();
        project.caddis("status").fails(1, &["since the server has as many as it may"]);
    }
}

#[test]
fn calls_in_flight_take_no_subscriptions() {
    let config = config_of_p("dedupe.key = \"id\"\nconcurrency = 64");
    let rig = rig(Version::Newest, "limits { max_subscriptions: 12 }", "", &config);
    let host = rig.run();
    rig.nats.publish_numbered("in.p", "sleep 20; echo", 200);
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 200);
    assert_eq!(rig.nats.count("OUT"), 200);
    ["blocked", "refuses a subscription"].iter().for_each(|part| assert_lacks(host.log(), part));
}

#[test]
fn too_few_subscriptions_are_named() {
    let rig = rig(Version::Oldest, "limits { max_subscriptions: 3 }", "", &config_of_p(""));
    let host = rig.run();
    host.wait_for_log("blocked: the broker refuses a subscription");
    ["cannot reach", "hung up"].iter().for_each(|part| assert_lacks(host.log(), part));
}

#[test]
fn an_output_above_the_accounts_payload_fails_only_its_message() {
    let rig = rig(Version::Oldest, "limits { max_payload: 8000 }", "", &config_of_p(""));
    let host = rig.run();
    rig.nats.publish("in.p", format!("forward out.a {}", "x".repeat(7_930)));
    rig.nats.publish("in.p", "echo");
    assert_has(&rig.dead_letters(1)[0]["reason"], "max_payload is 8000");
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (2, 1));
    assert_lacks(host.log(), "hung up");
}

#[test]
fn a_denied_core_output_blocks_and_its_input_stays_unacked() {
    side_by_side(Version::BOTH, |version| {
        let denies = "permissions { publish { deny: [\"live.>\"] } }";
        let rig = rig(version, "", denies, &config_of_p("allow.publish_core = [\"live.>\"]"));
        let _host = rig.run();
        rig.nats.publish("in.p", "forward live.a");
        wait_until("the denial to be a blocker", || {
            assert_eq!(rig.nats.consumer("IN", "p")["ack_floor"]["stream_seq"], 0);
            rig.status("p")["hosts"][0]["blocker"]["kind"] == "denied"
        });
        assert_has(rig.wait_until_blocked("p", "denied"), "publish to `live.a`");
        assert_eq!(rig.nats.consumer("IN", "p")["num_ack_pending"], 1);
    });
}

#[test]
fn a_core_output_that_is_mapped_and_then_denied_waits_for_the_permission() {
    side_by_side(Version::BOTH, |version| {
        let settings = |denied| denying(denied) + "mappings { \"live.a\": \"moved.a\" }";
        let config = format!("{AS_APP}{}", config_of_p("allow.publish_core = [\"live.>\"]"));
        let rig = Rig::on(Server::start(version, &settings("moved.>")), &config);
        let mut moved = rig.nats.subscribe("moved.a");
        let _host = rig.run();
        rig.nats.publish("in.p", "output live.b; output live.a 3; output live.b");
        wait_until("the denial to be a blocker", || {
            assert_eq!(rig.nats.consumer("IN", "p")["ack_floor"]["stream_seq"], 0);
            rig.status("p")["hosts"][0]["blocker"]["kind"] == "denied"
        });
        assert_has(rig.wait_until_blocked("p", "denied"), "publish to `moved.a`");
        rig.server.reload(&settings("other"));
        assert_eq!(moved.next().payload, "xxx");
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 1);
    });
}

#[test]
fn a_stored_output_that_is_mapped_and_then_denied_is_blamed_on_that() {
    let denies = "permissions { publish { deny: [\"out.moved\"] } }";
    let mappings = "mappings { \"out.a\": \"out.moved\" }";
    let rig = rig(Version::Newest, mappings, denies, &config_of_p(""));
    let _host = rig.run();
    rig.nats.publish("in.p", "output out.a");
    assert_has(rig.wait_until_blocked("p", "denied"), "if the account maps");
}

#[test]
fn a_denied_reply_subject_fails_only_its_request() {
    let denies = "permissions { publish { deny: [\"closed.>\"] } }";
    let rig = rig(Version::Newest, "", denies, &pipeline("p", "mode = \"core\""));
    let host = rig.run();
    wait_until("it to listen", || rig.status("p")["state"] == "running");
    let mut answers = rig.nats.subscribe("open");
    let ask = |reply: &'static str, script: &'static str| {
        RUNTIME.block_on(rig.nats.0.publish_with_reply("in.p", reply, script.into())).unwrap();
    };
    ask("closed.a", "reply no");
    assert_has(&rig.dead_letters(1)[0]["reason"], "may not answer on `closed.a`");
    ask("closed.b", "reject no");
    rig.dead_letters(2);
    ask("open", "reply yes");
    assert_eq!(answers.next().payload, "yes");
    assert_eq!(rig.status("p")["state"], "running");
    assert_lacks(host.log(), "blocked");
}

#[test]
fn a_denied_subscription_is_logged() {
    let denies = "permissions { subscribe { deny: [\"$JS.EVENT.>\"] } }";
    let rig = rig(Version::Newest, "", denies, &config_of_p(""));
    rig.run().wait_for_log("permission to subscribe to `$JS.EVENT.");
}

#[test]
fn the_number_of_subscriptions_that_is_asked_for_is_the_least_that_works() {
    let config = config_of_p("") + &pipeline("q", "mode = \"core\"");
    side_by_side([7, 8], |allowed| {
        let limit = format!("limits {{ max_subscriptions: {allowed} }}");
        let rig = rig(Version::Newest, &limit, "", &config);
        let (check, host) = (rig.caddis("check").succeeded().all(), rig.run());
        rig.nats.publish("in.p", "echo");
        rig.nats.wait_until_settled("IN", "p");
        if allowed < 8 {
            let advice = "raise `max_subscriptions`, or `subs` in a JWT, to 8,";
            assert_has(check, advice);
            return wait_until("the note", || {
                rig.status("p")["detail"].to_string().contains(advice)
            });
        }
        wait_until("q to run", || rig.status("q")["state"] == "running");
        assert_eq!(rig.status("p")["detail"], "");
        [check, host.log()].iter().for_each(|said| assert_lacks(said, "subscription"));
    });
}

#[test]
fn the_connections_that_are_asked_for_leave_room_for_a_command() {
    let full = rig(Version::Newest, "limits { max_connections: 2 }", "", &config_of_p(""));
    let counts =
        "up to 3 connections plus 1 for each pipeline, and each command or console needs 2";
    full.caddis("status").fails(1, &["`max_connections` in its `limits`", counts]);
    // With two pipelines, and the test's own.
    let limit = format!("limits {{ max_connections: {} }}", 3 + 2 + 2 + 1);
    let rig = rig(Version::Newest, &limit, "", &(config_of_p("") + &pipeline("q", "")));
    let _host = rig.run();
    ["in.p", "in.q"].iter().for_each(|subject| rig.nats.publish(subject, "echo"));
    rig.nats.wait_for_count("OUT", 2);
    assert_eq!(rig.status("q")["state"], "running");
}

#[test]
fn a_user_who_may_only_publish_is_told_what_is_missing() {
    let user = "permissions { publish: [\"in.p\"], subscribe: [\"mine.>\"] }";
    let rig = rig(Version::Newest, "", user, &config_of_p(""));
    rig.caddis("publish in.p").fails(1, &["grant `_INBOX.>`, or set an `inbox_prefix`"]);
    rig.write("config.toml", format!("nats.inbox_prefix = \"mine\"\n{}", config_of_p("")));
    rig.caddis("publish in.p").fails(1, &["declares stream IN", "start a host first"]);
    let theirs = Project::at(&rig.server.url().replace("//", "//test:p@"), &config_of_p(""));
    let _host = theirs.run();
    rig.caddis("publish in.p").succeeded();
    let denied = rig.caddis("publish in.q");
    denied.fails(1, &["publish to `in.q` is denied; grant it"]);
    assert_lacks(denied.all(), "caddis check");
}
