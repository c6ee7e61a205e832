//! `caddis update`

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const RECORD: &str = "made/.caddis-sdk.json";

/// Every file in a folder, by its path there.
fn files(project: &Project, folder: &str) -> BTreeMap<String, String> {
    let root = project.path(folder);
    let entries = walkdir::WalkDir::new(&root).into_iter().map(Result::unwrap);
    let read = |entry: walkdir::DirEntry| {
        let path = entry.path().strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
        (path, fs::read_to_string(entry.path()).unwrap())
    };
    entries.filter(|entry| entry.file_type().is_file()).map(read).collect()
}

/// The folders `rust`, `python` and `js`, as Caddis 0.1.0 made them.
fn first_projects() -> Project {
    let (project, archive) =
        (Project::new(""), format!("{ROOT}/tests/stored/projects-0.1.0.tar.gz"));
    assert!(project.command("tar").args(["-xzf", &archive]).status().unwrap().success());
    project
}

fn edit_record(project: &Project, change: impl FnOnce(&mut Value)) {
    let mut record = serde_json::from_slice(&fs::read(project.path(RECORD)).unwrap()).unwrap();
    change(&mut record);
    project.write(RECORD, record.to_string());
}

#[test]
fn a_project_of_the_first_release_gets_a_new_projects_sdk_and_keeps_the_rest() {
    let project = first_projects();
    // One for an editor does not make it TypeScript.
    project.write("js/tsconfig.json", "{}");
    for (language, sdk, advice, unit_tests) in [
        ("rust", "sdk/", Some("--initial-heap"), None),
        (
            "python",
            "src/caddis/",
            Some("also has:\n  tzdata"),
            Some(("python3 -m unittest", "Ran 3")),
        ),
        ("js", "src/caddis/", None, Some(("node --test", " pass 3"))),
    ] {
        let own = format!("{sdk}mine.txt");
        project.write(&format!("{language}/{own}"), "the author's");
        let before = files(&project, language);
        let planned = project.caddis(&format!("update {language} --dry-run")).text();
        assert_eq!(files(&project, language), before);

        let said = project.caddis(&format!("update {language}")).text();
        assert_has(&said, planned.split_once("This was a dry run").unwrap().0);
        assert_has(&said, advice.unwrap_or("Next: caddis test"));
        assert_eq!(said.contains("is yours to edit"), advice.is_some(), "{said}");

        project.caddis(&format!("new new-{language}/made --lang {language}")).succeeded();
        let roots = [sdk, "wit/", "build.sh", "bundle.config.js", "config.schema", ".caddis-sdk"];
        let is_renewed = |path: &String| roots.iter().any(|root| path.starts_with(root));
        let mut expected = files(&project, &format!("new-{language}/made"));
        expected.retain(|path, _| is_renewed(path));
        for (path, text) in expected.iter().filter(|(path, _)| !path.starts_with('.')) {
            let verb = if before.contains_key(path) { "replaced" } else { "added   " };
            assert_eq!(said.contains(&format!("{verb}  {path}\n")), before.get(path) != Some(text));
        }
        expected.extend(before.into_iter().filter(|(path, _)| !is_renewed(path) || *path == own));
        assert_eq!(files(&project, language), expected);

        if let Some((command, passed)) = unit_tests {
            let script = format!("cd {language} && {command} 2>&1");
            let ran = project.command("sh").args(["-c", &script]).output().unwrap();
            assert_has(String::from_utf8_lossy(&ran.stdout), passed);
            assert!(ran.status.success());
        }
        assert_has(project.caddis(&format!("update {language}")).text(), "already");
    }
}

#[test]
fn an_edit_is_replaced_only_by_force_and_is_then_kept_beside_the_file() {
    let project = first_projects();
    for edited in ["build.sh", "build.sh.orig", "src/caddis/sql.js"] {
        project.write(&format!("js/{edited}"), format!("my {edited}"));
    }
    // Git's other line endings are no edit.
    let before = files(&project, "js");
    project.write("js/wit/handler.wit", before["wit/handler.wit"].replace('\n', "\r\n"));
    let before = files(&project, "js");
    project
        .caddis("update js")
        .fails(1, &["your edits in build.sh, src/caddis/sql.js;", "--force"]);
    assert_eq!(files(&project, "js"), before);

    let said = project.caddis("update js --force").text();
    assert_has(&said, "replaced  build.sh; yours is build.sh.orig.orig\n");
    let after = files(&project, "js");
    assert_eq!(
        ["build.sh.orig", "build.sh.orig.orig", "src/caddis/sql.js.orig"].map(|path| &after[path]),
        ["my build.sh.orig", "my build.sh", "my src/caddis/sql.js"]
    );
    assert_has(&after["build.sh"], "#!/bin/sh");
}

#[test]
fn each_language_is_found_and_only_what_the_sdk_wrote_is_removed() {
    for (language, edited, lost) in [
        ("go", "build.sh", "caddis/kv/kv.go"),
        ("ts", "bundle.config.js", "src/caddis/kv.js"),
        ("rust", "sdk/src/lib.rs", "sdk/src/kv.rs"),
    ] {
        let project = Project::new("");
        project.caddis(&format!("new made --lang {language}")).succeeded();
        project.write(&format!("made/{edited}"), "mine");
        let before = files(&project, "made");
        // As if an earlier SDK had had this file under another name.
        fs::rename(project.path(&format!("made/{lost}")), project.path("made/gone")).unwrap();
        edit_record(&project, |record| record["files"]["gone"] = record["files"][lost].clone());
        let said = project.caddis("update made").text();
        assert_has(&said, &format!("kept      {edited}, with your edits\n"));
        assert_has(&said, &format!("added     {lost}\n"));
        assert_has(&said, "removed   gone\n");
        assert_lacks(&said, "yours to edit");
        assert_eq!(files(&project, "made"), before);
    }
}

#[test]
fn it_refuses_what_is_no_project_or_a_newer_one_or_a_record_that_leads_outside() {
    let project = Project::new("");
    project.caddis("update").fails(2, &["has no copy of the SDK"]);
    project.caddis("new made").succeeded();
    edit_record(&project, |record| record["caddis"] = json!("0.10.0"));
    project.caddis("update made --force").fails(2, &["SDK of Caddis 0.10.0", "install a newer"]);
    edit_record(&project, |record| record["files"]["../config.toml"] = json!(""));
    project.caddis("update made --force").fails(1, &["is outside the project"]);
}
