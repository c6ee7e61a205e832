//! Crons, on real hosts and servers.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const STEP: SignedDuration = SignedDuration::from_millis(200);
const CLAIM: &str = "HPUB $KV.caddis_control.cron.c";

/// The duplicate window is too short to help.
fn config(stream: &str, cron: &str) -> String {
    format!(
        "[streams.JOBS]\nsubjects = [\"jobs.>\"]\nduplicate_window = \"100ms\"\n{stream}\n\
         [cron.c]\nsubject = \"jobs.c\"\n{cron}\n"
    )
}

/// One by one, since a work queue allows no second reader.
fn ticks(nats: &Client) -> Vec<Timestamp> {
    let next = |seq: u64| {
        let request = json!({ "seq": seq, "next_by_subj": "jobs.>" });
        Some(nats.try_api("STREAM.MSG.GET.JOBS", request)?["message"].take())
    };
    let all = std::iter::successors(next(1), |message| next(message["seq"].as_u64()? + 1));
    let tick = |message: Value| {
        let headers =
            String::from_utf8(BASE64_STANDARD.decode(message["hdrs"].as_str()?).ok()?).ok()?;
        headers.split_once("Caddis-Scheduled-At: ")?.1.lines().next()?.parse().ok()
    };
    all.filter_map(tick).collect()
}

/// Waits for a tick that is still to come.
fn catch_up(nats: &Client) -> Vec<Timestamp> {
    let now = Timestamp::now();
    wait_for("a new tick", || Some(ticks(nats)).filter(|ticks| ticks.last() > Some(&now)))
}

#[track_caller]
fn assert_unbroken(ticks: &[Timestamp]) {
    assert!(ticks.windows(2).all(|pair| pair[0] + STEP == pair[1]), "{ticks:?}");
}

fn status(project: &Project) -> Value {
    // A stream that a killed host was making has no leader for a while.
    let run =
        wait_for("the status", || Some(project.caddis("status --json")).filter(|it| it.code == 0));
    run.json().into_iter().find(|it| it["cron"] == "c").unwrap()
}

fn record(nats: &Client) -> Value {
    let request = json!({ "last_by_subj": "$KV.caddis_control.cron.c" });
    let answer = nats.api("STREAM.MSG.GET.KV_caddis_control", request);
    let data = answer["message"]["data"].as_str().unwrap();
    serde_json::from_slice(&BASE64_STANDARD.decode(data).unwrap()).unwrap()
}

#[test]
fn three_hosts_store_each_tick_once_through_kills_freezes_and_an_outage() {
    side_by_side(Version::BOTH, |version| {
        let cron = "every = \"200ms\"\npayload = \"{}\"\nheaders.Tenant = \"blue\"";
        let mut rig = Rig::with_config(version, &config("", cron));
        let began = Timestamp::now();
        let mut hosts = [rig.run(), rig.run(), rig.run()];
        catch_up(&rig.nats);
        for round in 0..3 {
            rig.nats.publish_numbered("jobs.c", "another's", 50);
            hosts[round].signal(Signal::STOP);
            hosts[(round + 1) % 3] = rig.run();
            catch_up(&rig.nats);
            hosts[round].signal(Signal::CONT);
        }
        rig.server.kill();
        hosts[0].wait_for_log("cannot store ticks");
        rig.server.resume();
        let nats = Client::connect(&rig.server.url());
        let all = catch_up(&nats);
        assert!(all[0] > began);
        assert_unbroken(&all);
        let first = nats.read("JOBS").remove(0);
        assert_eq!(first.payload, "{}");
        assert_eq!(first.headers.unwrap().get("Tenant").unwrap().as_str(), "blue");
        wait_until("three hosts", || status(&rig)["hosts"].as_array().unwrap().len() == 3);
    });
}

#[test]
fn a_cluster_stores_each_tick_once_beside_a_busy_publisher() {
    side_by_side(Version::BOTH, |version| {
        let cluster = Cluster::start(version, 3);
        let config = config("replicas = 3", "every = \"200ms\"").replace("100ms", "2m");
        let (project, nats) =
            (Project::at(&cluster.urls(), &config), Client::connect(&cluster.urls()));
        let _hosts = [project.run(), project.run(), project.run()];
        wait_until("a tick", || !status(&project)["last_tick"].is_null());
        let until = Timestamp::now() + STEP * 5;
        while record(&nats)["last"].as_str().unwrap().parse::<Timestamp>().unwrap() < until {
            assert!(Timestamp::now() < until + PATIENCE, "the other messages keep ticks out");
            (0..40).for_each(|_| nats.publish("jobs.c", "another's"));
        }
        assert_unbroken(&catch_up(&nats));
    });
}

