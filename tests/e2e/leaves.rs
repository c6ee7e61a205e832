//! A hub and a leaf node, each with a JetStream domain of its own, in one account.

use caddis::broker::{Broker, Lookup};
use caddis::config::Connection;
use caddis::model::ConsumerName;
use serde_json::{Value, json};

use crate::support::*;

struct Sites {
    hub: Server,
    leaf: Server,
    at_hub: Client,
    at_leaf: Client,
    link: Port,
}

impl Sites {
    fn start(version: Version) -> Self {
        Self::start_with(version, ["", ""])
    }

    /// With more settings for the hub and for the leaf.
    fn start_with(version: Version, [at_hub, at_leaf]: [&str; 2]) -> Self {
        let link = Port::reserve();
        let start = |domain: &str, links: String, more: &str| {
            let jetstream = format!("jetstream {{ store_dir: STORE, domain: {domain} }}");
            Server::start(version, &format!("{jetstream}\nleafnodes {{ {links} }}\n{more}"))
        };
        let hub = start("hub", format!("listen: 127.0.0.1:{}", link.number), at_hub);
        let leaf = start("leaf", format!("remotes: [{{ url: {:?} }}]", link.url()), at_leaf);
        leaf.process().wait_for_log("JetStream using domains");
        let (at_hub, at_leaf) = (Client::connect(&hub.url()), Client::connect(&leaf.url()));
        Self { hub, leaf, at_hub, at_leaf, link }
    }

    #[track_caller]
    fn assert_link_was_never_cut(&self) {
        assert_lacks(self.leaf.process().log(), "connection closed");
    }
}

/// Pipeline `p` on a stream IN that stores only `subject`.
fn site(top: &str, subject: &str, settings: &str) -> String {
    let settings = format!("subjects = []\nallow.publish = []\n{settings}");
    format!("{top}\nstreams.IN.subjects = [{subject:?}]\n{}", pipeline("p", &settings))
}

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

#[test]
fn large_messages_are_read_across_the_link_without_cutting_it() {
    side_by_side(["limits", "interest", "workqueue"], |retention| {
        let (sites, admin) = (Sites::start(Version::Newest), Port::reserve());
        let top = format!(
            "nats.domain = \"hub\"\nadmin.listen = \"127.0.0.1:{}\"\nstreams.IN.retention = {retention:?}",
            admin.number
        );
        // Under an order key, a message that waits for its retry is read again from its stream.
        let settings =
            "order.key = \"subject\"\nretry = { initial_delay = \"100ms\", max_attempts = 2 }";
        let leaf = Project::at(&sites.leaf.url(), &site(&top, "in", settings));
        let host = leaf.run();
        leaf.pause("p");
        let mut payload = b"retry #".to_vec();
        payload.resize(900_000, b'x');
        sites.at_hub.publish("in", payload.clone());
        wait_until("the age of the message", || {
            let text = request(admin.number, "GET /metrics", &[], "").unwrap().text();
            let age = text.lines().find_map(|line| {
                line.strip_prefix("caddis_oldest_message_age_seconds{pipeline=\"p\"} ")
            });
            sites.assert_link_was_never_cut();
            age.is_some_and(|age| age.parse::<f64>().unwrap() > 0.0)
        });
        leaf.caddis("resume p").succeeded();
        let letter = leaf.dead_letters(1).remove(0);
        assert!(letter["attempts"] == 2 && leaf.payload_of(&letter) == payload);
        leaf.caddis(&format!("dlq replay {} --yes", letter["seq"])).succeeded();
        wait_until("the replay to fail", || {
            sites.at_hub.stream("CADDIS_DLQ")["state"]["last_seq"] == 2
        });
        sites.assert_link_was_never_cut();
        assert_lacks(host.log(), "base64");
        wait_until("the readers to go", || {
            sites.at_hub.stream("IN")["state"]["consumer_count"] == 1
        });
    });
}

#[test]
fn every_lookup_across_the_link_gives_the_bytes_that_were_stored() {
    let cases = Version::BOTH.into_iter().flat_map(|v| ["IN", "KV_b"].map(|stream| (v, stream)));
    side_by_side(cases, |(version, stream)| {
        let sites = Sites::start(version);
        sites
            .at_hub
            .create_stream(json!({ "name": stream, "subjects": ["in.>"], "allow_direct": true }));
        // Only a bucket is read by direct get, which adds headers.
        let size = if stream == "IN" { (1 << 20) - 50 } else { 1_000_000 };
        let large: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
        for (subject, payload) in
            [("in.a", &large[1..]), ("in.a", &large[..]), ("in.b", &[255][..])]
        {
            sites.at_hub.publish(subject, payload);
        }
        sites.at_hub.api(&format!("STREAM.MSG.DELETE.{stream}"), json!({ "seq": 1 }));
        let connect = |server: &Server, api_prefix: &str| {
            let mut settings = Connection::to(&server.url()).unwrap();
            settings.api_prefix = api_prefix.into();
            RUNTIME.block_on(Broker::connect(&settings)).unwrap()
        };
        let (near, far) = (connect(&sites.hub, "$JS.API"), connect(&sites.leaf, "$JS.hub.API"));
        for (lookup, sequence) in [
            (Lookup::Sequence(1), None),
            (Lookup::Sequence(2), Some(2)),
            (Lookup::Sequence(9), None),
            (Lookup::Last { subject: "in.a" }, Some(2)),
            (Lookup::Last { subject: "in.c" }, None),
            (Lookup::Next { filter: ">", from: 1 }, Some(2)),
            (Lookup::Next { filter: "in.b", from: 1 }, Some(3)),
            (Lookup::Next { filter: "in.*", from: 4 }, None),
        ] {
            let [expected, found] = [&near, &far].map(|broker| {
                let stored = RUNTIME.block_on(broker.stored_message(stream, lookup)).unwrap()?;
                Some((
                    stored.sequence,
                    stored.stored_at,
                    stored.subject,
                    stored.header_block,
                    stored.payload,
                ))
            });
            assert_eq!(found.as_ref().map(|found| found.0), sequence, "{lookup:?}");
            assert!(found == expected, "{lookup:?}");
        }
        sites.assert_link_was_never_cut();
    });
}

