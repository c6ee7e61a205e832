//! State and timers in `test`, `invoke` and `diff`.

use caddis::model::{IdBuilder, Namespace};
use caddis::stored::record::{Name, Record, Subjects};
use serde_json::{Value, json};

use super::broker_state;
use super::invoke::invoke;
use crate::support::*;

const SETTINGS: &str = "order.key = \"header:Key\"\nstate.ttl = \"1d\"\ntimers = true\n";

const PASSING: &str = r#"
[[case]]
name = "one message"
now = 2030-05-01T10:00:00Z
state.a = { total = 4 }
message = { headers.Key = "a", text = "state-get; state-set new; cancel old; timer out.t +60000 soon; remind +1500 - ok" }
outputs = [{}]
state_after.a = "new"
cancelled = ["old"]
timers = [
  { subject = "out.t", name = "soon", key = "a", due = 2030-05-01T10:01:00Z },
  { subject = "", due = "1500ms", text = "ok #state-get; state-set new; cancel old; timer out.t +60000 soon; remind +1500 - ok" },
]

[[case]]
name = "timers fire in order, unless they were replaced or cancelled"
waiting = [{ key = "b", name = "given", due = "45s", text = "output out.given" }]
step = [
  { message = { headers.Key = "a", text = "remind +30000 x output out.replaced #1" } },
  { message = { headers.Key = "a", text = "remind +60000 x output out.x,state-clear,remind +5000 - output out.again; state-set 1; timer out.gone +1 y #2" } },
  { message = { headers.Key = "b", text = "cancel x; state-set 2; timer out.plain +40000" } },
  { message = { headers.Key = "a", text = "cancel y" } },
  { advance = "39s 999ms", state_after = { a = 1, b = 2 } },
  { advance = "1m", outputs = [{ subject = "out.plain" }, { subject = "out.given" }, { subject = "out.x" }, { subject = "out.again" }], timers = [{ due = "5s" }], state_cleared = ["a"] },
  { advance = "1d", state_cleared = ["b"] },
]

[[case]]
name = "a failure changes nothing, and a reminder is tried again"
state.a = "kept"
waiting = [{ key = "a", due = "1m", text = "state-set changed; retry-until 4" }]
step = [
  { advance = "1m", attempt = 3, failure = { cause = "retry", delay = "4s" }, state_after.a = "kept" },
  { message = { headers.Key = "a", text = "retry 7000" }, failure = { cause = "retry", delay = "7s" } },
  { advance = "0s", attempt = 4, state_after.a = "changed" },
]

[[case]]
name = "no key"
message.text = "ok"
failure = { cause = "malformed", code = "no-key" }
"#;

#[test]
fn cases_give_and_expect_state_timers_and_delays() {
    let project = Project::new(&pipeline("p", SETTINGS));
    project.write("cases.toml", PASSING);
    assert_has(project.caddis("test cases.toml").text(), "4 cases passed");
    for (from, to, shown) in [
        ("a = \"new\"", "a = \"now\"", "state a"),
        ("[\"old\"]", "[]", "got      [\"old\"]"),
        ("10:01:00Z", "10:02:00Z", "got      2030-05-01T10:01:00Z (in 1m)"),
        ("name = \"soon\"", "name = \"late\"", "timer 1 name"),
        ("\"soon\", key = \"a\"", "\"soon\", key = \"b\"", "timer 1 key"),
        ("subject = \"out.t\"", "subject = \"\"", "expected (a reminder)"),
        ("39s 999ms", "40s", "step 5: output 1"),
        ("[{ due = \"5s\" }]", "[]", "step 6: timer 1"),
        ("\"1d\"", "\"23h\"", "step 7: state b"),
        ("cleared = [\"a\"]", "cleared = [\"z\"]", "a message with this key"),
        ("delay = \"4s\"", "delay = \"1s\"", "step 1: delay"),
        ("attempt = 3", "attempt = 4", "step 1: outcome"),
    ] {
        assert!(PASSING.contains(from), "{from}");
        project.write("cases.toml", PASSING.replace(from, to));
        project.caddis("test cases.toml").fails(1, &[shown, "1 of 4 cases failed"]);
    }
}

