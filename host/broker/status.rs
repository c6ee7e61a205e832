//! Asks the running hosts how they are, and answers for this one.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt as _;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{Broker, Notice};
use crate::model::{Blocker, CronReport, HostStatus, Mask, Namespace, concealed, webhook};

/// Nobody knows how many hosts there are, so the question stays open this long after each answer.
const PATIENCE: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// The question crosses a leaf link, so an answer says whose JetStream it is about.
#[derive(Serialize, Deserialize)]
struct Reply<T> {
    #[serde(flatten)]
    status: T,
    /// Empty for none, and absent if the host does not know.
    domain: Option<String>,
    #[serde(default)]
    is_domain_secret: bool,
}

/// What the running hosts say, by pipeline.
pub struct Roll<T = HostStatus> {
    pub hosts: BTreeMap<String, Vec<T>>,
    /// Another domain in which hosts run a pipeline of this name, fit to show.
    pub elsewhere: BTreeMap<String, String>,
}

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
        self.serve_reports(namespace, "ask", report).await
    }

    /// Likewise for each cron.
    pub async fn serve_cron_status(
        &self,
        namespace: &Namespace,
        report: impl Fn() -> Vec<(String, CronReport)>,
    ) {
        self.serve_reports(namespace, "cron", report).await
    }

    /// Likewise for each webhook.
    pub async fn serve_webhook_status(
        &self,
        namespace: &Namespace,
        report: impl Fn() -> Vec<(String, webhook::Report)>,
    ) {
        self.serve_reports(namespace, "webhook", report).await
    }

    async fn serve_reports<T: Serialize>(
        &self,
        namespace: &Namespace,
        topic: &str,
        report: impl Fn() -> Vec<(String, T)>,
    ) {
        let encode = |(pipeline, status)| {
            let domain = self.0.domain.get().cloned().flatten();
            let is_domain_secret = domain.as_deref().is_some_and(|it| concealed::hide(it) != it);
            serde_json::to_vec(&(pipeline, Reply { status, domain, is_domain_secret }))
                .unwrap_or_default()
        };
        let serving = self.serve(namespace, topic, |_| report().into_iter().map(encode).collect());
        let learning = async {
            while self.domain().await.is_err() {
                tokio::time::sleep(LONGEST_WAIT).await;
            }
        };
        tokio::join!(serving, learning);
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

    /// What the hosts of this domain say, by pipeline.
    pub async fn gather_status(
        &self,
        namespace: &Namespace,
    ) -> Result<BTreeMap<String, Vec<HostStatus>>, Blocker> {
        Ok(self.call_roll(namespace).await?.hosts)
    }

    pub async fn call_roll(&self, namespace: &Namespace) -> Result<Roll, Blocker> {
        self.call_roll_until(namespace, |_, _| false).await
    }

    /// Waits for no more answers after one that `is_enough`.
    pub async fn call_roll_until(
        &self,
        namespace: &Namespace,
        is_enough: impl Fn(&str, &HostStatus) -> bool,
    ) -> Result<Roll, Blocker> {
        self.gather(namespace, "ask", is_enough).await
    }

    pub async fn gather_cron_status(
        &self,
        namespace: &Namespace,
    ) -> Result<BTreeMap<String, Vec<CronReport>>, Blocker> {
        Ok(self.gather(namespace, "cron", |_, _| false).await?.hosts)
    }

    pub async fn gather_webhook_status(
        &self,
        namespace: &Namespace,
    ) -> Result<BTreeMap<String, Vec<webhook::Report>>, Blocker> {
        Ok(self.gather(namespace, "webhook", |_, _| false).await?.hosts)
    }

    async fn gather<T: DeserializeOwned>(
        &self,
        namespace: &Namespace,
        topic: &str,
        is_enough: impl Fn(&str, &T) -> bool,
    ) -> Result<Roll<T>, Blocker> {
        let own_domain = self.domain().await?;
        let mut notices = self.notices();
        let reply = reply_subject(namespace);
        let mut answers = self.subscribe(&reply, None);
        let ask = namespace.status_subject(topic);
        self.0.pool.control.publish(&ask, &reply, b"")?;

        let mut roll = Roll { hosts: BTreeMap::new(), elsewhere: BTreeMap::new() };
        let end = Instant::now() + LONGEST_WAIT;
        let mut until = end;
        while let Ok(Some(answer)) = timeout_at(until, answers.next()).await {
            if answer.is_no_responders {
                break;
            }
            let Ok((pipeline, Reply { status, domain, is_domain_secret })) =
                serde_json::from_slice::<(String, _)>(&answer.payload)
            else {
                tracing::warn!(
                    "a host's answer is unreadable; it may run a newer version of Caddis"
                );
                continue;
            };
            match domain.filter(|domain| own_domain.is_some_and(|own| own != domain)) {
                None => {
                    let is_last = is_enough(&pipeline, &status);
                    roll.hosts.entry(pipeline).or_default().push(status);
                    if is_last {
                        break;
                    }
                }
                Some(_) if is_domain_secret => {
                    roll.elsewhere.insert(pipeline, Mask::HIDDEN.into());
                }
                Some(domain) => _ = roll.elsewhere.insert(pipeline, domain),
            }
            until = end.min(Instant::now() + PATIENCE);
        }
        while let Ok(notice) = notices.try_recv() {
            match notice {
                Notice::Denied { subject, blocker }
                    if subject == ask || subject == reply || subject.is_empty() =>
                {
                    return Err(blocker);
                }
                _ => {}
            }
        }
        Ok(roll)
    }
}
