//! `caddis new`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};
use include_dir::{Dir, DirEntry, include_dir};

use super::output;
use crate::config::{Config, ConfigError};

/// The Rust template links to the SDK's sources, so a project needs no registry and no checkout.
static TEMPLATES: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/templates");

#[derive(clap::Args)]
pub struct Args {
    /// The folder to make, whose name is also the pipeline's
    #[arg(value_name = "NAME")]
    folder: PathBuf,
    /// The handler's language
    #[arg(long, default_value = "rust")]
    lang: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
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
                    r#"["src", "package.json", "tsconfig.json"]"#,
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

pub fn run(Args { folder, lang }: Args) -> anyhow::Result<()> {
    let whole = std::path::absolute(&folder)?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    check_name(&name)?;
    if fs::read_dir(&folder).map_or(folder.exists(), |mut entries| entries.next().is_some()) {
        let problem = format!("{} exists already", folder.display());
        bail!(ConfigError::plain(&problem, "choose another name, or an empty folder"));
    }
    let ((own, details), library) = (lang.details(), name.replace('-', "_"));
    let blanks = [&details[..], &[("{{name}}", &name), ("{{crate}}", &library)]].concat();
    let writing = || {
        let (base, unwanted) = lang.base().unzip();
        let layers = [Some("shared"), base, Some(own)].into_iter().flatten();
        for template in layers.filter_map(|name| TEMPLATES.get_dir(name)) {
            copy(template, &folder, &blanks)?;
        }
        unwanted.into_iter().flatten().try_for_each(|file| fs::remove_file(folder.join(file)))?;
        fs::write(folder.join("config.schema.json"), serde_json::to_vec_pretty(&Config::schema())?)
    };
    writing().with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(output::line(format!(
        "Created {0}. Next:\n\n  cd {0}\n  caddis dev\n\nand in another terminal there:\n\n  caddis publish names.new sample.json",
        folder.display()
    ))?)
}

/// It must do for a pipeline, a crate and an npm package.
fn check_name(name: &str) -> Result<(), ConfigError> {
    const TAKEN: [&str; 8] =
        ["caddis_sdk", "caddis_sdk_macros", "serde", "serde_json", "std", "core", "alloc", "test"];
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    let help = if name.len() > 64
        || !name.starts_with(|c: char| c.is_ascii_lowercase())
        || !name.chars().all(allowed)
    {
        "use up to 64 lower-case letters, digits, `-` or `_`, and begin with a letter"
    } else if TAKEN.contains(&&*name.replace('-', "_")) {
        "a library that the project uses has that name"
    } else {
        return Ok(());
    };
    Err(ConfigError::plain(&format!("{name:?} cannot name a project"), help))
}

fn copy(template: &Dir<'_>, to: &Path, blanks: &[(&str, &str)]) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in template.entries() {
        // Under their real names, these would hide their folder from git or from `cargo package`.
        let name = match entry.path().file_name().and_then(|name| name.to_str()).unwrap_or_default()
        {
            "gitignore" => ".gitignore",
            "cargo" => ".cargo",
            name => name.strip_suffix(".in").unwrap_or(name),
        };
        match entry {
            DirEntry::Dir(folder) => copy(folder, &to.join(name), blanks)?,
            DirEntry::File(file) => {
                let text = String::from_utf8_lossy(file.contents()).into_owned();
                fs::write(
                    to.join(name),
                    blanks.iter().fold(text, |text, (blank, value)| text.replace(blank, value)),
                )?;
            }
        }
    }
    Ok(())
}
