//! What the commands do when nothing dies.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::*;

#[test]
fn three_hosts_under_load_switch_and_roll_back_with_each_message_run_once() {
    side_by_side(["", "order.key = \"subject\""], |kind| {
        let rig = Rig::new(&format!("{DEPLOY}\n{kind}"));
        let hosts = [rig.run(), rig.run(), rig.run()];
        let (one, two) = (unruly(&rig, "one"), unruly(&rig, "two"));
        let is_done = AtomicBool::new(false);
        let sent = std::thread::scope(|scope| {
            let load = scope.spawn(|| {
                let rounds = (0..2_000).take_while(|_| !is_done.load(Relaxed));
                // A host logs no more than 100 marks a second.
                let round = |_| {
                    rig.nats.publish_numbered("in.p", "sleep 2; mark; echo", 2);
                    std::thread::sleep(std::time::Duration::from_millis(25));
                    2
                };
                rounds.map(round).sum::<usize>()
            });
            for (command, digest) in
                [("deploy p one.wasm", &one), ("deploy p two.wasm", &two), ("rollback p", &one)]
            {
                let compiles = || hosts.each_ref().map(|it| it.log().matches("compiling").count());
                let before = compiles();
                assert_has(rig.caddis(command).text(), "is live on 3 hosts");
                wait_until_all_run(&rig, digest, 3);
                assert!(command != "rollback p" || compiles() == before);
            }
            is_done.store(true, Relaxed);
            load.join().unwrap()
        });
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), sent as u64);
        assert_eq!(hosts.iter().map(|host| host.marks().len()).sum::<usize>(), sent);
        assert_eq!(rig.nats.count("OUT"), sent);
        assert_versions(&rig, &[(&one, "live"), (&two, "rolled-back")]);
    });
}

#[test]
fn a_later_host_a_reload_and_the_other_commands_use_the_live_version() {
    let port = Port::reserve();
    let rig = Rig::new(DEPLOY);
    let first = rig.run();
    rig.nats.publish("in.p", "echo");
    rig.nats.wait_for_count("OUT", 1);
    let digest = silent(&rig, "quiet");
    rig.caddis("deploy p quiet.wasm --note hush --by ana").succeeded();
    let listed = rig.caddis("versions p --json").json().remove(0);
    assert_eq!((&listed["note"], &listed["by"]), (&json!("hush"), &json!("ana")));

    rig.reload_p(&first, &format!("{DEPLOY}\nconcurrency = 90"));
    let refused = rig.reload(&first, &config_of_p(&format!("{DEPLOY}\nbatch.size = 5")));
    assert_has(refused, "takes one message at a time");
    let admin = format!("{DEPLOY}\n[admin]\nlisten = \"127.0.0.1:{}\"", port.number);
    rig.write("config.toml", config_of_p(&admin));
    let _second = rig.run();
    wait_until_all_run(&rig, &digest, 2);
    rig.nats.publish_numbered("in.p", "echo", 20);
    assert_eq!((rig.nats.wait_until_settled("IN", "p"), rig.nats.count("OUT")), (21, 1));

    assert_eq!(rig.status("p")["live"], digest);
    let metrics = request(port.number, "GET /metrics", &[], "").unwrap().text();
    assert_has(metrics, &format!("caddis_handler_info{{pipeline=\"p\",digest=\"{digest}\"}} 1"));
    assert_has(rig.caddis("check").text(), &format!("has live version {digest:.12}"));
    assert_has(rig.caddis("diff p quiet.wasm").succeeded().stderr, "the pipeline's own handler");
    let invoked = rig.caddis_with_input("invoke --pipeline p --json", b"reject").json();
    assert_eq!(invoked[0]["outputs"], json!([]));
}

