//! Runs the `build` command of `[dev]`.

use std::io;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context as _, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use crate::config::Config;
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

/// All that it prints goes to standard error.
pub async fn build(config: &Config) -> anyhow::Result<()> {
    let Some(dev) = &config.dev else { return Ok(()) };
    tracing::info!("building: {}", Line(&dev.build));
    let mut child = Command::new("sh")
        .args(["-c", &dev.build])
        .current_dir(config.locate(Path::new(".")))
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
