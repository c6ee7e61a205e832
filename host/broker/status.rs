//! Asks the running hosts how they are, and answers for this one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt as _;
use tokio::time::{Instant, timeout_at};

use super::{Broker, Notice};
use crate::model::{Blocker, HostStatus, Namespace};

/// Nobody knows how many hosts there are, so the question stays open this long after each answer.
const PATIENCE: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(super) fn reply_subject(namespace: &Namespace) -> String {
    namespace.status_subject(&format!("reply.{:016x}", fastrand::u64(..)))
}

impl Broker {
    /// Answers with each pipeline's status, for as long as it is polled.
    pub async fn serve_status(
        &self,
        namespace: &Namespace,
        report: impl Fn() -> Vec<(String, HostStatus)>,
    ) {
        let encode = |entry| serde_json::to_vec(&entry).unwrap_or_default();
        self.serve(namespace, "ask", |_| report().into_iter().map(encode).collect()).await;
    }

    pub(super) async fn serve(
        &self,
        namespace: &Namespace,
        topic: &str,
        answers_to: impl Fn(&[u8]) -> Vec<Vec<u8>>,
    ) {
        let answers = namespace.status_subject("reply.");
        let mut questions = self.subscribe(&namespace.status_subject(topic), None);
        while let Some(question) = questions.next().await {
            // Otherwise anyone could have this host publish on a subject of their choice.
            let Some(reply) = question.reply.filter(|reply| reply.starts_with(&answers)) else {
                continue;
            };
            for answer in answers_to(&question.payload) {
                self.0.pool.control.publish(&reply, "", &answer).ok();
            }
        }
    }

    /// What the running hosts say, by pipeline.
    pub async fn gather_status(
        &self,
        namespace: &Namespace,
    ) -> Result<BTreeMap<String, Vec<HostStatus>>, Blocker> {
        let mut notices = self.notices();
        let reply = reply_subject(namespace);
        let mut answers = self.subscribe(&reply, None);
        let ask = namespace.status_subject("ask");
        self.0.pool.control.publish(&ask, &reply, b"")?;

        let mut hosts: BTreeMap<String, Vec<HostStatus>> = BTreeMap::new();
        let end = Instant::now() + LONGEST_WAIT;
        let mut until = end;
        while let Ok(Some(answer)) = timeout_at(until, answers.next()).await {
            if answer.is_no_responders {
                break;
            }
            let Ok((pipeline, status)) = serde_json::from_slice(&answer.payload) else {
                tracing::warn!(
                    "a host's answer is unreadable; it may run a newer version of Caddis"
                );
                continue;
            };
            hosts.entry(pipeline).or_default().push(status);
            until = end.min(Instant::now() + PATIENCE);
        }
        while let Ok(notice) = notices.try_recv() {
            match notice {
                Notice::Denied { subject, blocker } if subject == ask || subject == reply => {
                    return Err(blocker);
                }
                _ => {}
            }
        }
        Ok(hosts)
    }
}
