//! A purge of one of a pipeline's subjects, which makes an older server skip the others.

use serde_json::{Value, json};

use crate::support::*;

const BOTH: &str = "subjects = [\"in.p\", \"in.other\"]";

fn config(settings: &str) -> String {
    format!("streams.OUT.subjects = [\"out.>\"]\n{}", pipeline("p", settings))
}

fn rig(retention: &str, settings: &str) -> Rig {
    let rig = Rig::with_config(Version::Oldest, &config(settings));
    rig.nats.create_stream(json!({
        "name": "IN", "subjects": ["in.>"], "retention": retention, "allow_rollup_hdrs": true
    }));
    rig
}

fn filters(rig: &Rig) -> Value {
    rig.nats.consumer("IN", "p")["config"]["filter_subjects"].take()
}

fn handled(rig: &Rig, count: usize) -> Vec<Value> {
    rig.nats.echoes(count).iter().map(|echo| echo["subject"].clone()).collect()
}

#[test]
fn no_purge_or_rollup_of_one_subject_skips_the_others_even_with_no_host() {
    side_by_side(["limits", "interest"], |retention| {
        let rig = rig(retention, BOTH);
        assert_lacks(rig.caddis("check").text(), "skip the backlog");
        rig.run().stop();
        rig.nats.publish_numbered("in.p", "echo", 40);
        rig.nats.publish("in.other", "echo");
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Nats-Rollup", "sub");
        let rollup = rig.nats.0.request_with_headers("in.other", headers, "echo".into());
        RUNTIME.block_on(rollup).unwrap();
        rig.nats.api("STREAM.PURGE.IN", json!({ "filter": "in.other" }));
        let host = rig.run();
        assert_eq!(rig.nats.wait_until_settled("IN", "p"), 40);
        assert_eq!(handled(&rig, 40), vec![json!("in.p"); 40]);
        assert_lacks(host.log(), "updated consumer");
    });
}

#[test]
fn a_consumer_that_exists_is_widened_and_keeps_its_backlog() {
    let rig = rig("interest", BOTH);
    rig.run().stop();
    let mut plain = rig.nats.consumer("IN", "p")["config"].take();
    plain["filter_subjects"] = json!(["in.other", "in.p"]);
    plain["metadata"].as_object_mut().unwrap().remove("caddis.subjects");
    rig.nats.put_consumer("IN", plain);
    rig.nats.publish_numbered("in.p", "echo", 5);
    let _host = rig.run();
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 5);
    assert_eq!(filters(&rig), json!(["*.other", "*.p"]));
}

#[test]
fn a_subject_that_the_stream_gains_runs_only_once_the_pipeline_names_it() {
    let rig = rig("interest", BOTH);
    let host = rig.run();
    rig.nats.edit_stream("IN", "subjects", json!(["in.>", "more.>"]));
    ["more.p", "in.p"].into_iter().for_each(|subject| rig.nats.publish(subject, "echo"));
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 2);
    assert_eq!(handled(&rig, 1), ["in.p"]);

    let all = "subjects = [\"in.p\", \"in.other\", \"more.p\"]";
    let ordered = format!("{all}\norder.key = \"subject\"");
    assert_has(rig.reload(&host, &config(&ordered)), "cannot add the filter `more.p`");
    assert_has(rig.reload(&host, &config(all)), " reloaded ");
    wait_until("the filters", || filters(&rig) == json!(["in.p", "in.other", "more.p"]));
    rig.nats.publish("more.p", "echo");
    assert_eq!(handled(&rig, 2), ["in.p", "more.p"]);
}

#[test]
fn a_work_queue_keeps_its_filters_and_is_warned_of() {
    let rig = rig("workqueue", BOTH);
    assert_has(rig.caddis("check").text(), "skip the backlog");
    let _host = rig.run();
    assert_eq!(filters(&rig), json!(["in.p", "in.other"]));
}

#[test]
fn wider_filters_change_no_start() {
    side_by_side([("last", &[4][..]), ("last-per-subject", &[2, 4])], |(start, expected)| {
        let rig = rig("limits", &format!("{BOTH}\nstart = {start:?}"));
        for subject in ["in.p", "in.p", "in.other", "in.other", "in.third"] {
            rig.nats.publish(subject, "echo");
        }
        let _host = rig.run();
        rig.nats.wait_until_settled("IN", "p");
        let echoes = rig.nats.echoes(expected.len());
        let mut sequences = Vec::from_iter(echoes.iter().filter_map(|echo| echo["seq"].as_u64()));
        sequences.sort_unstable();
        assert_eq!((&sequences[..], filters(&rig)), (expected, json!(["*.other", "*.p"])));
    });
}
