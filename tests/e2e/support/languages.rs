//! Builds handlers in Python and JavaScript, as their authors would.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Project, ROOT, SCRATCH};

/// `source` is a file of the repository, which takes the place of a new project's handler.
pub fn build_handler(source: &str) -> PathBuf {
    let (source, project) = (Path::new(ROOT).join(source), Project::new(""));
    let extension = source.extension().unwrap().to_str().unwrap();
    let language = if extension == "py" { "python" } else { "js" };
    project.caddis(&format!("new made --lang {language}")).succeeded();
    fs::copy(&source, project.path(&format!("made/src/handler.{extension}"))).unwrap();
    let built =
        project.command("sh").arg("build.sh").current_dir(project.path("made")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let kept = Path::new(SCRATCH).join(source.with_added_extension("wasm").file_name().unwrap());
    fs::copy(project.path("made/handler.wasm"), &kept).unwrap();
    kept
}
