//! Runs every language's probe through the same cases, and then through the few that are its own.

use std::collections::HashSet;
use std::path::Path;

use serde_json::json;

use super::cases::{self, Ending, ask, send};
use super::probe::{Language, Probe};
use super::values;
use crate::support::*;

/// `own` goes on with the running host. `most_fuel` is for a first call that does next to nothing.
fn try_all(language: Language, handler: &Path, most_fuel: f64, own: impl FnOnce(&Probe)) {
    let probe = Probe::start(language, handler);
    // The libraries lean on their compilers' own names, and only this shows that those still hold.
    probe.check(&ask("p", &["none"]));
    let fuel = wait_for("the call's fuel", || {
        let status = probe.project.status("p");
        status["hosts"][0]["usage"]["fuel"]["most"].as_f64().filter(|fuel| *fuel > 0.0)
    });
    assert!(fuel < most_fuel, "a first call that does next to nothing takes {fuel} fuel");

    cases::table(&probe.mock.origin()).iter().for_each(|case| probe.check(case));
    ["handler: logged", "handler: printed"].iter().for_each(|line| probe.dev.wait_for_log(line));
    draw_twice(&probe);
    ask_a_service(&probe);
    values::try_all(&probe);
    own(&probe);

    let outage = json!({ "do": "fetch", "url": format!("{}/never-up", probe.mock.origin()) });
    probe.nats.publish("in.p", outage.to_string());
    assert_has(probe.project.wait_until_blocked("p", "unavailable"), "503 (at ");
}

fn draw_twice(probe: &Probe) {
    let [first, second] = [(); 2].map(|()| probe.answer("p", &json!({ "do": "random" })));
    for (one, other) in first.as_array().unwrap().iter().zip(second.as_array().unwrap()) {
        assert_ne!(one, other, "each instance has the same one of {first}");
    }
}

fn ask_a_service(probe: &Probe) {
    let (mut service, client) = (probe.nats.subscribe("prices.tea"), &probe.nats.0);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let request = service.next();
            let shop = request.headers.as_ref().unwrap().get("Shop").unwrap();
            assert_eq!((shop.as_str(), &request.payload[..]), ("é", &b"[1]"[..]));
            let mut headers = async_nats::HeaderMap::new();
            headers.insert("Kind", "green");
            let reply = client.publish_with_headers(request.reply.unwrap(), headers, "450".into());
            RUNTIME.block_on(reply).unwrap();
        });
        let order = json!({ "key": "a", "do": "ask", "subject": "prices.tea" });
        probe.check(&send("keeper", &[order]).gives(&[r#"kept.reply [450,"green"]"#]));
    });
}

#[test]
fn rust() {
    let sources = &[
        ("rust/src/lib.rs", "tests/languages/rust/src/lib.rs"),
        ("rust/src/values.rs", "tests/languages/rust/src/values.rs"),
    ];
    try_all(Language { sources, has_exceptions: false }, &guest("probe"), 1e5, |_| {});
}

#[test]
fn python() {
    let language = Language { sources: &[("probe.py", "src/handler.py")], has_exceptions: true };
    try_all(language, &build_handler("tests/languages/probe.py"), 4e5, |probe| {
        // The generator is seeded at a call's first draw, whichever way that takes.
        let ways = ["random", "imported", "bits", "range", "gauss", "state"];
        let draw = |way| probe.answer("p", &json!({ "do": "first", "way": way })).to_string();
        assert_eq!([ways, ways].concat().into_iter().map(draw).collect::<HashSet<_>>().len(), 12);

        let orders = [("a", "none"), ("b", "refuse"), ("c", "none")];
        let batch = send("batched", &orders.map(|(key, word)| json!({ "key": key, "do": word })));
        let refused = Ending::Stated("reject", "");
        probe.check(&batch.gives(&["out.size 3"; 2]).fails(refused, "refuse", "never raised"));
    });
}

#[test]
fn javascript() {
    let language = Language { sources: &[("probe.js", "src/handler.js")], has_exceptions: true };
    try_all(language, &build_handler("tests/languages/probe.js"), 4e5, |_| {});
}

#[test]
fn typescript() {
    let sources = &[("typed.ts", "src/handler.ts"), ("probe.js", "src/probe.js")];
    let handler = build_handler_with("tests/languages/typed.ts", &["tests/languages/probe.js"]);
    try_all(Language { sources, has_exceptions: true }, &handler, 4e5, |_| {});
}

const GO_PROBE: &str = include_str!("../../languages/go/probe.go");

