//! `caddis trace` on a long stream, beside a native client that only reads it.

use crate::letters::{read_natively, time_command};
use crate::stage::{REUSE, Spread, Stage, rounds, scaled, table};
use crate::support::*;

pub fn a_million() {
    let count = scaled(1_000_000);
    let stage = Stage::new("transform", count, 0);
    stage.lap(REUSE, count, "");
    table(
        &format!("A search of {count} orders, each with one output"),
        &["What", "Seconds", "Against a native read", "Peak MiB"],
    );
    for (what, arguments, outputs) in [
        ("no order matches", "--match json:/id=none".into(), 0),
        ("the first order, and its output", "--match json:/id=00000000".into(), 1),
        ("the middle order, and its output", format!("--match json:/id={:08}", count / 2), 1),
        ("the last order, and its output", format!("--match json:/id={:08}", count - 1), 1),
        ("the middle order by its sequence", (count / 2).to_string(), 1),
    ] {
        let arguments = format!("trace IN {arguments}");
        assert_eq!(stage.rig.caddis(&arguments).text().matches("    OUT ").count(), outputs);
        let laps = Vec::from_iter((0..rounds()).map(|_| {
            let native = read_natively(&stage.rig, "IN", count, false, |_| ());
            (native, time_command(&stage.rig, CADDIS, &arguments))
        }));
        let seconds = Spread::of(laps.iter().map(|(_, (took, _))| took.as_secs_f64()));
        let share =
            Spread::of(laps.iter().map(|(native, (took, _))| took.div_duration_f64(*native)));
        let peak = laps.iter().filter_map(|(_, (_, peak))| *peak).fold(0.0, f64::max);
        println!("| {what} | {seconds:.2} | {share:.2} | {peak:.0} |");
    }
}
