//! A bucket call for each message, from a handler and from a native client.

use serde_json::json;

use crate::call::BUCKET;
use crate::comparison::Comparison;
use crate::native::Kind;
use crate::stage::{Stage, Worker, rounds, scaled};
use crate::support::*;

const KEYS: usize = 1_000;

pub fn gets_and_puts() {
    let native = Worker::Native(Kind::BucketClient);
    let settings = format!("handler = {:?}\nallow.kv = [{BUCKET:?}]", guest("lookups"));
    let settings = format!("{settings}\n[buckets.{BUCKET}]");
    let workers = [native, Worker::Caddis("Caddis", settings.leak())];
    for (size, bytes, messages) in [("100 bytes", 100, 40_000), ("100 KB", 100_000, 4_000)] {
        for work in ["get", "put"] {
            let stage = Stage::with(work, scaled(messages), |number| {
                format!("key-{} {bytes}", number % KEYS).into()
            });
            fill(&stage.rig.nats, bytes);
            Comparison::of(&workers, |worker| stage.lap(worker, stage.messages, ""))
                .print(&format!("Bucket {work}, {size}"), &[native]);
            let stored = &stage.rig.nats.stream(&format!("KV_{BUCKET}"))["state"]["last_seq"];
            let puts = if work == "put" { stage.messages * rounds() } else { 0 };
            assert_eq!(*stored, json!(KEYS + puts * workers.len()), "a worker skipped its calls");
        }
    }
}

/// Makes the bucket as the NATS clients do.
fn fill(nats: &Client, bytes: usize) {
    nats.create_stream(json!({
        "name": format!("KV_{BUCKET}"), "subjects": [format!("$KV.{BUCKET}.>")],
        "max_msgs_per_subject": 1, "discard": "new", "allow_direct": true,
        "allow_rollup_hdrs": true, "deny_delete": true,
    }));
    nats.publish_all((0..KEYS).map(|key| (format!("$KV.{BUCKET}.key-{key}"), vec![b'x'; bytes])));
}
