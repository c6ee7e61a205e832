//! Reading, replaying, dropping and exporting dead letters.

mod large;
mod overtaken;
mod reach;
mod redrive;
mod reruns;
mod results;
mod rivals;
mod scanning;
mod selecting;

use caddis::broker::Broker;
use caddis::config::Connection;

use crate::support::*;

/// As if the handler were mended: whatever comes is echoed.
const MENDED: &str = "config.script = \"echo\"";

/// Leaves this many rejected messages as dead letters of `p`, and no host running.
fn with_letters(version: Version, count: usize) -> Rig {
    let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "")));
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "reject no", count);
    rig.nats.wait_for_count("CADDIS_DLQ", count);
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    rig
}

fn connect(url: &str) -> Broker {
    RUNTIME.block_on(Broker::connect(&Connection::to(url).unwrap())).unwrap()
}

fn run_mended(rig: &Rig, settings: &str) -> Process {
    let settings = format!("{MENDED}\n{settings}");
    rig.write("config.toml", format!("{STREAMS}{}", pipeline("p", &settings)));
    rig.run()
}

/// The one object that a command with `--json` printed, whatever it logged or its exit status was.
#[track_caller]
fn printed(output: &str) -> serde_json::Value {
    let line = output.lines().find(|line| line.starts_with('{'));
    serde_json::from_str(line.unwrap_or_else(|| panic!("no JSON in:\n{output}"))).unwrap()
}

/// A script, padded to this size.
fn padded(script: &str, size: usize) -> Vec<u8> {
    let mut payload = format!("{script} #").into_bytes();
    payload.resize(size, b'x');
    payload
}
