//! Handlers' requests to NATS services.

use async_nats::Message;
use caddis::model::Outcome;
use serde_json::json;

use crate::support::*;

const PRICES: &str = "allow.request = [\"prices.>\"]\nretry.max_attempts = 1\n";

fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

fn send(nats: &Client, subject: String, payload: &'static str) {
    RUNTIME.block_on(nats.0.publish(subject, payload.into())).unwrap();
}

#[test]
fn a_request_carries_the_trace_and_no_steering_header_and_takes_only_its_own_reply() {
    side_by_side(Version::BOTH, |version| {
        let admin = Port::reserve();
        let settings = format!(
            "{PRICES}limits = {{ timeout = \"1m\", request_timeout = \"1m\" }}\n\
             [admin]\nlisten = \"127.0.0.1:{}\"",
            admin.number
        );
        let rig = Rig::with_config(version, &config_of_p(&settings));
        let (mut service, _host) = (rig.nats.subscribe("prices.>"), rig.run());
        let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        let publish = format!("publish in.p -H traceparent:{parent} -H Caddis-Hops:3");
        let script = b"ask prices.tea 2 Shop:7 Nats-Rollup:all caddis-hops:0; ask prices.jam";
        rig.caddis_with_input(&publish, script).succeeded();

        let first = service.next();
        let seen = ["Shop", "traceparent", "Caddis-Hops"].map(|name| header(&first, name));
        assert_eq!(seen, [Some("7"), Some(parent), Some("4")]);
        assert_eq!((first.headers.as_ref().unwrap().len(), &first.payload[..]), (3, &b"xx"[..]));
        rig.nats.reply(&first, json!(450));

        // The first service knows the inbox, and tries the ids beside its own.
        let (second, known) = (service.next(), first.reply.unwrap());
        let (inbox, id) = known.rsplit_once('.').unwrap();
        for step in 0..20 {
            let guess = id.parse::<u64>().unwrap().wrapping_add(step);
            send(&rig.nats, format!("{inbox}.{guess}"), "forged");
        }
        rig.nats.reply(&second, json!(300));
        let results = Vec::from_iter(rig.nats.echoes(2).into_iter().map(|it| it["result"].clone()));
        assert_eq!(results, [json!(["450", null]), json!(["300", null])]);

        let metrics = crate::observing::get(&admin, "/metrics").unwrap().1;
        assert_has(&metrics, "service_requests_total{pipeline=\"p\",result=\"answered\"} 2\n");
        assert_has(&metrics, "service_requests_total{pipeline=\"p\",result=\"timeout\"} 0\n");
        assert_has(&metrics, "service_request_duration_seconds_count{pipeline=\"p\"} 2\n");
    });
}

#[test]
fn a_missing_silent_or_forbidden_service_is_an_outage_that_spends_no_attempt() {
    let settings = format!("{PRICES}limits.request_timeout = \"300ms\"\nretry.max_delay = \"1s\"");
    let server = Server::start(Version::Newest, &denying("prices.tea"));
    let mut rig = Rig::on(server, &format!("{AS_APP}{}", config_of_p(&settings)));
    let _host = rig.run();
    let wait_for_outage = |words: &str| {
        wait_until(words, || rig.wait_until_blocked("p", "unavailable").contains(words));
    };
    rig.nats.publish_numbered("in.p", "ask prices.tea", 3);
    wait_for_outage("permission to publish to `prices.tea` is denied");
    rig.server.reload(&denying("other"));
    wait_for_outage("no service listens");
    let silent = rig.nats.subscribe("prices.tea");
    wait_for_outage("no service answered within 300ms");
    drop(silent);
    let _service = rig.nats.answer_all("prices.tea", json!(450));
    assert!(rig.nats.echoes(3).iter().all(|echo| echo["attempt"] == 1));

    // The new connection needs the inbox again.
    rig.server.stop();
    rig.server.resume();
    rig.nats.wait_for_count("OUT", 3);
    rig.nats.publish("in.p", "ask prices.tea");
    rig.nats.wait_for_count("OUT", 4);
}

