use serde_json::json;

use crate::support::*;

#[test]
fn each_host_sees_every_message_and_its_consumer_goes_with_it() {
    for version in Version::BOTH {
        let rig = Rig::with_config(
            version,
            &format!(
                "{STREAMS}{}",
                pipeline("p", "mode = \"ephemeral\"\nstart = \"new\"\nack_wait = \"1s\"")
            ),
        );
        let mut hosts = [rig.run(), rig.run()];
        rig.nats.publish_numbered("in.p", "mark; echo", 10);
        wait_until("both hosts to see all", || hosts.iter().all(|host| host.marks().len() == 10));
        assert_eq!(
            (rig.status("p")["state"].as_str(), rig.nats.echoes(10).len()),
            (Some("running"), 10)
        );
        let consumers = || rig.nats.stream("IN")["state"]["consumer_count"].clone();
        hosts[0].stop();
        assert_eq!(consumers(), 1);
        hosts[1].kill();
        wait_until("the dead host's consumer to go", || consumers() == 0);
    }
}

#[test]
fn it_is_refused_where_reading_removes_messages() {
    let rig = Rig::with_config(Version::Newest, &pipeline("p", "mode = \"ephemeral\""));
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"], "retention": "interest" }));
    ["check", "run"].iter().for_each(|command| {
        rig.caddis(command).fails(2, &["pipelines.p.mode does not suit stream IN"])
    });
    assert_eq!(rig.nats.stream("IN")["state"]["consumer_count"], 0);
}