#[test]
fn a_scrape_of_a_work_queue_gives_the_age_only_where_that_is_safe() {
    let cases = [(false, 800_000), (true, (1 << 20) - 50)];
    let cases = cases.into_iter().flat_map(|case| [false, true].map(|shared| (case, shared)));
    side_by_side(cases, |((allow_direct, size), is_shared)| {
        let (sites, admin) = (Sites::start(Version::Newest), Port::reserve());
        sites.at_hub.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "retention": "workqueue", "allow_direct": allow_direct
        }));
        let top = format!("nats.domain = \"hub\"\nadmin.listen = \"127.0.0.1:{}\"", admin.number);
        let subject = if is_shared { "in.a" } else { "in.>" };
        let settings = pipeline("p", &format!("subjects = [{subject:?}]\nallow.publish = []"));
        let leaf = Project::at(&sites.leaf.url(), &format!("{top}\n{settings}"));
        let _host = leaf.run();
        leaf.pause("p");
        sites.at_hub.publish("in.a", vec![b'x'; size]);
        // The consumer hears of a message only after the stream has confirmed it.
        let age = wait_for("the backlog", || {
            let text = request(admin.number, "GET /metrics", &[], "").unwrap().text();
            sites.assert_link_was_never_cut();
            let figure = |name: &str| {
                let start = format!("caddis_{name}{{pipeline=\"p\"}} ");
                text.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok())
            };
            (figure("backlog_messages") == Some(1.0)).then(|| figure("oldest_message_age_seconds"))
        });
        assert_eq!(age.map(|age| age > 0.0 && age < 600.0), (!is_shared).then_some(true));
    });
}

/// Enough to fill a quarter of the budget, after which a message that waits gives up its payload.
const LARGE_MESSAGES: usize = 22;

#[test]
fn a_work_queues_large_messages_wait_for_a_retry_without_cutting_the_link() {
    side_by_side([(false, 900_000), (true, (1 << 20) - 100)], |(allow_direct, size)| {
        let sites = Sites::start(Version::Newest);
        sites.at_hub.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "retention": "workqueue", "allow_direct": allow_direct
        }));
        let settings = "subjects = []\nallow.publish = []\norder.key = \"subject\"\n\
                        retry.initial_delay = \"1s\"\nconfig.script = \"retry-until 2\"";
        let config = format!("nats.domain = \"hub\"\n{}", pipeline("p", settings));
        let leaf = Project::at(&sites.leaf.url(), &config);
        for key in 0..LARGE_MESSAGES {
            sites.at_hub.publish(&format!("in.{key}"), vec![b'x'; size]);
        }
        let diff = format!("diff p {}", guest("unruly").display());
        let mut host = leaf.run();
        wait_until("the queue to empty", || {
            sites.assert_link_was_never_cut();
            sites.at_hub.count("IN") == 0
        });
        host.stop();

        // Nothing tells how large the message that `diff` asks for is.
        sites.at_hub.publish("in.a", vec![b'x'; size]);
        leaf.caddis(&diff)
            .fails(1, &["would disconnect the leaf link", "--allow-direct --max-msg-size=1044376"]);
        sites.assert_link_was_never_cut();
        sites.at_hub.api("STREAM.PURGE.IN", json!({}));
        sites.at_hub.edit_stream("IN", "allow_direct", json!(true));
        sites.at_hub.edit_stream("IN", "max_msg_size", json!(1_044_376));
        (0..2).for_each(|_| sites.at_hub.publish("in.a", vec![b'x'; 1_000_000]));
        leaf.caddis(&diff).succeeded();
        sites.assert_link_was_never_cut();
    });
}

