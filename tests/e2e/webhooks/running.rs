//! Starting, outages, reloads and stopping.

use std::time::Duration;

use rustix::process::Signal;

use super::{PATH, Site};
use crate::support::*;

#[test]
fn without_a_broker_senders_are_told_to_try_again() {
    let mut site = Site::new(Version::Newest, "health_path = '/up'", "");
    let health = |site: &Site| site.ask("GET /up HTTP/1.1\r\n\r\n").status;
    let assert_refuses = |site: &Site| {
        let reply = site.post(&[], "a");
        assert_eq!((reply.status, reply.header("retry-after")), (503, "5"));
        wait_until("the health path to say so", || health(site) == 503);
    };
    site.rig.server.stop();
    let host = site.spawn("run");
    host.wait_for_log("serving webhooks");
    assert_refuses(&site);
    for count in 1..=2 {
        site.rig.server.resume();
        wait_until("a request to be stored", || site.post(&[], "a").status == 202);
        assert_eq!(site.nats.count("IN"), count);
        wait_until("health", || health(&site) == 200);
        site.rig.server.stop();
        assert_refuses(&site);
    }
}

#[test]
fn a_reload_rotates_secrets_and_changes_webhooks_on_open_connections() {
    let site = Site::new(Version::Newest, "", "");
    let (host, mut poster) = (site.run(), site.connect());
    let mut takes = |path: &str| {
        [HOOK_SECRET, "new"].map(|secret| {
            poster.ask(post_request(path, &[&github_signature(secret, b"")], b"")).status
        })
    };
    assert_eq!(takes(PATH), [202, 401]);
    let both = site
        .config("", "")
        .replace("secret.file = \"secret\"", "secret = ['new', { file = 'secret' }]");
    assert_has(site.reload(&host, &both), " reloaded ");
    assert_eq!(takes(PATH), [202, 202]);

    site.write("secret", "");
    assert_has(site.reload(&host, &site.config("", "")), "the secret is empty");
    site.write("secret", "new\n");
    assert_has(
        site.reload(&host, &site.config("max_connections = 9", "")),
        "a reload cannot change",
    );
    assert_eq!(takes(PATH), [202, 202]);

    let more = "path = '/moved'\n[webhooks.x]\nsubject = 'x'\nverify = 'none'\n[streams.X]\nsubjects = ['x']";
    assert_has(site.reload(&host, &site.config("", more)), " reloaded ");
    assert_eq!([PATH, "/moved", "/hooks/x"].map(takes), [[404, 404], [401, 202], [202, 202]]);
    assert_eq!(site.webhook_status()["stored"], 6);
}

#[test]
fn a_stopping_host_answers_what_has_begun_and_takes_no_more() {
    let site = Site::new(Version::Newest, "read_timeout = '5m'", "");
    let mut host = site.run();
    let [mut silent, mut idle, mut busy] = [(); 3].map(|()| site.connect());
    assert_eq!(idle.ask(signed_request(PATH, &[], b"")).status, 202);
    let request = signed_request(PATH, &["Expect: 100-continue"], b"late");
    assert_eq!(busy.ask(&request[..request.len() - 4]).status, 100);
    host.signal(Signal::TERM);
    assert!(silent.is_closed() && idle.is_closed());
    wait_until("the port to close", || {
        Poster::try_to(site.port.number, Duration::from_secs(1)).is_none()
    });
    assert_eq!(busy.ask("late").status, 202);
    drop((idle, busy));
    assert_eq!(host.exit_code(), Some(0));
    assert_eq!(site.nats.read("IN")[1].payload, "late");
    assert_eq!(site.webhook_status()["state"], "stopped");
}

#[test]
fn a_host_does_not_start_without_its_secret_or_its_port() {
    let site = Site::new(Version::Newest, "", "");
    let _host = site.run();
    site.write(
        "config.toml",
        site.config("", "").replace(&format!(":{}", site.admin.number), ":0"),
    );
    site.caddis("run").fails(1, &["cannot listen", "[ingress]"]);
    site.write("secret", "");
    site.caddis("run").fails(2, &["webhooks.w.verify.secret", "empty"]);
}
