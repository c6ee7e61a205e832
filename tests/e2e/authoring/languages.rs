//! The Go, Python and JavaScript layers, as real components on a real broker, under default limits.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::values;
use crate::support::*;

/// Each kind of number that a double changes or prints otherwise, and strings that look like them.
const NUMBERS: &str = r#"{"a":[1800000000000000001,-123456789012345678901234567890,1.50,1.0,1E3,-0,-0.0],"b":{"c":1e400,"d":1e-400,"e":0.12345678901234567890123,"f":0.10000000000000001},"\":1.0,":"\\","g":[7,2.5,null,true],"h":[1.5,1.500,100000000000000000001,100000000000000000002]}"#;

/// `more` goes on with the running host.
fn probe(source: &str, more: impl FnOnce(&Rig)) {
    let (mock, handler) = (Mock::start(), build_handler(source));
    let settings = format!(
        "handler = {handler:?}\nretry.max_attempts = 1\nconfig.greeting = \"Hi\"\nallow.kv = [\"counts\"]\n{}[buckets.counts]",
        mock.grant()
    );
    let admin = Port::reserve();
    let keeper = format!(
        "handler = {handler:?}\norder.key = \"json:/key\"\nstate.max_value = 4\ntimers = true\nretry.max_attempts = 1\nallow.publish = [\"kept.>\"]\nallow.request = [\"prices.>\"]"
    );
    let listen = format!("[admin]\nlisten = \"127.0.0.1:{}\"", admin.number);
    let database = Postgres::start("");
    let pipelines = config_of_p(&settings)
        + &pipeline("keeper", &keeper)
        + &values::config(&handler, &database);
    let config = format!("{pipelines}[streams.KEPT]\nsubjects = [\"kept.>\"]\n{listen}");
    let rig = Rig::with_config(Version::Newest, &config);
    let mut host = rig.spawn("run");
    wait_up_to(Duration::from_secs(300), "it to compile", || {
        assert!(host.is_running());
        host.log().contains("INFO running").then_some(())
    });
    let send = |order: Value| {
        rig.caddis_with_input("publish in.p -H X-Who:me", order.to_string().as_bytes()).succeeded();
        rig.nats.wait_until_settled("IN", "p");
    };
    // The libraries lean on their compilers' own names, and only this shows that those still hold.
    send(json!({ "do": "none" }));
    let fuel = wait_for("the call's fuel", || {
        rig.status("p")["hosts"][0]["usage"]["fuel"]["most"].as_f64().filter(|fuel| *fuel > 0.0)
    });
    // Go's runtime starts in each instance, and it has panics where the others have exceptions.
    let (most_fuel, thrown, own_file) = match source.ends_with(".go") {
        true => (5e6, ["trap", "panic"], "made/handler.go:"),
        false => (4e5, ["retry", "exception"], "src/handler."),
    };
    assert!(fuel < most_fuel, "a first call that does next to nothing takes {fuel} fuel");
    for word in [
        "many", "count", "count", "echo", "speak", "random", "random", "retry", "reject", "throw",
        "conflict",
    ] {
        send(json!({ "do": word }));
    }
    send(json!({ "do": "fetch", "url": format!("{}/ok", mock.origin()) }));
    let items = r#"[{"id": 1800000000000000001}, {"id": 1800000000000000002}]"#;
    let order = format!(r#"{{"do":"numbers", "kept":{NUMBERS}, "items":{items}, "price":1.20}}"#);
    rig.nats.publish("in.p", order);
    rig.nats.wait_for_count("OUT", 9);
    rig.nats.publish("in.p", "no JSON");

    let outputs = rig.nats.read("OUT");
    let texts: Vec<&str> =
        outputs.iter().map(|output| str::from_utf8(&output.payload).unwrap()).collect();
    let echo = r#"{"subject":"in.p","attempt":1,"header":"me","greeting":"Hi"}"#;
    assert_eq!(
        (&texts[..5], &texts[7..8]),
        (&["a", "b", "1", "2", echo][..], &[r#"POST {"q":1}"#][..])
    );
    let drawn = |at: usize| serde_json::from_str::<Vec<Value>>(texts[at]).unwrap();
    for (first, second) in drawn(5).into_iter().zip(drawn(6)) {
        assert_ne!(first, second, "each instance has the same one of {}", texts[5]);
    }
    let ids = r#"[{"id":1800000000000000002},{"id":1800000000000000001}]"#;
    assert_eq!(texts[8..], [format!(r#"[{NUMBERS},{ids},[2.4,"1800000000000000002",1.8]]"#)]);
    assert_eq!(outputs[0].headers.as_ref().unwrap().get("Kind").unwrap().as_str(), "first");
    ["handler: logged", "handler: printed"].iter().for_each(|line| host.wait_for_log(line));

    let letters = rig.dead_letters(5);
    let endings: Vec<Value> =
        letters.iter().map(|letter| json!([letter["cause"], letter["code"]])).collect();
    let expected = json!([
        ["retry", "asked"],
        ["reject", "asked"],
        thrown,
        ["retry", "kv-conflict"],
        ["reject", "invalid-json"]
    ]);
    assert_eq!(json!(endings), expected);
    assert_has(&letters[2]["reason"], "Error: the kettle is empty");
    assert_has(&rig.whole(&letters[2])["guest_output"], own_file);

    more(&rig);
    keep_state_and_timers(&rig);
    ask_a_service(&rig);
    values::try_all(&rig, &database);

    rig.nats.publish(
        "in.p",
        json!({ "do": "fetch", "url": format!("{}/never-up", mock.origin()) }).to_string(),
    );
    assert_has(rig.wait_until_blocked("p", "unavailable"), "503");
}

fn keep_state_and_timers(rig: &Rig) {
    let add = |n: i32| json!({ "key": "é 1", "do": "add", "n": n });
    let plain = |word: &str| json!({ "key": "é 1", "do": word });
    for order in [add(2), add(-1), add(3), add(10_000), plain("clear"), add(7), plain("timers")] {
        rig.nats.publish("in.keeper", order.to_string());
    }
    rig.nats.wait_for_count("KEPT", 5);
    let mut kept = rig.nats.read("KEPT");
    kept[3..].sort_by_key(|output| output.subject.to_string());
    let texts = Vec::from_iter(kept.iter().map(|it| str::from_utf8(&it.payload).unwrap()));
    assert_eq!(texts, ["2", "5", "7", "é", r#"["é 1","ü %",1.5,"note",7]"#]);
    assert_eq!(kept[3].headers.as_ref().unwrap().get("Kind").unwrap().as_str(), "late");

    [add(1), plain("timers")].iter().for_each(|order| rig.nats.publish("in.p", order.to_string()));
    let letters = rig.dead_letters(9);
    let mut codes = Vec::from_iter(letters[5..].iter().map(|it| it["code"].as_str().unwrap()));
    codes.sort();
    assert_eq!(codes, ["asked", "state-denied", "state-invalid", "timers-denied"]);
}

fn ask_a_service(rig: &Rig) {
    let (mut service, kept) = (rig.nats.subscribe("prices.tea"), rig.nats.count("KEPT"));
    let ask = |subject| json!({ "key": "a", "do": "ask", "subject": subject }).to_string();
    rig.nats.publish("in.keeper", ask("stock.tea"));
    assert_eq!(rig.dead_letters(10)[9]["code"], "request-denied");
    rig.nats.publish("in.keeper", ask("prices.tea"));
    let request = service.next();
    let shop = request.headers.as_ref().unwrap().get("Shop").unwrap();
    assert_eq!((shop.as_str(), &request.payload[..]), ("é", &b"[1]"[..]));
    let mut headers = async_nats::HeaderMap::new();
    headers.insert("Kind", "green");
    let reply = rig.nats.0.publish_with_headers(request.reply.unwrap(), headers, "450".into());
    RUNTIME.block_on(reply).unwrap();
    rig.nats.wait_for_count("KEPT", kept + 1);
    assert_eq!(rig.nats.read("KEPT")[kept].payload, r#"[450,"green"]"#);
}

#[test]
fn python() {
    probe("tests/languages/probe.py", |rig| {
        // The generator is seeded at a call's first draw, whichever way that takes.
        let ways = ["random", "imported", "bits", "range", "gauss", "state"];
        for way in [ways, ways].concat() {
            rig.nats.publish("in.p", json!({ "do": "first", "way": way }).to_string());
        }
        rig.nats.wait_for_count("OUT", 9 + 12);
        let drawn = rig.nats.read("OUT").into_iter().skip(9).map(|output| output.payload);
        assert_eq!(drawn.collect::<HashSet<_>>().len(), 12);
    });
}

/// For a library that reads and writes the call's memory itself.
fn try_every_field(rig: &Rig) {
    let order = json!({ "do": "fields" }).to_string();
    rig.caddis_with_input("publish in.p -H A:é€😀 -H B:", order.as_bytes()).succeeded();
    let sequence = rig.nats.wait_until_settled("IN", "p");
    let outputs = rig.nats.read("OUT");
    let [.., fields, empty] = &outputs[..] else { panic!() };
    let expected = json!([32, "IN", sequence, true, null, 1, 0, [["A", "é€😀"], ["B", ""]]]);
    assert_eq!(serde_json::from_slice::<Value>(&fields.payload).unwrap(), expected);
    assert_eq!(fields.headers.as_ref().unwrap().get("A").unwrap().as_str(), "é€😀");
    assert_eq!((outputs.len(), empty.subject.as_str(), empty.payload.len()), (11, "out.é", 0));
}

#[test]
fn javascript() {
    probe("tests/languages/probe.js", try_every_field);
}

const GO_PROBE: &str = include_str!("../../languages/go/probe.go");

#[test]
fn go() {
    probe("tests/languages/go/probe.go", |rig| {
        try_every_field(rig);
        go_in_batches_and_at_its_limits(&format!("{SCRATCH}/probe.go.wasm"));
    });
}

fn go_in_batches_and_at_its_limits(handler: &str) {
    let settings = format!(
        "handler = {handler:?}\ninstance = \"reuse\"\nretry.max_attempts = 1\nallow.kv = [\"counts\"]\n"
    );
    let batches = "config.batch = \"yes\"\nbatch = { size = 3, wait = \"10s\" }\n";
    let batched = pipeline("batched", &format!("{settings}{batches}allow.publish = [\"batch.>\"]"));
    let others = "[buckets.counts]\n[streams.SIZES]\nsubjects = [\"batch.>\"]";
    let rig = Rig::with_config(Version::Newest, &(config_of_p(&settings) + &batched + others));
    let _host = rig.run();
    let send = |subject, words: &[&str]| {
        words.iter().for_each(|word| rig.nats.publish(subject, json!({ "do": word }).to_string()));
    };
    // fakes_test.go expects the same of a native run.
    send("in.p", &["library"]);
    rig.nats.wait_for_count("OUT", 1);
    let expected =
        r#"["2024-07-01T14:00:00+02:00","6afa9046a9579cad",true,true,[true,true,true,true]]"#;
    assert_eq!(rig.nats.read("OUT")[0].payload, expected);

    send("in.batched", &["none", "reject", "none"]);
    rig.nats.wait_for_count("SIZES", 2);
    assert!(rig.nats.read("SIZES").iter().all(|size| size.payload == "3"));
    for (count, word) in (1..).zip(["throw", "conflict", "plain", "hoard"]) {
        rig.dead_letters(count);
        send("in.p", &[word]);
    }
    let letters = rig.dead_letters(5);
    let lines = ["wrapped: %w", "the kettle is empty", "counts.Create(", "func handle("];
    for (letter, line) in letters.iter().zip(lines) {
        let number = GO_PROBE.lines().position(|it| it.contains(line)).unwrap() + 1;
        assert_has(&letter["reason"], &format!(" example.com/made/handler.go:{number})"));
    }
    assert_eq!([&letters[0]["cause"], &letters[4]["cause"]], ["reject", "memory"]);
}

#[test]
fn the_fakes_and_the_manuals_example_pass_under_go_test() {
    let printed = go_test(GO_PROBE, include_str!("../../languages/go/fakes_test.go"));
    assert_eq!(printed.matches("--- PASS").count(), 7);
    let blocks = crate::docs::blocks(&Path::new(ROOT).join("docs/go.md"), "go");
    assert_has(go_test(&blocks[1], &blocks[2]), "--- PASS");
}

#[test]
fn the_fakes_stand_in_for_the_host() {
    assert_has(run_natively("py", include_str!("../../languages/fakes.py")), "Ran 10 tests");
    assert_has(run_natively("js", include_str!("../../languages/fakes.js")), " pass 10");
}

#[test]
fn the_manuals_reminder_and_sql_pass_their_tests_in_each_language() {
    for (language, extension, own) in [("python", "py", "python"), ("js", "js", "javascript")] {
        for (page, index) in [("state", 0), (own, 1)] {
            let page = Path::new(ROOT).join(format!("docs/{page}.md"));
            run_natively(extension, &crate::docs::blocks(&page, language)[index]);
        }
    }
}