/// Stalls a host's connection once it has sent this line for a tick, and returns that tick.
fn stall(rig: &Rig, proxy: &Proxy, line: &'static str) -> Timestamp {
    wait_until("a first tick", || !status(rig)["last_tick"].is_null());
    wait_for("a claim that stays", || {
        proxy.stall_senders_of(None);
        wait_until("no claim", || record(&rig.nats)["claim"].is_null());
        proxy.stall_senders_of(Some(line));
        let time = |value: &Value| value.as_str().map(|it| it.parse::<Timestamp>().unwrap());
        let next = time(&record(&rig.nats)["through"])? + STEP * 5;
        wait_until("the next tick", || Timestamp::now() > next + STEP * 2);
        time(&record(&rig.nats)["claim"]["tick"])
    })
}

#[test]
fn a_write_that_arrives_after_its_tick_was_consumed_stores_nothing() {
    side_by_side(Version::BOTH, |version| {
        let rig = Rig::with_config(version, &config("retention = \"workqueue\"", "every = \"1s\""));
        let proxy = Proxy::to(rig.server.port.number);
        let _slow = rig.spawn(&format!("run --nats-url {}", proxy.url));
        let stalled = stall(&rig, &proxy, CLAIM);
        let mut other = rig.run();
        wait_until("the other to store it", || ticks(&rig.nats).contains(&stalled));
        other.stop();
        rig.nats.api("STREAM.PURGE.JOBS", json!({}));
        let purged = Timestamp::now();
        wait_until("the duplicate window to pass", || Timestamp::now() > purged + STEP * 2);
        proxy.stall_senders_of(None);
        assert!(!catch_up(&rig.nats).contains(&stalled));
    });
}

/// Kills a host before or after it sends a tick, and empties the stream before the next host comes.
fn die_halfway(version: Version, nodes: usize, window: &str, has_sent: bool) {
    let stream = format!("retention = \"workqueue\"\nreplicas = {nodes}");
    let mut servers = match nodes {
        1 => vec![Server::start(version, "")],
        _ => Cluster::start(version, nodes).servers,
    };
    let rig =
        Rig::on(servers.remove(0), &config(&stream, "every = \"1s\"").replace("100ms", window));
    let proxy = Proxy::to(rig.server.port.number);
    let mut first = rig.spawn(&format!("run --nats-url {}", proxy.url));
    let tick = stall(&rig, &proxy, if has_sent { "HPUB jobs.c" } else { CLAIM });
    first.kill();
    assert_eq!(ticks(&rig.nats).contains(&tick), has_sent);
    rig.nats.publish("jobs.other", "");
    rig.nats.api("STREAM.PURGE.JOBS", json!({}));
    let _second = rig.run();
    let can_tell = window != "100ms";
    assert_eq!(catch_up(&rig.nats).contains(&tick), can_tell && !has_sent);
    assert_eq!(status(&rig)["unconfirmed"], json!((!can_tell).then_some(tick)));
}

#[test]
fn a_consumed_tick_is_known_by_its_id_or_else_reported() {
    for (window, has_sent) in [("2m", true), ("2m", false), ("100ms", true)] {
        side_by_side(Version::BOTH, |version| die_halfway(version, 1, window, has_sent));
    }
}

#[test]
fn a_cluster_knows_a_consumed_tick_by_its_id() {
    for has_sent in [true, false] {
        side_by_side(Version::BOTH, |version| die_halfway(version, 3, "2m", has_sent));
    }
}

#[test]
fn downtime_leaves_out_all_ticks_or_all_but_the_latest_and_says_so() {
    side_by_side(["latest", "skip"], |missed| {
        let cron = format!("every = \"200ms\"\nmissed = \"{missed}\"");
        let rig = Rig::with_config(Version::Newest, &config("", &cron));
        let mut host = rig.run();
        catch_up(&rig.nats);
        host.stop();
        let before = ticks(&rig.nats);
        let last = *before.last().unwrap();
        assert_eq!(status(&rig)["state"], "stopped");
        wait_until("ticks to pass", || Timestamp::now() > last + STEP * 5);
        let host = rig.run();
        let after = catch_up(&rig.nats).split_off(before.len());
        assert_unbroken(&after);
        assert_eq!(status(&rig)["missed"], json!([last + STEP, after[0] - STEP]));
        host.wait_for_log("skipped the ticks");
    });
}

