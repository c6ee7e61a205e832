//! The dead-letter commands, on a million letters.

use std::time::{Duration, Instant};

use crate::stage::{Stage, Worker, peak_mebibytes, table};
use crate::support::*;

const LETTERS: usize = 1_000_000;

pub fn a_million() {
    let stage = Stage::with("consume", LETTERS, |_| b"reject no".into());
    let settings = format!("handler = {:?}\ninstance = \"reuse\"", guest("unruly"));
    stage.lap(Worker::Caddis("", settings.leak()), LETTERS, "");
    table("A million dead letters", &["`caddis dlq`", "Seconds", "Peak MiB"]);
    for arguments in ["list --limit 20", "summary", "replay --all --yes"] {
        let (began, mut peak) = (Instant::now(), 0.0);
        let mut command = stage.rig.spawn(&format!("dlq {arguments}"));
        while command.is_running() {
            peak = peak_mebibytes(command.id()).unwrap_or(peak);
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(command.exit_code(), Some(0), "{}", command.log());
        println!("| `{arguments}` | {:.2} | {peak:.0} |", began.elapsed().as_secs_f64());
    }
    assert_eq!(stage.rig.nats.count("CADDIS_REPLAY"), LETTERS);
}
