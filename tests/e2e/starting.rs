//! What a start and a reload ask of the broker.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

const ROUND_TRIP: Duration = Duration::from_millis(200);

/// Counts the API calls of which each was sent after the answer to the one before. However long the
/// host computes between two calls, that adds one at most.
fn round_trips<T>(calls: &Mutex<Vec<Instant>>, work: impl FnOnce() -> T) -> (usize, T) {
    calls.lock().unwrap().clear();
    let result = work();
    let mut calls = calls.lock().unwrap().clone();
    calls.dedup_by(|later, first| *later < *first + ROUND_TRIP.mul_f64(0.9));
    (calls.len(), result)
}

#[test]
fn twenty_pipelines_start_and_reload_in_as_few_round_trips_as_one() {
    side_by_side([1, 20], |count| {
        let (server, calls) =
            (Server::start(Version::Newest, ""), Arc::new(Mutex::new(Vec::new())));
        let road = Delay::to(server.port.number, ROUND_TRIP);
        let tapped = calls.clone();
        let proxy = Proxy::tapped(road.port, move |line| {
            let is_call = line.starts_with(b"PUB $JS.API.");
            if is_call && !line.starts_with(b"PUB $JS.API.CONSUMER.MSG.NEXT.") {
                tapped.lock().unwrap().push(Instant::now());
            }
        });
        let pipelines = (0..count).map(|number| {
            let own = format!("stream = \"S{number}\"\nsubjects = []\nconcurrency = 1");
            format!("[streams.S{number}]\nsubjects = [\"s{number}\"]")
                + &pipeline(&format!("p{number}"), &own)
        });
        let config = STREAMS.to_owned() + &pipelines.collect::<String>();
        let project = Project::at(&proxy.url, &config);

        let (first, mut host) = round_trips(&calls, || project.run());
        host.kill();
        let (check, _) = round_trips(&calls, || project.caddis("check").succeeded());
        let (restart, host) = round_trips(&calls, || project.run());
        // A host that has gone quiet adds no calls of its own.
        let is_quiet = || calls.lock().unwrap().last().unwrap().elapsed() > 6 * ROUND_TRIP;
        wait_until("the host to go quiet", is_quiet);
        let (reload, ending) = round_trips(&calls, || project.reload(&host, &config));
        assert_has(ending, " reloaded ");
        // The pipelines' own first calls may come before the test has read the log.
        let counts = [first, check, restart, reload];
        let is_few = counts.iter().zip([16, 6, 5, 6]).all(|(count, most)| *count <= most);
        assert!(is_few, "first start, check, restart and reload took {counts:?}");
    });
}

/// A road to a server on which a stream or consumer can seem not to exist, as on a node that is
/// catching up.
#[derive(Default)]
struct Denier {
    /// The subjects whose questions go to another name, and how many more of each.
    denials: HashMap<String, usize>,
    creations: Vec<String>,
}

impl Denier {
    fn pass(&mut self, line: &mut [u8]) {
        let text = String::from_utf8_lossy(line).into_owned();
        let Some(subject) = text.strip_prefix("PUB ").and_then(|rest| rest.split(' ').next())
        else {
            return;
        };
        if subject.contains(".CREATE.") {
            self.creations.push(subject.into());
        }
        if let Some(left @ 1..) = self.denials.get_mut(subject) {
            *left -= 1;
            line["PUB ".len() + subject.len() - 1] = b'_';
        }
    }

    fn to(port: u16) -> (String, Arc<Mutex<Self>>, AbortOnDropHandle<()>) {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("nats://{}", listener.local_addr().unwrap());
        let denier = Arc::new(Mutex::new(Self::default()));
        let shared = denier.clone();
        let listening = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                let ((asking, mut told), (mut telling, mut asked)) =
                    (client.into_split(), server.into_split());
                tokio::spawn(async move { tokio::io::copy(&mut telling, &mut told).await });
                let (denier, mut asking) = (shared.clone(), BufReader::new(asking));
                tokio::spawn(async move {
                    let mut line = Vec::new();
                    while let Ok(1..) = asking.read_until(b'\n', &mut line).await {
                        denier.lock().unwrap().pass(&mut line);
                        asked.write_all(&std::mem::take(&mut line)).await.ok();
                    }
                });
            }
        });
        (url, denier, AbortOnDropHandle::new(listening))
    }
}

#[test]
fn what_a_cluster_denies_for_a_moment_is_not_made_again() {
    let cluster = Cluster::start(Version::Newest, 3);
    let nats = Client::connect(&cluster.urls());
    let (url, denier, _road) = Denier::to(cluster.servers[0].port.number);
    let project = Project::at(&url, &config_of_p(""));
    let host = project.run();
    nats.publish("in.p", "echo");
    nats.wait_for_count("OUT", 1);

    let questions =
        ["STREAM.INFO.CADDIS_DLQ", "CONSUMER.INFO.IN.p", "CONSUMER.INFO.CADDIS_REPLAY.p"];
    let denials = questions.map(|question| (format!("$JS.API.{question}"), 4)).into();
    *denier.lock().unwrap() = Denier { denials, creations: Vec::new() };
    project.reload_p(&host, "");
    wait_until("every denial", || denier.lock().unwrap().denials.values().all(|left| *left == 0));
    assert_eq!(denier.lock().unwrap().creations, [""; 0]);

    nats.api("CONSUMER.DELETE.IN.p", serde_json::Value::Null);
    host.wait_for_log("had vanished, so Caddis created it again");
}
