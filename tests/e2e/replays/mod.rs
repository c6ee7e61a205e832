//! Reading, replaying, dropping and exporting dead letters.

mod reach;
mod redrive;
mod selecting;

use crate::support::*;

/// As if the handler were mended: whatever comes is echoed.
const MENDED: &str = "config.script = \"echo\"";

/// Leaves this many rejected messages as dead letters of `p`, and no host running.
fn with_letters(version: Version, count: usize) -> Rig {
    let rig = Rig::with_config(version, &format!("{STREAMS}{}", pipeline("p", "")));
    let mut host = rig.run();
    rig.nats.publish_numbered("in.p", "reject no", count);
    rig.nats.wait_until_settled("IN", "p");
    host.stop();
    rig
}

fn run_mended(rig: &Rig, settings: &str) -> Process {
    let settings = format!("{MENDED}\n{settings}");
    rig.write("config.toml", format!("{STREAMS}{}", pipeline("p", &settings)));
    rig.run()
}
