//! `publish`, `dlq`, `check`, `status` and `dev`, as people use them.

use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn publish_sends_a_file_whole_or_line_by_line() {
    let rig = Rig::new("");
    let windows = "\u{feff}{\"a\": 1}\r\n\r\n  two \r\nthree";
    rig.write("lines.txt", windows);
    assert_eq!(
        rig.caddis("publish in.p lines.txt --lines -H A:1 -H A:2").text(),
        format!("published 3 messages to in.p on {}\n", rig.server.url())
    );
    assert_eq!(
        rig.caddis("publish in.p lines.txt --json").json(),
        [json!({ "subject": "in.p", "published": 1 })]
    );
    let stored = rig.nats.read("IN");
    assert_eq!(
        stored.iter().map(|message| &message.payload).collect::<Vec<_>>(),
        ["{\"a\": 1}", "  two ", "three", windows]
    );
    assert_eq!(stored[0].headers.as_ref().unwrap().get_all("A").count(), 2);
}

#[test]
fn publish_takes_json_that_spans_lines_element_by_element() {
    let rig = Rig::new("");
    let publish = |text: &str| rig.caddis_with_input("publish in.p --lines", text.as_bytes());
    let (first, second) = ("{\n  \"id\": 18000000000000000001\n }", "{\"id\": 1.10}");
    publish(&format!("\u{feff}[\r\n {first},\r\n {second}\r\n]\r\n")).succeeded();
    publish(&format!("{first}\n{second}")).succeeded();
    assert_has(publish("[INFO] text\n[1, 2]").succeeded().stderr, "line 1 is not JSON");
    publish("[{}, {}]\n\n").fails(1, &["the only line is a JSON array"]);
    publish("[{}]\n[]").succeeded();
    publish("\n[\n1,\n]").fails(1, &["spans lines", "line 4"]);
    publish(&format!("{second}\n{first}")).fails(1, &["line 2 begins", "published 1 message"]);
    assert_eq!(
        Vec::from_iter(rig.nats.read("IN").iter().map(|message| &message.payload)),
        [first, second, first, second, "[INFO] text", "[1, 2]", "[{}]", "[]", second]
    );
}

#[test]
fn check_finds_a_key_that_no_message_has_and_a_timeout_that_cannot_pass() {
    let settings = "subjects = []\norder.key = \"subject:3\"\nlimits.http_timeout = \"1m\"";
    let rig = Rig::with_config(Version::Newest, &pipeline("p", settings));
    rig.nats.create_stream(json!({ "name": "IN", "subjects": ["in.*", "out.*"] }));
    rig.caddis("check").fails(
        2,
        &["no message has the key `subject:3`", "warning: pipeline `p` has an http_timeout"],
    );
    rig.write("config.toml", pipeline("p", "order.key = \"subject:2\"\nlimits.timeout = \"1s\""));
    assert_lacks(rig.caddis("check").text(), "http_timeout");
}

#[test]
fn a_secret_prefix_is_masked_wherever_a_subject_is_named() {
    let users = r#"authorization { users: [{ user: a, password: a, permissions: { publish: "caddis.>" } }] }"#;
    let nats = "[nats]\nuser = \"a\"\npassword = \"a\"\napi_prefix.env = \"PREFIX\"";
    let server = Server::start(Version::Newest, users);
    let project = Project::at(&server.url(), &config_of_p(nats)).with("PREFIX", "tenant42.api");
    let host = project.run();
    host.wait_for_log("blocked:");
    for shown in [host.log(), project.caddis("check").all(), project.caddis("status").all()] {
        assert_has(&shown, "[secret].");
        assert_lacks(&shown, "tenant42");
    }
}

#[test]
fn publish_says_what_went_wrong_and_how_far_it_came() {
    let rig = Rig::new("");
    rig.caddis("publish nowhere").fails(1, &["no stream stores `nowhere`"]);
    rig.caddis("publish in.*").fails(2, &["wildcard"]);
    rig.caddis("publish in.p -H nocolon").fails(2, &["NAME:VALUE"]);
    rig.caddis("publish in.p absent.json").fails(2, &["cannot read absent.json"]);
    rig.write("big", format!("one\ntwo\n{}\nfour\n", "x".repeat(2 << 20)));
    rig.caddis("publish in.p big").fails(1, &["1048576 bytes", "--lines"]);
    rig.caddis("publish in.p big --lines").fails(1, &["line 3 is over", "published 2 messages"]);
    rig.caddis_with_input("publish in.p --lines", b"\xff\xfea\0\n\0")
        .fails(1, &["line 1", "UTF-8"]);
    assert_eq!(rig.nats.count("IN"), 2);
}

