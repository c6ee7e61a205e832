//! The dead-letter commands, beside a native client that reads the letters' headers.
//!
//! BENCH_LETTERS sets how many small letters there are. BENCH_OTHER names another build of Caddis,
//! whose `replay --all` is then timed too.

use std::collections::HashMap;
use std::io::{Read as _, Write as _};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use memchr::{memchr, memmem};
use serde_json::{Value, json};

use crate::stage::{Stage, Worker, table};
use crate::support::*;

const LARGE_BYTES: usize = 100_000;
/// One letter in this many has another cause.
const RARE: usize = 1_000;
const TOKEN: &str = "the-token-of-the-benchmark";

pub fn a_million() {
    let count = std::env::var("BENCH_LETTERS").map_or(1_000_000, |count| count.parse().unwrap());
    Letters::new(count, 0).time_all();
    Letters::new((count / 200).max(RARE), LARGE_BYTES).time_all();
}

struct Letters {
    stage: Stage,
    bytes: usize,
}

impl Letters {
    fn new(count: usize, bytes: usize) -> Self {
        let stage = Stage::with("consume", count, |number| {
            let script = if number % RARE == RARE / 2 { "retry" } else { "reject no" };
            format!("{script} #{}", "x".repeat(bytes)).into()
        });
        Self { stage, bytes }
    }

    fn time_all(&self) {
        let (all, nats) = (self.stage.messages, &self.stage.rig.nats);
        let title = format!("{all} dead letters with {} bytes of padding", self.bytes);
        table(&title, &["What", "Letters", "Seconds", "Peak MiB"]);
        self.fill(all);
        let native = (0..3).map(|_| read_headers(&self.stage.rig, all)).min().unwrap();
        row("a native client reads the headers", all, native, None);
        for (arguments, letters) in [
            ("summary", all),
            ("list --cause retry", all / RARE),
            ("export --all --cause retry", all / RARE),
            ("list --limit 20", 20),
            ("show 500", 1),
            ("list", all),
            ("list --json", all),
            ("export --all", all),
        ] {
            self.time(CADDIS, arguments, letters);
        }
        self.time_console(all);
        self.time(CADDIS, "replay --all --yes", all);
        assert_eq!((nats.count("CADDIS_REPLAY"), nats.count("CADDIS_DLQ")), (all, 0));
        if let Ok(other) = std::env::var("BENCH_OTHER") {
            self.fill(all);
            self.time(&other, "replay --all --yes", all);
        }

        // The rare letters stay, so these delete from the middle of the stream.
        let some = all.min(100_000);
        for arguments in ["replay --all --yes --cause reject", "drop --all --yes --cause reject"] {
            self.fill(some);
            self.time(CADDIS, arguments, some - some / RARE);
            assert_eq!(nats.count("CADDIS_DLQ"), some / RARE);
        }
        self.fill(some);
        self.time(CADDIS, "drop --all --yes", some);
        assert_eq!(nats.count("CADDIS_DLQ"), 0);
        self.fill(some);
        self.time_redrive(some);
    }

    /// Leaves this many letters, in new streams.
    fn fill(&self, count: usize) {
        for stream in ["CADDIS_DLQ", "CADDIS_REPLAY"] {
            self.stage.rig.nats.try_api(&format!("STREAM.DELETE.{stream}"), Value::Null);
        }
        self.stage.lap(rejecting(""), count, "");
    }

    fn time(&self, program: &str, arguments: &str, letters: usize) {
        let (took, peak) = time_command(&self.stage.rig, program, &format!("dlq {arguments}"));
        let whose = if program == CADDIS { "" } else { ", by the other build" };
        row(&format!("`dlq {arguments}`{whose}"), letters, took, peak);
    }

    /// Starts a host that has no message left to handle.
    fn idle_host(&self, settings: &str, more_config: &str) -> Process {
        let host = self.stage.start(rejecting(settings), 0, more_config);
        host.wait_for_log("INFO running");
        host
    }

    fn time_console(&self, letters: usize) {
        let port = Port::reserve();
        let admin = format!("[admin]\nlisten = \"127.0.0.1:{}\"\ntoken = {TOKEN:?}", port.number);
        let mut host = self.idle_host("", &admin);
        let (began, sign_in) = (Instant::now(), format!("Authorization: Bearer {TOKEN}"));
        let whole = format!("1–50 of {}", caddis::model::text::grouped(letters as u64));
        wait_until("the console to read them", || {
            request(port.number, "GET /letters", &[&sign_in], "").unwrap().text().contains(&whole)
        });
        row("the console's first page", letters, began.elapsed(), peak_mebibytes(host.id()));
        host.stop();
    }

