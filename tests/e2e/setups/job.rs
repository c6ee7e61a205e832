//! The main job, which every set-up of the matrix must do.

use serde_json::{Value, json};

use crate::support::*;

/// A broker that is running.
pub struct Site {
    /// May do anything, where the streams are.
    pub admin: Client,
    /// Keys of `[nats]` for a user who may do anything, and for one with the listed permissions.
    pub logins: [String; 2],
    pub servers: Vec<Server>,
}

#[derive(Clone, Copy, Default)]
pub struct Row {
    /// Keys for the top of the file.
    pub top: &'static str,
    /// Keys of `[nats]` that change the subjects.
    pub api: &'static str,
    /// More keys for the source stream.
    pub source: &'static str,
    /// With `state`, and perhaps `timers`, a second pipeline uses those.
    pub stores: &'static str,
    /// More keys for the pipeline.
    pub settings: &'static str,
}

impl Row {
    /// Runs the job twice: with a host that makes what it needs, and with one that gets exactly the
    /// streams, consumers and permissions that `check` prints. `start` is given those permissions.
    pub fn passes(self, start: impl FnOnce(&Value) -> Site) -> Site {
        let port = Port::reserve();
        let offline = needs(&self.project(false, "", &port), "--offline --json");
        let permissions = &offline["permissions"];
        let site = start(permissions);
        let [free, bound] = &site.logins;

        let project = self.project(true, free, &port);
        wait_until("JetStream to answer", || project.caddis("status").code == 0);
        do_job(&project, &site.admin, &port, self.stores);
        for name in site.admin.api("STREAM.NAMES", Value::Null)["streams"].as_array().unwrap() {
            site.admin.try_api(&format!("STREAM.DELETE.{}", name.as_str().unwrap()), Value::Null);
        }
        wait_until("no stream", || site.admin.api("STREAM.NAMES", Value::Null)["total"] == 0);

        let project = self.project(false, bound, &port);
        let needs = needs(&project, "--json");
        assert_eq!(&needs["permissions"], permissions);
        needs["streams"]
            .as_array()
            .unwrap()
            .iter()
            .for_each(|it| site.admin.create_stream(it.clone()));
        for consumer in needs["consumers"].as_array().unwrap() {
            site.admin
                .put_consumer(consumer["stream"].as_str().unwrap(), consumer["config"].clone());
        }
        do_job(&project, &site.admin, &port, self.stores);
        site.servers.iter().for_each(|server| assert_lacks(server.process().log(), "Violation"));
        site
    }

    fn project(self, provision: bool, login: &str, admin: &Port) -> Project {
        let Self { top, api, source, stores, settings: more } = self;
        let stateful = match stores {
            "" => String::new(),
            stores => pipeline("s", &format!("order.key = \"subject\"\n{stores}")),
        };
        let settings = "allow.kv = [\"b\"]\nretry = { max_attempts = 2, initial_delay = \"50ms\" }";
        Project::new(&format!(
            r#"provision = {provision}
            {top}
            admin.listen = "127.0.0.1:{}"
            [nats]
            {api}
            {login}
            [buckets.b]
            [streams.OUT]
            subjects = ["out.>"]
            [streams.IN]
            subjects = ["in.>"]
            {source}
            {stateful}
            {}"#,
            admin.number,
            pipeline("p", &format!("{settings}\n{more}"))
        ))
    }
}

fn needs(project: &Project, options: &str) -> Value {
    let check = project.caddis(&format!("check {options}"));
    let lines = serde_json::Deserializer::from_slice(&check.stdout).into_iter::<Value>();
    let found = lines.map(Result::unwrap).find_map(|line| line.get("needs").cloned());
    found.unwrap_or_else(|| panic!("no needs in {}", check.all()))
}

fn do_job(project: &Project, nats: &Client, admin: &Port, stores: &str) {
    assert_lacks(project.caddis("check").text(), "denied");
    let mut host = project.run();
    let handle = |script: &str, outputs: usize| {
        nats.publish("in.p", script);
        nats.wait_for_count("OUT", outputs);
    };
    handle("retry-until 2; kv-put b gate shut", 1);
    nats.publish("in.p", "kv-create b gate open");
    nats.wait_for_count("CADDIS_DLQ", 1);
    handle("kv-delete b gate", 2);
    nats.wait_until_settled("IN", "p");

    project.pause("p");
    // A server with leaf nodes serves a pull for two seconds, even if nobody listens any more.
    wait_until("the pulls to end", || nats.consumer("IN", "p")["num_waiting"] == 0);
    nats.publish("in.p", "kv-get b gate");
    let expected = ["paused", "dead_letters", "backlog_messages"];
    wait_until("a scrape with the broker's figures", || {
        let text = request(admin.number, "GET /metrics", &[], "").unwrap().text();
        text.contains("caddis_oldest_message_age_seconds{")
            && expected
                .iter()
                .all(|name| text.contains(&format!("caddis_{name}{{pipeline=\"p\"}} 1.0\n")))
    });
    assert_eq!(nats.count("OUT"), 2);
    project.caddis("resume p").succeeded();
    nats.wait_for_count("OUT", 3);

    assert_has(
        project.caddis("trace IN --match subject=in.p").succeeded().all(),
        "p: dead, letter 1",
    );
    project.caddis("dlq replay 1 --wait --yes").succeeded();
    nats.wait_for_count("OUT", 4);
    nats.wait_until_settled("IN", "p");
    assert_eq!((nats.count("OUT"), nats.count("CADDIS_DLQ")), (4, 0));
    if !stores.is_empty() {
        use_stores(project, nats, stores.contains("timers"));
    }
    let checked = project.caddis("check").text();
    ["will ", "warning"].iter().for_each(|part| assert_lacks(&checked, part));
    host.stop();
    ["blocked", "denied"].iter().for_each(|part| assert_lacks(host.log(), part));
}

fn use_stores(project: &Project, nats: &Client, has_timers: bool) {
    // Enough for a scan to take a consumer.
    let keys: String =
        (0..40).map(|key| format!("{}\n", json!({ "key": key, "value": 1 }))).collect();
    project.caddis_with_input("state import s", keys.as_bytes()).succeeded();
    project.caddis(r#"state set s in.s {"total":1}"#).succeeded();
    nats.publish("in.s", "add 2");
    nats.wait_for_count("OUT", 5);
    assert_eq!(project.caddis("state get s in.s").json()[0]["total"], 3);
    assert_eq!(project.caddis("state list s --json").json().len(), 41);
    if has_timers {
        nats.publish("in.s", "remind +0; remind +3600000 later");
        nats.wait_for_count("OUT", 6);
        wait_until("one timer", || project.caddis("timers list s --json").json().len() == 1);
        project.caddis("timers cancel s --key in.s").succeeded();
    }
    project.caddis("state reset s --yes").succeeded();
}

/// The users `admin` and `app` for a server's config.
pub fn users(permissions: &Value) -> String {
    let app = json!({ "user": "app", "password": "app", "permissions": permissions });
    format!("users: {:#}", json!([{ "user": "admin", "password": "admin" }, app]))
}

/// How those two sign in. `reach` has the other keys of `[nats]`.
pub fn logins(reach: &str) -> [String; 2] {
    ["admin", "app"].map(|user| format!("{reach}\nuser = \"{user}\"\npassword = \"{user}\""))
}
