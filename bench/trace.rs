//! `caddis trace` on a long stream, beside a native client that only reads it.

use std::time::Duration;

use crate::letters::{read_natively, time_command};
use crate::stage::{REUSE, Stage, rounds, scaled, table};
use crate::support::*;

pub fn a_million() {
    let count = scaled(1_000_000);
    let stage = Stage::new("transform", count, 0);
    stage.lap(REUSE, count, "");
    table(
        &format!("A search of {count} orders, each with one output"),
        &["What", "Seconds", "Of the native read", "Peak MiB"],
    );
    let native = (0..rounds()).map(|_| read_natively(&stage.rig, "IN", count, false, |_| ()));
    let native = native.min().unwrap();
    let row = |what: &str, took: Duration, peak: Option<f64>| {
        let (share, peak) = (took.div_duration_f64(native), peak.map(|it| format!("{it:.0}")));
        println!(
            "| {what} | {:.2} | {share:.2} | {} |",
            took.as_secs_f64(),
            peak.unwrap_or_default()
        );
    };
    row("a native client reads them", native, None);
    for (what, arguments, outputs) in [
        ("no order matches", "--match json:/id=none".into(), 0),
        ("the first order, and its output", "--match json:/id=00000000".into(), 1),
        ("the middle order, and its output", format!("--match json:/id={:08}", count / 2), 1),
        ("the last order, and its output", format!("--match json:/id={:08}", count - 1), 1),
        ("the middle order by its sequence", (count / 2).to_string(), 1),
    ] {
        let arguments = format!("trace IN {arguments}");
        assert_eq!(stage.rig.caddis(&arguments).text().matches("    OUT ").count(), outputs);
        let times = (0..rounds()).map(|_| time_command(&stage.rig, CADDIS, &arguments));
        let (took, peak) = times.min_by_key(|(took, _)| *took).unwrap();
        row(what, took, peak);
    }
}
