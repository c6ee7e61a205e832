//! Another domain across the link has streams and consumers of the same names.

use caddis::broker::Broker;
use caddis::config::Connection;
use caddis::model::ConsumerName;
use serde_json::{Value, json};

use super::{Sites, site};
use crate::support::*;

#[test]
fn twins_across_the_link_are_named_and_each_piece_of_advice_works() {
    side_by_side(Version::BOTH, |version| {
        let sites = Sites::start(version);
        let retries = "retry.initial_delay = \"5m\"";
        let hub = Project::at(&sites.hub.url(), &site("", "hub.in", retries));
        let host = hub.run();
        sites.at_hub.publish("hub.in", "retry");
        host.wait_for_log("retrying in");

        let leaf = Project::at(&sites.leaf.url(), &site("", "leaf.in", ""));
        leaf.caddis("check").fails(2, &["a `namespace` of its own"]);
        leaf.caddis("pause p").fails(1, &["a `namespace` of its own"]);
        let top = "namespace = \"edge\"";
        leaf.write("config.toml", site(top, "leaf.in", ""));
        leaf.caddis("check").fails(2, &["also has a consumer `p` on a stream IN"]);

        // Its ack would settle the hub's retry, which has the same sequence.
        sites.at_leaf.create_stream(json!({ "name": "IN", "subjects": ["leaf.in"] }));
        sites.at_leaf.publish("leaf.in", "reject no");
        let mut twin = leaf.run();
        assert_has(leaf.wait_until_blocked("p", "conflict"), "another `consumer` name");
        assert_eq!(sites.at_leaf.consumer("IN", "p")["num_pending"], 1);
        twin.stop();

        sites.at_leaf.api("CONSUMER.DELETE.IN.p", Value::Null);
        leaf.write("config.toml", site(top, "leaf.in", "consumer = \"edge\""));
        leaf.caddis("check").succeeded();
        let _renamed = leaf.run();
        sites.at_leaf.wait_until_settled("IN", "edge");
        assert_eq!((sites.at_leaf.count("EDGE_DLQ"), sites.at_hub.count("CADDIS_DLQ")), (1, 0));
        assert_eq!(sites.at_hub.consumer("IN", "p")["num_ack_pending"], 1);
        assert_eq!(sites.at_hub.count("CADDIS_DLQ_PARTS"), 0, "a probe was stored");
    });
}

#[test]
fn like_named_consumers_run_only_where_both_domains_issue_the_newer_acks() {
    let flag = "feature_flags { js_ack_fc_v2: true }";
    side_by_side([[flag, flag], [flag, ""], ["", flag]], |flags| {
        let sites = Sites::start_with(Version::Newest, flags);
        let hub =
            Project::at(&sites.hub.url(), &site("", "hub.in", "retry.initial_delay = \"5m\""));
        let host = hub.run();
        sites.at_hub.publish("hub.in", "retry");
        host.wait_for_log("retrying in");
        let leaf = Project::at(&sites.leaf.url(), &site("namespace = \"edge\"", "leaf.in", ""));
        if flags.contains(&"") {
            return leaf.caddis("check").fails(2, &["`js_ack_fc_v2` on every server"]);
        }
        leaf.caddis("check").succeeded();
        let twin = leaf.run();
        sites.at_leaf.publish("leaf.in", "ok");
        assert_eq!(sites.at_leaf.wait_until_settled("IN", "p"), 1);
        assert_eq!(sites.at_hub.consumer("IN", "p")["num_ack_pending"], 1);
        assert_lacks(twin.log(), "blocked");

        // The acks that a host makes up for deleted messages must stay in its domain too.
        let settings = Connection::to(&sites.leaf.url()).unwrap();
        let consumer = ConsumerName { stream: "IN".into(), name: "p".into() };
        let probe = RUNTIME.block_on(async {
            let broker = Broker::connect(&settings).await.unwrap();
            broker.probe(&Default::default(), &[consumer.into()]).await.unwrap()
        });
        assert_has(&probe.ack_prefixes[0].1.0, "$JS.ACK.leaf.");
    });
}

