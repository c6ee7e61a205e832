//! Handlers' requests to NATS services.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use caddis::broker::{Asker, Broker};
use caddis::config::Config;
use caddis::model::{NoReply, Outcome, Requester, Route, ServiceRequest, Write};
use caddis::sandbox::Grants;
use serde_json::json;

use crate::support::*;

const PRICES: &str = "allow.request = [\"prices.>\"]\nretry.max_attempts = 1\n";

fn header<'a>(message: &'a Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

fn send(nats: &Client, subject: String, payload: &'static str) {
    RUNTIME.block_on(nats.0.publish(subject, payload.into())).unwrap();
}

/// A host's way to its services, as the user that `denying` restricts.
fn asker(url: &str) -> Asker {
    let nats = AS_APP.replace('{', &format!("{{ url = {url:?},"));
    let text = nats + &config_of_p(PRICES);
    let connection = Config::parse(Path::new("config.toml"), &text).unwrap().connection().unwrap();
    RUNTIME.block_on(async { Asker::new(Broker::connect(&connection).await.unwrap()) })
}

fn ask(asker: &Asker, subject: &str, timeout: Duration) -> Result<Vec<u8>, NoReply> {
    let message = Write::new(subject.to_owned(), Vec::new(), "".into(), Route::Stored);
    let request = ServiceRequest { message, grant: "prices.>".into(), timeout };
    RUNTIME.block_on(asker.ask(request)).map(|reply| reply.payload)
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
    assert_has(&check, "stream THEIRS stores some of those subjects");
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
fn a_new_stream_that_the_host_may_not_read_bars_its_own_subjects_and_no_others() {
    let server = Server::start(Version::Newest, &denying("$JS.API.STREAM.INFO.LATE"));
    let nats = Client::connect(&server.url());
    let _service = nats.answer_all("prices.tea", json!(450));
    let running = asker(&server.url());
    wait_until("the service", || ask(&running, "prices.tea", PATIENCE).is_ok());

    nats.create_stream(json!({ "name": "LATE", "subjects": ["prices.late"] }));
    let is_barred = |asker: &Asker| {
        let answer = ask(asker, "prices.late", PATIENCE);
        matches!(answer, Err(NoReply::Stream(name)) if name == "LATE")
    };
    wait_until("the stream to be noticed", || is_barred(&running));
    let stored = nats.count("LATE");
    for asker in [running, asker(&server.url())] {
        assert!(is_barred(&asker));
        assert_eq!(ask(&asker, "prices.tea", PATIENCE).unwrap(), b"450");
    }
    assert_eq!(nats.count("LATE"), stored);
}

#[test]
fn the_look_at_streams_may_take_longer_than_a_request() {
    let rig = Rig::new(PRICES);
    rig.nats.create_stream(json!({ "name": "OLD", "subjects": ["prices.old"] }));
    let _service = rig.nats.answer_all("prices.tea", json!(450));
    // A look takes two round trips, and a request has time for one.
    let road = Delay::to(rig.server.port.number, Duration::from_millis(400));
    let (far, timeout) = (asker(&road.url), Duration::from_millis(750));
    assert!(ask(&far, "prices.tea", timeout).is_err());
    assert_eq!(wait_for("a reply", || ask(&far, "prices.tea", timeout).ok()), b"450");
    assert!(matches!(ask(&far, "prices.old", timeout), Err(NoReply::Stream(_))));
}

#[test]
fn the_connections_prefixes_are_reserved_in_the_config_and_in_a_call() {
    for key in ["inbox_prefix", "api_prefix"] {
        let granting =
            |grant: &str| format!("allow.request = [{grant:?}]\n[nats]\n{key} = \"own.a\"");
        let refusal = Config::parse(Path::new("config.toml"), &config_of_p(&granting("own.a.>")));
        assert_has(refusal.err().unwrap(), "`own.a.>` belongs to NATS or to Caddis");

        let mut sandbox = Sandbox::new(&granting("own.>"));
        let failure = sandbox.failure("ask own.a.STREAM.PURGE.IN");
        assert_eq!((&*failure.code, failure.has_acted), ("request-denied", false));
        assert!(matches!(sandbox.run("ask own.b"), Outcome::Unavailable(_)));
    }
}

#[test]
fn a_call_may_make_a_thousand_requests() {
    let rig = Rig::new(PRICES);
    let _service = rig.nats.answer_all("prices.tea", json!(450));
    let asker = asker(&rig.server.url());
    wait_until("the service", || ask(&asker, "prices.tea", PATIENCE).is_ok());
    let limits = "limits = { timeout = \"1m\", request_timeout = \"1m\" }";
    let settings = format!("{PRICES}instance = \"reuse\"\n{limits}");
    let grants = Grants { requests: Arc::new(asker), ..Sandbox::grants() };
    let mut sandbox = Sandbox::with_grants(&settings, grants);
    let failure = sandbox.failure("repeat 1001 ask prices.tea");
    assert_eq!(failure.code, "request-other");
    assert_has(failure.reason, "at most 1000 NATS requests");
    // The next call has its own count.
    assert_eq!(sandbox.failure("repeat 1000 ask prices.tea; reject").code, "asked");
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
    rig.caddis("check").fails(2, &[denied, "stream THEIRS stores those subjects"]);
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
    assert_has(
        test(&CASES.replace("\"prices.tea\"", "\"stock\"")).all(),
        "may not send requests on",
    );

    let _answers = rig.nats.answer_all("prices.real", json!(450));
    let real = rig.caddis_with_input("invoke --pipeline p --requests", b"ask prices.real");
    assert_has(real.text(), "450");
    assert_eq!(service.next().subject.as_str(), "prices.real");
}

#[test]
fn the_manuals_handler_passes_its_case() {
    let page = Path::new(ROOT).join("docs/requests.md");
    let source = include_str!("../requests-guest/src/lib.rs");
    let handler = source.split_once("#[caddis_sdk::handler]").unwrap().1;
    assert_has(&crate::docs::blocks(&page, "rust")[0], handler);

    let [config, case] = &crate::docs::blocks(&page, "toml")[..] else { panic!() };
    let project = Project::new(config);
    std::fs::copy(guest("asks"), project.path("total.wasm")).unwrap();
    std::fs::create_dir(project.path("tests")).unwrap();
    project.write("tests/cases.toml", case);
    assert_has(project.caddis("test").text(), "1 case passed");
    project.write("tests/cases.toml", case.replace("450", "451"));
    project.caddis("test").fails(1, &["902"]);
}
