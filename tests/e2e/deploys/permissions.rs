//! A team with only the permissions that `check` prints, and hosts with only theirs.

use async_nats::ConnectOptions;
use serde_json::json;

use super::*;

fn users(host: &Value, team: &Value) -> String {
    let users = json!([
        { "user": "test", "password": "test" },
        { "user": "app", "password": "app", "permissions": host },
        { "user": "team", "password": "team", "permissions": team },
    ]);
    format!("authorization {{ users: {users} }}\nno_auth_user: test\n")
}

#[test]
fn a_team_can_deploy_its_pipeline_and_reach_nothing_else() {
    side_by_side(Version::BOTH, |version| {
        let pipelines = config_of_p(DEPLOY) + &pipeline("q", DEPLOY);
        let locked = format!("namespace = \"shop\"\nprovision = false\n{AS_APP}{pipelines}");
        let printed = Project::new(&locked).caddis("check --offline --json").json();
        let find = |key: &str| printed.iter().find_map(|line| line.get(key)).unwrap();
        let (needs, team) = (find("needs"), &find("deployer")["permissions"]);
        let rig = Rig::on(Server::start(version, &users(&needs["permissions"], team)), &locked);
        needs["streams"]
            .as_array()
            .unwrap()
            .iter()
            .for_each(|it| rig.nats.create_stream(it.clone()));
        for need in needs["consumers"].as_array().unwrap() {
            rig.nats.put_consumer(need["stream"].as_str().unwrap(), need["config"].clone());
        }
        let _host = rig.run();
        let theirs = silent(&rig, "theirs");
        rig.caddis("deploy q theirs.wasm").succeeded();

        let ci = Project::at(&rig.server.url(), "")
            .with("NATS_USER", "team")
            .with("NATS_PASSWORD", "team")
            .with("CADDIS_NAMESPACE", "shop");
        fs::remove_file(ci.path("config.toml")).unwrap();
        let (one, two) = (silent(&ci, "one"), silent(&ci, "two"));
        for command in ["deploy p one.wasm", "deploy p two.wasm", "rollback p"] {
            assert_eq!(ci.caddis(command).succeeded().stderr, "");
        }
        assert_versions(&ci, &[(&one, "live"), (&two, "rolled-back")]);
        assert_lacks(rig.server.process().log(), "Violation");
        for command in ["deploy q one.wasm", "rollback q", "versions q"] {
            ci.caddis(command).fails(1, &["shop.deploy.q."]);
        }

        // Nothing that the team may send is answered on a subject of its choice.
        let options = ConnectOptions::with_user_and_password("team".into(), "team".into());
        let own = Client::connect_with(&rig.server.url(), options).0;
        let send = |subject: &str, reply: &str, body: &str| {
            let body = body.to_owned().into();
            let sending = own.publish_with_reply(subject.to_owned(), reply.to_owned(), body);
            RUNTIME.block_on(sending).unwrap();
        };
        let mut replies = rig.nats.subscribe("shop.deploy.p.reply.test");
        send("shop.deploy.p.ask.all", "shop.deploy.p.reply.test", "");
        let report: Value = serde_json::from_slice(&replies.next().payload).unwrap();
        let desk = format!("shop.deploy.p.ask.{}", report["report"]["address"].as_str().unwrap());
        let streams = ["SHOP_CODE_q", "KV_shop_control", "IN"];
        let last = || streams.map(|stream| rig.nats.stream(stream)["state"]["last_seq"].clone());
        let before = last();
        for elsewhere in ["shop.code.q.x", "$KV.shop_control.versions.q", "in.q"] {
            send("shop.deploy.p.ask.all", elsewhere, "");
            send(&desk, elsewhere, "\"read\"");
            send("$JS.API.STREAM.INFO.SHOP_CODE_p", elsewhere, "");
            send(elsewhere, "shop.deploy.p.reply.other", "x");
        }
        let id = [0; 16];
        let component = json!({ "digest": ">", "upload": "0".repeat(32), "bytes": 1, "chunks": 1 });
        let stage = json!({ "id": id, "component": component, "by": "", "note": "" });
        for (body, words) in [
            (json!({ "change": { "stage": stage } }), "SHA-256"),
            (json!({ "chunk": { "id": id, "index": 0 } }), "superseded"),
            (json!({ "change": "mark-lost" }), "only a host"),
            (json!("nonsense"), "unreadable"),
        ] {
            send(&desk, "shop.deploy.p.reply.test", &body.to_string());
            assert_has(String::from_utf8_lossy(&replies.next().payload), words);
        }
        assert_eq!(last(), before);
        assert_eq!(running(&rig, "q"), [&*theirs]);
    });
}
