//! A child process that is logged to a file and ends with its test.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{wait_for, wait_until};

pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let append = || fs::File::options().append(true).open(&log).unwrap();
        Self {
            child: command.stdin(Stdio::null()).stdout(append()).stderr(append()).spawn().unwrap(),
            log,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        wait_until(&format!("{part:?} in the log"), || self.log().contains(part));
    }

    /// What the guest's `mark` command has logged: one entry for each call.
    pub fn marks(&self) -> Vec<Value> {
        let log = self.log();
        let marks = log.lines().filter_map(|line| Some(line.split_once("handler: mark ")?.1));
        marks
            .filter_map(|rest| serde_json::Deserializer::from_str(rest).into_iter().next()?.ok())
            .collect()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("the process to exit", || self.child.try_wait().unwrap()).code()
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_code(), Some(0));
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn resident_mebibytes(&self) -> u64 {
        self.memory_figure("rss")
    }

    /// A column of `ps`, in MiB.
    pub fn memory_figure(&self, column: &str) -> u64 {
        let listed = Command::new("ps")
            .args(["-o", &format!("{column}="), "-p", &self.id().to_string()])
            .output()
            .unwrap();
        String::from_utf8_lossy(&listed.stdout).trim().parse::<u64>().unwrap() / 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<&str> = log
                .lines()
                .rev()
                .take(25)
                .map(|line| &line[..line.floor_char_boundary(400)])
                .collect();
            eprintln!("--- the end of the log of process {}", self.child.id());
            last.iter().rev().for_each(|line| eprintln!("{line}"));
        }
    }
}

/// `None` once the process has ended.
pub fn peak_mebibytes(process: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kibibytes = status.split_once("VmHWM:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? / 1024.0)
}
