//! The files of a new project, in each language.

use std::collections::BTreeMap;
use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};

/// The Rust template links to the SDK's sources, so a project needs no registry and no checkout.
pub static TEMPLATES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/templates");

/// Texts, by their paths in a project.
pub type Files = BTreeMap<String, String>;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Language {
    Rust,
    Python,
    #[value(alias = "javascript")]
    Js,
    #[value(alias = "typescript")]
    Ts,
    #[value(alias = "golang")]
    Go,
}

impl Language {
    /// All that `caddis new` writes for a project of this name, but for its schema.
    pub fn files(self, name: &str) -> Files {
        let ((own, details), library) = (self.details(), name.replace('-', "_"));
        let blanks = [&details[..], &[("{{name}}", name), ("{{crate}}", &library)]].concat();
        let ((base, unwanted), mut files) = (self.base().unzip(), Files::new());
        let layers = [Some("shared"), base, Some(own)].into_iter().flatten();
        for template in layers.filter_map(|name| TEMPLATES.get_dir(name)) {
            fill_in(template, "", &blanks, &mut files);
        }
        files.retain(|path, _| !unwanted.is_some_and(|unwanted| unwanted.contains(&&**path)));
        files
    }

    /// The SDK's files and its build, which are not the author's.
    pub fn sdk_files(self) -> Files {
        let roots: &[&str] = match self {
            Self::Rust => &["sdk"],
            Self::Go => &["caddis", "build.sh"],
            Self::Python | Self::Js | Self::Ts => {
                &["src/caddis", "wit", "build.sh", "bundle.config.js"]
            }
        };
        let mut files = self.files("");
        files.retain(|path, _| roots.iter().any(|root| Path::new(path).starts_with(root)));
        files
    }

    /// The folder of templates that its own adds to, and the files there that it has no use for.
    fn base(self) -> Option<(&'static str, [&'static str; 3])> {
        matches!(self, Self::Ts)
            .then_some(("js", ["jsconfig.json", "src/handler.js", "tests/handler.test.js"]))
    }

    /// Its folder of templates, and what it fills the shared ones with.
    fn details(self) -> (&'static str, [(&'static str, &'static str); 6]) {
        let (folder, [needs, source, unit_test, handler, build, watch]) = match self {
            Self::Rust => (
                "rust",
                [
                    "Rust, installed with rustup",
                    "src/lib.rs",
                    "cargo test",
                    "target/wasm32-wasip2/release/{{crate}}.wasm",
                    "cargo build --release --target wasm32-wasip2 --target-dir target",
                    r#"["src", "Cargo.toml"]"#,
                ],
            ),
            Self::Python => (
                "python",
                [
                    "Python 3.10 or later",
                    "src/handler.py",
                    "python3 -m unittest",
                    "handler.wasm",
                    "sh build.sh",
                    r#"["src", "requirements.txt"]"#,
                ],
            ),
            Self::Js => (
                "js",
                [
                    "Node 20.19 or later",
                    "src/handler.js",
                    "npm test",
                    "handler.wasm",
                    "sh build.sh",
                    r#"["src", "package.json"]"#,
                ],
            ),
            Self::Ts => (
                "ts",
                [
                    "Node 20.19 or later",
                    "src/handler.ts",
                    "npm test",
                    "handler.wasm",
                    "sh build.sh",
                    r#"["src", "tests", "package.json", "tsconfig.json"]"#,
                ],
            ),
            Self::Go => (
                "go",
                [
                    "Go 1.24 or later",
                    "handler.go",
                    "go test",
                    "handler.wasm",
                    "sh build.sh",
                    r#"["*.go", "go.mod"]"#,
                ],
            ),
        };
        (
            folder,
            [
                ("{{needs}}", needs),
                ("{{source}}", source),
                ("{{unit_test}}", unit_test),
                ("{{handler}}", handler),
                ("{{build}}", build),
                ("{{watch}}", watch),
            ],
        )
    }
}

fn fill_in(template: &Dir<'_>, folder: &str, blanks: &[(&str, &str)], files: &mut Files) {
    for entry in template.entries() {
        // Under their real names, these would hide their folder from git or from `cargo package`.
        let name = match entry.path().file_name().and_then(|name| name.to_str()).unwrap_or_default()
        {
            "gitignore" => ".gitignore",
            "cargo" => ".cargo",
            name => name.strip_suffix(".in").unwrap_or(name),
        };
        match entry {
            DirEntry::Dir(inner) => fill_in(inner, &format!("{folder}{name}/"), blanks, files),
            DirEntry::File(file) => {
                let text = String::from_utf8_lossy(file.contents()).into_owned();
                let text =
                    blanks.iter().fold(text, |text, (blank, value)| text.replace(blank, value));
                files.insert(format!("{folder}{name}"), text);
            }
        }
    }
}
