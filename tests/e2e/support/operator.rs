//! What an operator does to a running host and its streams.

use rustix::process::Signal;
use serde_json::json;

use super::{Client, Process, Project, assert_has, config_of_p, wait_for, wait_until};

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

    /// Gives pipeline `p` these settings, and expects the host to take them.
    #[track_caller]
    pub fn reload_p(&self, host: &Process, settings: &str) {
        assert_has(self.reload(host, &config_of_p(settings)), " reloaded ");
    }

    /// Pauses a pipeline that one host runs, and waits until that host knows.
    #[track_caller]
    pub fn pause(&self, pipeline: &str) {
        self.caddis(&format!("pause {pipeline}")).succeeded();
        wait_until("the pause", || self.status(pipeline)["hosts"][0]["state"] == "paused");
    }

    /// Spares a test the wait for an idle host's next look at the broker.
    #[track_caller]
    pub fn look_again(&self, pipeline: &str) {
        self.caddis(&format!("resume {pipeline}")).succeeded();
    }

    /// Waits until the only host of a pipeline shows this figure in `status`.
    #[track_caller]
    pub fn wait_for_figure(&self, pipeline: &str, figure: &str, value: u64) {
        wait_until(&format!("{figure} to be {value}"), || {
            self.status(pipeline)["hosts"][0][figure] == value
        });
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Deletion {
    OneByOne,
    PurgeSubject,
    /// This also takes every earlier message of the stream.
    Purge,
}

impl Deletion {
    pub const ALL: [Self; 3] = [Self::OneByOne, Self::PurgeSubject, Self::Purge];
}

impl Client {
    /// Deletes the messages that a stream has on `subject`.
    pub fn delete(&self, stream: &str, subject: &str, way: Deletion) {
        // All first, since 2.10 can lose track of a subject's messages once one is deleted.
        let mut sequences = Vec::new();
        self.read_each(stream, |sequence, message| {
            sequences.extend((*message.subject == *subject).then_some(sequence))
        });
        let purge = |which| _ = self.api(&format!("STREAM.PURGE.{stream}"), which);
        match way {
            Deletion::OneByOne => {
                for sequence in sequences.iter().rev() {
                    self.api(&format!("STREAM.MSG.DELETE.{stream}"), json!({ "seq": sequence }));
                }
            }
            Deletion::PurgeSubject => purge(json!({ "filter": subject })),
            Deletion::Purge => purge(json!({ "seq": sequences.last().unwrap() + 1 })),
        }
    }
}