#[test]
fn go() {
    let sources = &[("go/probe.go", "example.com/made/handler.go")];
    let handler = build_handler("tests/languages/go/probe.go");
    // Each call pays for the start of Go's runtime.
    try_all(Language { sources, has_exceptions: false }, &handler, 5e6, |probe| {
        // Time zones, crypto and goroutines. fakes_test.go expects the same of a native run.
        let library = r#"out.library ["2024-07-01T14:00:00+02:00","6afa9046a9579cad",true,true,[true,true,true,true]]"#;
        probe.check(&ask("reused", &["library"]).gives(&[library]));
        probe.check(&ask("reused", &["binary"]).gives(&["out.binary 1", "out.binary 2"]));
        probe.check(&ask("reused", &["sentinel"]).fails(Ending::Plain, "sentinel", "closed"));
        probe.check(&ask("reused", &["bare"]).fails(Ending::Plain, "bare", "one, two"));
        let orders = [1, 2, 3].map(|n| json!({ "do": "reuse", "n": n }));
        let own = ["out.reused1 N:1 1", "out.reused2 N:2 2", "out.reused3 N:3 3"];
        probe.check(&send("singly", &orders).gives(&own));

        let before = probe.project.dead_letters(0).len();
        probe.nats.publish("in.reused", json!({ "do": "hoard" }).to_string());
        assert_eq!(probe.project.dead_letters(before + 1)[before]["cause"], "memory");
    });
}

#[test]
fn a_go_instance_is_reset_unless_init_kept_a_time_or_a_random_number() {
    // Each of these types reaches the next. Studying them all during init would rule out resets.
    let fields = |n| (0..10).map(move |f| format!("F{f} *T{} `json:\"f{f}\"`\n", (n + 1) % 1_000));
    let types =
        (0..1_000).map(|n| format!("type T{n} struct {{\n{}}}\n", String::from_iter(fields(n))));
    let head = "// Code generated by a tool. DO NOT EDIT.\n\npackage main\n";
    let handler = build_handler_after("tests/languages/go/resets/handler.go", |project| {
        project.write("made/api.go", format!("{head}{}", String::from_iter(types)));
    });
    let random = ["math/rand", "math/rand/v2", "maphash", "a seed", "crypto/rand"];
    for init in ["nothing", "the time"].into_iter().chain(random) {
        let mut sandbox = Sandbox::new(&format!("handler = {handler:?}\nconfig.init = {init:?}"));
        let (mut drawn, lengths) = (HashSet::new(), [0, 10_000, 300_000, 0, 0]);
        for length in lengths {
            let seen = sandbox.echo(&json!("x".repeat(length)).to_string());
            assert_eq!((&seen["calls"], &seen["length"]), (&json!(1), &json!(length)), "{init}");
            for number in seen["drawn"].as_array().unwrap() {
                assert!(drawn.insert(number.to_string()), "{init}: {number} came twice");
            }
        }
        let instances = if init == "nothing" { 1 } else { lengths.len() as u32 };
        assert_eq!(sandbox.take_cost().new_instances, instances, "{init}");
    }

    // What a reset goes back to includes what encoding/json has learned of the top-level types.
    let mut sandbox = Sandbox::new(&format!("handler = {handler:?}"));
    let [_, top_level, local] = ["", "top-level", "local"].map(|kind| {
        sandbox.echo(&json!(kind).to_string());
        sandbox.take_cost().fuel
    });
    assert!(top_level + 50_000 < local, "{top_level} and {local}");
}

const GO_BATCH_TEST: &str = r#"package main
import ("testing"; "caddis"; "caddis/caddistest"; "caddis/http")
func TestClicks(t *testing.T) {
    host := caddistest.New(t)
    host.Responses = []http.Response{{Status: 200}}
    results, err := handle([]caddis.Message{host.Message("a", "1"), host.Message("a", "?")})
    if err != nil || results[1].Err == nil || string(host.HTTPRequests[0].Body) != "[1]" {
        t.Fatal(results, err)
    }
}"#;

#[test]
fn the_fakes_and_the_manuals_example_pass_under_go_test() {
    let printed = go_test(GO_PROBE, include_str!("../../languages/go/fakes_test.go"));
    assert_eq!(printed.matches("--- PASS").count(), 11);
    let blocks = crate::docs::blocks(&Path::new(ROOT).join("docs/go.md"), "go");
    let [_tutorial, batch, balance, its_test] = &blocks[..] else { panic!("{blocks:?}") };
    assert_has(go_test(balance, its_test), "--- PASS");
    assert_has(go_test(batch, GO_BATCH_TEST), "--- PASS");
}

#[test]
fn the_fakes_stand_in_for_the_host() {
    assert_has(run_natively("py", include_str!("../../languages/fakes.py")), "Ran 16 tests");
    assert_has(run_natively("js", include_str!("../../languages/fakes.js")), " pass 16");
}

#[test]
fn the_manuals_reminder_batch_and_sql_pass_their_tests_in_each_language() {
    for (language, extension, own) in [("python", "py", "python"), ("js", "js", "javascript")] {
        for (page, index) in [("state", 0), (own, 1), (own, 2)] {
            let page = Path::new(ROOT).join(format!("docs/{page}.md"));
            run_natively(extension, &crate::docs::blocks(&page, language)[index]);
        }
    }
}
