//! From saving a Go file to its new version running under `caddis dev`.

use std::fs;
use std::time::{Duration, Instant};

use crate::stage::{Spread, rounds, table};
use crate::support::*;

pub fn under_dev() {
    let project = for_authors();
    project.caddis("new made --lang go").succeeded();
    let mut dev = project.spawn("dev -c made/config.toml");
    let wait = |part: &str, times: usize| {
        wait_up_to(Duration::from_secs(600), part, || {
            (dev.log().matches(part).count() >= times).then_some(Instant::now())
        })
    };
    wait("ready;", 1);
    let source = fs::read_to_string(project.path("made/handler.go")).unwrap();
    let laps = Vec::from_iter((1..=rounds()).map(|round| {
        // New each time, so that no cache has it.
        let greeting = format!("Hello {}", fastrand::u64(..));
        let began = Instant::now();
        project.write("made/handler.go", source.replace("Hello", &greeting));
        let (built, running) = (wait("compiling handler", round + 1), wait(" reloaded ", round));
        project.caddis("publish -c made/config.toml names.new made/sample.json").succeeded();
        wait(&greeting, 1);
        [built - began, running - began].map(|time| time.as_secs_f64() * 1e3)
    }));
    table("From saving a file, under `dev`", &["Language", "Built, ms", "Running, ms"]);
    let [built, running] = [0, 1].map(|part| Spread::of(laps.iter().map(|lap| lap[part])));
    println!("| Go | {built} | {running} |");
    dev.stop();
}
