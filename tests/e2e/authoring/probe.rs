//! A language's probe as a real component, under `caddis dev` and default limits.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::cases::{Case, Ending};
use crate::support::*;

pub struct Language {
    /// Each of the probe's files in `tests/languages`, and its name in a failure.
    pub sources: &'static [(&'static str, &'static str)],
    pub has_exceptions: bool,
}

pub struct Probe {
    pub project: Project,
    pub nats: Client,
    pub dev: Process,
    pub mock: Mock,
    pub database: Postgres,
    language: Language,
}

fn config(handler: &Path, mock: &Mock, database: &Postgres) -> String {
    let counting = format!("config.greeting = \"Hi\"\nallow.kv = [\"counts\"]\n{}", mock.grant());
    let keeping = "order.key = \"json:/key\"\nstate.max_value = 4\n";
    let batch = "batch = { size = 3, wait = \"20s\" }";
    let pipelines = [
        ("p", counting.clone()),
        ("reused", format!("instance = \"reuse\"\n{counting}")),
        ("keeper", format!("{keeping}timers = true\nallow.request = [\"prices.>\"]")),
        ("batched", format!("{keeping}config.batch = \"yes\"\n{batch}")),
        ("singly", batch.into()),
        ("values", "allow.sql = [\"main\"]\nonce = false".into()),
    ];
    let common = format!(
        "handler = {handler:?}\nretry.max_attempts = 1\nallow.publish = [\"out.>\", \"kept.>\"]"
    );
    let pipelines = pipelines.map(|(name, own)| pipeline(name, &format!("{common}\n{own}")));
    let streams = STREAMS.replace("\"out.>\"", "\"out.>\", \"kept.>\"");
    format!("{streams}{}[buckets.counts]\n{}", pipelines.concat(), database.table())
}

/// `dev` keeps its server's files in a temporary folder.
fn private_url(temporary: &Path) -> String {
    let files = walkdir::WalkDir::new(temporary).max_depth(2).into_iter().flatten();
    let mut paths = files.map(walkdir::DirEntry::into_path);
    let ports = fs::read(paths.find(|it| it.extension() == Some("ports".as_ref())).unwrap());
    serde_json::from_slice::<Value>(&ports.unwrap()).unwrap()["nats"][0].as_str().unwrap().into()
}

fn show(output: &async_nats::Message) -> String {
    let headers = output.headers.iter().flat_map(|headers| headers.iter());
    let headers = headers.map(|(name, values)| format!("{name}:{} ", values[0]));
    let is_handlers = |it: &String| !it.starts_with("Nats-") && !it.starts_with("Caddis-");
    let mut headers = Vec::from_iter(headers.filter(is_handlers));
    headers.sort();
    format!("{} {}{}", output.subject, headers.concat(), str::from_utf8(&output.payload).unwrap())
}

impl Probe {
    pub fn start(language: Language, handler: &Path) -> Self {
        let (mock, database) = (Mock::start(), Postgres::start(""));
        let project = Project::new(&config(handler, &mock, &database));
        let temporary = project.path("");
        let project = project
            .with("NATS_SERVER", Version::Newest.program().to_str().unwrap())
            .with("TMPDIR", temporary.to_str().unwrap());
        let mut dev = project.spawn("dev");
        wait_up_to(Duration::from_secs(300), "it to compile", || {
            assert!(dev.is_running(), "{}", dev.log());
            dev.log().contains("ready;").then_some(())
        });
        let url = private_url(&temporary);
        let (nats, project) = (Client::connect(&url), project.with("NATS_URL", &url));
        Self { project, nats, dev, mock, database, language }
    }

    /// Sends an order that has one output, and returns that.
    pub fn answer(&self, pipeline: &str, order: &Value) -> Value {
        let before = self.nats.count("OUT");
        self.nats.publish(&format!("in.{pipeline}"), order.to_string());
        self.nats.wait_for_count("OUT", before + 1);
        serde_json::from_slice(&self.nats.read("OUT")[before].payload).unwrap()
    }

    pub fn check(&self, case: &Case) {
        println!("{case:?}");
        let (outputs, letters) = (self.nats.count("OUT"), self.project.dead_letters(0).len());
        let subject = format!("in.{}", case.pipeline);
        for payload in &case.payloads {
            if case.headers.is_empty() {
                self.nats.publish(&subject, payload.as_str());
            } else {
                // The tests' client does not keep the order of headers.
                let publish = format!("publish {subject} -H {}", case.headers.replace(' ', " -H "));
                self.project.caddis_with_input(&publish, payload.as_bytes()).succeeded();
            }
        }
        self.nats.wait_until_settled("IN", case.pipeline);
        let letters =
            self.project.dead_letters(letters + case.dead_letters.len()).split_off(letters);
        assert_eq!(letters.len(), case.dead_letters.len(), "{letters:?}");
        letters.iter().zip(&case.dead_letters).for_each(|(it, row)| self.check_letter(it, *row));

        self.nats.wait_for_count("OUT", outputs + case.outputs.len());
        let mut outputs = self.nats.read("OUT").split_off(outputs);
        outputs.sort_by_key(|output| output.subject.to_string());
        let mut shown = Vec::from_iter(outputs.iter().map(show));
        // The messages of a batch have no order among them.
        if case.pipeline == "batched" {
            shown.sort();
        }
        let sequence = self.nats.stream("IN")["state"]["last_seq"].to_string();
        let expected = case.outputs.iter().map(|output| output.replace("SEQUENCE", &sequence));
        assert_eq!(shown, Vec::from_iter(expected));
    }

    fn check_letter(&self, letter: &Value, (ending, line, part): (Ending, &str, &str)) {
        let expected = match (ending, self.language.has_exceptions) {
            (Ending::Stated(cause, code), _) => [cause, code],
            (_, true) => ["retry", "exception"],
            (Ending::Plain, false) => ["retry", ""],
            (Ending::Crash, false) => ["trap", "panic"],
        };
        assert_eq!(json!([letter["cause"], letter["code"]]), json!(expected), "{letter}");
        let (reason, place) = (letter["reason"].as_str().unwrap(), self.place_of(line));
        assert_has(reason, part);
        assert!(reason.ends_with(&format!(" (at {place})")), "{reason:?} does not name {place}");
        let mark = format!(" is dead letter {}; ", letter["seq"]);
        let printed = wait_for(&mark, || {
            let log = self.dev.log();
            Some(log.split_once(&mark)?.1.split_once('\n')?.0.to_owned())
        });
        assert_has(printed, &format!(" (at {place})"));
        if matches!(ending, Ending::Crash) {
            let whole = self.project.whole(letter);
            let file = place.split(':').next().unwrap();
            assert_has(format!("{}{}", whole["backtrace"], whole["guest_output"]), file);
        }
    }

    /// The first line that ends in `fails: WORD`.
    fn place_of(&self, word: &str) -> String {
        let find = |(source, name): &(&str, &str)| {
            let text = fs::read_to_string(format!("{ROOT}/tests/languages/{source}")).unwrap();
            let index = text.lines().position(|line| line.ends_with(&format!(" fails: {word}")))?;
            Some(format!("{name}:{}", index + 1))
        };
        self.language.sources.iter().find_map(find).expect(word)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.dev.stop();
        }
    }
}