#[test]
fn a_case_that_cannot_work_is_refused_with_the_fix() {
    let project = Project::new(&(pipeline("p", SETTINGS) + &pipeline("q", "")));
    for (body, shown) in [
        ("'q'\noutputs = []\nstate.a = 1", "give it `state = true`"),
        ("'q'\noutputs = []\ntimers = []", "give it `timers = true`"),
        ("'p'\noutputs = []\nwaiting = [{ due = '1s' }]", "has no `key`"),
        ("'p'\noutputs = []\nwaiting = [{ key = 'a' }]", "has no `due`"),
        ("'p'\noutputs = []\nnow = 2030-01-01T00:00:00", "with its zone"),
        ("'p'\noutputs = []\nstep = [{ advance = '1s' }]", "move that into a [[case.step]]"),
        ("'p'\nstep = [{ advance = '1s' }, { advance = '-1s' }]", "step 2: `advance` turns"),
        ("'p'\nstep = [{ outputs = [] }]", "has no `message`"),
        ("'p'\nstep = [{ advanse = '1s' }]", "did you mean `advance`?"),
        ("'p'\nfailure.cause = 'retry'\ntimers = []", "changes no timer"),
    ] {
        project.write("cases.toml", format!("[[case]]\nname = 'a'\npipeline = {body}\n"));
        project.caddis("test cases.toml").fails(2, &["cases.toml:", shown]);
    }
}

