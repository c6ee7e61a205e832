//! What the tests share.

mod certificates;
mod client;
mod components;
mod delay;
mod http;
mod issuer;
mod languages;
mod mock;
mod operator;
mod poster;
mod postgres;
mod process;
mod project;
mod proxy;
mod publish;
mod sandbox;
mod server;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use certificates::Certificates;
pub use client::Client;
pub use components::{component, component_around};
pub use delay::Delay;
pub use http::{Reply, request};
pub use issuer::Issuer;
pub use languages::{
    build_handler, build_handler_after, build_handler_with, for_authors, go_test, run_natively,
};
pub use mock::{Mock, PATIENT_RETRIES, serve};
pub use operator::Deletion;
pub use poster::{HOOK_SECRET, Poster, github_signature, post_request, signed_request};
pub use postgres::{PASSWORD, PgBouncer, Postgres, url_at};
pub use process::{Process, peak_mebibytes};
pub use project::{Project, Rig, Run, STREAMS, config_of_p, pipeline};
pub use proxy::Proxy;
pub use sandbox::Sandbox;
pub use server::{AS_APP, Cluster, Monitor, Port, Server, Version, denying};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
pub const CADDIS: &str = env!("CARGO_BIN_EXE_caddis");
pub const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
pub const PATIENCE: Duration = Duration::from_secs(60);
/// For what must not wait out a default delay: less than the longest one between probes.
pub const PROMPTLY: Duration = Duration::from_secs(12);

/// Serves the tests' own clients, proxies and mocks, so that tests read as plain code.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// The path of a built handler: `unruly`, or one of the plugins.
pub fn guest(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let built = Command::new("make").args(["-s", "guests"]).current_dir(ROOT).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        Path::new(SCRATCH).with_file_name("wasm32-wasip2").join("release")
    });
    FOLDER.join(format!("{name}.wasm"))
}

/// Polls until there is a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_up_to(PATIENCE, what, probe)
}

#[track_caller]
pub fn wait_up_to<T>(patience: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Runs cases that mostly wait, each on a thread whose name shows the case if it fails.
pub fn side_by_side<T: Debug + Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            let thread = std::thread::Builder::new().name(format!("{case:?}"));
            thread.spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(!text.contains(part), "{part:?} is in:\n{text}");
}
