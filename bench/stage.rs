//! A server with a backlog on it, and timed runs of workers over that backlog.

use std::fmt;
use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::native;
use crate::rivals::Rival;
use crate::support::*;
use crate::work::OUTPUT_SUBJECT;

pub fn rounds() -> usize {
    std::env::var("BENCH_ROUNDS").map_or(5, |rounds| rounds.parse().unwrap())
}

/// A number of messages, times BENCH_SCALE.
pub fn scaled(messages: usize) -> usize {
    let scale: f64 = std::env::var("BENCH_SCALE").map_or(1.0, |scale| scale.parse().unwrap());
    (messages as f64 * scale).ceil() as usize
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Worker {
    Native(native::Kind),
    Rival(Rival),
    /// With a name for tables, and the pipeline's settings.
    Caddis(&'static str, &'static str),
}

pub const TUTORIAL: Worker = Worker::Native(native::Kind::Tutorial);
pub const RUST: Worker = Worker::Native(native::Kind::Pipelined);
pub const REUSE: Worker = Worker::Caddis("Caddis, reuse", "instance = \"reuse\"");
pub const FRESH: Worker = Worker::Caddis("Caddis, fresh", "");

impl Worker {
    pub fn name(self) -> &'static str {
        match self {
            Self::Native(kind) => kind.into(),
            Self::Rival(rival) => rival.name,
            Self::Caddis(name, _) => name,
        }
    }

    pub fn spawn(self, rig: &Rig) -> Process {
        match self {
            Self::Native(_) => {
                let program = std::env::current_exe().unwrap();
                Process::spawn(
                    rig.command(program.to_str().unwrap()).args([native::FLAG, self.name()]),
                )
            }
            Self::Rival(rival) => rival.spawn(rig),
            Self::Caddis(..) => rig.spawn("run"),
        }
    }
}

/// An order of about 260 bytes, padded with fields that the work passes over.
pub fn order(number: usize, bytes: usize) -> Vec<u8> {
    let mut order = format!(
        r#"{{"id":"{number:08}","customer":"customer-{:05}","placed_at":"2026-01-31T09:00:00Z","items":[{}]"#,
        number % 50_000,
        [("TEA-1001", 2, 450), ("MUG-7002", 1, 1200), ("POT-3003", 3, 2999)]
            .map(|(sku, quantity, cents)| format!(
                r#"{{"sku":"{sku}","quantity":{quantity},"unit_cents":{cents}}}"#
            ))
            .join(",")
    );
    // Such short links are most of a GitHub event.
    while order.len() + 80 < bytes {
        order += &format!(
            r#","link_{0}_url":"https://api.example.com/repos/example/shop/events/{0}""#,
            order.len()
        );
    }
    (order + "}").into_bytes()
}

pub struct Stage {
    pub rig: Rig,
    pub messages: usize,
    has_outputs: bool,
}

/// One run.
#[derive(Clone, Copy)]
pub struct Lap {
    pub per_second: f64,
    pub worker_micros: f64,
    pub broker_micros: f64,
    pub peak_mebibytes: f64,
}

/// Reads the clocks of a worker's processes, and of its broker.
pub struct Stopwatch {
    worker: Vec<u32>,
    broker: u32,
    began: Instant,
    used: [Duration; 2],
}

impl Stopwatch {
    pub fn start(rig: &Rig, worker: &[Process]) -> Self {
        let (worker, broker) =
            (Vec::from_iter(worker.iter().map(Process::id)), rig.server.process().id());
        Self { used: Self::used(&worker, broker), began: Instant::now(), worker, broker }
    }

    fn used(worker: &[u32], broker: u32) -> [Duration; 2] {
        [worker.iter().copied().map(cpu_time).sum(), cpu_time(broker)]
    }

