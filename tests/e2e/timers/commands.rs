//! `caddis timers`, and the figures that operators see.

use serde_json::json;

use super::{IN_AN_HOUR, settings, wait_until_none_is_left, waiting};
use crate::state::handle;
use crate::support::*;

#[test]
fn timers_are_listed_counted_and_cancelled() {
    let port = Port::reserve();
    let rig = Rig::new(&settings(&format!("[admin]\nlisten = \"127.0.0.1:{}\"", port.number)));
    let _host = rig.run();
    handle(&rig, "a", &format!("remind {IN_AN_HOUR} n \x1b[2J; remind {IN_AN_HOUR} m"));
    handle(&rig, "b", &format!("timer out.x {IN_AN_HOUR}; timer out.y {IN_AN_HOUR} n"));
    let (status, all) = (rig.status("p"), waiting(&rig));
    assert_eq!([&status["timers"], &status["timers_due"], &status["state_keys"]], [4, 0, 2]);
    let shown =
        |index: usize| json!([all[index]["key"], all[index]["name"], all[index]["subject"]]);
    assert_eq!([shown(0), shown(2)], [json!(["a", "n", ""]), json!([null, null, "out.x"])]);
    let table = rig.caddis("timers list p").text();
    ["(reminder)", "59m", r"\u{1b}[2J"].iter().for_each(|part| assert_has(&table, part));
    for (filter, count) in
        [("--key a", 2), ("--name n", 2), ("--key b --name n", 1), ("--limit 3", 3)]
    {
        assert_eq!(rig.caddis(&format!("timers list p --json {filter}")).json().len(), count);
    }
    let metrics = request(port.number, "GET /metrics", &[], "").unwrap().text();
    assert_has(&metrics, "caddis_timers{pipeline=\"p\"} 4.0\n");
    assert_has(&metrics, "caddis_state_keys{pipeline=\"p\"} 2.0\n");

    let by_id = |index: usize| {
        rig.caddis(&format!("timers cancel p {}", all[index]["id"].as_str().unwrap()))
    };
    [2, 3].into_iter().for_each(|index| assert_has(by_id(index).text(), "cancelled 1 timer"));
    by_id(2).fails(1, &["unknown, or has fired"]);
    rig.caddis("timers cancel p --key a --name n").succeeded();
    rig.caddis("timers cancel p --key b").fails(1, &["no such timer"]);
    rig.caddis("timers cancel p a").fails(2, &["--key KEY"]);
    assert_eq!(waiting(&rig), [all[1].clone()]);
    rig.caddis("timers reset p --yes").succeeded();
    assert_eq!(rig.status("p")["timers"], 0);
    assert_lacks(rig.caddis("state export p").text(), "timers");
}

#[test]
fn a_reminder_that_is_due_can_be_cancelled_until_it_runs() {
    let rig = Rig::new(&settings(""));
    let _host = rig.run();
    handle(&rig, "a", "remind +4000 cancelled add 1; remind +4000 kept add 10");
    rig.pause("p");
    wait_until("both to be due", || rig.status("p")["timers_due"] == 2);
    rig.caddis("timers cancel p --key a --name cancelled").succeeded();
    rig.caddis("resume p").succeeded();
    wait_until_none_is_left(&rig);
    assert_eq!(Vec::from_iter(rig.nats.echoes(1).iter().map(|it| &it["total"])), [10]);
}
