//! `caddis test`

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{bail, ensure};
use serde_json::json;
use walkdir::WalkDir;

use super::build::build;
use super::{Context, output};
use crate::config::cases::{self, Case};
use crate::config::{Config, ConfigError};
use crate::daemon::{Loader, Signals};
use crate::model::text::{self, Line};
use crate::rehearse::case::Trail;
use crate::rehearse::difference::Change;
use crate::rehearse::{Stage, case};

#[derive(clap::Args)]
pub struct Args {
    /// Files of test cases, or folders of such files [default: `tests` beside the config]
    paths: Vec<PathBuf>,
    /// Do not build the handlers first
    #[arg(long)]
    no_build: bool,
    /// For pipelines with `deploy = true`, test the version that is deployed in place of the
    /// `handler` file
    #[arg(long)]
    live: bool,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    // The build has a process group of its own, which Ctrl-C does not reach.
    let mut signals = Signals::listen()?;
    signals.hang_up_stops = true;
    tokio::select! {
        result = run_cases(context, args) => result,
        () = signals.stop() => bail!("interrupted"),
    }
}

async fn run_cases(context: &Context, args: Args) -> anyhow::Result<()> {
    let config = Arc::new(context.load()?);
    config.require_pipelines()?;
    let cases = find_cases(&config, args.paths)?;
    if !args.no_build {
        build(&config).await?;
    }
    let mut loader = Loader::new(config.clone())?;
    for (name, pipeline) in &config.pipelines {
        let has_cases = cases.iter().any(|(_, case)| *case.pipeline == **name);
        if has_cases && pipeline.deploy && (args.live || pipeline.handler.is_none()) {
            loader.use_live(&context.visit().await?.1, name).await?;
        }
    }
    let mut loaded: Option<(_, Stage)> = None;
    let mut failed = 0;
    for (place, case) in &cases {
        let (pipeline, setting) = (&case.pipeline, (&case.pipeline, &case.config));
        let stage = match loaded.take().filter(|(before, _)| *before == setting) {
            Some((_, stage)) => stage,
            None => {
                loader.stage(pipeline, config.test_config(pipeline, &case.config)?, None).await?
            }
        };
        let (trail, changes) = case::run(&stage, &config, case).await?;
        failed += usize::from(!changes.is_empty());
        if args.json {
            let differences = changes
                .iter()
                .map(|Change { at, old, new }| json!({ "at": at, "expected": old, "got": new }));
            let differences: Vec<_> = differences.collect();
            output::json(
                &json!({ "name": case.name, "place": place, "passed": changes.is_empty(), "differences": differences }),
            )?;
        } else {
            show(place, case, &trail, &changes)?;
        }
        loaded = Some((setting, stage));
    }
    ensure!(failed == 0, "{failed} of {} failed", text::count(cases.len(), "case"));
    if !args.json {
        output::line(format!("{} passed", text::count(cases.len(), "case")))?;
    }
    Ok(())
}

/// Each case with its place.
fn find_cases(
    config: &Config,
    mut paths: Vec<PathBuf>,
) -> Result<Vec<(String, Case)>, ConfigError> {
    const HELP: &str = "write them under [[case]] in tests/*.toml, or name a file";
    if paths.is_empty() {
        paths.push(config.locate(Path::new("tests")));
    }
    let mut found = Vec::new();
    for root in &paths {
        let before = found.len();
        for entry in WalkDir::new(root).sort_by_file_name() {
            let entry = entry.map_err(|error| {
                let why = error.io_error().map_or(error.to_string(), ToString::to_string);
                ConfigError::plain(
                    &format!("cannot read {}: {why}", error.path().unwrap_or(root).display()),
                    HELP,
                )
            })?;
            let (path, is_hidden) =
                (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
            if !path.is_dir()
                && (entry.depth() == 0 || path.extension() == Some("toml".as_ref()) && !is_hidden)
            {
                for case in cases::load(path, config)? {
                    let place = format!("{}:{}", path.display(), case.line);
                    found.push((place, case));
                }
            }
        }
        if found.len() == before {
            return Err(ConfigError::plain(&format!("{} has no cases", root.display()), HELP));
        }
    }
    Ok(found)
}

fn show(place: &str, case: &Case, trail: &Trail, changes: &[Change]) -> io::Result<()> {
    if changes.is_empty() {
        return output::line(format!("ok    {}", Line(&case.name)));
    }
    output::line(format!("FAIL  {} ({})", Line(&case.name), Line(place)))?;
    output::changes(changes, ["expected", "got     "])?;
    let log = trail.log.iter().map(|line| format!("log {}: {}", line.level, line.text));
    let backtrace = trail
        .failed
        .iter()
        .flat_map(|call| &call.failure)
        .flat_map(|failure| failure.backtrace.lines().map(String::from));
    log.chain(backtrace).try_for_each(|line| output::line(format!("      {}", Line(&line))))
}