    pub fn lap(self, messages: f64) -> Lap {
        let per_second = messages / self.began.elapsed().as_secs_f64();
        let used = Self::used(&self.worker, self.broker);
        let [worker_micros, broker_micros] =
            [0, 1].map(|which| (used[which] - self.used[which]).as_secs_f64() * 1e6 / messages);
        let peak_mebibytes = self.worker.iter().map(|id| peak_mebibytes(*id).unwrap()).sum();
        Lap { per_second, worker_micros, broker_micros, peak_mebibytes }
    }
}

impl Stage {
    /// `work` is `transform` or `consume`.
    pub fn new(work: &str, messages: usize, bytes: usize) -> Self {
        Self::with(work, messages, |number| order(number, bytes))
    }

    pub fn with(work: &str, messages: usize, payload: impl Fn(usize) -> Vec<u8>) -> Self {
        Self::with_subjects(work, messages, |number| (format!("in.{work}"), payload(number)))
    }

    /// Each subject begins with `in.` and ends in `work`.
    pub fn with_subjects(
        work: &str,
        messages: usize,
        message: impl Fn(usize) -> (String, Vec<u8>),
    ) -> Self {
        let rig = Rig::with_config(Version::Newest, "");
        rig.nats.create_stream(json!({
            "name": "IN", "subjects": ["in.>"], "deny_delete": true, "deny_purge": true,
        }));
        RUNTIME.block_on(async {
            let jetstream = async_nats::jetstream::new(rig.nats.0.clone());
            let mut pending = std::collections::VecDeque::new();
            for number in 0..messages {
                let (subject, payload) = message(number);
                let is_full = pending.len() >= 1_000.min((8 << 20) / payload.len());
                pending.push_back(jetstream.publish(subject, payload.into()).await.unwrap());
                if is_full {
                    pending.pop_front().unwrap().await.unwrap();
                }
            }
            futures_util::future::try_join_all(pending.into_iter().map(IntoFuture::into_future))
                .await
                .unwrap();
        });
        Self { rig, messages, has_outputs: work == "transform" }
    }

    /// Starts a worker on the last `messages` of the backlog, with a new consumer and output stream.
    pub fn start(&self, worker: Worker, messages: usize, more_config: &str) -> Process {
        self.prepare(worker, messages, more_config);
        worker.spawn(&self.rig)
    }

    /// A worker's processes all get their first message at the same time.
    fn start_all(&self, worker: Worker, messages: usize, more_config: &str) -> Vec<Process> {
        let Worker::Rival(rival @ Rival { processes: 2.., .. }) = worker else {
            return vec![self.start(worker, messages, more_config)];
        };
        let pause = |span: Duration| {
            let until = json!({ "pause_until": jiff::Timestamp::now() + span });
            self.rig.nats.api("CONSUMER.PAUSE.IN.p", until);
        };
        self.prepare(worker, messages, more_config);
        pause(Duration::from_secs(3_600));
        let processes = Vec::from_iter((0..rival.processes).map(|_| rival.spawn(&self.rig)));
        processes.iter().for_each(|process| process.wait_for_log("ready"));
        // The server serves waiting pulls when a pause runs out, but not when it is lifted.
        pause(Duration::from_millis(100));
        processes
    }

    fn prepare(&self, worker: Worker, messages: usize, more_config: &str) {
        let (nats, first) = (&self.rig.nats, self.messages - messages + 1);
        nats.try_api("CONSUMER.DELETE.IN.p", Value::Null);
        nats.try_api("STREAM.DELETE.OUT", Value::Null);
        // The control bucket goes too, since it remembers that there was state.
        for stream in ["KV_caddis_dedupe_p", "CADDIS_STATE_p", "KV_caddis_control"] {
            nats.try_api(&format!("STREAM.DELETE.{stream}"), Value::Null);
        }
        nats.create_stream(json!({ "name": "OUT", "subjects": ["out.>"] }));
        if let Worker::Caddis(_, settings) = worker {
            let handler = if settings.contains("handler") {
                String::new()
            } else {
                format!("handler = {:?}", guest("totals"))
            };
            let settings = format!("{handler}\nsubjects = []\nstart = {first}\n{settings}");
            self.rig.write("config.toml", pipeline("p", &settings) + more_config);
        } else {
            let consumer = json!({
                "durable_name": "p", "ack_policy": "explicit", "max_ack_pending": 20_000,
                "deliver_policy": "by_start_sequence", "opt_start_seq": first,
            });
            nats.put_consumer("IN", consumer);
        }
    }

