//! One budget for all pipelines. A shortage makes calls wait, and is never a message's failure.

use crate::support::*;

fn pipelines(count: usize, settings: &str) -> String {
    (0..count).map(|number| pipeline(&format!("p{number}"), settings)).collect()
}

#[test]
fn handlers_that_together_want_far_more_than_the_budget_take_turns() {
    let settings = "limits = { memory = \"32MiB\", timeout = \"1s\" }\nretry.max_attempts = 1";
    let config = format!("memory_budget = \"128MiB\"\n{STREAMS}{}", pipelines(4, settings));
    let rig = Rig::with_config(Version::Newest, &config);
    rig.run().stop();
    for number in 0..4 {
        rig.nats.publish_numbered(&format!("in.p{number}"), "leak 12; sleep 40; leak 12; echo", 16);
    }
    let host = rig.run();
    rig.nats.wait_for_count("OUT", 64);
    for number in 0..4 {
        assert_eq!(rig.nats.wait_until_settled("IN", &format!("p{number}")), 16);
    }
    // With no budget the calls take about 800 MiB.
    let peak = peak_mebibytes(host.id()).unwrap();
    assert!(peak < 250.0, "{peak} MiB");
    assert_has(host.log(), "calls are waiting for memory");
}

#[test]
fn a_light_pipeline_passes_a_greedy_one_whose_wait_shows_in_status() {
    let hog = pipeline("hog", "limits.timeout = \"2m\"");
    let config = format!("memory_budget = \"256MiB\"\n{}{hog}", config_of_p(""));
    let rig = Rig::with_config(Version::Newest, &config);
    let _host = rig.run();
    rig.nats.publish_numbered("in.hog", &format!("{}sleep 600000", "leak 1; ".repeat(60)), 16);
    wait_until("the note", || rig.caddis("status").all().contains("15 calls waiting for memory"));
    rig.nats.publish_numbered("in.p", "sleep 5; echo", 200);
    rig.nats.wait_for_count("OUT", 200);
    assert_eq!(rig.status("hog")["hosts"][0]["failed"], 0);
}

#[test]
fn large_answers_are_read_only_as_there_is_room_for_them() {
    let mock = Mock::start();
    let settings = "limits.memory = \"32MiB\"\nretry.max_attempts = 1\nconcurrency = 40\n";
    let config = config_of_p(&(settings.to_owned() + &mock.grant()));
    let rig = Rig::with_config(Version::Newest, &format!("memory_budget = \"128MiB\"\n{config}"));
    rig.run().stop();
    rig.nats.publish_numbered("in.p", &format!("http {}/huge", mock.origin()), 40);
    let host = rig.run();
    for letter in rig.dead_letters(40) {
        assert_has(&letter["reason"], "is larger than 16.0 MiB");
    }
    assert_eq!(mock.calls(), 40);
    // With no budget the answers take over 450 MiB.
    let peak = peak_mebibytes(host.id()).unwrap();
    assert!(peak < 300.0, "{peak} MiB");
}

#[test]
fn hundreds_of_wide_pipelines_run() {
    let config = STREAMS.to_owned() + &pipelines(300, "concurrency = 128\nretry.max_attempts = 1");
    let rig = Rig::with_config(Version::Newest, &config);
    let _host = rig.run();
    rig.nats.publish_all((0..300).map(|number| (format!("in.p{number}"), b"echo".into())));
    // An unoptimised host computes for seconds to start these, and other tests may leave it a twentieth of a core.
    wait_up_to(6 * PATIENCE, "an output of each", || (rig.nats.count("OUT") >= 300).then_some(()));
}

#[test]
fn outputs_beyond_a_pipelines_share_count_until_they_are_dropped() {
    let mut sandbox = Sandbox::new("");
    let outputs = [1, 2].map(|_| sandbox.outputs("output out.a 1048000 26"));
    let charged = || sandbox.guests.budget.charged() >> 20;
    assert!((19..=20).contains(&charged()), "{}", charged());
    drop(outputs);
    assert_eq!(charged(), 0);
}

#[test]
fn a_pipeline_whose_large_outputs_are_stuck_does_not_starve_another() {
    let hog = pipeline("hog", "allow.publish = [\"gone.>\"]");
    let config = format!("memory_budget = \"384MiB\"\n{}{hog}", config_of_p(""));
    let rig = Rig::with_config(Version::Newest, &config);
    rig.run().stop();
    rig.nats.publish_numbered("in.hog", "sleep 50; output gone.a 1000000 25", 32);
    let host = rig.run();
    rig.wait_until_blocked("hog", "missing");
    // Each needs more than is left if the outputs of all sixteen calls are kept.
    rig.nats.publish_numbered("in.p", "leak 30; echo", 8);
    rig.nats.wait_for_count("OUT", 8);
    assert_lacks(host.log(), "has no room for a call");
}

#[test]
fn a_budget_with_no_room_for_one_call_is_refused_with_one_that_has() {
    let config = |budget| format!("memory_budget = \"{budget}\"\n{STREAMS}{}", pipelines(1, ""));
    let rig = Rig::with_config(Version::Newest, &config("128MiB"));
    rig.caddis("check").fails(2, &["memory_budget", "pipeline `p0`", "write \"256MiB\" or more"]);
    rig.write("config.toml", config("256MiB"));
    let host = rig.run();
    rig.nats.publish_numbered("in.p0", &format!("{}echo", "leak 10; sleep 5; ".repeat(12)), 6);
    rig.nats.wait_for_count("OUT", 6);
    assert_lacks(host.log(), "has no room for a call");
}
