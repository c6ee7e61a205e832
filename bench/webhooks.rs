//! Webhooks a second, and a pipeline's pace beside requests that are refused.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt as _, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};

use crate::native::on_one_thread;
use crate::stage::{FRESH, Lap, Spread, Stage, Stopwatch, alternate, order, scaled, table};
use crate::support::*;

pub const EMPTY_FLAG: &str = "--empty-route";
const PATH: &str = "/hooks/w";
const CONNECTIONS: usize = 128;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
enum Receiver {
    #[strum(serialize = "an empty route")]
    Empty,
    #[strum(serialize = "the broker alone, with ids")]
    Broker,
    Caddis,
    #[strum(serialize = "Caddis, with `id`")]
    CaddisWithIds,
}

fn config(port: &Port, more: &str) -> String {
    format!(
        "\n[ingress]\nlisten = \"127.0.0.1:{}\"\n[webhooks.w]\nsubject = \"in.w\"\n\
         verify = {{ scheme = \"github\", secret = {HOOK_SECRET:?} }}\n{more}",
        port.number
    )
}

pub fn beside_an_empty_route() {
    let receivers = [Receiver::Empty, Receiver::Broker, Receiver::Caddis, Receiver::CaddisWithIds];
    for (bytes, requests) in [(0, 150_000), (8_000, 40_000)] {
        let body = order(0, bytes);
        let laps = alternate(&receivers, |receiver| lap(receiver, &body, scaled(requests)));
        table(
            &format!("Signed webhooks of {} bytes, on {CONNECTIONS} connections", body.len()),
            &["Receiver", "Requests a second", "Of the empty route", "Receiver µs", "Broker µs"],
        );
        for (receiver, own) in receivers.iter().zip(&laps) {
            let of = |figure: fn(&Lap) -> f64| Spread::of(own.iter().map(figure));
            let shares =
                own.iter().zip(&laps[0]).map(|(it, empty)| it.per_second / empty.per_second);
            println!(
                "| {} | {} | {:.2} | {:.1} | {:.1} |",
                <&str>::from(receiver),
                of(|lap| lap.per_second),
                Spread::of(shares),
                of(|lap| lap.worker_micros).median(),
                of(|lap| lap.broker_micros).median(),
            );
        }
    }
}

fn lap(receiver: Receiver, body: &[u8], requests: usize) -> Lap {
    let (port, each) = (Port::reserve(), requests.div_ceil(CONNECTIONS));
    let id = if receiver == Receiver::CaddisWithIds { "id = \"header:Delivery\"" } else { "" };
    let rig = Rig::with_config(Version::Newest, &config(&port, id));
    rig.nats.create_stream(serde_json::json!({ "name": "IN", "subjects": ["in.>"] }));
    let processes = Vec::from_iter(match receiver {
        Receiver::Broker => None,
        Receiver::Empty => {
            let mut command = rig.command(std::env::current_exe().unwrap().to_str().unwrap());
            let process = Process::spawn(command.args([EMPTY_FLAG, &port.number.to_string()]));
            process.wait_for_log("ready");
            Some(process)
        }
        _ => Some(rig.run()),
    });
    let (body, url) = (Bytes::copy_from_slice(body), rig.server.url());
    let stopwatch = Stopwatch::start(&rig, &processes);
    match receiver {
        Receiver::Broker => on_one_thread(publish(url, body, each)),
        _ => on_one_thread(post(port.number, body, each)),
    }
    let lap = stopwatch.lap((each * CONNECTIONS) as f64);
    assert_eq!(
        rig.nats.count("IN"),
        if receiver == Receiver::Empty { 0 } else { each * CONNECTIONS }
    );
    lap
}

async fn post(port: u16, body: Bytes, each: usize) {
    const BLANK: &str = "################";
    let headers = ["Content-Type: application/json", &format!("Delivery: {BLANK}")];
    let request = signed_request(PATH, &headers, &body);
    let at = memchr::memmem::find(&request, BLANK.as_bytes()).unwrap();
    let senders = (0..CONNECTIONS).map(async |connection| {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let (mut request, mut reply) = (request.clone(), [0; 512]);
        for number in connection * each..(connection + 1) * each {
            hex::encode_to_slice((number as u64).to_be_bytes(), &mut request[at..][..16]).unwrap();
            socket.write_all(&request).await.unwrap();
            // An answer is one small write, so on loopback it comes whole.
            let length = socket.read(&mut reply).await.unwrap();
            assert!(reply[..length].starts_with(b"HTTP/1.1 202"));
        }
    });
    join_all(senders).await;
}