#[test]
fn the_dead_letters_of_a_core_pipeline_wait_until_a_twin_has_gone() {
    let sites = Sites::start(Version::Newest);
    sites
        .at_leaf
        .create_stream(json!({ "name": "ALL", "subjects": ["caddis.parts.>", "caddis.dlq.>"] }));
    let settings = "mode = \"core\"\nconcurrency = 1\nallow.publish = []";
    let hub = Project::at(&sites.hub.url(), &pipeline("p", settings));
    let _host = hub.run();
    assert_has(hub.wait_until_blocked("p", "conflict"), "another stream, ALL,");
    RUNTIME.block_on(sites.at_hub.0.publish("in.p", "reject no".into())).unwrap();
    let answer = RUNTIME.block_on(sites.at_hub.0.request("in.p", "reply yes".into()));
    assert_eq!(answer.unwrap().payload, "yes");
    assert_eq!((sites.at_hub.count("CADDIS_DLQ"), sites.at_leaf.count("ALL")), (0, 0));
    sites.at_leaf.edit_stream("ALL", "subjects", json!(["other"]));
    assert_eq!((hub.dead_letters(1).len(), sites.at_leaf.count("ALL")), (1, 0));
}

#[test]
fn a_twin_that_comes_later_stops_a_running_host_until_it_goes() {
    let sites = Sites::start(Version::Newest);
    let hub = Project::at(&sites.hub.url(), &site("", "hub.in", ""));
    let _host = hub.run();
    sites.at_hub.publish("hub.in", "ok");
    sites.at_hub.wait_until_settled("IN", "p");
    sites.at_leaf.create_stream(json!({ "name": "ALL", "subjects": ["caddis.parts.>"] }));
    assert_has(hub.wait_until_blocked("p", "conflict"), "another stream, ALL,");
    sites.at_hub.publish("hub.in", "ok");
    assert_eq!(sites.at_hub.consumer("IN", "p")["num_pending"], 1);
    sites.at_leaf.api("STREAM.DELETE.ALL", Value::Null);
    assert_eq!(sites.at_hub.wait_until_settled("IN", "p"), 2);
}

#[test]
fn no_replay_or_drop_reaches_a_twin() {
    let sites = Sites::start(Version::Newest);
    let hub = Project::at(&sites.hub.url(), &site("", "hub.in", ""));
    let mut host = hub.run();
    sites.at_hub.publish("hub.in", "reject no");
    hub.dead_letters(1);
    host.stop();
    let subjects = ["caddis.parts.>", "caddis.replay.>"];
    sites.at_leaf.create_stream(json!({ "name": "ALL", "subjects": subjects }));
    wait_until("the hub to hear of it", || hub.caddis("check").code == 2);
    for deed in ["replay", "drop"] {
        hub.caddis(&format!("dlq {deed} 1 --yes")).fails(1, &["another stream, ALL,"]);
    }
    let redrive = "redrive = { initial_delay = \"1s\", causes = [\"reject\"] }";
    hub.write("config.toml", site("", "hub.in", redrive));
    hub.run().wait_for_log("redrive waits: another stream, ALL,");
    assert_eq!((sites.at_leaf.count("ALL"), sites.at_hub.count("CADDIS_DLQ")), (0, 1));
}

#[test]
fn another_domain_confirms_only_the_outputs_that_have_no_stream_here() {
    let sites = Sites::start(Version::Newest);
    sites.at_hub.create_stream(json!({ "name": "OUT", "subjects": ["out.>", "far"] }));
    let streams = "streams.IN.subjects = [\"in.>\"]\n\
                   streams.OUT = { subjects = [\"out.>\"], max_messages = 1, discard = \"new\" }";
    let grants = pipeline("p", "allow.publish = [\"out.>\", \"far\"]");
    let leaf = Project::at(&sites.leaf.url(), &format!("{streams}{grants}"));
    let _host = leaf.run();
    for script in ["output far", "output out.first"] {
        sites.at_leaf.publish("in.p", script);
        sites.at_leaf.wait_until_settled("IN", "p");
    }
    sites.at_leaf.publish("in.p", "output out.second");
    sites.at_hub.wait_for_count("OUT", 3);
    leaf.wait_until_blocked("p", "full");
    assert_eq!(sites.at_leaf.consumer("IN", "p")["num_ack_pending"], 1);
    sites.at_leaf.edit_stream("OUT", "max_msgs", json!(-1));
    sites.at_leaf.wait_until_settled("IN", "p");
    assert_eq!(sites.at_leaf.count("OUT"), 2);
}
