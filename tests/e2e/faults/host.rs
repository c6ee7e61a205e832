//! One host under test, with a config of its own.

use std::time::Duration;

use rustix::process::Signal;

use super::MAX_ATTEMPTS;
use crate::support::*;

pub struct Host {
    pub process: Process,
    pub project: Project,
    pub config: Config,
}

#[derive(Clone)]
pub struct Config {
    pub replicas: usize,
    pub ack_wait: Duration,
    pub drain_timeout: Duration,
    /// That of the outputs.
    pub duplicate_window: Duration,
    /// More tables.
    pub tables: String,
    /// More lines for the pipeline.
    pub settings: String,
    /// A reload applies a change of this to the messages that the host holds.
    pub reuses_instances: bool,
    /// Both filters take the whole stream, but a change makes the pipeline drain and start again.
    pub has_filter: bool,
}

impl Config {
    pub fn text(&self) -> String {
        let Self { replicas, ack_wait, drain_timeout, duplicate_window, settings, .. } = self;
        let instance = if self.reuses_instances { "reuse" } else { "fresh" };
        let subjects = if self.has_filter { "[\">\"]" } else { "[]" };
        let settings = format!(
            "{settings}
            subjects = {subjects}
            instance = \"{instance}\"
            ack_wait = \"{ack_wait:?}\"
            retry = {{ max_attempts = {MAX_ATTEMPTS}, initial_delay = \"50ms\" }}"
        );
        format!(
            "drain_timeout = \"{drain_timeout:?}\"
            streams.IN = {{ subjects = [\"in.>\"], replicas = {replicas} }}
            streams.OUT.subjects = [\"out.>\"]
            streams.OUT.replicas = {replicas}
            streams.OUT.duplicate_window = \"{duplicate_window:?}\"
            {}{}",
            pipeline("p", &settings),
            self.tables
        )
    }
}

impl Host {
    /// Does not wait for it.
    pub fn start(urls: &str, config: Config) -> Self {
        let project = Project::at(urls, &config.text());
        Self { process: project.spawn("run"), project, config }
    }

    pub fn wait_until_running(&self) {
        self.process.wait_for_log("INFO running");
    }

    pub fn end(&mut self, end: fn(&mut Process)) {
        self.assert_well();
        end(&mut self.process);
        assert_lacks(self.process.log(), "a bug in the host");
    }

    /// Ends the process in the given way, and starts another without waiting for it.
    pub fn restart(&mut self, end: fn(&mut Process)) {
        self.end(end);
        self.process = self.project.spawn("run");
    }

    /// Tries until the host takes the change, since it refuses some while its broker is away.
    pub fn reload(&mut self, change: fn(&mut Config)) {
        change(&mut self.config);
        self.project.write("config.toml", self.config.text());
        wait_until("a reload to succeed", || {
            let before = self.process.log().len();
            self.process.signal(Signal::HUP);
            wait_for("the reload to end", || {
                let news = self.process.log().split_off(before);
                let has_worked = news.contains("reloaded 1 pipeline");
                (has_worked || news.contains("the reload failed")).then_some(has_worked)
            })
        });
    }

    pub fn assert_well(&mut self) {
        assert!(self.process.is_running(), "a host ended by itself");
        assert_lacks(self.process.log(), "a bug in the host");
    }
}
