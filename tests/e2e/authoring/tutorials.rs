//! Follows each tutorial: runs its `sh` blocks, saves its sources, and looks for its `text` blocks.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::support::*;

const LONGEST_BUILD: Duration = Duration::from_secs(600);

struct Author {
    dev: Option<Process>,
    project: Project,
    folder: PathBuf,
    printed: String,
}

impl Author {
    fn follow(page: &str) -> Self {
        let project = for_authors()
            // Spares later runs the SDK's dependencies.
            .with("CARGO_BUILD_BUILD_DIR", &format!("{SCRATCH}/tutorial"));
        let mut author =
            Self { dev: None, folder: project.path(""), project, printed: String::new() };
        let text = fs::read_to_string(format!("{ROOT}/docs/{page}")).unwrap();
        let tutorial = text.split("\n## ").find(|part| part.starts_with("Tutorial")).unwrap();
        for block in tutorial.split("```").skip(1).step_by(2) {
            match block.split_once('\n').unwrap() {
                ("sh", "caddis dev\n") => {
                    author.dev = Some(Process::spawn(author.command(CADDIS).arg("dev")));
                    author.wait_for_dev("ready;", 1);
                }
                ("sh", script) => assert!(author.shell(script), "{script}{}", author.printed),
                ("text", lines) => lines.lines().for_each(|line| {
                    wait_until(line, || {
                        author.printed.contains(line) || author.log().contains(line)
                    });
                }),
                (_, source) => {
                    let file = source.lines().next().unwrap().split(' ').nth(1).unwrap();
                    author.save(file, source, " reloaded ");
                }
            }
        }
        assert_has(&author.printed, "cases passed");
        author
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.project.command(program);
        command.current_dir(&self.folder).env_remove("CARGO_TARGET_DIR");
        command
    }

    fn shell(&mut self, script: &str) -> bool {
        let place = self.project.path("place");
        let output = self
            .command("sh")
            .args(["-ec", &format!("{script}\nprintf %s \"$PWD\" >{place:?}")])
            .output()
            .unwrap();
        self.printed += &String::from_utf8_lossy(&[output.stdout, output.stderr].concat());
        self.folder = fs::read_to_string(place).map_or(self.folder.clone(), PathBuf::from);
        output.status.success()
    }

    fn log(&self) -> String {
        self.dev.as_ref().map(Process::log).unwrap_or_default()
    }

    fn wait_for_dev(&mut self, part: &str, times: usize) {
        wait_up_to(LONGEST_BUILD, part, || {
            assert!(self.dev.as_mut().unwrap().is_running());
            let log = self.log();
            assert!(
                part.contains("failed")
                    || !log.lines().last().unwrap_or_default().contains("fix it, and save"),
                "{log}"
            );
            (log.matches(part).count() >= times).then_some(())
        });
    }

    fn save(&mut self, file: &str, source: &str, then: &str) {
        let before = self.log().matches(then).count();
        fs::write(self.folder.join(file), source).unwrap();
        self.wait_for_dev(then, before + 1);
    }

    /// A handler for one message also takes a batch.
    fn turn_on_batches(&mut self) {
        let config = fs::read_to_string(self.folder.join("config.toml")).unwrap();
        self.save("config.toml", &(config + "batch.size = 2\n"), " reloaded ");
        let names = r#"printf '{"name": "Mary"}\n{"name": "Joan"}\n'"#;
        assert!(self.shell(&format!("{names} | caddis publish names.new --lines")));
        ["Hello, Mary", "Hello, Joan"].iter().for_each(|part| self.wait_for_dev(part, 1));
    }

    /// The compiler's message is shown, and the old version goes on.
    fn make_a_mistake_in(&mut self, file: &str) {
        let before = self.log().len();
        self.save(file, "this is ( no program\n", "the build failed");
        assert_has(&self.log()[before..], file);
        assert!(self.shell("echo '{\"name\": \"Grace\"}' | caddis publish names.new"));
        self.wait_for_dev("Hello, Grace", 1);
        assert!(!self.shell("caddis test"), "it tested the old build");
    }
}

impl Drop for Author {
    fn drop(&mut self) {
        // A kill would leave its build and its server's data.
        if !std::thread::panicking() {
            self.dev.iter_mut().for_each(Process::stop);
        }
    }
}

#[test]
fn rust() {
    let mut author = Author::follow("rust.md");
    assert_has(&author.printed, "test result: ok. 1 passed");
    author.make_a_mistake_in("src/lib.rs");

    let panics = "#[caddis_sdk::handler]\nfn handle(message: caddis_sdk::Message) -> caddis_sdk::Result<()> {\n    \
                  assert_eq!(message.payload.len(), 7);\n    Ok(())\n}\n";
    author.save("src/lib.rs", panics, " reloaded ");
    let config = fs::read_to_string(author.folder.join("config.toml")).unwrap();
    author.save("config.toml", &(config + "retry.max_attempts = 1\n"), " reloaded ");
    assert!(author.shell("caddis publish names.new sample.json"));
    author.wait_for_dev("is dead letter 2", 1);
    assert!(!author.shell("caddis invoke --dlq 2"));
    assert_has(&author.printed, "greeter/src/lib.rs:3");
}

#[test]
fn python() {
    let mut author = Author::follow("python.md");
    // Each language's runner succeeds when it finds no test.
    assert_has(&author.printed, "Ran 3 tests");
    author.turn_on_batches();
    author.make_a_mistake_in("src/handler.py");
}

#[test]
fn javascript() {
    let mut author = Author::follow("javascript.md");
    assert_has(&author.printed, " pass 3");
    author.turn_on_batches();
    author.make_a_mistake_in("src/handler.js");
}

#[test]
fn typescript() {
    let mut author = Author::follow("typescript.md");
    assert_has(&author.printed, " pass 2");

    // The bundler alone would take these.
    let source = fs::read_to_string(author.folder.join("src/handler.ts")).unwrap();
    for (right, wrong) in [("{ greeting: `", "{ greting: `"), ("?.title", "?.titel")] {
        assert_has(&source, right);
        let before = author.log().len();
        author.save("src/handler.ts", &source.replace(right, wrong), "the build failed");
        assert_has(&author.log()[before..], "src/handler.ts(");
    }
}

#[test]
fn go() {
    let mut author = Author::follow("go.md");
    assert_has(&author.printed, "PASS\nok");
    assert!(!author.printed.contains("no tests to run"));
    author.save("data.go", "package main\nimport \"os\"\nvar read = os.ReadFile\n", " reloaded ");
    assert_has(author.log(), "warning: data.go:3:12: os.ReadFile: a handler has no files");
    author.make_a_mistake_in("handler.go");
    assert!(!author.shell("caddis build"));
}
