//! A folder with a config in it, and the `caddis` commands that run there.

use std::fs;
use std::io::Write as _;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{CADDIS, Client, Process, SCRATCH, Server, Version, assert_has, guest, wait_for};

pub const STREAMS: &str =
    "[streams.IN]\nsubjects = [\"in.>\"]\n[streams.OUT]\nsubjects = [\"out.>\"]\n";

/// A pipeline that runs the unruly guest on `in.NAME` and may publish on `out.>`.
pub fn pipeline(name: &str, settings: &str) -> String {
    let unless_set = |key: &str, line: String| {
        if settings.lines().any(|l| l.trim().starts_with(key)) { String::new() } else { line }
    };
    let defaults = [
        unless_set("handler", format!("handler = {:?}\n", guest("unruly"))),
        if settings.contains("\"core\"") {
            String::new()
        } else {
            unless_set("stream", "stream = \"IN\"\n".into())
        },
        unless_set("subjects", format!("subjects = [\"in.{name}\"]\n")),
        unless_set("allow.publish ", "allow.publish = [\"out.>\"]\n".into()),
    ];
    format!("\n[pipelines.{name}]\n{}{settings}\n", defaults.concat())
}

/// Streams IN and OUT, and pipeline `p` with these settings.
pub fn config_of_p(settings: &str) -> String {
    format!("{STREAMS}{}", pipeline("p", settings))
}

pub struct Project {
    folder: TempDir,
    pub environment: Vec<(String, String)>,
}

/// A finished command.
pub struct Run {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Project {
    pub fn new(config: &str) -> Self {
        let project = Self { folder: TempDir::new().unwrap(), environment: Vec::new() };
        project.write("config.toml", config);
        project
    }

    pub fn at(url: &str, config: &str) -> Self {
        Self::new(config).with("NATS_URL", url)
    }

    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.environment.push((variable.into(), value.into()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_remove("CADDIS_LOG");
        // A developer's own variables and contexts would lead to a real broker.
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("NATS_")) {
            if !name.starts_with("NATS_SERVER") {
                command.env_remove(name);
            }
        }
        command.env("XDG_CONFIG_HOME", self.path(".config"));
        // One cache for all tests, so that each handler is compiled once.
        command.env("XDG_CACHE_HOME", format!("{SCRATCH}/cache")).envs(self.environment.clone());
        command
    }

    pub fn caddis(&self, arguments: &str) -> Run {
        self.caddis_with_input(arguments, b"")
    }

    pub fn caddis_with_input(&self, arguments: &str, input: &[u8]) -> Run {
        let mut command = self.command(CADDIS);
        command
            .args(arguments.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).ok();
        let output = child.wait_with_output().unwrap();
        Run {
            code: output.status.code().unwrap(),
            stdout: output.stdout,
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    pub fn spawn(&self, arguments: &str) -> Process {
        Process::spawn(self.command(CADDIS).args(arguments.split(' ')))
    }

    /// Starts a host, and waits until it has made its streams and consumers.
    #[track_caller]
    pub fn run(&self) -> Process {
        let host = self.spawn("run");
        host.wait_for_log("INFO running");
        host
    }

    #[track_caller]
    pub fn status(&self, pipeline: &str) -> Value {
        self.caddis("status --json")
            .json()
            .into_iter()
            .find(|status| status["pipeline"] == pipeline)
            .unwrap()
    }

    /// Waits until `status` shows this blocker, and returns its detail.
    #[track_caller]
    pub fn wait_until_blocked(&self, pipeline: &str, kind: &str) -> String {
        wait_for(&format!("{pipeline} to be blocked as {kind}"), || {
            let status = self.status(pipeline);
            (status["state"] == "blocked" && status["hosts"][0]["blocker"]["kind"] == kind)
                .then(|| status["detail"].to_string())
        })
    }

    /// Waits for that many dead letters, and returns all that there are.
    #[track_caller]
    pub fn dead_letters(&self, count: usize) -> Vec<Value> {
        wait_for(&format!("{count} dead letters"), || {
            Some(self.caddis("dlq list --json").json()).filter(|all| all.len() >= count)
        })
    }

    #[track_caller]
    pub fn payload_of(&self, letter: &Value) -> Vec<u8> {
        self.caddis(&format!("dlq show {} --payload", letter["seq"])).succeeded().stdout
    }

    #[track_caller]
    pub fn whole(&self, letter: &Value) -> Value {
        self.caddis(&format!("dlq show {} --json", letter["seq"])).json().remove(0)
    }
}

impl Run {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.all());
        self
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.succeeded().stdout).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn all(&self) -> String {
        format!("{}{}", String::from_utf8_lossy(&self.stdout), self.stderr)
    }

    #[track_caller]
    pub fn fails(&self, code: i32, parts: &[&str]) {
        assert_eq!(self.code, code, "{}", self.all());
        parts.iter().for_each(|part| assert_has(self.all(), part));
    }
}

/// A server, a client of it, and a project that points at it.
pub struct Rig {
    pub nats: Client,
    pub project: Project,
    pub server: Server,
}

impl Rig {
    pub fn new(settings: &str) -> Self {
        Self::with_config(Version::Newest, &config_of_p(settings))
    }

    pub fn with_config(version: Version, config: &str) -> Self {
        Self::on(Server::start(version, ""), config)
    }

    pub fn on(server: Server, config: &str) -> Self {
        Self {
            nats: Client::connect(&server.url()),
            project: Project::at(&server.url(), config),
            server,
        }
    }
}

impl std::ops::Deref for Rig {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}