    /// Times a worker from its first delivery to its last ack, and checks its outputs.
    pub fn lap(&self, worker: Worker, messages: usize, more_config: &str) -> Lap {
        let mut processes = self.start_all(worker, messages, more_config);
        let left = |processes: &mut [Process], pause: u64| {
            std::thread::sleep(Duration::from_millis(pause));
            assert!(processes.iter_mut().all(Process::is_running), "{worker:?} ended by itself");
            let info = self.rig.nats.try_api("CONSUMER.INFO.IN.p", Value::Null)?;
            let left = info["num_pending"].as_u64()? + info["num_ack_pending"].as_u64()?;
            (info["delivered"]["consumer_seq"] != 0).then_some(left as f64)
        };
        let timed = (0..30_000).find_map(|_| left(&mut processes, 2)).expect("the worker starts");
        let stopwatch = Stopwatch::start(&self.rig, &processes);
        (0..30_000).find(|_| left(&mut processes, 10) == Some(0.0)).expect("the worker finishes");
        let lap = stopwatch.lap(timed);

        assert_eq!(
            self.rig.nats.count("OUT"),
            if self.has_outputs { messages } else { 0 },
            "{worker:?} lost outputs"
        );
        assert_eq!(
            self.rig.nats.wait_until_settled("IN", "p"),
            messages as u64,
            "{worker:?} had redeliveries"
        );
        if matches!(worker, Worker::Caddis(..)) && more_config.is_empty() {
            // It gives up its lease, for which the next lap would otherwise wait.
            processes[0].stop();
        }
        lap
    }

    /// Checks that a worker did the work of `bench/guest`, and gave its output an id.
    pub fn check_last_total(&self) {
        if self.has_outputs {
            let stream = RUNTIME.block_on(async {
                let jetstream = async_nats::jetstream::new(self.rig.nats.0.clone());
                jetstream.get_stream("OUT").await.unwrap()
            });
            let last = RUNTIME.block_on(stream.get_last_raw_message_by_subject(OUTPUT_SUBJECT));
            let last = last.unwrap();
            let priced: Value = serde_json::from_slice(&last.payload).unwrap();
            assert!(priced["total_cents"] == 11_097 && priced["id"].is_string(), "{priced}");
            assert!(last.headers.get("Nats-Msg-Id").is_some(), "an output has no id");
        }
    }
}

/// User and system time, threads that have ended included. Linux counts it in hundredths of a second.
pub fn cpu_time(process: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    Duration::from_millis(10 * times.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
}

/// Shown as the median, and the least and the most in brackets.
pub struct Spread(Vec<f64>);

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn quantile(&self, share: f64) -> f64 {
        self.0[((self.0.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(0);
        write!(
            f,
            "{:.digits$} ({:.digits$} to {:.digits$})",
            self.median(),
            self.quantile(0.0),
            self.quantile(1.0)
        )
    }
}

/// Prints the head of a Markdown table.
pub fn table(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

/// Runs each case once a round, in an order that rotates, and returns each one's results.
pub fn alternate<C: Copy, R>(cases: &[C], mut run: impl FnMut(C) -> R) -> Vec<Vec<R>> {
    let mut results: Vec<Vec<R>> = cases.iter().map(|_| Vec::new()).collect();
    for round in 0..rounds() {
        for index in (0..cases.len()).map(|turn| (turn + round) % cases.len()) {
            results[index].push(run(cases[index]));
        }
    }
    results
}