#[test]
fn no_wildcard_reaches_a_stream_the_system_or_the_pipeline_itself() {
    let config = config_of_p("allow.request = [\">\"]\nretry.max_attempts = 1");
    let rig = Rig::with_config(Version::Newest, &format!("nats.inbox_prefix = \"own\"\n{config}"));
    rig.nats.create_stream(json!({ "name": "THEIRS", "subjects": ["theirs.>"] }));
    rig.nats.create_stream(json!({ "name": "AUDIT", "subjects": ["prices.>"], "no_ack": true }));
    let check = rig.caddis("check").succeeded().all();
    assert_has(&check, "stream THEIRS stores some of that");
    assert_lacks(&check, "AUDIT");
    let (_service, _host) = (rig.nats.answer_all("prices.tea", json!(450)), rig.run());

    let barred = ["$JS.API.INFO", "_INBOX.a", "own.a", "caddis.dlq.p", "in.p", "out.a", "theirs.a"];
    barred.iter().for_each(|subject| rig.nats.publish("in.p", format!("ask {subject}")));
    for letter in rig.dead_letters(barred.len()) {
        assert_eq!(letter["code"], "request-denied");
        assert_lacks(&letter["reason"], "to allow it");
    }
    assert_eq!(["IN", "OUT", "THEIRS"].map(|it| rig.nats.count(it)), [barred.len(), 0, 0]);
    rig.nats.publish("in.p", "ask prices.tea");
    assert_eq!(rig.nats.echoes(1)[0]["result"][0], "450");
    rig.nats.wait_for_count("AUDIT", 1);

    let mut core = Sandbox::new("mode = \"core\"\nallow.request = [\"in.*\"]");
    assert_has(core.failure("ask in.p").reason, "would ask itself");
}

#[test]
fn a_pipeline_is_a_service_and_a_loop_of_them_ends() {
    let core = |name: &str, script: &str| {
        let settings = format!(
            "mode = \"core\"\nsubjects = [\"prices.{name}\"]\nconfig.script = {script:?}\n\
             allow.request = [\"prices.*\"]\nlimits = {{ hops = 2, timeout = \"1m\", request_timeout = \"1m\" }}"
        );
        pipeline(name, &settings)
    };
    let config = [
        config_of_p("allow.request = [\"prices.>\"]\nretry.max_attempts = 1"),
        core("tea", "reply 450; header Kind green"),
        core("jam", "reject sold out"),
        core("ping", "ask prices.pong"),
        core("pong", "ask prices.ping"),
    ];
    let rig = Rig::with_config(Version::Newest, &config.concat());
    let host = rig.run();
    rig.nats.publish("in.p", "ask prices.tea");
    assert_eq!(rig.nats.echoes(1)[0]["result"], json!(["450", "green"]));
    rig.nats.publish("in.p", "ask prices.jam");
    let letter =
        wait_for("its letter", || rig.dead_letters(1).into_iter().find(|it| it["pipeline"] == "p"));
    assert_eq!(letter["code"], "request-400");
    assert_has(&letter["reason"], "sold out");
    rig.nats.publish("in.p", "ask prices.ping");
    host.wait_for_log("request on prices.ping: the message has passed through 2 pipelines");
}

#[test]
fn a_request_past_a_limit_is_refused_before_it_is_sent() {
    let mut sandbox = Sandbox::new(PRICES);
    for (script, code, words) in [
        ("ask stock.tea", "request-denied", "request = [\"stock.tea\"]"),
        ("ask prices.*", "request-invalid", "wildcard"),
        ("ask prices.tea 1048576", "request-invalid", "max_payload"),
        ("ask prices.tea 17000000", "request-invalid", "16 MiB"),
        ("ask prices.tea 0 é:1", "request-invalid", "header name"),
    ] {
        let failure = sandbox.failure(script);
        assert_eq!((&*failure.code, failure.has_acted), (code, false), "{script}");
        assert_has(failure.reason, words);
    }
    // A canary must not run such a message again.
    let outcome = sandbox.run("ask prices.tea");
    assert!(matches!(outcome, Outcome::Unavailable(failure) if failure.has_acted));
}