#[test]
fn a_nightly_tick_that_passed_is_made_up_only_if_the_cron_existed_and_asks_for_it() {
    let cron = |name: &str, more: &str| {
        format!("[cron.{name}]\nsubject = \"jobs.{name}\"\nschedule = \"@yearly\"\n{more}\n")
    };
    let crons = cron("latest", "") + &cron("skip", "missed = \"skip\"") + &cron("changed", "");
    let rig = Rig::with_config(Version::Oldest, &(config("", "every = \"200ms\"") + &crons));
    rig.run().stop();
    let daily = "0 0 * * * in UTC";
    for (name, timetable) in [("latest", None), ("skip", None), ("changed", Some(daily))] {
        let timetable = timetable.unwrap_or("0 0 1 1 * in UTC");
        let old = json!({ "version": 1, "timetable": timetable, "through": "2020-06-01T00:00:00Z", "conflicts": 0 });
        rig.nats.publish(&format!("$KV.caddis_control.cron.{name}"), old.to_string());
    }
    rig.write("config.toml", config("", "every = \"200ms\"") + &crons + &cron("new", ""));
    let _host = rig.run();
    wait_until("each to look ahead", || {
        let is_ahead = |it: &Value| {
            it["next_tick"].as_str().unwrap().parse::<Timestamp>().unwrap() > Timestamp::now()
        };
        rig.caddis("status --json").json().iter().all(|it| it["cron"] == "c" || is_ahead(it))
    });
    catch_up(&rig.nats);
    let subjects = rig.nats.read("JOBS").into_iter().map(|it| it.subject.to_string());
    assert_eq!(Vec::from_iter(subjects.filter(|it| it != "jobs.c")), ["jobs.latest"]);
}

#[test]
fn a_full_stream_shows_everywhere_and_costs_no_tick() {
    let port = Port::reserve();
    let admin =
        format!("[admin]\nlisten = \"127.0.0.1:{}\"\ntoken = \"0123456789abcdef\"", port.number);
    let config = config("max_messages = 2\ndiscard = \"new\"", "every = \"200ms\"") + &admin;
    let rig = Rig::with_config(Version::Newest, &config);
    let host = rig.run();
    host.wait_for_log("cannot store ticks");
    let shown = status(&rig);
    assert_eq!(
        (&shown["state"], &shown["hosts"][0]["blocker"]["kind"]),
        (&json!("blocked"), &json!("full"))
    );
    assert_eq!(shown["last_tick"], json!(ticks(&rig.nats)[1]));
    assert_has(rig.caddis("status").text(), "make room");
    let page = |path: &str| {
        let bearer = ["Authorization: Bearer 0123456789abcdef"];
        request(port.number, &format!("GET {path}"), &bearer, "").unwrap().text()
    };
    assert_has(page("/metrics"), "caddis_cron_blocked{cron=\"c\"} 1");
    assert_has(page("/metrics"), "caddis_cron_next_tick_timestamp_seconds{cron=\"c\"}");
    wait_until("the console to say so", || page("/").contains("Cron c is blocked"));
    rig.nats.edit_stream("JOBS", "max_msgs", json!(-1));
    assert_unbroken(&catch_up(&rig.nats));
    assert_has(page("/metrics"), "caddis_cron_blocked{cron=\"c\"} 0");
}

#[test]
fn a_reload_adds_changes_and_removes_crons() {
    let rig = Rig::with_config(Version::Newest, &config("", "schedule = \"@yearly\""));
    let host = rig.run();
    let reload = |config: String| {
        rig.write("config.toml", config);
        host.signal(Signal::HUP);
    };
    let other = "[cron.d]\nsubject = \"jobs.d\"\nevery = \"200ms\"\n";
    reload(config("", "every = \"200ms\"") + other);
    wait_until("both to tick", || {
        BTreeSet::from_iter(rig.nats.read("JOBS").into_iter().map(|it| it.subject.to_string()))
            .len()
            == 2
    });
    reload(format!("streams.JOBS.subjects = [\"jobs.>\"]\n{other}"));
    wait_until("the reload", || host.log().matches("reloaded").count() == 2);
    let count = catch_up(&rig.nats).len();
    catch_up(&rig.nats);
    assert!(rig.nats.read("JOBS")[count..].iter().all(|it| it.subject.as_str() == "jobs.d"));
}

#[test]
fn check_shows_ticks_refuses_an_unstored_subject_and_lists_permissions() {
    let cron =
        "[cron.c]\nsubject = \"jobs.c\"\nschedule = \"0 3 * * *\"\ntime_zone = \"Asia/Kolkata\"";
    let mut rig = Rig::with_config(Version::Oldest, cron);
    rig.project.environment.push(("TZDIR".into(), "/nonexistent".into()));
    let checked = rig.caddis("check");
    checked.fails(2, &["no stream stores `jobs.c`"]);
    assert_eq!(checked.all().matches("T03:00:00+05:30").count(), 3);
    rig.nats.create_stream(json!({ "name": "JOBS", "subjects": ["jobs.>"], "max_msg_size": 1000 }));
    rig.caddis("check").succeeded();
    rig.write(
        "config.toml",
        format!("provision = false\n{cron}\npayload = \"{}\"", "x".repeat(900)),
    );
    rig.caddis("check").fails(2, &["too large", "\"jobs.c\"", "\"$JS.API.STREAM.MSG.GET.JOBS\""]);
}

#[test]
fn dev_gives_a_cron_a_stream_and_shows_its_ticks() {
    let project = Project::new("[cron.c]\nsubject = \"jobs.c\"\nevery = \"200ms\"")
        .with("NATS_SERVER", Version::Newest.program().to_str().unwrap());
    let mut dev = project.spawn("dev");
    dev.wait_for_log("stored the tick of");
    dev.stop();
}
