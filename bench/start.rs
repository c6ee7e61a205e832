//! How long a host and the commands take, beside their broker and far from it.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::stage::{Spread, order, rounds, table};
use crate::support::*;

const SLOW_LINK: Duration = Duration::from_millis(200);
const COLUMNS: [&str; 11] = [
    "Pipelines",
    "Round trip",
    "First start",
    "Restart",
    "Reload",
    "Stop",
    "`check`",
    "`status`",
    "`pause`",
    "`resume`",
    "Scrape",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Source {
    Shared,
    /// Each pipeline has a stream of its own, and may publish to the next one's.
    Chained,
}

pub fn few_pipelines() {
    compare(&[(1, Source::Shared), (20, Source::Shared)]);
}

pub fn many_pipelines() {
    compare(&[(300, Source::Shared)]);
}

pub fn a_long_chain() {
    compare(&[(300, Source::Chained)]);
}

fn compare(cases: &[(usize, Source)]) {
    table("Median seconds. A start ends when every pipeline has acked a message", &COLUMNS);
    for &(count, source) in cases {
        for round_trip in [Duration::ZERO, SLOW_LINK] {
            let laps: Vec<_> = (0..rounds()).map(|_| lap(count, source, round_trip)).collect();
            let medians = (0..laps[0].len()).map(|step| {
                format!("{:.2}", Spread::of(laps.iter().map(|lap| lap[step])).median())
            });
            let medians = medians.collect::<Vec<_>>().join(" | ");
            let chained = if source == Source::Chained { ", in a chain of streams" } else { "" };
            println!("| {count}{chained} | {} ms | {medians} |", round_trip.as_millis());
        }
    }
}

/// Pipeline `pN` reads `in.pN`.
fn pipeline_on(source: Source, number: usize) -> String {
    let (name, handler) = (format!("p{number}"), format!("handler = {:?}", guest("totals")));
    if source == Source::Shared {
        return pipeline(&name, &handler);
    }
    let grants = format!("allow.publish = [\"out.>\", \"in.p{}\"]", number + 1);
    pipeline(&name, &format!("{handler}\nstream = \"IN{number}\"\n{grants}"))
}

fn timed<T>(times: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    times.push(began.elapsed().as_secs_f64());
    result
}

/// The times of the columns, on a new server.
fn lap(count: usize, source: Source, round_trip: Duration) -> Vec<f64> {
    let (server, admin) = (Server::start(Version::Newest, ""), Port::reserve());
    let (nats, road) = (Client::connect(&server.url()), Delay::to(server.port.number, round_trip));
    let pipelines: String = (0..count).map(|number| pipeline_on(source, number)).collect();
    let top = format!("admin.listen = \"127.0.0.1:{}\"", admin.number);
    let config = format!("{top}\nstreams.OUT.subjects = [\"out.>\"]\n{pipelines}");
    let url = if round_trip.is_zero() { server.url() } else { road.url.clone() };
    let project = Project::at(&url, &config);
    // Compiles the handler.
    project.caddis("check --offline").succeeded();
    // These exist already, so that messages can wait for the first start.
    match source {
        Source::Shared => nats.create_stream(json!({ "name": "IN", "subjects": ["in.>"] })),
        Source::Chained => (0..=count).for_each(|it| {
            nats.create_stream(
                json!({ "name": format!("IN{it}"), "subjects": [format!("in.p{it}")] }),
            )
        }),
    }

    let start = |times: &mut Vec<f64>| {
        nats.publish_all((0..count).map(|it| (format!("in.p{it}"), order(it, 0))));
        let mut acks = nats.subscribe("$JS.ACK.>");
        timed(times, || {
            let host = project.spawn("run");
            // The others are probes, and renewals of a deadline.
            std::iter::repeat_with(|| acks.next())
                .filter(|it| it.payload.is_empty())
                .nth(count - 1);
            host
        })
    };
    let mut times = Vec::new();
    start(&mut times).stop();
    let mut host = start(&mut times);
    timed(&mut times, || assert_has(project.reload(&host, &config), " reloaded "));
    let mut commands = Vec::new();
    for command in ["check", "status", "pause p0", "resume p0"] {
        timed(&mut commands, || project.caddis(command).succeeded());
    }
    let scrape = timed(&mut commands, || request(admin.number, "GET /metrics", &[], "").unwrap());
    assert_eq!(scrape.text().matches("caddis_backlog_messages{").count(), count);
    timed(&mut times, || host.stop());
    [times, commands].concat()
}
