//! Kills, rivals and lost data.

use serde_json::json;

use super::*;

#[test]
fn killing_the_command_a_host_or_the_broker_leaves_the_fleet_on_one_version() {
    side_by_side(["command", "host", "broker", "rival"], |victim| {
        let mut rig = Rig::new(DEPLOY);
        let mut hosts = [rig.run(), rig.run(), rig.run()];
        silent(&rig, "first");
        rig.caddis("deploy p first.wasm").succeeded();
        // A deploy sends a change, a chunk and two more changes. Each round strikes after another.
        for round in 0..4 {
            let digest = silent(&rig, &format!("v{round}"));
            let mut requests = rig.nats.subscribe("caddis.deploy.p.ask.*");
            let mut command = rig.spawn(&format!("deploy p v{round}.wasm"));
            let is_step = |body: &[u8]| body.starts_with(b"{");
            (0..=round).for_each(|_| while !is_step(&requests.next().payload) {});
            match victim {
                "command" => command.kill(),
                "host" => {
                    hosts[round % 3].kill();
                    hosts[round % 3] = rig.run();
                }
                "broker" => {
                    rig.server.kill();
                    rig.server.resume();
                }
                _ => {
                    silent(&rig, &format!("rival{round}"));
                    let rival = rig.caddis(&format!("deploy p rival{round}.wasm"));
                    assert!(rival.code == 0 || rival.stderr.contains("took its place"));
                }
            }
            let code = command.exit_code();
            let live = wait_for("one version on three hosts", || {
                let status = Some(rig.caddis("status --json")).filter(|run| run.code == 0)?;
                let live = status.json()[0]["live"].clone();
                (running(&rig, "p") == vec![live.clone(); 3]).then_some(live)
            });
            if matches!(victim, "host" | "broker") {
                assert_eq!((code, live), (Some(0), json!(digest)), "{}", command.log());
            }
        }
        let last = silent(&rig, "last");
        rig.caddis("deploy p last.wasm").succeeded();
        wait_until_all_run(&rig, &last, 3);
    });
}

#[test]
fn a_host_that_was_frozen_through_a_deploy_catches_up() {
    let rig = Rig::new(DEPLOY);
    let hosts = [rig.run(), rig.run()];
    let digest = silent(&rig, "one");
    hosts[0].signal(rustix::process::Signal::STOP);
    assert_has(rig.caddis("deploy p one.wasm").text(), "live on 1 host");
    hosts[0].signal(rustix::process::Signal::CONT);
    wait_until_all_run(&rig, &digest, 2);
}

#[test]
fn a_host_blocks_if_the_live_version_is_lost_or_altered_and_a_deploy_mends_it() {
    let cases = [("stream", "is missing"), ("chunk", "is damaged"), ("record", "is lost")];
    side_by_side(cases, |(loss, words)| {
        let rig = Rig::new(DEPLOY);
        let mut host = rig.run();
        let digest = silent(&rig, "one");
        rig.caddis("deploy p one.wasm").succeeded();
        host.stop();
        match loss {
            "stream" => _ = rig.nats.api("STREAM.DELETE.CADDIS_CODE_p", Value::Null),
            "record" => _ = rig.nats.api("STREAM.DELETE.KV_caddis_control", Value::Null),
            _ => {
                silent(&rig, "two");
                let subject = rig.nats.read("CADDIS_CODE_p").remove(0).subject;
                rig.nats.publish(&subject, fs::read(rig.path("two.wasm")).unwrap());
            }
        }
        rig.nats.publish("in.p", "echo");
        let _host = rig.run();
        assert_has(rig.wait_until_blocked("p", "handler"), words);
        rig.caddis("check").fails(2, &[words]);
        rig.caddis("deploy p one.wasm").succeeded();
        assert_eq!(running(&rig, "p"), [&*digest]);
        assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (1, 0));
    });
}

#[test]
fn a_running_host_keeps_its_version_when_the_broker_forgets_everything() {
    let rig = Rig::new(DEPLOY);
    let host = rig.run();
    let digest = silent(&rig, "one");
    rig.caddis("deploy p one.wasm").succeeded();
    rig.nats.api("STREAM.DELETE.CADDIS_CODE_p", Value::Null);
    rig.nats.api("STREAM.PURGE.KV_caddis_control", Value::Null);
    host.wait_for_log("the record of its versions is lost");
    wait_until("the mark", || rig.caddis("versions p").stderr.contains("is lost"));
    assert_eq!(running(&rig, "p"), [&*digest]);
    let second = rig.run();
    second.wait_for_log("blocked: the record of the pipeline's versions is lost");
    rig.caddis("deploy p one.wasm").succeeded();
    assert_eq!(running(&rig, "p"), [&*digest; 2]);
}
