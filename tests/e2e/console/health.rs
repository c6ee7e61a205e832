//! The console never looks healthier than the truth.

use serde_json::Value;

use super::{Site, admin};
use crate::support::*;

/// Waits until both pages show every note of `caddis status`, among them this one, and nothing green.
#[track_caller]
fn wait_until_told(site: &Site, note: &str) {
    for path in ["/", "/pipelines/p"] {
        wait_until(&format!("{note:?} on {path}"), || {
            let (status, page) = (site.rig.status("p"), site.get(path).text());
            let detail = status["detail"].as_str().unwrap().replace('`', "");
            let page = page.replace("<code>", "").replace("</code>", "").replace("&quot;", "\"");
            detail.contains(note)
                && detail.split("; ").all(|part| page.contains(part))
                && !page.contains("state good")
                && !page.contains("pipeline good")
        });
    }
}

#[test]
fn every_note_of_the_status_shows_and_nothing_stays_green() {
    let settings = "retry.initial_delay = \"5m\"";
    let site = Site::new(&config_of_p(settings));
    site.wait_for_page("/", "state good");
    site.rig.nats.publish_numbered("in.p", "retry", 5);
    wait_until_told(&site, "the last 5 attempts all failed, the latest with retry [again]");
    site.wait_for_page("/", "<title>1 is failing");
    site.rig.nats.publish("in.p", "ok");
    site.wait_for_page("/", "state good");

    site.rig.write("other.wasm", component("", ""));
    let other = format!("{settings}\nhandler = {:?}", site.rig.path("other.wasm"));
    let (mut second, _project) = site.beside(&config_of_p(&other));
    wait_until_told(&site, "its hosts run different handlers");
    second.kill();
    for path in ["/", "/pipelines/p"] {
        site.wait_for_page(path, &format!(":{}</code> last answered", second.id()));
    }
    site.wait_for_page("/", "<title>A host has gone");
}

#[test]
fn a_restart_does_not_make_a_failing_pipeline_green() {
    let mut site = Site::new(&config_of_p("retry.initial_delay = \"5m\""));
    site.rig.nats.publish_numbered("in.p", "retry", 5);
    wait_until_told(&site, "the last 5 attempts all failed");
    site.host.stop();
    site.host = site.rig.run();
    wait_until_told(&site, "a retry is still to come for 5 earlier messages");
    site.rig.nats.publish("in.p", "ok");
    site.wait_for_page("/", "state good");
}

#[test]
fn a_pause_hides_no_other_trouble() {
    let server = Server::start(Version::Newest, "");
    let stream = serde_json::json!({ "name": "IN", "subjects": ["in.>"] });
    Client::connect(&server.url()).create_stream(stream);
    let site = Site::on(server, &pipeline("p", "allow.publish = []"));
    site.rig.pause("p");
    site.rig.nats.api("STREAM.DELETE.IN", Value::Null);
    wait_until_told(&site, "IN");
    site.wait_for_page("/", "<dt>Waiting</dt><dd><strong>–</strong>");
}

#[test]
fn what_only_another_host_runs_is_listed() {
    let site = Site::with_letters(0);
    let cron = "[cron.nightly]\nevery = \"1h\"\nsubject = \"in.tick\"";
    let (mut other, _project) = site.beside(&format!("{STREAMS}{}{cron}", pipeline("q", "")));
    site.rig.nats.publish("in.q", "reject no");
    site.wait_for_page("/", "href=\"/letters?pipeline=q\">1</a>");
    site.wait_for_page("/", "<th scope=\"row\">nightly</th>");
    site.wait_for_page(&site.submit("/pipelines/q/pause", ""), "You paused <code>q</code>");
    site.wait_for_page("/pipelines/q", "<td><span class=\"state warning\">paused");
    site.rig.nats.publish_numbered("in.q", "ok", 7);
    site.wait_for_page("/pipelines/q", "7 were never delivered");
    other.stop();
    site.wait_for_page("/pipelines/q", "no host runs it now, but it has dead letters");
}

#[test]
fn the_meters_show_calls_that_went_over_and_each_hosts_own_limits() {
    let limited =
        |memory: &str| config_of_p(&format!("limits.memory = {memory:?}\nretry.max_attempts = 1"));
    let site = Site::new(&limited("64MiB"));
    site.rig.nats.publish_numbered("in.p", "reserve 70", 20);
    let page = site.wait_for_page("/pipelines/p", "20 calls went over");
    assert_eq!(page.matches("<meter value=\"1\"").count(), 1);

    let reload = |memory| site.rig.reload(&site.host, &(limited(memory) + &admin(&site.port)));
    reload("64MiB");
    site.rig.nats.publish("in.p", "ok");
    assert_has(site.wait_for_page("/pipelines/p", "Over 21 calls"), "20 calls went over");
    reload("96MiB");
    assert_lacks(site.wait_for_page("/pipelines/p", "data-label=\"Limit\">96"), "went over");

    let port = Port::reserve();
    let others = [limited("128MiB") + &admin(&port), limited("96MiB")].map(|it| site.beside(&it));
    let left_out = format!(":{} are left out", others[1].0.id());
    wait_until("a table for each limit, and a word on the host without one", || {
        let page = site.get("/pipelines/p").text();
        ["\"Limit\">96", "\"Limit\">128", &left_out].iter().all(|part| page.contains(part))
    });
}

#[test]
fn a_cluster_without_a_leader_is_never_green() {
    let mut cluster = Cluster::start(Version::Newest, 3);
    let config = format!(
        "[streams.IN]\nsubjects = [\"in.>\"]\nreplicas = 3\n{}",
        pipeline("p", "allow.publish = []")
    );
    let site = Site::on(cluster.servers.remove(0), &config);
    site.wait_for_page("/", "state good");

    // The host keeps its connection, to a server that can elect nobody.
    cluster.servers.iter_mut().for_each(Server::kill);
    let page = site.wait_for_page("/", "notice danger");
    assert_lacks(page, "state good");
    let refusal = site.post("/pipelines/p/resume", "").text();
    assert!(
        refusal.contains("That was not done") || refusal.contains("may not have been done"),
        "{refusal}"
    );
    assert_has(refusal, "Try again");

    cluster.servers.iter_mut().for_each(Server::resume);
    site.wait_for_page("/", "state good");
}
