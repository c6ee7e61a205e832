//! Builds handlers in Python and JavaScript, as their authors would.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Project, ROOT, SCRATCH};

/// A new project in `made/`, with this handler.
fn project_with(extension: &str, handler: &str) -> Project {
    let (project, language) = (Project::new(""), if extension == "py" { "python" } else { "js" });
    project.caddis(&format!("new made --lang {language}")).succeeded();
    project.write(&format!("made/src/handler.{extension}"), handler);
    project
}

/// Runs a script beside a new project's library, as a unit test would, and returns what it printed.
#[track_caller]
pub fn run_natively(extension: &str, script: &str) -> String {
    let project = project_with(extension, script);
    let mut command = project.command(if extension == "py" { "python3" } else { "node" });
    let ran = command.arg(format!("made/src/handler.{extension}")).output().unwrap();
    let printed = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    assert!(ran.status.success(), "{printed}");
    printed
}

/// `source` is a file of the repository, which takes the place of a new project's handler.
pub fn build_handler(source: &str) -> PathBuf {
    let source = Path::new(ROOT).join(source);
    let extension = source.extension().unwrap().to_str().unwrap();
    let project = project_with(extension, &fs::read_to_string(&source).unwrap());
    let built =
        project.command("sh").arg("build.sh").current_dir(project.path("made")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let kept = Path::new(SCRATCH).join(source.with_added_extension("wasm").file_name().unwrap());
    fs::copy(project.path("made/handler.wasm"), &kept).unwrap();
    kept
}