#[test]
fn check_knows_the_permission_and_the_streams_in_the_way() {
    let server = Server::start(Version::Newest, &denying("prices.>"));
    let settings = "allow.request = [\"prices.>\", \"theirs.a\"]";
    let rig = Rig::on(server, &format!("{AS_APP}{}", config_of_p(settings)));
    rig.nats.create_stream(json!({ "name": "THEIRS", "subjects": ["theirs.>"] }));
    let denied = "permission to publish to `prices.>` is denied, so a pipeline would block";
    rig.caddis("check").fails(2, &[denied, "stream THEIRS stores that"]);
    rig.write("config.toml", config_of_p("allow.request = [\"out.a\"]"));
    assert_has(rig.caddis("check").all(), "no request on `out.a` can be sent: stream OUT");
}

const CASES: &str = r#"
[[case]]
name = "answered"
message.text = "ask prices.tea 2 Shop:7; ask prices.tea"
requests = [
  { subject = "prices.tea", request = { text = "xx", headers.Shop = 7 }, reply.json = 450 },
  { subject = "prices.tea", reply.headers = { Nats-Service-Error-Code = 404 } },
]
failure = { cause = "retry", code = "request-404" }

[[case]]
name = "silent"
message.text = "ask prices.tea"
requests = [{ subject = "prices.tea", no_answer = true }]
failure = { cause = "unavailable" }
"#;

#[test]
fn rehearsals_send_nothing_unless_told_to() {
    let rig = Rig::new(PRICES);
    let mut service = rig.nats.subscribe("prices.>");
    let stopped = ["it stopped at a request, prices.jam", "--requests sends"];
    rig.caddis_with_input("invoke --pipeline p", b"ask prices.jam").fails(1, &stopped);

    rig.caddis_with_input("publish in.p", b"ask prices.jam").succeeded();
    let diff = rig.caddis(&format!("diff p {}", guest("unruly").display()));
    assert_has(diff.all(), "both versions stopped at the same NATS request");

    std::fs::create_dir(rig.path("tests")).unwrap();
    let test = |cases: &str| {
        rig.write("tests/cases.toml", cases);
        rig.caddis("test")
    };
    assert_has(test(CASES).text(), "2 cases passed");
    test(&CASES.replace("\"xx\"", "\"y\"")).fails(1, &["answered", "prices.tea"]);
    test(&CASES.replace("ask prices.tea\"", "ask prices.jam\"")).fails(1, &["prices.jam"]);
    assert_has(test(&CASES.replace("\"prices.tea\"", "\"stock\"")).all(), "may not ask on");

    let _answers = rig.nats.answer_all("prices.real", json!(450));
    let real = rig.caddis_with_input("invoke --pipeline p --requests", b"ask prices.real");
    assert_has(real.text(), "450");
    assert_eq!(service.next().subject.as_str(), "prices.real");
}

#[test]
fn the_manuals_case_fits_its_config() {
    let page = std::path::Path::new(ROOT).join("docs/requests.md");
    let [config, case] = &crate::docs::blocks(&page, "toml")[..] else { panic!() };
    let project = Project::new("");
    project.write("case.toml", case);
    let config = caddis::config::Config::parse(&page, config).unwrap();
    let cases = caddis::config::cases::load(&project.path("case.toml"), &config).unwrap();
    assert_eq!(cases[0].steps[0].requests[0].reply.body.as_deref(), Some(&b"450"[..]));
}