#[test]
fn dlq_lists_filters_and_shows() {
    let pipelines = pipeline("p", "retry.max_attempts = 1") + &pipeline("q", "");
    let rig = Rig::with_config(Version::Newest, &format!("{STREAMS}{pipelines}"));
    assert_eq!(rig.caddis("dlq list").text(), "");
    let _host = rig.run();
    let messages =
        [("in.p", "reject \x1b[2J\u{9b}\nforged"), ("in.p", "retry"), ("in.q", "reject no")];
    for (index, (subject, script)) in messages.iter().enumerate() {
        rig.caddis_with_input(&format!("publish {subject} -H Tenant:north"), script.as_bytes())
            .succeeded();
        rig.dead_letters(index + 1);
    }
    let letters = rig.dead_letters(3);
    let fields: Vec<&String> = letters[0].as_object().unwrap().keys().collect();
    assert_eq!(
        fields,
        ["attempts", "cause", "code", "failed_at", "id", "pipeline", "reason", "seq", "subject"]
    );
    assert_eq!(letters[0]["reason"], "\x1b[2J\u{9b}\nforged");

    let second = letters[1]["failed_at"].as_str().unwrap();
    for (filters, expected) in [
        ("--pipeline q", vec![3]),
        ("--cause reject", vec![1, 3]),
        ("--code again", vec![2]),
        ("--subject *.p --limit 1", vec![1]),
        ("--since 1h --until 2999-01-01", vec![1, 2, 3]),
        (&format!("--since {second}"), vec![2, 3]),
        (&format!("--until {second}"), vec![1]),
    ] {
        let found = rig.caddis(&format!("dlq list --json {filters}")).json();
        assert_eq!(
            found.iter().map(|letter| letter["seq"].as_u64().unwrap()).collect::<Vec<_>>(),
            expected,
            "{filters}"
        );
    }
    rig.caddis("dlq list --cause rejected").fails(2, &["the causes are"]);
    rig.caddis("dlq show 9").fails(1, &["there is no dead letter 9"]);
    assert_eq!(rig.caddis("dlq list").text().lines().count(), 4);
    assert_has(rig.caddis("dlq show 1").text(), "Tenant: north");
    for command in ["dlq list", "dlq list --json", "dlq show 1", "dlq show 1 --json"] {
        assert!(!rig.caddis(command).text().contains(['\x1b', '\u{9b}']), "{command}");
    }
}

#[test]
fn a_config_mistake_exits_2_from_every_command() {
    let closed = Port::reserve();
    let project =
        Project::at(&closed.url(), &format!("{STREAMS}{}", pipeline("p", "concurency = 4")));
    for command in [
        "run",
        "dev",
        "check --offline",
        "status",
        "dlq list",
        "publish in.p",
        "test",
        "invoke a.wasm",
        "diff p a.wasm",
    ] {
        project.caddis(command).fails(
            2,
            &["config.toml:11:1", "pipelines.p.concurency", "did you mean `concurrency`?"],
        );
    }
    project.caddis("run -c absent.toml").fails(2, &["cannot read the config file absent.toml"]);
    project.write(
        "config.toml",
        STREAMS.to_owned() + &pipeline("p", "") + &pipeline("q", "consumer = \"p\""),
    );
    project.caddis("check --offline").fails(2, &["pipelines `p` and `q`"]);
    project.write("config.toml", "");
    ["run", "check --offline"]
        .iter()
        .for_each(|command| project.caddis(command).fails(2, &["has no pipeline"]));
}

#[test]
fn an_unreachable_broker_gets_one_message() {
    let closed = Port::reserve();
    let project = Project::at(&closed.url(), &format!("{STREAMS}{}", pipeline("p", "")));
    project.caddis("check --offline").succeeded();
    for command in ["check", "status", "dlq list", "publish in.p"] {
        let run = project.caddis(command);
        run.fails(1, &[&format!("cannot reach the broker at {}", closed.url()), "NATS_URL"]);
        assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
    }
}