#[test]
fn invoke_takes_and_shows_state_timers_and_the_clock() {
    let project = Project::new(&pipeline("p", SETTINGS));
    let options = "-H Key:a --state {\"total\":4} --now 2030-05-01T10:00:00Z";
    let script = "cancel old; output out.t 2; delay +60000 soon; add 3";
    let (code, result) = invoke(&project, options, script);
    let parsed = |text: &Value| serde_json::from_str::<Value>(text.as_str().unwrap()).unwrap();
    assert_eq!((code, &parsed(&result["state"]["value"])["total"]), (0, &json!(7)));
    assert_eq!((&result["state"]["key"], &result["cancelled"]), (&json!("a"), &json!(["old"])));
    let timer = ["subject", "name", "payload", "due"].map(|field| &result["timers"][0][field]);
    assert_eq!(json!(timer), json!(["out.t", "soon", "xx", "2030-05-01T10:01:00Z"]));

    let arguments = format!("invoke {} {options}", guest("unruly").display());
    let text = project.caddis_with_input(&arguments, script.as_bytes()).text();
    for part in ["state    a {", "cancel   old", "timer    out.t xx", "(in 1m), named soon"] {
        assert_has(&text, part);
    }

    let options = "--reminder a --timer-name close --state 5 --now 2030-05-01T10:00:00Z";
    let echo = parsed(&invoke(&project, options, "state-get").1["outputs"][0]["payload"]);
    assert_eq!(
        json!([echo["subject"], echo["result"], echo["at"]]),
        json!(["", "5", 1_903_860_000.0])
    );
    assert_has(&echo["headers"], r#"["Caddis-Timer-Name","close"]"#);
    let (code, result) = invoke(&project, "", "ok");
    assert_eq!(
        json!([code, result["code"], result["verdict"]]),
        json!([1, "no-key", "dead-letter"])
    );
}

#[test]
fn diff_carries_state_and_compares_timers_and_reminders() {
    let rig =
        Rig::new("subjects = [\"in.*\"]\norder.key = \"subject\"\nstate = true\ntimers = true");
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    rig.nats.publish("in.p", "remind 0 - state-get; state-set old");
    rig.nats.publish("in.p", "repeat 1 state-set ROUND; output out.t 1; repeat 1 delay +6ROUND");
    rig.nats.publish("in.p", "repeat 1 cancel ROUND");
    let stream = json!({ "name": "CADDIS_STATE_p", "subjects": ["caddis.state.p.>"] });
    rig.nats.create_stream(stream);
    let record = Record { key: "in.q".into(), value: Some("stored".into()), ..Record::default() };
    let name = Name::Key(IdBuilder::default().bytes("in.q").finish());
    let subjects = Subjects::new(&Namespace::default(), "p");
    let write = subjects.writes(name, record.encode(), None, 1 << 20).remove(0);
    rig.nats.publish(&write.subject, write.payload);
    rig.nats.publish("in.q", "state-clear");
    let before = broker_state(&rig);
    let same = rig.caddis(&format!("diff p {} --empty-state", guest("unruly").display()));
    assert_has(same.all(), "each key starts with no state");
    assert_has(same.text(), "5 messages: 5 the same");

    // This version has another word for the round, so it leaves `ROUND` as it is.
    let mut wasm = std::fs::read(guest("unruly")).unwrap();
    let at = wasm.windows(5).position(|bytes| bytes == b"ROUND").unwrap();
    wasm[at] = b'Z';
    rig.write("new.wasm", wasm);
    let lines = rig.caddis("diff p new.wasm --json --empty-state").json();
    let places = |line: &Value| {
        Value::from_iter(line["changes"].as_array().unwrap().iter().map(|it| it["at"].clone()))
    };
    assert_eq!(
        places(&lines[0]),
        json!(["verdict", "state", "timer on out.t due", "timer on out.t"])
    );
    assert_eq!(lines[0]["changes"][1], json!({ "at": "state", "old": "\"0\"", "new": "\"old\"" }));
    assert_eq!(places(&lines[1]), json!(["timer 0", "timer ROUND"]));

    // This handler fails on any script, and so leaves the value as it was.
    let lines = rig.caddis(&format!("diff p {} --json", guest("price").display())).json();
    assert_eq!(json!([lines[1]["seq"], lines[1]["subject"]]), json!([2, ""]));
    assert_has(&lines[2], r#""new":"\"old\"""#);
    assert_eq!(lines[4]["changes"][1], json!({ "at": "state", "old": null, "new": "stored" }));
    assert_eq!(broker_state(&rig), before);
}

#[test]
fn the_manuals_steps_pass_on_the_window_plugin() {
    let read = |path: &str| std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap();
    let (config, manual) = (read("plugins/window/config.toml"), read("docs/testing.md"));
    let built = "../../target/wasm32-wasip2/release/window.wasm";
    let project = Project::new(&config.replace(built, guest("window").to_str().unwrap()));
    let mut blocks = manual.split("```toml\n").skip(1).map(|it| it.split("```").next().unwrap());
    project.write("cases.toml", blocks.find(|block| block.contains("[[case.step]]")).unwrap());
    assert_has(project.caddis("test cases.toml").text(), "1 case passed");
}

#[test]
fn a_reminders_dead_letter_is_reproduced_with_the_stored_state() {
    let rig =
        Rig::new("order.key = \"subject\"\nstate = true\ntimers = true\nretry.max_attempts = 1");
    let mut host = rig.run();
    rig.nats.publish("in.p", "state-set not JSON; remind 0 x add 2 #1");
    let letter = rig.dead_letters(1).remove(0);
    host.stop();
    rig.caddis("invoke --dlq 1").fails(1, &[letter["reason"].as_str().unwrap()]);
    let text = rig.caddis("invoke --dlq 1 --state {\"total\":40}").text();
    assert_has(&text, "state    in.p {");
    assert_has(&text, "\"total\":42");
    let same = rig.caddis(&format!("diff p {} --dlq", guest("unruly").display()));
    assert_has(same.all(), "the state that is stored now");
    assert_has(same.text(), "1 the same");
}
