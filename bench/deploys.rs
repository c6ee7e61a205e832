//! Deploys to three hosts that handle 1,000 messages a second: the time until a version is live, and
//! the longest that any message waits meanwhile.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt as _;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::stage::{Spread, order, rounds, table};
use crate::support::*;
use crate::work::OUTPUT_SUBJECT;

/// When each message was sent, and how long its output took.
type Log = Arc<Mutex<Vec<(Instant, Option<Duration>)>>>;

pub fn under_load() {
    let settings = format!("deploy = true\nhandler = {:?}", guest("totals"));
    let config = pipeline("p", &format!("{settings}\nsubjects = [\"in.transform\"]"));
    let config = format!("{STREAMS}{config}{}", pipeline("idle", &settings));
    let rig = Rig::with_config(Version::Newest, &config);
    // Each host has a cache of its own, as on a machine of its own.
    let hosts = [0, 1, 2].map(|host| {
        rig.write("config.toml", format!("cache_dir = \"cache{host}\"\n{config}"));
        rig.run()
    });
    let log = Log::default();
    let _load =
        AbortOnDropHandle::new(RUNTIME.spawn(keep_sending(rig.nats.0.clone(), log.clone())));
    rig.nats.wait_for_count("OUT", 1);
    wait_until("the hosts to warm up", || {
        log.lock().last_chunk::<20>().is_some_and(|last| last[0].1.is_some())
    });

    let measure = |command: &str| {
        let (first, began) = (log.lock().len(), Instant::now());
        assert_has(rig.caddis(command).text(), "is live on 3 hosts");
        let (took, end) = (began.elapsed(), log.lock().len() + 100);
        let longest = wait_for("every output", || {
            let delays =
                Option::<Vec<_>>::from_iter(log.lock().get(first..end)?.iter().map(|it| it.1));
            delays?.into_iter().max()
        });
        [took, longest].map(|time| time.as_secs_f64() * 1e3)
    };
    let deploy = |pipeline: &str, file: &Path, round: u8| {
        // A custom section makes it a version that no host has compiled.
        rig.write("new.wasm", [std::fs::read(file).unwrap(), vec![0, 3, 1, b'v', round]].concat());
        measure(&format!("deploy {pipeline} new.wasm"))
    };
    let print = |name: &str, runs: Vec<[f64; 2]>| {
        let [live, delay] = [0, 1].map(|which| Spread::of(runs.iter().map(|run| run[which])));
        println!("| {name} | {live} | {delay} |");
    };
    table("Deploys, in ms", &["Change", "Until live on three hosts", "Longest delay of a message"]);
    let rounds = 0..rounds().min(5) as u8;
    deploy("p", &guest("totals"), u8::MAX);
    print("Rust", rounds.clone().map(|round| deploy("p", &guest("totals"), round)).collect());
    print("Rollback", rounds.map(|_| measure("rollback p")).collect());
    let python = build_handler("bench/languages/totals.py");
    print("Python, to another pipeline", vec![deploy("idle", &python, 0)]);
    assert!(hosts.iter().all(|host| !host.log().contains("blocked")));
}

async fn keep_sending(client: async_nats::Client, log: Log) {
    let mut outputs = client.subscribe(OUTPUT_SUBJECT).await.unwrap();
    let mut pace = tokio::time::interval(Duration::from_millis(1));
    loop {
        tokio::select! {
            _ = pace.tick() => {
                let number = log.lock().len();
                log.lock().push((Instant::now(), None));
                client.publish("in.transform", order(number, 0).into()).await.unwrap();
            }
            Some(output) = outputs.next() => {
                let priced: Value = serde_json::from_slice(&output.payload).unwrap();
                let number: usize = priced["id"].as_str().unwrap().parse().unwrap();
                let (sent, delay) = &mut log.lock()[number];
                assert!(delay.replace(sent.elapsed()).is_none(), "a message ran twice");
            }
        }
    }
}