#[test]
fn check_finds_what_would_block_swallow_or_loop_and_changes_nothing() {
    let rig = Rig::new("");
    assert_has(rig.caddis("check").text(), "will create consumer `p` of stream IN");
    assert_eq!(rig.nats.api("STREAM.NAMES", json!({}))["total"], 0);

    rig.nats.create_stream(json!({ "name": "GREEDY", "subjects": ["caddis.dlq.>"] }));
    let pipelines = [
        pipeline("p", "allow.publish = [\"nowhere.>\", \"in.q\"]"),
        pipeline("q", "allow.publish = [\"in.p\"]"),
        pipeline("self", "allow.publish = [\"in.self\"]"),
        pipeline("lost", "stream = \"ABSENT\""),
        pipeline("deaf", "stream = \"GREEDY\""),
    ];
    rig.write("config.toml", format!("{STREAMS}replicas = 3\n{}", pipelines.concat()));
    rig.caddis("check").fails(
        2,
        &[
            "error: pipeline `p` may publish on `nowhere.>`, but no stream stores that",
            "error: stream GREEDY would capture `caddis.dlq.>`",
            "error: stream ABSENT does not exist",
            "error: stream OUT cannot have 3 replicas on a single server",
            "error: pipeline `deaf` reads `in.deaf`, but stream GREEDY stores only",
            "warning: pipeline `p` can receive its own outputs (p -> q -> p)",
            "warning: pipeline `self` can receive its own outputs",
        ],
    );
}

#[test]
fn status_counts_waiting_retries_with_or_without_a_host() {
    let rig = Rig::new("retry.initial_delay = \"1m\"");
    assert_has(&rig.status("p")["detail"], "does not exist yet");
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "mark; retry", 20);
    wait_until("twenty failures", || host.marks().len() == 20);
    let status = rig.status("p");
    assert_eq!(
        (&status["state"], &status["backlog"], &status["unacked"]),
        (&json!("running"), &json!(0), &json!(20))
    );
    let digest = hex::encode(<sha2::Sha256 as sha2::Digest>::digest(
        std::fs::read(guest("unruly")).unwrap(),
    ));
    assert_eq!(status["hosts"][0]["handler_digest"], digest);
    assert_has(rig.caddis("status").text(), &digest[..12]);

    host.stop();
    rig.nats.publish("in.p", "ok");
    let expected = json!({
        "pipeline": "p", "state": "stopped", "detail": "no host is running it, or none can reach the broker", "backlog": 1, "unacked": 20, "dead": 0, "replaying": 0, "hosts": []
    });
    assert_eq!(rig.status("p"), expected);
}

#[test]
fn dev_shows_what_happens_on_a_private_server_and_leaves_nothing() {
    let production = format!(
        "provision = false\nnats.url = {:?}\nnats.token.env = \"UNSET\"\n",
        Port::reserve().url()
    );
    let project = Project::new(&(production + &pipeline("p", "retry.initial_delay = \"10ms\"")));
    let project = project.with("NATS_SERVER", Version::Newest.program().to_str().unwrap());
    for signal in [Signal::INT, Signal::KILL] {
        let mut dev = project.spawn("dev");
        dev.wait_for_log("ready; in another terminal");
        project.caddis("dev").fails(1, &["already running"]);
        project
            .caddis_with_input(
                "publish in.p --lines",
                b"retry-until 2; output out.a 3\nreject no good",
            )
            .succeeded();
        for line in [
            "p  retry   in.p #1",
            "p  output  out.a xxx",
            "p  ok      in.p #1 on attempt 2",
            "dead letter 1; reject [asked]: no good",
        ] {
            dev.wait_for_log(line);
        }
        assert_eq!(project.dead_letters(1).len(), 1);
        let log = dev.log();
        let address = log.split_once("on nats://").unwrap().1.lines().next().unwrap();
        if signal == Signal::KILL && !cfg!(target_os = "linux") {
            dev.stop();
        } else {
            dev.signal(signal);
        }
        dev.exit_code();
        wait_until("the private server to end", || TcpStream::connect(address).is_err());
    }
    project.with("NATS_SERVER", "absent").caddis("dev").fails(1, &["needs nats-server 2.10"]);
}
