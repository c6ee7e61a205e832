//! A rate over all hosts. These count against the time that has passed, so a slow machine cannot fail them.

use std::time::Instant;

use rustix::process::Signal;

use crate::support::*;

const PER_SECOND: f64 = 100.0;

/// Waits for more outputs, none of which may come ahead of the rate.
fn watch(nats: &Client, more: usize) {
    let (began, before) = (Instant::now(), nats.count("OUT"));
    wait_until("more outputs", || {
        let count = nats.count("OUT") - before;
        let allowed = PER_SECOND * (began.elapsed().as_secs_f64() + 0.75);
        assert!(count as f64 <= allowed, "{count} outputs in {:?}", began.elapsed());
        count >= more
    });
}

#[test]
fn three_hosts_share_one_rate_and_an_outage_saves_none_of_it_up() {
    side_by_side(Version::BOTH, |version| {
        let mut rig =
            Rig::with_config(version, &config_of_p("rate = \"100/s\"\nack_wait = \"2s\""));
        let mut hosts = vec![rig.run(), rig.run(), rig.run()];
        assert_eq!(rig.nats.count("KV_caddis_control"), 0);
        rig.nats.publish_numbered("in.p", "mark; echo", 1_000);
        watch(&rig.nats, 200);
        wait_until("each to have had a share", || hosts.iter().all(|it| !it.marks().is_empty()));
        assert!(rig.nats.echoes(200).iter().all(|echo| echo["attempt"] == 1));
        hosts.remove(0).stop();
        watch(&rig.nats, 100);

        rig.server.process().signal(Signal::STOP);
        hosts[0].wait_for_log("blocked");
        rig.server.kill();
        rig.server.resume();
        watch(&Client::connect(&rig.server.url()), 200);
    });
}

#[test]
fn a_denied_booking_blocks_the_pipeline_and_a_reload_lifts_the_rate() {
    let server = Server::start(Version::Newest, &denying("$KV.caddis_control.rate.p"));
    let config = |settings| format!("{AS_APP}{}", config_of_p(settings));
    let project = Project::at(&server.url(), &config("rate = \"100/s\""));
    let host = project.run();
    project.caddis_with_input("publish in.p", b"mark").succeeded();
    assert_has(project.wait_until_blocked("p", "denied"), "cannot book a share of `rate`");
    assert!(host.marks().is_empty());
    project.write("config.toml", config(""));
    host.signal(Signal::HUP);
    wait_until("the call", || host.marks().len() == 1);
}
