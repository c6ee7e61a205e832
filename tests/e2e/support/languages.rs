//! Builds handlers in Go, Python, JavaScript and TypeScript, as their authors would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{CADDIS, Project, ROOT, SCRATCH, Version};

/// An empty folder, with `caddis` and `go` on PATH.
pub fn for_authors() -> Project {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let go = Command::new(format!("{ROOT}/scripts/go")).output().unwrap();
        assert!(go.status.success(), "{}", String::from_utf8_lossy(&go.stderr));
        let (go, caddis) = (String::from_utf8(go.stdout).unwrap(), Path::new(CADDIS).parent());
        format!("{}:{}:{}", caddis.unwrap().display(), go.trim(), std::env::var("PATH").unwrap())
    });
    Project::new("")
        .with("PATH", &PATH)
        .with("NATS_SERVER", Version::Newest.program().to_str().unwrap())
        // With these, every project and scripts/lint-languages share what Go has compiled.
        .with("GOCACHE", &format!("{SCRATCH}/cache/go-build"))
        .with("GOFLAGS", "-trimpath")
        .with("CGO_ENABLED", "0")
}

/// Runs a test file beside a handler in a new project, and returns what `go test` printed.
#[track_caller]
pub fn go_test(handler: &str, tests: &str) -> String {
    let project = project_with("go", handler);
    project.write("made/handler_test.go", tests);
    // The lint step vets.
    printed_by(
        project.command("go").args(["test", "-v", "-vet=off"]).current_dir(project.path("made")),
    )
}

#[track_caller]
fn printed_by(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    let printed = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    assert!(ran.status.success(), "{printed}");
    printed
}

/// A new project in `made/`, with this handler.
fn project_with(extension: &str, handler: &str) -> Project {
    let (project, language) = (for_authors(), if extension == "py" { "python" } else { extension });
    project.caddis(&format!("new made --lang {language}")).succeeded();
    let folder = if extension == "go" { "made" } else { "made/src" };
    project.write(&format!("{folder}/handler.{extension}"), handler);
    project
}

/// Runs a script beside a new project's library, as a unit test would, and returns what it printed.
#[track_caller]
pub fn run_natively(extension: &str, script: &str) -> String {
    let project = project_with(extension, script);
    let mut command = project.command(if extension == "py" { "python3" } else { "node" });
    printed_by(command.arg(format!("made/src/handler.{extension}")))
}

/// `source` is a file of the repository, which takes the place of a new project's handler.
pub fn build_handler(source: &str) -> PathBuf {
    build_handler_with(source, &[])
}

/// The `others` go beside the handler, in `src/`.
pub fn build_handler_with(source: &str, others: &[&str]) -> PathBuf {
    build_handler_after(source, |project| {
        for other in others.iter().map(|other| Path::new(ROOT).join(other)) {
            fs::copy(&other, project.path("made/src").join(other.file_name().unwrap())).unwrap();
        }
    })
}

/// `edit` may change the project, which is in `made/`.
pub fn build_handler_after(source: &str, edit: impl FnOnce(&Project)) -> PathBuf {
    let source = Path::new(ROOT).join(source);
    let extension = source.extension().unwrap().to_str().unwrap();
    let project = project_with(extension, &fs::read_to_string(&source).unwrap());
    edit(&project);
    // `tsc` would check the unit tests of the handler that has gone.
    fs::remove_dir_all(project.path("made/tests")).unwrap();
    printed_by(project.command("sh").arg("build.sh").current_dir(project.path("made")));
    let kept = Path::new(SCRATCH).join(source.with_added_extension("wasm").file_name().unwrap());
    fs::copy(project.path("made/handler.wasm"), &kept).unwrap();
    kept
}
