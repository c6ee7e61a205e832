//! `caddis build`, which runs the `build` command of `[dev]`.

use std::io;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context as _, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::Context;
use crate::config::{Config, ConfigError};
use crate::daemon::Signals;
use crate::model::text::Line;

/// Ends the compiler and its children, if the build is given up.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            kill_process_group(leader, Signal::TERM).ok();
        }
    }
}

pub async fn run(context: &Context) -> anyhow::Result<()> {
    let config = context.load()?;
    if config.dev.is_none() {
        bail!(ConfigError::plain("the config has no `[dev]`", "add one, with a `build` command"));
    }
    // The compiler has a process group of its own, which a terminal's Ctrl-C does not reach.
    let mut signals = Signals::listen()?;
    signals.hang_up_stops = true;
    tokio::select! {
        built = build(&config) => built,
        () = signals.stop() => bail!("the build was interrupted"),
    }
}

/// All that it prints goes to standard error.
pub async fn build(config: &Config) -> anyhow::Result<()> {
    let Some(dev) = &config.dev else { return Ok(()) };
    tracing::info!("building: {}", Line(&dev.build));
    let mut child = Command::new("sh")
        .args(["-c", &dev.build])
        .current_dir(config.locate(Path::new(".")))
        // For a build that calls `caddis wrap`, since this program need not be on PATH.
        .envs(std::env::current_exe().map(|program| ("CADDIS", program)))
        .stdin(Stdio::null())
        .stdout(io::stderr())
        .process_group(0)
        .spawn()
        .context("cannot start the build")?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)));
    let status = child.wait().await?;
    group.0 = None;
    ensure!(status.success(), "the build failed ({status})");
    Ok(())
}
