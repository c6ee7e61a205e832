//! What works in a handler's unit tests works in the sandbox, or the build says why not.

use std::fs;

use serde_json::Value;

use crate::support::*;

struct Author(Project);

impl Author {
    /// A new project, with the sources of `tests/everyday`.
    fn new(language: &str) -> Self {
        let author = Self(Project::new(""));
        author.0.caddis(&format!("new made --lang {language}")).succeeded();
        author.run(&format!("cp -R '{ROOT}/tests/everyday/{language}/src' .")).unwrap();
        author
    }

    /// What the command printed, or its complaint.
    fn run(&self, script: &str) -> Result<String, String> {
        let mut command = self.0.command("sh");
        let ran = command.args(["-c", script]).current_dir(self.0.path("made")).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if ran.status.success() { Ok(text(ran.stdout)) } else { Err(text(ran.stderr)) }
    }

    fn gives_the_same_as(&self, native: &str) {
        self.run("sh build.sh").unwrap();
        let expected: Value = serde_json::from_str(&self.run(native).unwrap()).unwrap();
        let invoked = self.0.caddis("invoke made/handler.wasm made/sample.json").succeeded().all();
        let output = invoked.lines().find_map(|line| line.split_once("greetings.all "));
        assert_eq!(serde_json::from_str::<Value>(output.unwrap().1).unwrap(), expected);
    }

    #[track_caller]
    fn is_refused(&self, file: &str, source: &str, parts: &[&str]) {
        fs::write(self.0.path("made/src").join(file), source).unwrap();
        let complaint = self.run("sh build.sh").unwrap_err();
        parts.iter().for_each(|part| assert_has(&complaint, part));
    }
}

#[test]
fn python() {
    let author = Author::new("python");
    author
        .run(&format!("cat '{ROOT}/tests/everyday/python/requirements.txt' >>requirements.txt"))
        .unwrap();
    author.gives_the_same_as(".venv/bin/python src/everyday.py");
    author.run("echo 'def pack():\n    import lzma' >src/helper.py").unwrap();
    for (source, reason) in [
        (
            "import orjson",
            "`orjson` needs native code, which cannot run in a component; use `json`",
        ),
        ("def handle(message):\n    import helper", "no `_lzma` inside a component; use `gzip`"),
        (
            "def handle(message):\n    for _ in []:\n        import requests",
            "`requests` needs sockets; use `caddis.http`",
        ),
    ] {
        author.is_refused("handler.py", source, &[reason]);
    }
}

#[test]
fn javascript() {
    let author = Author::new("js");
    // One for an editor does not make it TypeScript.
    author.0.write("made/tsconfig.json", "{}");
    let packages = "date-fns@4.4.0 jose@6.3.1 protobufjs@8.8.1 zod@4.6.7 bcrypt@6.0.0";
    author.run(&format!("npm install --ignore-scripts --no-audit {packages}")).unwrap();
    let native = "import('./src/everyday.js').then(it => it.results()).then(it => console.log(JSON.stringify(it)))";
    author.gives_the_same_as(&format!("node -e \"{native}\""));
    for (source, reason) in [
        ("import fs from 'node:fs'; fs.readFileSync('a');", "src/handler.js needs Node's `fs`"),
        ("import it from 'bcrypt'; it.hash('a');", "the package bcrypt needs native code"),
        ("\n(1.5).toLocaleString('de');", "src/handler.js:2 needs `Intl`"),
        ("'é'.normalize('NFD');", "src/handler.js:1 needs `Intl`"),
    ] {
        let source = format!("{source}\nexport function handle() {{}}");
        author.is_refused("handler.js", &source, &[reason]);
    }
}
