//! What an operator does to a running host.

use rustix::process::Signal;

use super::{Process, Project, wait_for};

impl Project {
    /// Gives the host another config, and returns its last word on that.
    #[track_caller]
    pub fn reload(&self, host: &Process, config: &str) -> String {
        let endings = || -> Vec<String> {
            let log = host.log();
            log.lines()
                .filter(|line| line.contains(" reloaded ") || line.contains("reload failed"))
                .map(String::from)
                .collect()
        };
        let before = endings().len();
        self.write("config.toml", config);
        host.signal(Signal::HUP);
        wait_for("the reload", || endings().get(before).cloned())
    }
}
