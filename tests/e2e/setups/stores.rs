//! The stores of state and timers are made to fit the broker, or refused with a way forward.

use serde_json::{Value, json};

use super::{both_accept, both_refuse, quoted};
use crate::support::*;

const BOTH: &str = "order.key = \"json:/k\"\nstate = true\ntimers = true";
const STATE: &str = "CADDIS_STATE_p";
const TIMERS: &str = "CADDIS_TIMERS_p";

fn names(nats: &Client) -> String {
    nats.api("STREAM.NAMES", Value::Null)["streams"].to_string()
}

#[test]
fn a_pipeline_gets_only_the_stores_that_it_uses_also_by_a_reload() {
    let rig = Rig::new("");
    let host = both_accept(&rig);
    ["STATE", "TIMERS"].iter().for_each(|part| assert_lacks(names(&rig.nats), part));
    assert_eq!(rig.status("p").get("timers"), None);

    rig.reload_p(&host, "timers = true");
    assert_eq!(rig.nats.stream(TIMERS)["config"]["max_bytes"], -1);
    assert_eq!(rig.nats.consumer(TIMERS, "p")["config"]["filter_subject"], "caddis.timers.p.due");
    assert_lacks(names(&rig.nats), "STATE");
    assert_eq!(rig.status("p")["timers"], 0);

    let sized = "state.max_bytes = \"4MiB\"\ntimers.max_bytes = \"32MiB\"";
    rig.reload_p(&host, &format!("order.key = \"subject\"\n{sized}"));
    let size = |stream| rig.nats.stream(stream)["config"]["max_bytes"].take();
    assert_eq!([STATE, TIMERS].map(size), [4 << 20, 32 << 20]);
    assert_lacks(rig.caddis("check").text(), "will ");
}

#[test]
fn the_stores_have_the_replicas_of_the_source() {
    let cluster = Cluster::start(Version::Newest, 3);
    let config = config_of_p(BOTH).replace("[streams.OUT]", "replicas = 3\n[streams.OUT]");
    let (project, nats) = (Project::at(&cluster.urls(), &config), Client::connect(&cluster.urls()));
    let _host = both_accept(&project);
    assert_eq!([STATE, TIMERS].map(|it| nats.stream(it)["config"]["num_replicas"].take()), [3, 3]);
}

#[test]
fn required_sizes_are_given_and_stay() {
    let account = "jetstream { max_bytes_required: true, max_file: 200MB }";
    let settings = format!(
        "accounts {{ A {{ {account}, users: [{{ user: a, password: a }}] }} }}\nno_auth_user: a"
    );
    let rig = Rig::on(Server::start(Version::Newest, &settings), &config_of_p(BOTH));
    assert_has(
        rig.caddis("check").text(),
        "blocks its pipeline; for another size, set `timers.max_bytes` under [pipelines.p]",
    );
    both_accept(&rig).stop();
    let size = |stream| rig.nats.stream(stream)["config"]["max_bytes"].as_i64().unwrap();
    let sizes = [STATE, TIMERS].map(size);
    assert!(sizes.iter().all(|size| *size > 1 << 20), "{sizes:?}");
    both_accept(&rig);
    assert_eq!([STATE, TIMERS].map(size), sizes);
}

#[test]
fn timers_are_refused_on_a_server_without_schedules_and_state_is_not() {
    let rig = Rig::with_config(Version::Oldest, &config_of_p(BOTH));
    assert_has(both_refuse(&rig, "needs nats-server 2.12 or later"), "this is 2.10.");
    assert_lacks(names(&rig.nats), "TIMERS");
    rig.write("config.toml", config_of_p("order.key = \"json:/k\"\nstate = true"));
    both_accept(&rig);
}

#[test]
fn a_user_who_may_not_ask_for_the_version_learns_it_from_the_stream() {
    let server = Server::start(Version::Oldest, &denying("$JS.API.INFO"));
    let rig = Rig::on(server, &format!("{AS_APP}{}", config_of_p("timers = true")));
    let mut host = rig.spawn("run");
    assert_eq!(host.exit_code(), Some(2));
    assert_has(host.log(), "nats-server 2.12 or later");
}

#[test]
fn settings_that_could_lose_state_or_timers_block_until_they_are_undone() {
    let rig = Rig::new(BOTH);
    let mut host = both_accept(&rig);
    let hour = json!(3_600_000_000_000_u64);
    for (stream, key, value, advice) in [
        (STATE, "max_age", &hour, "--max-age=0"),
        (STATE, "discard", &json!("old"), "--discard=new"),
        (TIMERS, "max_msgs", &json!(10), "--max-msgs=-1"),
    ] {
        let before = rig.nats.stream(stream)["config"][key].take();
        rig.nats.edit_stream(stream, key, value.clone());
        rig.look_again("p");
        assert_has(rig.wait_until_blocked("p", "conflict"), advice);
        rig.nats.edit_stream(stream, key, before);
        wait_until("p to run", || rig.status("p")["state"] == "running");
    }
    host.stop();

    rig.nats.edit_stream(TIMERS, "max_age", hour);
    rig.write("config.toml", format!("provision = false\n{}", config_of_p(BOTH)));
    both_refuse(&rig, "has a max_age");
    rig.write("config.toml", config_of_p(BOTH));
    both_accept(&rig).stop();
    assert_eq!(rig.nats.stream(TIMERS)["config"]["max_age"], 0);

    rig.nats.api(&format!("CONSUMER.DELETE.{TIMERS}.p"), Value::Null);
    rig.nats.put_consumer(TIMERS, json!({ "durable_name": "p", "ack_policy": "explicit" }));
    both_refuse(&rig, "could lose timers");
}

#[test]
fn the_order_key_changes_only_once_the_state_is_gone() {
    side_by_side([true, false], |provision| {
        let file = |provision: bool, key: &str| {
            let settings = format!("order.key = \"json:/{key}\"\nstate = true");
            format!("provision = {provision}\n{}", config_of_p(&settings))
        };
        let rig = Rig::with_config(Version::Oldest, &file(true, "a"));
        both_accept(&rig).stop();
        if !provision {
            rig.nats.edit_stream(STATE, "metadata", json!({}));
        }
        rig.caddis("state set p k 1").succeeded();
        rig.write("config.toml", file(provision, "b"));
        let advice = both_refuse(&rig, "holds state under `json:/a`");
        let follow =
            |start| rig.caddis(&(quoted(&advice, start)["caddis ".len()..].to_owned() + " --json"));
        assert_eq!(follow("caddis state export").json()[0]["caddis_state"]["order_key"], "json:/a");
        follow("caddis state reset").fails(2, &["delete 1 record", "--yes"]);
        rig.caddis("state reset p --yes").succeeded();
        rig.caddis("state set p k 2").succeeded();
        let host = both_accept(&rig);
        assert_has(rig.reload(&host, &file(provision, "a")), "holds state under `json:/b`");
    });
}
