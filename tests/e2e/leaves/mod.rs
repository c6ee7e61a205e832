//! A hub and a leaf node, each with a JetStream domain of its own, in one account.

mod reads;
mod twins;

use caddis::broker::{Broker, Lookup};
use caddis::config::Connection;
use serde_json::json;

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
