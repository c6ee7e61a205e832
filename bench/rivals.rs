//! The workers in other languages, whose sources are in `rivals/`.

use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::stage::Worker;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rival {
    pub name: &'static str,
    /// One or two, whichever is faster on two cores that the broker shares. Each of two prints `ready`.
    pub processes: usize,
    command: &'static str,
}

const fn rival(name: &'static str, processes: usize, command: &'static str) -> Worker {
    Worker::Rival(Rival { name, processes, command })
}

pub const GO: Worker = rival("Go, tuned", 1, "./go-worker");
pub const FASTSTREAM: Worker = rival("FastStream", 2, "venv/bin/python worker.py");
pub const RAW_FASTSTREAM: Worker = rival("FastStream, raw", 2, "venv/bin/python worker.py raw");
pub const NODE: Worker = rival("Node", 2, "node --min-semi-space-size=64 worker.js");
pub const RAW_NODE: Worker = rival("Node, raw", 1, "node --min-semi-space-size=64 worker.js raw");

impl Rival {
    pub fn spawn(self, rig: &Rig) -> Process {
        static FOLDER: LazyLock<String> = LazyLock::new(|| {
            let mut script = Command::new(format!("{ROOT}/scripts/rivals"));
            let readied = script.stderr(Stdio::inherit()).output().unwrap();
            assert!(readied.status.success(), "scripts/rivals failed");
            String::from_utf8(readied.stdout).unwrap().trim_end().into()
        });
        let command = format!("exec {}", self.command);
        Process::spawn(rig.command("sh").args(["-c", &command]).current_dir(&*FOLDER))
    }
}
