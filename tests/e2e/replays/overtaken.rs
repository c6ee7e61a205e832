//! A replay, a drop or a sweep that another overtakes between two of its steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use caddis::broker::Broker;
use caddis::dead_letter::DeadLetter;
use caddis::letter_store::{Detail, Queued, Store, Sweeper};
use caddis::model::Namespace;
use serde_json::json;

use super::{connect, padded};
use crate::support::*;

/// One letter with one part, which has been read, and no host running.
struct Scene {
    rig: Rig,
    broker: Broker,
    namespace: Namespace,
    letter: DeadLetter,
}

impl Scene {
    fn new() -> Self {
        let rig = Rig::on(Server::start(Version::Newest, "max_payload: 8192"), &config_of_p(""));
        let mut host = rig.run();
        rig.nats.publish("in.p", padded("reject no", 7_600));
        rig.nats.wait_for_count("CADDIS_DLQ", 1);
        host.stop();
        let (broker, namespace) = (connect(&rig.server.url()), Namespace::default());
        let store = Store { broker: &broker, namespace: &namespace };
        let letter = RUNTIME.block_on(store.get(1, Detail::Whole)).unwrap().unwrap();
        Self { rig, broker, namespace, letter }
    }

    fn store(&self) -> Store<'_> {
        Store { broker: &self.broker, namespace: &self.namespace }
    }

    fn reserve(&self) {
        let reserved = RUNTIME.block_on(self.store().reserve(vec![(1, self.letter.clone())]));
        assert_eq!(reserved.unwrap().len(), 1);
    }

    fn with_a_full_queue(&self, act: impl FnOnce()) {
        self.rig.nats.edit_stream("CADDIS_REPLAY", "max_bytes", json!(1));
        act();
        self.rig.nats.edit_stream("CADDIS_REPLAY", "max_bytes", json!(-1));
    }

    /// The one write with which a rival claims the letter. Returns whether the queue took it.
    fn queue(&self) -> bool {
        let writes = self.letter.encode_replay(1, "rival", &self.namespace, 8192);
        RUNTIME.block_on(self.broker.store(writes.last().unwrap()));
        self.rig.nats.count("CADDIS_REPLAY") == 1
    }

    /// A proxy, and a test of whether lines that begin like these have passed it, in this order.
    fn watch(&self, lines: &'static [&str]) -> (Proxy, impl Fn() -> bool) {
        let seen = Arc::new(AtomicUsize::new(0));
        let count = seen.clone();
        let port = self.rig.server.url().rsplit(':').next().unwrap().parse().unwrap();
        let proxy = Proxy::tapped(port, move |line| {
            if lines.get(count.load(SeqCst)).is_some_and(|it| line.starts_with(it.as_bytes())) {
                count.fetch_add(1, SeqCst);
            }
        });
        (proxy, move || seen.load(SeqCst) == lines.len())
    }
}

#[test]
fn a_replay_that_loses_leaves_the_parts_to_the_winner() {
    let scene = Scene::new();
    scene.reserve();
    let (proxy, is_waiting) = scene.watch(&[
        "PUB $JS.API.STREAM.MSG.GET.CADDIS_REPLAY ",
        "PUB $JS.API.STREAM.MSG.GET.CADDIS_DLQ ",
    ]);
    let broker = connect(&proxy.url);
    let (store, letter) = (Store { broker: &broker, ..scene.store() }, &scene.letter);
    std::thread::scope(|scope| {
        let loser = scope.spawn(|| RUNTIME.block_on(store.replay(1, letter, "loser", false)));
        wait_until("it to wait for the drop", is_waiting);
        scene.rig.nats.edit_stream("CADDIS_REPLAY", "duplicate_window", json!(100_000_000));
        wait_until("the mark to lapse", || scene.queue());
        RUNTIME.block_on(scene.store().delete(1)).unwrap();
        assert_eq!(loser.join().unwrap().unwrap(), Queued::Taken);
    });
    assert_eq!(scene.rig.nats.count("CADDIS_DLQ_PARTS"), 1);
}

#[test]
fn a_sweep_looks_for_owners_past_the_end_that_it_was_told() {
    const ASKS: &str = "PUB $JS.API.STREAM.INFO.CADDIS_REPLAY ";
    let scene = Scene::new();
    RUNTIME.block_on(scene.store().delete(1)).unwrap();
    let (proxy, has_asked) = scene.watch(&[ASKS]);
    let broker = connect(&proxy.url);
    let (store, mut sweeper) = (Store { broker: &broker, ..scene.store() }, Sweeper::default());
    RUNTIME.block_on(sweeper.sweep(store)).unwrap();
    // The answer is held until it is as stale as that of a node which has fallen behind.
    proxy.stall_senders_of(Some(ASKS));
    std::thread::scope(|scope| {
        let sweep = scope.spawn(|| RUNTIME.block_on(sweeper.sweep(store)));
        wait_until("it to ask", has_asked);
        assert_eq!(scene.rig.nats.count("CADDIS_REPLAY"), 0);
        assert!(scene.queue());
        proxy.stall_senders_of(None);
        assert_eq!(sweep.join().unwrap().unwrap(), 0);
    });
    assert_eq!(scene.rig.nats.count("CADDIS_DLQ_PARTS"), 1);
}

#[test]
fn a_letter_that_was_dropped_without_a_mark_is_not_replayed() {
    let scene = Scene::new();
    scene.with_a_full_queue(|| drop(scene.rig.caddis("dlq drop 1 --yes").succeeded()));
    let queued = RUNTIME.block_on(scene.store().replay(1, &scene.letter, "late", false));
    assert_eq!((queued.unwrap(), scene.rig.nats.count("CADDIS_REPLAY")), (Queued::Taken, 0));
}

#[test]
fn a_drop_stores_its_mark_once_there_is_room() {
    let scene = Scene::new();
    scene.with_a_full_queue(|| scene.reserve());
    assert!(RUNTIME.block_on(scene.store().drop(1, &scene.letter)).unwrap());
    assert!(!scene.queue());
}

#[test]
fn a_drop_that_loses_leaves_the_parts_to_the_replay() {
    let scene = Scene::new();
    scene.with_a_full_queue(|| scene.reserve());
    assert!(scene.queue());
    // The second time, the letter is gone already.
    for _ in 0..2 {
        assert!(!RUNTIME.block_on(scene.store().drop(1, &scene.letter)).unwrap());
        assert_eq!(scene.rig.nats.count("CADDIS_DLQ_PARTS"), 1);
    }
}
