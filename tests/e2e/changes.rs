//! What a call may do to state and timers, with no broker.

use std::sync::Arc;

use caddis::model::{Changes, Header, Id, KeyState, Message, Outcome, Route, TimerName};
use caddis::sandbox::Grants;
use jiff::Timestamp;
use serde_json::Value;

use crate::support::*;

const BOTH: &str = "order.key = \"subject\"\nstate = true\ntimers = true\n";
const NOW: i64 = 1_800_000_000_000;

fn sandbox(settings: &str) -> Sandbox {
    let clock = Timestamp::from_millisecond(NOW).ok();
    Sandbox::with_grants(settings, Grants { clock, ..Sandbox::grants() })
}

fn keyed(script: &str, value: Option<&'static str>) -> Message {
    let state = KeyState { key: "k".into(), value: value.map(Into::into), ..KeyState::default() };
    let message = Message::decode(None, 1, b"in.p", "".into(), script.to_owned().into());
    Message { state: Some(Box::new(state)), ..message }
}

fn run(sandbox: &mut Sandbox, message: Message) -> Outcome {
    sandbox.run_messages(vec![Arc::new(message)]).remove(0)
}

#[track_caller]
fn changes(outcome: Outcome) -> Changes {
    match outcome {
        Outcome::Outputs(_, changes) => *changes.unwrap_or_default(),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_refused(outcome: Outcome, code: &str, reason: &str) {
    let Outcome::Failed(failure) = outcome else {
        panic!("no `{reason}` in {:.600}", format!("{outcome:?}"))
    };
    assert_has(format!("[{}] {}", failure.code, failure.reason), &format!("[{code}]"));
    assert_has(failure.reason, reason);
}

#[test]
fn a_call_sees_its_own_value_and_the_next_sees_none_of_it() {
    for instance in ["fresh", "reuse"] {
        let mut sandbox = sandbox(&format!("{BOTH}instance = \"{instance}\""));
        let script =
            "state-get; state-set b; state-get; state-clear; state-get; state-set c; remind +5";
        let first = Arc::new(keyed(script, Some("a")));
        let outcome = sandbox.run_messages(vec![first.clone()]).remove(0);
        let Outcome::Outputs(outputs, Some(made)) = outcome else { panic!("{outcome:?}") };
        let seen = outputs.iter().map(|it| serde_json::from_slice::<Value>(&it.payload).unwrap());
        assert_eq!(
            Value::from_iter(seen.map(|it| it["result"].clone())),
            serde_json::json!(["a", "b", null])
        );
        assert_eq!((made.value, Arc::strong_count(&first)), (Some(Some("c".into())), 1));

        let earlier = keyed(&format!("state-get {}", first.id), None);
        assert_refused(run(&mut sandbox, earlier), "invalid", "no message of this call");
        let reading = run(&mut sandbox, keyed("state-get", Some("a")));
        assert!(matches!(reading, Outcome::Outputs(_, None)), "{reading:?}");
        assert_eq!(changes(run(&mut sandbox, keyed("state-clear", None))).value, Some(None));
    }
}

#[test]
fn a_batch_keeps_its_messages_changes_apart_also_when_it_is_halved() {
    let mut sandbox = sandbox(&format!("{BOTH}batch.size = 8"));
    for last in ["reject no", "panic now"] {
        let scripts = ["add 5; remind +5", "state-set x; retry", "add 7", last];
        let outcomes = sandbox
            .run_messages(scripts.map(|it| Arc::new(keyed(it, Some("{\"total\":1}")))).into());
        let [first, second, third, _] = outcomes.try_into().unwrap();
        assert!(matches!(second, Outcome::Failed(_)));
        for (made, total, timers) in [(changes(first), 6, 1), (changes(third), 8, 0)] {
            let value: Value = serde_json::from_slice(&made.value.unwrap().unwrap()).unwrap();
            assert_eq!((&value["total"], made.timers.len()), (&total.into(), timers));
        }
    }
    let original = keyed("remind +5 a", None);
    let replay = Message { id: original.id, replays: 1, ..keyed("remind +5 b", None) };
    let outcomes = sandbox.run_messages(vec![original.into(), replay.into()]);
    assert!(outcomes.into_iter().map(|it| changes(it).timers.len()).eq([1, 1]));
}

#[test]
fn changes_are_bounded_and_charged_and_a_full_batch_blames_nobody() {
    let mut sandbox = sandbox(&format!("{BOTH}batch.size = 2"));
    let script =
        |count| keyed(&format!("repeat {count} remind +5 - {} #1", "x".repeat(1_000_000)), None);
    assert_refused(run(&mut sandbox, script(34)), "other", "32 MiB");
    let outcomes = sandbox.run_messages(vec![script(20).into(), script(20).into()]);
    assert!(!outcomes.is_empty());
    outcomes.iter().for_each(|it| assert_eq!(changes(it.clone()).timers.len(), 20));

    let held = (outcomes, changes(run(&mut sandbox, script(20))));
    let charged = sandbox.guests.budget.charged();
    drop(held);
    assert!(charged - sandbox.guests.budget.charged() > 5_000_000);
}

#[test]
fn each_limit_is_an_error_at_the_call_that_names_its_fix() {
    let mut both = sandbox(BOTH);
    for (script, code, reason) in [
        ("state-fill 262145", "invalid", "raise `state.max_value`"),
        ("cancel", "invalid", "1 to 256 bytes"),
        (&format!("remind +5 {}", "n".repeat(257)), "invalid", "1 to 256 bytes"),
        ("remind +5 a\tb", "invalid", "no control characters"),
        ("remind +316000000000", "invalid", "ten years"),
        ("remind 1800000060", "invalid", "looks like seconds"),
        ("output out.a 1045000; delay +5", "invalid", "4 KiB less than the broker's max_payload"),
        ("output out.a; header a:b c; delay +5", "invalid", "a header name"),
        (
            &format!("output out.a; header a {}; delay +5", "x".repeat(62_000)),
            "invalid",
            "limit for headers",
        ),
        ("timer out.* +5", "invalid", "invalid subject"),
        ("timer else +5", "denied", "publish = [\"else\"]"),
        ("timer caddis.dlq.p +5", "denied", "belongs to NATS or to Caddis"),
        ("repeat 1001 remind +5", "other", "may have 1000"),
        ("repeat 10001 cancel ROUND", "other", "10000 timers"),
    ] {
        assert_refused(run(&mut both, keyed(script, None)), code, reason);
    }
    let utmost = format!(
        "state-fill 262144; remind 0 {}; output out.a 1044300; delay +315000000000",
        "n".repeat(256)
    );
    assert_eq!(changes(run(&mut both, keyed(&utmost, None))).timers.len(), 2);

    let (mut keyless, mut plain) = (sandbox("timers = true"), sandbox(""));
    for script in ["remind +5", "timer out.a +5 name", "cancel name"] {
        assert_refused(both.run(script), "invalid", "this message has no `subject`");
        assert_refused(keyless.run(script), "denied", "order = { key");
        assert_refused(plain.run(script), "denied", "[pipelines.p]: timers = true");
    }
    for script in ["state-get", "state-set a"] {
        assert_refused(keyless.run(script), "denied", "[pipelines.p]: state = true");
    }
    assert_eq!(changes(keyless.run("timer out.a +5")).timers.len(), 1);
}

#[test]
fn a_key_lists_a_thousand_timers_less_those_that_end() {
    let (mut sandbox, own) = (sandbox(BOTH), Id::random());
    let full = |script: &str| {
        let mut message = keyed(script, None);
        let id = |n| if n == 0 { own } else { Id::random() };
        let timers = (0..1_000).map(|n| (TimerName::Named(n.to_string()), id(n)));
        message.state.as_mut().unwrap().timers = Arc::new(timers.collect());
        message
    };
    let reminder = |script| Message { id: own, subject: String::new(), ..full(script) };
    for message in [
        full("remind +5 7; remind +6 7; timer out.a +5"),
        full("cancel 7; remind +5 a; cancel a; remind +5"),
        reminder("remind +5 a"),
    ] {
        assert!(!changes(run(&mut sandbox, message)).timers.is_empty());
    }
    for message in [
        full("cancel absent; timer out.a +5 a"),
        full("cancel 7; cancel 7; remind +5; remind +5"),
        reminder("cancel 0; remind +5; remind +5 0"),
    ] {
        assert_refused(run(&mut sandbox, message), "other", "may have 1000");
    }
}

#[test]
fn only_the_last_word_on_a_name_counts() {
    let script =
        "remind +1 z; cancel a; remind +2; remind +3 a; remind +4 b; cancel b; remind +5 z";
    let made = changes(run(&mut sandbox(BOTH), keyed(script, None)));
    let timers = made.timers.iter().map(|it| (it.name.as_deref(), it.due.as_millisecond() - NOW));
    assert_eq!(Vec::from_iter(timers), [(None, 2), (Some("a"), 3), (Some("z"), 5)]);
    assert_eq!(made.cancelled, ["b"]);
}

#[test]
fn a_rerun_repeats_a_timers_ids_and_nothing_else_shares_them() {
    let (mut sandbox, input) = (sandbox(BOTH), Id::random());
    let mut ids = |script: &str, id, replays| {
        let outcome = run(&mut sandbox, Message { id, replays, ..keyed(script, None) });
        match outcome {
            Outcome::Outputs(now, None) => (None, now[0].stamp.unwrap().id),
            later => {
                let timer = changes(later).timers.remove(0);
                (Some(timer.id), timer.output.stamp.unwrap().id)
            }
        }
    };
    let (unnamed, named) = ("timer out.a +5", "timer out.a +5 name");
    assert_eq!(ids(unnamed, input, 0), ids("timer out.a +9", input, 0));
    assert_eq!(ids(named, input, 0), ids("timer out.b +9 name", input, 0));
    let all = [
        ids("output out.a", input, 0),
        ids(unnamed, input, 0),
        ids(unnamed, input, 1),
        ids(unnamed, Id::random(), 0),
        ids(named, input, 0),
        ids(named, input, 1),
        ids(named, Id::random(), 0),
        ids("timer out.a +5 other", input, 0),
    ];
    for (index, one) in all.iter().enumerate() {
        assert!(all[..index].iter().all(|other| one.0 != other.0 && one.1 != other.1), "{index}");
    }
    let chosen = "output out.a; dedupe-id d; delay +5";
    let [first, second] = [input, Id::random()].map(|id| ids(chosen, id, 0));
    assert_ne!(first.0, second.0);
    assert_eq!([first.1, second.1], [ids("output out.a; dedupe-id d", input, 0).1; 2]);
}

#[test]
fn a_timer_follows_the_rules_of_outputs_and_a_second_breaks_a_loop() {
    let mut sandbox = sandbox(&format!("{BOTH}limits.hops = 5\nallow.publish_core = [\"live\"]"));
    let after = |hops: &str, script| Message {
        headers: vec![Header::new("Caddis-Hops", hops)],
        ..keyed(script, None)
    };
    let script = "output live; header Nats-Schedule x; header Kind a; delay +999; timer out.a +1000; remind +1000";
    let timers = changes(run(&mut sandbox, after("4", script))).timers;
    let found = timers.iter().map(|it| (it.output.route, it.output.stamp.unwrap().hops));
    assert_eq!(Vec::from_iter(found), [(Route::Core, 5), (Route::Stored, 1), (Route::Stored, 0)]);
    assert_eq!(timers[0].output.headers, [Header::new("Kind", "a")]);
    assert_refused(run(&mut sandbox, after("5", "remind +999")), "other", "limits.hops");
    assert_eq!(changes(run(&mut sandbox, after("5", "remind +1000"))).timers.len(), 1);
}

#[test]
fn a_timer_carries_the_trace_on() {
    let parent =
        Header::new("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01");
    let message =
        Message { headers: vec![parent.clone()], ..keyed("timer out.a +5; remind +5", None) };
    let timers = changes(run(&mut sandbox(BOTH).with_tracer(), message)).timers;
    assert_eq!(
        Vec::from_iter(timers.into_iter().flat_map(|it| it.output.headers)),
        [parent.clone(), parent]
    );
}
