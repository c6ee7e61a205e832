//! From saving a file to its new version running under `caddis dev`, in each language.

use std::fs;
use std::time::{Duration, Instant};

use crate::stage::{Spread, rounds, table};
use crate::support::*;

/// A new project's handler, and code for its end that has `NAME` in the place of a name.
const LANGUAGES: [[&str; 4]; 5] = [
    [
        "Rust",
        "rust",
        "src/lib.rs",
        "#[unsafe(no_mangle)] fn NAME(n: u64) -> usize { n.to_string().len() }",
    ],
    [
        "Go",
        "go",
        "handler.go",
        "func NAME() { config.Get(\"NAME\", \"\") }\nfunc init() { NAME() }",
    ],
    ["Python", "python", "src/handler.py", "def NAME(n: int) -> str:\n    return str(n)"],
    ["JavaScript", "js", "src/handler.js", "globalThis.NAME = (n) => String(n);"],
    [
        "TypeScript",
        "ts",
        "src/handler.ts",
        "Object.assign(globalThis, { NAME: (n: number) => String(n) });",
    ],
];

pub fn under_dev() {
    let columns = ["Language", "Built, ms", "Running, ms", "Of that after the build, ms"];
    table("From saving a file, under `dev`", &columns);
    LANGUAGES.into_iter().for_each(edit);
}

/// Each edit changes the greeting and adds a function.
fn edit([title, language, file, function]: [&str; 4]) {
    // Shared with the tutorial's test, which spares a first build of Rust's dependencies.
    let project = for_authors().with("CARGO_BUILD_BUILD_DIR", &format!("{SCRATCH}/tutorial"));
    let file = format!("made/{file}");
    project.caddis(&format!("new made --lang {language}")).succeeded();
    let mut dev = project.spawn("dev -c made/config.toml");
    let wait = |part: &str, times: usize| {
        wait_up_to(Duration::from_secs(600), part, || {
            (dev.log().matches(part).count() >= times).then_some(Instant::now())
        })
    };
    wait("ready;", 1);
    let compiled = dev.log().matches("compiling handler").count();
    let mut source = fs::read_to_string(project.path(&file)).unwrap();
    let laps = Vec::from_iter((1..=rounds()).map(|round| {
        // New each time, so that no cache has it.
        let name = format!("edit{}", fastrand::u64(..));
        source += &format!("\n{}\n", function.replace("NAME", &name));
        let began = Instant::now();
        project.write(&file, source.replace("Hello", &name));
        let built = wait("compiling handler", compiled + round);
        let running = wait(" reloaded ", round);
        project.caddis("publish -c made/config.toml names.new made/sample.json").succeeded();
        wait(&format!("{name}, "), 1);
        [built - began, running - began, running - built].map(|time| time.as_secs_f64() * 1e3)
    }));
    let [built, running, after] = [0, 1, 2].map(|at| Spread::of(laps.iter().map(|lap| lap[at])));
    println!("| {title} | {built} | {running} | {after} |");
    dev.stop();
}
