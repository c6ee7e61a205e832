//! Request and reply over core NATS: the round trip of one request, and the pace of many.

use std::time::{Duration, Instant};

use futures_util::StreamExt as _;

use crate::comparison::Comparison;
use crate::latency;
use crate::native::{Kind, REQUEST_SUBJECT, on_one_thread};
use crate::stage::{Lap, Spread, Stopwatch, Worker, alternate, order, scaled};
use crate::support::*;
use crate::work::total;

const WARM_UP: usize = 300;
const IN_FLIGHT: usize = 500;

pub fn and_replies() {
    let native = Worker::Native(Kind::Responder);
    let workers = [native, Worker::Caddis("Caddis", "")];
    let (latencies, laps) =
        alternate(&workers, measure).into_iter().map(|runs| runs.into_iter().unzip()).unzip();
    let latencies: Vec<Vec<Spread>> = latencies;
    latency::print("Request and reply, one at a time, in µs", &workers, &latencies, &[native]);
    Comparison { workers: &workers, laps }
        .print(&format!("Request and reply, {IN_FLIGHT} at a time"), &[native]);
}

fn measure(worker: Worker) -> (Spread, Lap) {
    let settings = format!(
        "handler = {:?}\nmode = \"core\"\nsubjects = [{REQUEST_SUBJECT:?}]\nallow.publish = []",
        guest("totals")
    );
    let rig = Rig::with_config(Version::Newest, &pipeline("p", &settings));
    let processes = [worker.spawn(&rig)];
    wait_until("an answer", || {
        RUNTIME.block_on(rig.nats.0.request(REQUEST_SUBJECT, order(0, 0).into())).is_ok()
    });
    let latencies = ask(&rig, WARM_UP + scaled(5_000), 1).into_iter().skip(WARM_UP);
    let (requests, stopwatch) = (scaled(400_000), Stopwatch::start(&rig, &processes));
    ask(&rig, requests, IN_FLIGHT);
    (Spread::of(latencies), stopwatch.lap(requests as f64))
}

/// Returns each request's round trip in µs.
fn ask(rig: &Rig, requests: usize, in_flight: usize) -> Vec<f64> {
    let payload = bytes::Bytes::from(order(0, 0));
    let expected = total(REQUEST_SUBJECT, &payload).unwrap().unwrap();
    let url = rig.server.url();
    let asking = async move {
        let client = async_nats::connect(url).await.unwrap();
        let inbox = client.new_inbox() + ".";
        let mut replies = client.subscribe(format!("{inbox}*")).await.unwrap();
        let (mut sent, mut latencies) = (Vec::new(), Vec::new());
        while latencies.len() < requests {
            while sent.len() < requests.min(latencies.len() + in_flight) {
                let reply_to = format!("{inbox}{}", sent.len());
                sent.push(Instant::now());
                client
                    .publish_with_reply(REQUEST_SUBJECT, reply_to, payload.clone())
                    .await
                    .unwrap();
            }
            let reply = replies.next().await.unwrap();
            let number: usize = reply.subject[inbox.len()..].parse().unwrap();
            latencies.push(sent[number].elapsed().as_secs_f64() * 1e6);
            assert_eq!(reply.payload, expected);
        }
        latencies
    };
    on_one_thread(async { tokio::time::timeout(Duration::from_secs(60), asking).await })
        .expect("every request is answered")
}