    /// The pipeline is paused, so that the time is that of the redrive alone.
    fn time_redrive(&self, letters: usize) {
        self.stage.rig.caddis("pause p").succeeded();
        let redrive = r#"redrive = { initial_delay = "1s", causes = ["reject", "retry"] }"#;
        std::thread::sleep(Duration::from_secs(1));
        let (host, began) = (self.idle_host(redrive, ""), Instant::now());
        wait_until("the redrive", || self.stage.rig.nats.count("CADDIS_DLQ") == 0);
        row("a host's redrive", letters, began.elapsed(), peak_mebibytes(host.id()));
    }
}

/// With its peak memory in MiB.
pub fn time_command(rig: &Rig, program: &str, arguments: &str) -> (Duration, Option<f64>) {
    let mut command = rig.command(program);
    command.args(arguments.split(' ')).stdout(Stdio::null()).stderr(Stdio::piped());
    let (began, mut peak) = (Instant::now(), None);
    let mut child = command.spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        peak = peak_mebibytes(child.id()).or(peak);
        std::thread::sleep(Duration::from_millis(5));
    }
    let (took, output) = (began.elapsed(), child.wait_with_output().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (took, peak)
}

fn rejecting(settings: &str) -> Worker {
    let handler = guest("unruly");
    let all =
        format!("handler = {handler:?}\ninstance = \"reuse\"\nretry.max_attempts = 1\n{settings}");
    Worker::Caddis("", all.leak())
}

fn row(what: &str, letters: usize, took: Duration, peak: Option<f64>) {
    let peak = peak.map(|peak| format!("{peak:.0}")).unwrap_or_default();
    println!("| {what} | {letters} | {:.2} | {peak} |", took.as_secs_f64());
}

/// Counts the letters by cause.
fn read_headers(rig: &Rig, letters: usize) -> Duration {
    let cause = memmem::Finder::new("Caddis-Cause: ");
    let mut causes: HashMap<Vec<u8>, usize> = HashMap::new();
    let took = read_natively(rig, "CADDIS_DLQ", letters, true, |block| {
        let value = &block[cause.find(block).unwrap() + cause.needle().len()..];
        let value = &value[..memchr(b'\r', value).unwrap()];
        match causes.get_mut(value) {
            Some(count) => *count += 1,
            None => _ = causes.insert(value.into(), 1),
        }
    });
    assert_eq!(causes[&b"retry"[..]], letters / RARE);
    took
}

/// As fast as we can make it: a bare socket, a consumer with no acks, two pulls under way, and no copy
/// of a message.
pub fn read_natively(
    rig: &Rig,
    stream: &str,
    messages: usize,
    headers_only: bool,
    mut visit: impl FnMut(&[u8]),
) -> Duration {
    const PULL: usize = 10_000;
    let began = Instant::now();
    let config = json!({
        "durable_name": "native", "ack_policy": "none", "headers_only": headers_only, "mem_storage": true
    });
    rig.nats.put_consumer(stream, config);
    let mut socket = TcpStream::connect(("127.0.0.1", rig.server.port.number)).unwrap();
    socket.set_nodelay(true).unwrap();
    let batch = PULL.to_string();
    let pull =
        format!("PUB $JS.API.CONSUMER.MSG.NEXT.{stream}.native r {}\r\n{batch}\r\n", batch.len());
    let hello = r#"CONNECT {"verbose":false,"headers":true}"#;
    socket.write_all(format!("{hello}\r\nSUB r 1\r\n{pull}{pull}").as_bytes()).unwrap();

    let (mut buffer, mut filled, mut read) = (vec![0; 1 << 20], 0, 0);
    while read < messages {
        let more = socket.read(&mut buffer[filled..]).unwrap();
        assert!(more > 0, "the server hung up");
        filled += more;
        let mut rest = &buffer[..filled];
        while let Some(end) = memchr(b'\n', rest) {
            let (line, after) = (&rest[..end - 1], &rest[end + 1..]);
            if !line.starts_with(b"HMSG") && !line.starts_with(b"MSG") {
                if line == b"PING" {
                    socket.write_all(b"PONG\r\n").unwrap();
                }
                rest = after;
                continue;
            }
            let digits = line.rsplit(|byte| *byte == b' ').next().unwrap();
            let size: usize = str::from_utf8(digits).unwrap().parse().unwrap();
            let Some((block, next)) = after.split_at_checked(size + 2) else { break };
            visit(block);
            read += 1;
            if read % PULL == 0 {
                socket.write_all(pull.as_bytes()).unwrap();
            }
            rest = next;
        }
        let left = rest.len();
        buffer.copy_within(filled - left..filled, 0);
        filled = left;
    }
    let took = began.elapsed();
    rig.nats.api(&format!("CONSUMER.DELETE.{stream}.native"), Value::Null);
    took
}
