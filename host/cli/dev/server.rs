//! A nats-server on a free loopback port, whose data goes when it stops.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context as _, bail};
use tempfile::TempDir;
use tokio::process::{Child, Command};

pub struct PrivateServer {
    pub url: String,
    child: Child,
    _data: TempDir,
}

impl PrivateServer {
    pub async fn start() -> anyhow::Result<Self> {
        let (program, data) = (program(), TempDir::with_prefix("caddis-dev-")?);
        let log = data.path().join("log");
        let mut command = Command::new(&program);
        command.args(["-js", "-a", "127.0.0.1", "-p", "-1", "-sd"]).arg(data.path());
        command
            .arg("--ports_file_dir")
            .arg(data.path())
            .stdin(Stdio::null())
            .stderr(fs::File::create(&log)?);
        // Ctrl-C must reach only the host, which needs the broker to drain.
        command.process_group(0).kill_on_drop(true);
        end_with_parent(&mut command);
        let mut child = command.spawn().with_context(|| {
            format!("`caddis dev` needs nats-server 2.10 or later on PATH or in NATS_SERVER, and cannot start {}", program.display())
        })?;
        for _ in 0..1_000 {
            if let Some(url) = announced_url(data.path()) {
                return Ok(Self { url, child, _data: data });
            }
            if child.try_wait()?.is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let said = fs::read_to_string(log).unwrap_or_default();
        bail!(
            "{} did not start: {}",
            program.display(),
            said.lines().last().unwrap_or("it said nothing")
        )
    }

    pub async fn stop(mut self) {
        self.child.kill().await.ok();
    }
}

/// NATS_SERVER, else the one beside this program, where `make` puts it, else the one on PATH.
fn program() -> PathBuf {
    let beside = || {
        Some(env::current_exe().ok()?.with_file_name("nats-server")).filter(|path| path.exists())
    };
    let named = env::var_os("NATS_SERVER").filter(|path| !path.is_empty());
    named.map(PathBuf::from).or_else(beside).unwrap_or_else(|| "nats-server".into())
}

fn announced_url(folder: &Path) -> Option<String> {
    let mut paths = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let ports = fs::read(paths.find(|path| path.extension() == Some("ports".as_ref()))?).ok()?;
    Some(serde_json::from_slice::<serde_json::Value>(&ports).ok()?["nats"][0].as_str()?.to_owned())
}

/// Leaves no server behind even after kill -9.
#[cfg(target_os = "linux")]
fn end_with_parent(command: &mut Command) {
    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    }
}

#[cfg(not(target_os = "linux"))]
fn end_with_parent(_: &mut Command) {}