#[test]
fn a_message_at_max_payload_is_read_from_a_stream_that_allows_direct_get() {
    let sites = Sites::start(Version::Newest);
    let payload = vec![b'x'; (1 << 20) - 100];
    // The second is as version 0.1.0 could fill it.
    for name in ["IN", "CADDIS_DLQ"] {
        let metadata = json!({ "caddis.namespace": "caddis" });
        sites
            .at_hub
            .create_stream(json!({ "name": name, "allow_direct": true, "metadata": metadata }));
        sites.at_hub.publish(name, payload.clone());
        let mut settings = Connection::to(&sites.leaf.url()).unwrap();
        settings.api_prefix = "$JS.hub.API".into();
        let broker = RUNTIME.block_on(Broker::connect(&settings)).unwrap();
        let read = RUNTIME.block_on(broker.stored_message(name, Lookup::Sequence(1)));
        sites.assert_link_was_never_cut();
        assert!(read.unwrap().unwrap().payload == payload);
    }
}

#[test]
fn a_leaf_that_extends_the_hubs_domain_is_recognised() {
    let link = Port::reserve();
    let accounts = "accounts { SYS { users: [{ user: sys, password: sys }] }\n\
                    APP { jetstream: enabled, users: [{ user: app, password: app }] } }\n\
                    system_account: SYS\nno_auth_user: app";
    let listen = format!("leafnodes {{ listen: 127.0.0.1:{} }}", link.number);
    // Only the first node listens for the leaf.
    let routes = [Port::reserve(), Port::reserve()];
    let hub: Vec<Server> = (routes.iter().zip([&*listen, ""]))
        .map(|(route, links)| {
            let all = routes.each_ref().map(Port::url);
            let cluster = format!(
                "cluster {{ name: hub, listen: 127.0.0.1:{}, routes: {all:?} }}",
                route.number
            );
            Server::start(Version::Newest, &format!("{cluster}\n{accounts}\n{links}"))
        })
        .collect();
    let remote = |user: &str| {
        let account = user.to_uppercase();
        format!("{{ url: \"nats://{user}:{user}@127.0.0.1:{}\", account: {account} }}", link.number)
    };
    let settings = format!(
        "jetstream {{ store_dir: STORE, extension_hint: will_extend }}\n{accounts}\n\
         leafnodes {{ remotes: [{}, {}] }}",
        remote("sys"),
        remote("app")
    );
    let leaf = Server::start(Version::Newest, &settings);
    let (at_hub, payload) = (Client::connect(&hub[0].url()), vec![b'x'; 900_000]);
    at_hub.create_stream(json!({ "name": "IN", "placement": { "cluster": "hub" } }));
    at_hub.publish("IN", payload.clone());
    Client::connect(&leaf.url()).stream("IN");

    let broker = RUNTIME.block_on(Broker::connect(&Connection::to(&leaf.url()).unwrap())).unwrap();
    let read = RUNTIME.block_on(broker.stored_message("IN", Lookup::Sequence(1)));
    assert_lacks(leaf.process().log(), "Maximum Message Payload");
    assert!(read.unwrap().unwrap().payload == payload);
}

#[test]
fn check_lists_the_raw_reads_on_a_server_without_jetstream() {
    let sites = Sites::start(Version::Newest);
    let remotes = format!("leafnodes {{ remotes: [{{ url: {:?} }}] }}", sites.link.url());
    let settings = format!(
        "jetstream {{ store_dir: STORE, enabled: false }}\ndefault_js_domain {{ \"$G\": hub }}\n{remotes}"
    );
    let bare = Server::start(Version::Newest, &settings);
    let config = site("provision = false", "in", "");
    wait_until("the permission", || {
        Project::at(&bare.url(), &config).caddis("check").all().contains("DIRECT.GET.IN")
    });
    assert_lacks(Project::at(&sites.hub.url(), &config).caddis("check").all(), "DIRECT.GET");
}

#[test]
fn a_hub_that_is_down_is_named_and_all_works_once_it_is_up() {
    let mut sites = Sites::start(Version::Newest);
    let leaf = Project::at(&sites.leaf.url(), &site("nats.domain = \"hub\"", "in", ""));
    leaf.caddis("publish in").succeeded();
    sites.hub.kill();
    sites.leaf.process().wait_for_log("connection closed");
    for command in ["status", "check", "publish in", "dlq list"] {
        let said = leaf.caddis(command).all();
        assert_has(&said, "check that its servers are up and the leaf link to them is connected");
        ["-js", "declare"].iter().for_each(|wrong| assert_lacks(&said, wrong));
    }
    sites.hub.resume();
    wait_until("the link", || leaf.caddis("publish in").code == 0);
}

#[test]
fn status_keeps_domains_apart_and_says_how_to_see_the_other() {
    let sites = Sites::start(Version::Newest);
    let hub = Project::at(&sites.hub.url(), &site("", "in", ""));
    let _host = hub.run();
    let leaf = Project::at(&sites.leaf.url(), &site("", "in", ""));
    let status = wait_for("the host's answer", || {
        Some(leaf.status("p")).filter(|it| it["detail"].to_string().contains("another JetStream"))
    });
    assert_eq!((&status["state"], &status["hosts"]), (&json!("stopped"), &json!([])));
    let advice = status["detail"].as_str().unwrap().split('`').nth(1).unwrap();
    leaf.write("config.toml", site(&format!("nats.{advice}"), "in", ""));
    wait_until("it to run", || leaf.status("p")["state"] == "running");
    assert_eq!(leaf.status("p")["backlog"], 0);
}