/// With as many messages on their way as there are connections otherwise.
async fn publish(url: String, body: Bytes, each: usize) {
    let client = async_nats::connect(url).await.unwrap();
    let senders = (0..CONNECTIONS).map(async |sender| {
        for number in sender * each..(sender + 1) * each {
            let mut headers = async_nats::HeaderMap::new();
            headers.insert("Nats-Msg-Id", format!("{number:032}"));
            client.request_with_headers("in.w", headers, body.clone()).await.unwrap();
        }
    });
    join_all(senders).await;
}

/// hyper on as many threads as Caddis gives it. It reads each body, and answers 202.
pub fn serve_empty_route(port: u16) {
    let answer = async |request: hyper::Request<Incoming>| {
        let mut body = request.into_body();
        while body.frame().await.is_some() {}
        Ok::<_, Infallible>(
            hyper::Response::builder().status(202).body(Full::<Bytes>::default()).unwrap(),
        )
    };
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(caddis::ingress::threads()).enable_all().build().unwrap().block_on(
        async {
            let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
            println!("ready");
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let service = hyper::service::service_fn(answer);
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        },
    );
}

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Nuisance {
    None,
    Forged,
    Malformed,
    Oversized,
    Endless,
    /// Each stops one byte short of a mebibyte.
    Stalled,
}

pub fn beside_bad_requests() {
    let (messages, port) = (scaled(400_000), Port::reserve());
    let stage = Stage::new("transform", messages, 0);
    let kinds = <Nuisance as strum::VariantArray>::VARIANTS;
    let runs = alternate(kinds, |kind| {
        let (is_over, refusals) = (AtomicBool::new(false), AtomicUsize::new(0));
        let until = Instant::now() + PATIENCE;
        let goes_on = || !is_over.load(Relaxed) && Instant::now() < until;
        let senders = match kind {
            Nuisance::None => 0,
            Nuisance::Stalled => 200,
            _ => 16,
        };
        let request = bad_request(kind);
        thread::scope(|scope| {
            for _ in 0..senders {
                scope.spawn(|| pester(port.number, kind, &request, &goes_on, &refusals));
            }
            let lap = stage.lap(FRESH, messages, &config(&port, ""));
            is_over.store(true, Relaxed);
            (lap, refusals.load(Relaxed) as f64 * lap.per_second / messages as f64)
        })
    });
    table(
        "A pipeline beside bad requests",
        &["Requests", "Refused a second", "Messages a second", "Of its pace alone", "Peak MiB"],
    );
    for (kind, own) in kinds.iter().zip(&runs) {
        let shares =
            own.iter().zip(&runs[0]).map(|(it, alone)| it.0.per_second / alone.0.per_second);
        println!(
            "| {} | {:.0} | {} | {:.2} | {:.0} |",
            <&str>::from(kind),
            Spread::of(own.iter().map(|it| it.1)).median(),
            Spread::of(own.iter().map(|it| it.0.per_second)),
            Spread::of(shares),
            Spread::of(own.iter().map(|it| it.0.peak_mebibytes)).median(),
        );
    }
}

fn bad_request(kind: Nuisance) -> Vec<u8> {
    let forged = github_signature("forged", b"");
    let of = |bytes: usize| post_request(PATH, &[&forged], &vec![b'a'; bytes]);
    match kind {
        Nuisance::None | Nuisance::Forged => of(8_000),
        Nuisance::Malformed => b"\x16\x03\x01 not HTTP\r\n\r\n".into(),
        Nuisance::Oversized => of(2 * MIB),
        Nuisance::Endless => {
            format!("POST {PATH} HTTP/1.1\r\n{forged}\r\nTransfer-Encoding: chunked\r\n\r\n").into()
        }
        Nuisance::Stalled => of(MIB).split_last().unwrap().1.into(),
    }
}

/// Pauses between connections, since the senders' own work takes the pipeline's cores too.
fn pester(
    port: u16,
    kind: Nuisance,
    request: &[u8],
    goes_on: &dyn Fn() -> bool,
    refusals: &AtomicUsize,
) {
    let chunk = format!("10000\r\n{}\r\n", "a".repeat(0x10000));
    while goes_on() {
        sleep(Duration::from_millis(10));
        let Some(mut poster) = Poster::try_to(port, Duration::from_secs(5)) else { continue };
        poster.send(request);
        while kind == Nuisance::Endless && goes_on() && poster.send(&chunk) {}
        if let Some(reply) = poster.reply() {
            assert!(reply.status >= 400);
            refusals.fetch_add(1, Relaxed);
        }
    }
}
