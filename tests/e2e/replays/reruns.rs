//! `caddis rerun`

use serde_json::{Value, json};

use crate::support::*;

fn sequences(echoes: &[Value], subject: &str) -> Vec<u64> {
    let own = echoes.iter().filter(|echo| echo["subject"] == subject);
    own.map(|echo| echo["seq"].as_u64().unwrap()).collect()
}

#[test]
fn a_rerun_sends_what_is_selected_through_one_pipeline_and_stores_its_outputs_again() {
    let p = pipeline("p", "subjects = [\"in.a\", \"in.b\"]\ndedupe.key = \"id\"");
    let other = pipeline("other", "subjects = [\"in.a\"]\nconfig.script = \"mark\"");
    let rig = Rig::with_config(Version::Newest, &format!("{STREAMS}{p}{other}"));
    let host = rig.run();
    let publish = |count| {
        for subject in ["in.a", "in.b", "in.c"] {
            rig.nats.publish_numbered(subject, "echo", count);
        }
        jiff::Timestamp::now()
    };
    let (since, until, _) = (publish(1), publish(2), publish(1));
    let first = rig.nats.echoes(8);
    let between = format!("rerun p --since {since} --until {until} --json");
    assert_eq!(rig.caddis(&format!("{between} --dry-run")).json(), [json!({ "selected": 4 })]);
    rig.caddis(&between).fails(2, &["run 4 messages through `p` again", "--yes"]);
    // The second comes within the duplicate window of the first.
    for round in 1..=2 {
        let outcome = rig.caddis(&format!("{between} --subject *.a --wait -y")).json();
        assert_eq!(outcome, [json!({ "queued": 2, "succeeded": 2, "failed": 0 })]);
        assert_eq!(rig.nats.count("OUT"), 8 + 2 * round);
    }
    for again in &rig.nats.echoes(12)[8..] {
        assert!([4, 5].contains(&again["seq"].as_u64().unwrap()), "{again}");
        let before = first.iter().find(|echo| echo["seq"] == again["seq"]).unwrap();
        assert_eq!((&before["id"], &before["payload"]), (&again["id"], &again["payload"]));
    }
    rig.nats.wait_until_settled("IN", "other");
    wait_until("the other pipeline's marks", || host.marks().len() >= 4);
    assert_eq!(host.marks().len(), 4);
}

#[test]
fn a_rerun_keeps_each_keys_order_although_it_and_the_host_are_killed() {
    side_by_side(["", "partitions = 4"], |more| {
        let rig = Rig::new(&format!(
            "subjects = []\norder.key = \"subject:2\"\nack_wait = \"2s\"\nretry.initial_delay = \"20ms\"\n{more}"
        ));
        let mut host = rig.run();
        let script = |number| if number % 40 == 7 { "retry-until 2; echo" } else { "echo" };
        rig.nats.publish_all((0..300).map(|it| (format!("in.{}", it % 3), script(it).into())));
        rig.nats.wait_for_count("OUT", 300);
        let mut command = rig.spawn("rerun p --since 1h --rate 100/s -y");
        rig.nats.wait_for_count("OUT", 330);
        command.kill();
        host.kill();
        let _host = rig.run();
        let run = rig.caddis("rerun p --since 1h -y").succeeded();
        assert_has(&run.stderr, "continues the rerun");
        let echoes = rig.nats.echoes(600);
        assert_eq!(echoes.len(), 600);
        for subject in ["in.0", "in.1", "in.2"] {
            assert_eq!(sequences(&echoes[300..], subject), sequences(&echoes[..300], subject));
        }
    });
}

#[test]
fn a_rerun_of_an_adopted_consumer_keeps_to_its_filter_and_may_be_killed_while_it_waits() {
    let config = config_of_p("mode = \"adopt\"").replace("subjects = [\"in.p\"]\n", "");
    let rig = Rig::with_config(Version::Newest, &config);
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] }));
    rig.nats.put_consumer(
        "IN",
        json!({ "durable_name": "p", "ack_policy": "explicit", "filter_subject": "in.own" }),
    );
    let host = rig.run();
    rig.nats.publish("in.other", "echo");
    rig.nats.publish("in.own", "mark; sleep 1500; echo");
    rig.nats.wait_for_count("OUT", 1);
    let mut command = rig.spawn("rerun p --since 1h --wait -y");
    wait_until("the rerun to begin", || host.marks().len() == 2);
    command.kill();
    assert_has(rig.caddis("rerun p --since 1h --wait -y").text(), "queued 0 messages");
    assert_eq!(sequences(&rig.nats.echoes(2), "in.own"), [2, 2]);
    assert_eq!(rig.nats.count("OUT"), 2);
}

#[test]
fn a_rerun_that_fails_is_a_dead_letter_that_says_so_and_is_whole() {
    let rig = Rig::new("");
    let _host = rig.run();
    let payload = format!("reject no #{}", "x".repeat((1 << 20) - 200));
    rig.nats.publish("in.p", payload.clone());
    rig.dead_letters(1);
    rig.caddis("rerun p --since 1h --wait -y").fails(1, &["1 rerun failed", "dlq show 2"]);
    let letters = rig.dead_letters(2);
    assert_eq!(rig.payload_of(&letters[1]), payload.as_bytes());
    assert_has(rig.caddis("dlq show 2").text(), "sent again by `caddis rerun`");
}

#[test]
fn a_rerun_never_changes_state_a_second_time() {
    let ordered = "order.key = \"subject\"";
    let rig = Rig::new(&format!("{ordered}\nstate = true"));
    let _host = rig.run();
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
    rig.caddis("rerun p --since 1h -y").fails(2, &["only once", "under a new name"]);
    rig.write("config.toml", config_of_p(ordered));
    rig.caddis("rerun p --since 1h --wait -y").fails(1, &["1 rerun failed"]);
    assert_eq!(rig.dead_letters(1)[0]["code"], "rerun");
    assert_eq!(rig.nats.count("OUT"), 1);
}

#[test]
fn a_rerun_that_cannot_mean_anything_is_refused() {
    let rig = Rig::new("");
    let _host = rig.run();
    for (arguments, words) in [
        ("p --since 1h --subject out.>", "its subjects are in.p"),
        ("p --since 1h --until 2h", "--until is not after --since"),
        ("p --since yesterday", "such as 2h"),
        ("q --since 1h", "`q`"),
    ] {
        rig.caddis(&format!("rerun {arguments} -y")).fails(2, &[words]);
    }
}