#[test]
fn a_pipeline_with_no_handler_waits_for_its_first_deploy_and_old_versions_are_pruned() {
    side_by_side(Version::BOTH, |version| {
        let config = format!(
            "{STREAMS}[pipelines.p]\nstream = \"IN\"\nallow.publish = [\"out.>\"]\n{DEPLOY}"
        );
        let rig = Rig::on(Server::start(version, "max_payload: 65536"), &config);
        assert_has(rig.caddis("check").text(), "waits for its first deploy");
        let mut host = rig.run();
        assert_has(rig.wait_until_blocked("p", "handler"), "nothing is deployed");
        rig.nats.publish("in.p", "echo");
        unruly(&rig, "one");
        rig.caddis("deploy p one.wasm --canary 5").fails(1, &["without --canary"]);
        rig.caddis("deploy p one.wasm").succeeded();
        rig.nats.wait_for_count("OUT", 1);
        wait_until("it to run", || rig.status("p")["state"] == "running");
        assert!(rig.nats.count("CADDIS_CODE_p") > 1);
        rig.caddis("rollback p").fails(1, &["no previous version"]);

        let digests = Vec::from_iter((0..6).map(|number| {
            let digest = silent(&rig, &format!("v{number}"));
            rig.caddis(&format!("deploy p v{number}.wasm")).succeeded();
            digest
        }));
        wait_until("the pruning", || rig.nats.count("CADDIS_CODE_p") == 6);
        rig.caddis("rollback p xyz").fails(1, &["no kept version"]);
        rig.caddis(&format!("rollback p {:.8}", digests[1])).succeeded();
        assert_eq!(running(&rig, "p"), [&*digests[1]]);
        host.stop();
        assert_eq!(versions(&rig).len(), 6);
        rig.caddis("deploy p v0.wasm").fails(1, &["no running host"]);
    });
}

#[test]
fn a_component_that_some_host_cannot_run_changes_nothing() {
    let rig = Rig::with_config(Version::Newest, &(config_of_p(DEPLOY) + &pipeline("plain", "")));
    let _first = rig.run();
    rig.write("config.toml", config_of_p(&format!("{DEPLOY}\nbatch.size = 5")));
    let _second = rig.run();
    let live = unruly(&rig, "one");
    rig.caddis(&format!("deploy p one.wasm --digest sha256:{live}")).succeeded();

    let whole = fs::read(rig.path("one.wasm")).unwrap();
    rig.write("short.wasm", &whole[..whole.len() / 2]);
    rig.write("text.wasm", "hello");
    rig.write("empty.wasm", wat::parse_str("(component)").unwrap());
    rig.write("invalid.wasm", component("(func (result i32))", ""));
    silent(&rig, "single");
    for (arguments, code, words) in [
        ("p short.wasm", 2, "is cut short or damaged"),
        ("p text.wasm", 2, "is not WebAssembly"),
        ("p absent.wasm", 2, "cannot read absent.wasm"),
        (&format!("p single.wasm --digest {live}"), 2, "it was altered"),
        (&format!("p one.wasm --digest {live:.12}"), 2, "all 64 digits"),
        ("p one.wasm --canary 0.5%", 2, "from 1 to 100"),
        ("p invalid.wasm", 1, "cannot be compiled"),
        ("p empty.wasm", 1, "is not a Caddis handler"),
        ("p single.wasm", 1, "takes one message at a time"),
        ("plain single.wasm", 1, "`deploy = true`"),
    ] {
        rig.caddis(&format!("deploy {arguments}")).fails(code, &[words]);
    }
    assert_versions(&rig, &[(&live, "live")]);
    assert_eq!(running(&rig, "p"), [&*live; 2]);
    assert!(rig.nats.try_api("STREAM.INFO.CADDIS_CODE_plain", Value::Null).is_none());
}

#[test]
fn a_command_waits_for_its_canary_which_others_may_end() {
    let rig = Rig::new(&format!("{DEPLOY}\norder.key = \"subject\"\nstate = true"));
    let _hosts = [rig.run(), rig.run()];
    let (one, two) = (silent(&rig, "one"), silent(&rig, "two"));
    rig.caddis("deploy p one.wasm").succeeded();
    rig.caddis("promote p").fails(1, &["no canary is running"]);
    rig.caddis("deploy p two.wasm --canary 10").fails(1, &["--state-compatible"]);
    for (ending, code, after) in [
        ("rollback p", 3, [(&one, "live"), (&two, "rolled-back")]),
        ("promote p", 0, [(&two, "live"), (&one, "previous")]),
    ] {
        let mut command = rig.spawn("deploy p two.wasm --canary 10 --for 1h --state-compatible");
        command.wait_for_log("canary: 10% of messages");
        assert_versions(&rig, &[(&two, "canary"), (&one, "live")]);
        rig.caddis("deploy p one.wasm").fails(1, &["a canary is running"]);
        rig.caddis(ending).succeeded();
        assert_eq!(command.exit_code(), Some(code));
        assert_versions(&rig, &after);
        assert_eq!(running(&rig, "p"), [&**after[0].0; 2]);
    }
}
