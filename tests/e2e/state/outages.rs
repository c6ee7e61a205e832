//! A store of state that is full or gone stops the pipeline, and loses nothing.

use serde_json::Value;

use super::{STREAM, handle, settings, total};
use crate::support::*;

#[test]
fn a_full_store_blocks_until_it_is_larger() {
    let sized = |size| settings(&format!("state = {{ max_value = 1000, max_bytes = \"{size}\" }}"));
    let rig = Rig::new(&sized("16KiB"));
    let host = rig.run();
    rig.nats.publish_all((0..200).map(|n| (format!("in.k{}", n % 100), "add 1".into())));
    assert_has(rig.wait_until_blocked("p", "full"), "caddis.state.p");
    rig.caddis("check").fails(2, &["raise `state.max_bytes` under [pipelines.p]"]);

    rig.reload_p(&host, &sized("1MiB"));
    rig.nats.wait_until_settled("IN", "p");
    let listed = rig.caddis("state list p --json").json();
    assert_eq!((listed.len(), rig.nats.count("OUT"), rig.nats.count("CADDIS_DLQ")), (100, 200, 0));
    listed.iter().for_each(|line| assert_has(line["value"].as_str().unwrap(), "\"total\":2"));
}

#[test]
fn messages_wait_for_a_store_that_has_gone_and_for_all_of_its_import() {
    let rig = Rig::new(&settings(""));
    let _host = rig.run();
    handle(&rig, "a", "add 1");
    // The last key of a long file is absent from the new stream for a while.
    let filler = (0..10_000).map(|key| format!("{{\"key\":{key},\"value\":0}}\n"));
    let backup = filler.collect::<String>() + &rig.caddis("state export p").text();
    rig.nats.api(&format!("STREAM.DELETE.{STREAM}"), Value::Null);
    rig.nats.publish("in.a", "add 10");
    wait_until("the reason", || rig.wait_until_blocked("p", "missing").contains("is gone"));
    assert_eq!(rig.nats.count("OUT"), 1);

    rig.caddis_with_input("state import p", backup.as_bytes()).succeeded();
    rig.nats.wait_until_settled("IN", "p");
    assert_eq!(rig.nats.echoes(2)[1]["total"], 11);
    assert_eq!((total(&rig, "a"), rig.nats.count("CADDIS_DLQ")), (11.into(), 0));
}
