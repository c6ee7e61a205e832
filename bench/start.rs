//! How long a host and the commands take, beside their broker and far from it.

use std::time::{Duration, Instant};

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

pub fn few_pipelines() {
    compare(&[(1, Duration::ZERO), (20, Duration::ZERO), (1, SLOW_LINK), (20, SLOW_LINK)]);
}

pub fn many_pipelines() {
    compare(&[(300, Duration::ZERO), (300, SLOW_LINK)]);
}

fn compare(cases: &[(usize, Duration)]) {
    table("Median seconds. A start ends when every pipeline has acked a message", &COLUMNS);
    for &(count, round_trip) in cases {
        let laps: Vec<_> = (0..rounds()).map(|_| lap(count, round_trip)).collect();
        let medians = (0..laps[0].len())
            .map(|step| format!("{:.2}", Spread::of(laps.iter().map(|lap| lap[step])).median()));
        let medians = medians.collect::<Vec<_>>().join(" | ");
        println!("| {count} | {} ms | {medians} |", round_trip.as_millis());
    }
}

fn timed<T>(times: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    times.push(began.elapsed().as_secs_f64());
    result
}

/// The times of the columns, on a new server.
fn lap(count: usize, round_trip: Duration) -> Vec<f64> {
    let (server, admin) = (Server::start(Version::Newest, ""), Port::reserve());
    let (nats, road) = (Client::connect(&server.url()), Delay::to(server.port.number, round_trip));
    let handler = format!("handler = {:?}", guest("totals"));
    let pipelines: String = (0..count).map(|it| pipeline(&format!("p{it}"), &handler)).collect();
    let config = format!("admin.listen = \"127.0.0.1:{}\"\n{STREAMS}{pipelines}", admin.number);
    let url = if round_trip.is_zero() { server.url() } else { road.url.clone() };
    let project = Project::at(&url, &config);
    // Compiles the handler.
    project.caddis("check --offline").succeeded();
    nats.create_stream(serde_json::json!({ "name": "IN", "subjects": ["in.>"] }));

    let start = |times: &mut Vec<f64>| {
        nats.publish_all((0..count).map(|it| (format!("in.p{it}"), order(it, 0))));
        let mut acks = nats.subscribe("$JS.ACK.IN.>");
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
