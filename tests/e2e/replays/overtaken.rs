//! A replay, a drop or a sweep that another overtakes between two of its steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use caddis::broker::Broker;
use caddis::letter_store::{Detail, Letter, Queued, Reserved, Store, Sweeper};
use caddis::model::Namespace;
use serde_json::json;

use super::{connect, padded};
use crate::support::*;

/// One letter with one part, which has been read, and no host running.
struct Scene {
    rig: Rig,
    broker: Broker,
    namespace: Namespace,
    letters: [Letter; 1],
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
        Self { rig, broker, namespace, letters: [(1, letter)] }
    }

    fn store(&self) -> Store<'_> {
        Store { broker: &self.broker, namespace: &self.namespace }
    }

    fn reserve(&self) -> Reserved<'_> {
        let reserved = RUNTIME.block_on(self.store().reserve(&self.letters)).unwrap();
        assert_eq!(reserved.letters.len(), 1);
        reserved
    }

    /// Whether the drop counts the letter as its own.
    fn drop(&self, broker: &Broker, reserved: Reserved<'_>) -> bool {
        let (store, mut is_dropped) = (Store { broker, ..self.store() }, false);
        RUNTIME.block_on(store.drop(reserved, |_| is_dropped = true)).unwrap();
        is_dropped
    }

    fn replay(&self, broker: &Broker) -> Queued {
        let (store, mut fate) = (Store { broker, ..self.store() }, None);
        let tell = |_: &Letter, queued| fate = Some(queued);
        RUNTIME.block_on(store.replay(&self.letters, "rival", false, tell)).unwrap();
        fate.unwrap()
    }

    fn with_a_full_queue<T>(&self, act: impl FnOnce() -> T) -> T {
        self.rig.nats.edit_stream("CADDIS_REPLAY", "max_bytes", json!(1));
        let result = act();
        self.rig.nats.edit_stream("CADDIS_REPLAY", "max_bytes", json!(-1));
        result
    }

    fn replays(&self) -> usize {
        let filter = json!({ "subjects_filter": "caddis.replay.p.*" });
        let info = self.rig.nats.api("STREAM.INFO.CADDIS_REPLAY", filter);
        info["state"]["subjects"].as_object().map_or(0, serde_json::Map::len)
    }

    /// As a replay stores it before it looks for its letter.
    fn store_intent(&self) {
        self.rig.nats.publish("caddis.replay.~intent.v1", "");
    }

    /// The one write with which a rival claims the letter. Returns whether the queue took it.
    fn queue(&self) -> bool {
        let writes = self.letters[0].1.encode_replay(1, "rival", &self.namespace, 8192);
        RUNTIME.block_on(self.broker.store(writes.last().unwrap()));
        self.replays() == 1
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
        "PUB $JS.API.STREAM.INFO.CADDIS_DLQ ",
    ]);
    let broker = connect(&proxy.url);
    std::thread::scope(|scope| {
        let loser = scope.spawn(|| scene.replay(&broker));
        wait_until("it to wait for the drop", is_waiting);
        scene.rig.nats.edit_stream("CADDIS_REPLAY", "duplicate_window", json!(100_000_000));
        wait_until("the mark to lapse", || scene.queue());
        RUNTIME.block_on(scene.store().delete(1)).unwrap();
        assert_eq!(loser.join().unwrap(), Queued::Taken);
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
    let queued = scene.replay(&scene.broker);
    assert_eq!((queued, scene.rig.nats.count("CADDIS_REPLAY")), (Queued::Taken, 0));
}

#[test]
fn a_drop_that_loses_leaves_the_parts_to_the_replay() {
    for is_handled in [false, true] {
        let scene = Scene::new();
        let reserved = scene.with_a_full_queue(|| scene.reserve());
        assert!(scene.queue());
        if is_handled {
            scene.rig.nats.api("STREAM.PURGE.CADDIS_REPLAY", json!({}));
        }
        assert!(!scene.drop(&scene.broker, reserved));
        assert_eq!(scene.rig.nats.count("CADDIS_DLQ_PARTS"), 1);
    }
}

#[test]
fn a_drop_with_no_mark_waits_for_a_replay_that_has_seen_the_letter() {
    const LOOKS: &str = "PUB $JS.API.STREAM.INFO.CADDIS_DLQ ";
    let scene = Scene::new();
    let reserved = scene.with_a_full_queue(|| scene.reserve());
    let (proxy, has_looked) = scene.watch(&["PUB caddis.replay.~intent.", LOOKS]);
    let broker = connect(&proxy.url);
    let (drops_proxy, is_waiting) = scene.watch(&["PUB $JS.API.STREAM.INFO.CADDIS_REPLAY "]);
    let drops_broker = connect(&drops_proxy.url);
    // The answer that the letter is there is held until the letter is gone.
    proxy.stall_senders_of(Some(LOOKS));
    std::thread::scope(|scope| {
        let replay = scope.spawn(|| scene.replay(&broker));
        wait_until("the replay to look", has_looked);
        assert_eq!(scene.rig.nats.count("CADDIS_DLQ"), 1);
        let drop = scope.spawn(|| scene.drop(&drops_broker, reserved));
        wait_until("the drop to wait or end", || is_waiting() || drop.is_finished());
        assert!(!drop.is_finished() && scene.rig.nats.count("CADDIS_DLQ") == 0);
        proxy.stall_senders_of(None);
        assert!(matches!(replay.join().unwrap(), Queued::Now(_)));
        assert!(!drop.join().unwrap());
    });
    assert_eq!((scene.replays(), scene.rig.nats.count("CADDIS_DLQ_PARTS")), (1, 1));
}

#[test]
fn a_mark_outlasts_a_restart_for_as_long_as_a_replay_may_come() {
    for is_deleted in [false, true] {
        let mut scene = Scene::new();
        scene.store_intent();
        let reserved = scene.reserve();
        assert!(!is_deleted || scene.drop(&scene.broker, reserved));
        scene.rig.server.stop();
        scene.rig.server.resume();
        scene.broker = connect(&scene.rig.server.url());
        assert!(!scene.queue());
    }
}
