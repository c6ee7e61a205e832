//! Components that cannot run, components that abuse their start, and the compiler's cache.

use std::fs;
use std::os::unix::fs::PermissionsExt as _;
use std::time::Duration;

use caddis::model::Cause;
use caddis::sandbox::Compiler;

use crate::support::*;

fn with_handler(wasm: &[u8], top: &str) -> Project {
    let project = Project::at(
        &Port::reserve().url(),
        &format!("{top}\n{}", pipeline("p", "handler = \"h.wasm\"")),
    );
    project.write("h.wasm", wasm);
    project
}

#[test]
fn a_handler_that_cannot_run_gets_one_clear_message() {
    let wrong_shape =
        r#"(component (instance $i) (export "caddis:handler/handler@0.1.0" (instance $i)))"#;
    for (wasm, problem) in [
        (b"fn main() {}".to_vec(), "is not WebAssembly"),
        (wat::parse_str("(module)").unwrap(), "a core WebAssembly module, not a component"),
        (fs::read(guest("price")).unwrap()[..5_000].to_vec(), "cannot be compiled"),
        (
            wat::parse_str(
                "(component (instance $i) (export \"wasi:cli/run@0.2.0\" (instance $i)))",
            )
            .unwrap(),
            "it exports wasi:cli/run@0.2.0",
        ),
        (wat::parse_str(wrong_shape).unwrap(), "does not match the handler interface"),
        (
            component("", r#"(import "other:thing/api" (instance (export "f" (func))))"#),
            "other:thing/api",
        ),
        (
            component("(memory 4000)", ""),
            "starts with 250.1 MiB of memory, and limits.memory is 128.0 MiB",
        ),
        (component("(memory 1600) (memory 1600)", ""), "can never fit"),
        (component(&"(memory 1)".repeat(50), ""), "it has 51 memories"),
        (component(&"(table 1 funcref)".repeat(50), ""), "it has 50 tables"),
        (component("(table 5000000 funcref)", ""), "5000000 elements"),
        (
            component(
                "",
                &format!("(core module $m) {}", "(core instance (instantiate $m))".repeat(100)),
            ),
            "can never fit",
        ),
    ] {
        let project = with_handler(&wasm, "");
        for command in ["check --offline", "run"] {
            let run = project.caddis(command);
            run.fails(2, &["pipelines.p.handler: h.wasm", "config.toml:7:1", problem, "help:"]);
            assert_eq!(
                run.stderr.lines().filter(|line| line.starts_with("error")).count(),
                1,
                "{}",
                run.stderr
            );
        }
    }
    let project = with_handler(b"", "");
    fs::File::options()
        .write(true)
        .open(project.path("h.wasm"))
        .unwrap()
        .set_len(129 << 20)
        .unwrap();
    project.caddis("run").fails(2, &["larger than 128 MiB"]);
    fs::remove_file(project.path("h.wasm")).unwrap();
    project.caddis("run").fails(2, &["h.wasm does not exist"]);
}

#[test]
fn start_functions_and_every_memory_and_table_are_under_the_limits() {
    let start = |body: &str| format!("(func $start {body}) (start $start)");
    let grow_all =
        "(drop (memory.grow $a (i32.const 200))) (drop (memory.grow $b (i32.const 200)))";
    let handles = r#"(type $r (resource (rep i32))) (core func $new (canon resource.new $r))
        (core module $m (import "" "new" (func $new (param i32) (result i32)))
            (func $start (loop $again (drop (call $new (i32.const 0))) (br $again))) (start $start))
        (core instance (instantiate $m (with "" (instance (export "new" (func $new))))))"#;
    let project = Project::new("");
    let sandbox = |wasm: Vec<u8>, fuel: &str| {
        project.write("h.wasm", wasm);
        Sandbox::new(&format!(
            "handler = {:?}\nlimits = {{ memory = \"16MiB\", timeout = \"2s\", fuel = {fuel} }}",
            project.path("h.wasm")
        ))
    };
    assert_eq!(sandbox(component("", ""), "1e6").outputs(""), []);
    for (wasm, fuel, cause) in [
        (component(&start("(loop $again (br $again))"), ""), "1e6", Cause::Fuel),
        (component(&start("(loop $again (br $again))"), ""), "1e18", Cause::Timeout),
        (
            component(&format!("(memory $a 1) (memory $b 1) {}", start(grow_all)), ""),
            "1e9",
            Cause::Memory,
        ),
        (
            component(
                &format!(
                    "(table $t 1 funcref) {}",
                    start("(drop (table.grow $t (ref.null func) (i32.const 9000000)))")
                ),
                "",
            ),
            "1e9",
            Cause::Memory,
        ),
        (component("", handles), "1e9", Cause::Memory),
    ] {
        let failure = sandbox(wasm, fuel).failure("");
        assert_eq!(failure.cause, cause, "{}", failure.reason);
    }
}

#[test]
fn the_cache_is_private_spares_the_compiler_and_mends_itself() {
    let project = with_handler(&component("", ""), "cache_dir = \"cache\"");
    let compiles = || project.caddis("check --offline").succeeded().stderr.contains("compiling");
    assert_eq!([compiles(), compiles()], [true, false]);
    let entry = fs::read_dir(project.path("cache")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(
        [&entry, &project.path("cache")]
            .map(|path| path.metadata().unwrap().permissions().mode() & 0o077),
        [0, 0]
    );

    let mut flipped = fs::read(&entry).unwrap();
    flipped[5_000] ^= 1;
    for damaged in [flipped, Vec::new()] {
        fs::write(&entry, damaged).unwrap();
        assert_eq!([compiles(), compiles()], [true, false]);
    }
    fs::set_permissions(&entry, fs::Permissions::from_mode(0o666)).unwrap();
    assert_eq!([compiles(), compiles()], [true, false]);
}

#[test]
fn a_compiler_that_hangs_or_dies_is_only_a_failed_load() {
    let project = Project::new("");
    for (script, seconds, problem) in [
        ("exec /bin/sleep 600", 1, "compiling took more than 1s"),
        ("kill -9 $$", 60, "was stopped"),
    ] {
        project.write("compiler", format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(project.path("compiler"), fs::Permissions::from_mode(0o700)).unwrap();
        let compiler =
            Compiler::new(project.path("compiler")).with_time_limit(Duration::from_secs(seconds));
        // Another test's fork can hold the new script open for a moment.
        let error = wait_for("the script to run", || {
            Sandbox::load("", &compiler).err().filter(|e| !e.summary().contains("busy"))
        });
        assert_has(error, problem);
    }
}
