//! The one table of cases that every language's probe must pass. The probes are in `tests/languages`.

use serde_json::json;

use Ending::{Crash, Plain, Stated};

/// Each kind of number that a double changes or prints otherwise, and strings that look like them.
const NUMBERS: &str = r#"{"a":[1800000000000000001,-123456789012345678901234567890,1.50,1.0,1E3,-0,-0.0],"b":{"c":1e400,"d":1e-400,"e":0.12345678901234567890123,"f":0.10000000000000001},"\":1.0,":"\\","g":[7,2.5,null,true],"h":[1.5,1.500,100000000000000000001,100000000000000000002]}"#;

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    /// A cause and a code.
    Stated(&'static str, &'static str),
    /// An error of the language's own, which is returned or thrown.
    Plain,
    /// A panic, or the exception that stands for one.
    Crash,
}

#[derive(Debug, Default)]
pub struct Case {
    pub pipeline: &'static str,
    pub headers: &'static str,
    pub payloads: Vec<String>,
    /// Each as `subject headers payload`, by subject. `SEQUENCE` stands for the last input's.
    pub outputs: Vec<String>,
    /// Each with the word after `fails:` on the line that it must name, and a part of its reason.
    pub dead_letters: Vec<(Ending, &'static str, &'static str)>,
}

pub fn send(pipeline: &'static str, payloads: &[impl ToString]) -> Case {
    Case {
        pipeline,
        payloads: payloads.iter().map(ToString::to_string).collect(),
        ..Case::default()
    }
}

pub fn ask(pipeline: &'static str, words: &[&str]) -> Case {
    send(pipeline, &Vec::from_iter(words.iter().map(|word| json!({ "key": "é 1", "do": word }))))
}

impl Case {
    fn with(self, headers: &'static str) -> Self {
        Self { headers, ..self }
    }

    pub fn gives(self, outputs: &[&str]) -> Self {
        Self { outputs: outputs.iter().map(ToString::to_string).collect(), ..self }
    }

    pub fn fails(mut self, ending: Ending, line: &'static str, reason: &'static str) -> Self {
        self.dead_letters.push((ending, line, reason));
        self
    }
}

/// Later cases build on the state of earlier ones. `origin` is that of an HTTP server.
pub fn table(origin: &str) -> Vec<Case> {
    [outputs(origin), failures(), state_and_timers(), batches()].into_iter().flatten().collect()
}

fn outputs(origin: &str) -> Vec<Case> {
    let items = r#"[{"id": 1800000000000000001}, {"id": 1800000000000000002}]"#;
    let numbers = format!(r#"{{"do":"numbers", "kept":{NUMBERS}, "items":{items}, "price":1.20}}"#);
    let ids = r#"[{"id":1800000000000000002},{"id":1800000000000000001}]"#;
    vec![
        ask("p", &["none", "speak"]),
        ask("p", &["many"]).gives(&["out.many Kind:first a", "out.many b"]),
        ask("p", &["count"]).gives(&["out.count 1"]),
        ask("p", &["count"]).gives(&["out.count 2"]),
        ask("p", &["echo"]).with("X-Who:me").gives(&[r#"out.echo ["in.p","me","Hi"]"#]),
        ask("p", &["fields"]).with("A:é€😀 B:").gives(&[
            r#"out.fields A:é€😀 B: [32,"IN",SEQUENCE,true,null,1,0,[["A","é€😀"],["B",""]]]"#,
            "out.é ",
        ]),
        send("p", &[json!({ "do": "fetch", "url": format!("{origin}/ok") })])
            .gives(&[r#"out.fetched POST {"q":1}"#]),
        send("p", &[numbers])
            .gives(&[&format!(r#"out.numbers [{NUMBERS},{ids},[2.4,"1800000000000000002",1.8]]"#)]),
    ]
}

fn failures() -> Vec<Case> {
    let failing = |word, ending, reason| ask("p", &[word]).fails(ending, word, reason);
    vec![
        failing("retry", Stated("retry", "asked"), "as asked"),
        failing("reject", Stated("reject", "asked"), "as asked"),
        failing("long", Stated("reject", ""), "so long so long"),
        failing("plain", Plain, "the kettle is empty"),
        // The standard library's error, in a helper.
        failing("foreign", Plain, ""),
        failing("crash", Crash, ""),
        // After an `await`, or in a goroutine.
        failing("later", Crash, "it failed later"),
        failing("conflict", Stated("retry", "kv-conflict"), "another write came first"),
        failing("modify", Stated("retry", "kv-invalid"), "no key"),
        failing("timers", Stated("retry", "timers-denied"), "a timer"),
        ask("p", &["add"]).fails(Stated("retry", "state-denied"), "state", "the key's state"),
        send("p", &["no JSON"]).fails(Stated("reject", "invalid-json"), "json", "expected JSON"),
        send("p", &[json!({ "do": "ask", "subject": "stock.tea" })]).fails(
            Stated("retry", "request-denied"),
            "ask",
            "stock.tea",
        ),
    ]
}

fn state_and_timers() -> Vec<Case> {
    let add = |n: i32| json!({ "key": "é 1", "do": "add", "n": n });
    vec![
        send("keeper", &[add(2), add(-1), add(3), add(10_000)])
            .gives(&["kept.sum 2", "kept.sum 5"])
            .fails(Stated("reject", "asked"), "negative", "as asked")
            .fails(Stated("retry", "state-invalid"), "set-state", "max_value"),
        ask("keeper", &["clear"]),
        send("keeper", &[add(7)]).gives(&["kept.sum 7"]),
        ask("keeper", &["timers"])
            .gives(&["kept.later Kind:late é", r#"kept.reminded ["é 1","ü %",1.5,"note",7]"#]),
    ]
}

/// Each success also tells the size of its batch.
fn batches() -> Vec<Case> {
    let batch = |orders: [(&str, i32); 3]| {
        let order = |(key, (word, n))| json!({ "key": key, "do": word, "n": n });
        send("batched", &Vec::from_iter(["a", "b", "c"].into_iter().zip(orders).map(order)))
    };
    let (none, shared) = (("none", 0), Stated("retry", "asked"));
    vec![
        batch([("add", 1), ("add", -1), ("add", 3)])
            .gives(&["kept.sum 1", "kept.sum 3", "out.size 3", "out.size 3"])
            .fails(Stated("reject", "asked"), "negative", "as asked"),
        batch([("add", 1), ("add", 4), ("list", 0)])
            .gives(&["kept.sum 2", "kept.sum 4", "out.size 3", "out.size 3"])
            .fails(Plain, "list", "only listed"),
        batch([none, ("share", 0), none])
            .fails(shared, "share", "for all")
            .fails(shared, "share", "for all")
            .fails(shared, "share", "for all"),
        batch([none, ("spoil", 0), none]).gives(&["out.size 1", "out.size 1"]).fails(
            Crash,
            "spoil",
            "the batch is spoilt",
        ),
        batch([none, ("overfill", 0), none]).gives(&["out.size 1", "out.size 1"]).fails(
            Stated("retry", "state-invalid"),
            "overfill",
            "max_value",
        ),
    ]
}
