use async_nats::Message;
use serde_json::{Value, json};

use crate::support::*;

fn core(settings: &str) -> Rig {
    Rig::new(&format!("mode = \"core\"\nsubjects = [\"ask.*\"]\n{settings}"))
}

fn listening(rig: &Rig, count: usize) -> Vec<Process> {
    let hosts: Vec<Process> = (0..count).map(|_| rig.run()).collect();
    let is_running = |host: &Value| host["state"] == "running";
    wait_until("the subscriptions", || {
        rig.status("p")["hosts"].as_array().unwrap().iter().filter(|h| is_running(h)).count()
            == count
    });
    hosts
}

fn ask(rig: &Rig, script: &str) -> Message {
    RUNTIME.block_on(rig.nats.0.request("ask.a", script.to_owned().into())).unwrap()
}

fn send(rig: &Rig, script: &str, count: usize) {
    (0..count).for_each(|_| {
        RUNTIME.block_on(rig.nats.0.publish("ask.a", script.to_owned().into())).unwrap()
    });
}

#[test]
fn requests_get_replies_or_service_errors() {
    let rig = core("");
    let _hosts = listening(&rig, 1);
    assert_eq!(ask(&rig, "echo; reply pong").payload, "pong");
    let echo = rig.nats.echoes(1).remove(0);
    assert_eq!((&echo["seq"], echo["id"].as_str().unwrap().len()), (&Value::Null, 32));
    for (script, code, reason) in [
        ("reject bad\ninput", "400", "bad\\ninput"),
        ("unavailable", "503", "asked to wait"),
        ("panic oops", "500", "oops"),
    ] {
        let headers = ask(&rig, script).headers.unwrap();
        assert_eq!(
            ["Nats-Service-Error-Code", "Nats-Service-Error"]
                .map(|name| headers.get(name).unwrap().as_str()),
            [code, reason]
        );
    }
    let letter = rig.whole(&rig.dead_letters(3)[2]);
    assert_eq!(
        (&letter["subject"], &letter["attempts"], &letter["stream"]),
        (&json!("ask.a"), &json!(1), &Value::Null)
    );
    rig.caddis_with_input("publish ask.b", b"echo").succeeded();
    rig.nats.wait_for_count("OUT", 2);
}

#[test]
fn a_reply_subject_cannot_aim_the_host_at_the_api() {
    let rig = core("");
    let _hosts = listening(&rig, 1);
    RUNTIME
        .block_on(rig.nats.0.publish_with_reply(
            "ask.a",
            "$JS.API.STREAM.DELETE.IN",
            "output $JS.API.STREAM.DELETE.IN".into(),
        ))
        .unwrap();
    assert_eq!((&rig.dead_letters(1)[0]["code"], rig.nats.count("IN")), (&json!("denied"), 0));
}

#[test]
fn hosts_share_a_queue_group_and_keep_to_their_concurrency() {
    let mock = Mock::start();
    let rig = core(&format!("{}concurrency = 2", mock.grant()));
    let hosts = listening(&rig, 2);
    send(&rig, &format!("mark; http {}/slow?50", mock.origin()), 200);
    rig.nats.wait_for_count("OUT", 200);
    assert_eq!((mock.calls(), mock.seen.lock().most_at_once), (200, 4));
    assert!(hosts.iter().all(|host| !host.marks().is_empty()));
}

#[test]
fn a_flood_is_shed_counted_and_bounded() {
    let rig = core("concurrency = 1");
    let hosts = listening(&rig, 1);
    send(&rig, &format!("sleep 19000 #{}", "x".repeat(100)), 6_000);
    hosts[0].wait_for_log("dropping core messages");
    wait_until("the count", || rig.status("p")["hosts"][0]["shed"] == 6_000 - 4_096);
    assert_has(&rig.status("p")["detail"], "dropped 1904 messages");
}

#[test]
fn it_listens_again_after_a_broker_restart() {
    let mut rig = core("");
    let _hosts = listening(&rig, 1);
    rig.server.stop();
    rig.server.resume();
    wait_until("an answer", || {
        RUNTIME.block_on(rig.nats.0.request("ask.a", "reply pong".into())).is_ok()
    });
}

#[test]
fn messages_from_before_and_after_a_pause_are_all_handled_or_counted() {
    let (mock, (monitor, server)) = (Mock::failing(503, None), Monitor::with_server());
    let settings = "mode = \"core\"\nsubjects = [\"ask.*\"]\nretry.initial_delay = \"100ms\"\nretry.factor = 1.0";
    let rig = Rig::on(server, &config_of_p(&format!("{}{settings}", mock.grant())));
    let _host = rig.run();
    let is_listening = || monitor.get("/subsz?subs=1&test=ask.a").to_string().contains("ask.*");
    wait_until("the subscription", is_listening);
    send(&rig, &mock.call(), 200);
    rig.wait_for_figure("p", "held", 200);
    rig.pause("p");
    wait_until("the subscription to end", || !is_listening());
    rig.caddis("resume p").succeeded();
    wait_until("the new subscription", is_listening);

    send(&rig, &mock.call(), 300);
    wait_until("some to arrive", || rig.status("p")["hosts"][0]["held"].as_u64() >= Some(300));
    mock.recover();
    wait_until("500 to be handled or shed", || {
        let shed = rig.status("p")["hosts"][0]["shed"].as_u64().unwrap();
        rig.nats.count("OUT") + shed as usize == 500
    });
}
