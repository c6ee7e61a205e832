//! How commands talk to a pipeline's hosts about its versions.
//!
//! A deploying team gets no JetStream permission, and a host reads and writes for it. The server sends
//! an answer to whatever reply subject a request names, with no check, so even a read of the team's own
//! stream could be made to write into another. A host answers only under the pipeline's own subjects.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt as _, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tokio::time::{Instant, timeout_at};

use super::provision::Permissions;
use super::{Broker, Notice, Subscription, VersionStore};
use crate::model::{Blocker, BlockerKind, Id, Namespace};
use crate::stored::versions::{Change, Record, Refusal};

/// Nobody knows how many hosts there are, so the first call of the roll stays open this long after
/// the first answer.
const PATIENCE: Duration = Duration::from_millis(250);
const FIRST_ANSWER_WITHIN: Duration = Duration::from_secs(2);
const CALL_EVERY: Duration = Duration::from_millis(40);
/// A host that is silent for this long counts as gone. If it returns, it follows the record.
const GONE_AFTER: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_secs(8);

/// What a command asks of one host. A chunk's bytes follow it, after a line break.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeployRequest {
    Read,
    Change(Change),
    /// Of the staged version with this id.
    Chunk {
        id: Id,
        index: u32,
    },
}

pub type DeployAnswer = Result<Result<Record, Refusal>, Blocker>;

/// What each host says when the roll is called.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeployReport {
    /// Ends the subject on which this host alone takes requests.
    pub address: String,
    pub host: String,
    pub has_state: bool,
    /// The digest of the handler that gets its calls.
    pub running: Option<String>,
    /// The deploys that it runs: the live version's and the canary's.
    pub serving: Vec<Id>,
    /// The staged version, once it has loaded it or has failed to.
    pub staged: Option<(Id, Result<(), String>)>,
}

/// The question crosses a leaf link, so an answer says whose JetStream it is about.
#[derive(Serialize, Deserialize)]
struct Reported {
    report: DeployReport,
    domain: Option<String>,
}

/// Where a host sends its answer.
pub struct ReplyTo(String);

/// All that a user needs to deploy to one pipeline.
pub fn deploy_permissions(namespace: &Namespace, pipeline: &str) -> Permissions {
    Permissions {
        publish: [namespace.deploy_subject(pipeline, "ask.*")].into(),
        subscribe: [format!("{}.>", deploy_inbox(namespace, pipeline))].into(),
    }
}

/// The inbox prefix of such a user, who must not read the replies of others under `_INBOX`.
pub fn deploy_inbox(namespace: &Namespace, pipeline: &str) -> String {
    namespace.deploy_subject(pipeline, "reply")
}

/// The host's side.
impl VersionStore {
    fn listen(&self, address: &str) -> impl Stream<Item = (Option<ReplyTo>, Bytes)> + use<> {
        let subject = self.namespace.deploy_subject(&self.pipeline, &format!("ask.{address}"));
        let inbox = deploy_inbox(&self.namespace, &self.pipeline) + ".";
        self.broker.subscribe(&subject, None).map(move |it| {
            (it.reply.filter(|reply| reply.starts_with(&inbox)).map(ReplyTo), it.payload)
        })
    }

    /// A call with nobody to answer says that the record has changed.
    pub fn roll_calls(&self) -> impl Stream<Item = Option<ReplyTo>> + use<> {
        self.listen("all").map(|(reply, _)| reply)
    }

    pub fn report(&self, to: &ReplyTo, report: DeployReport) {
        let domain = self.broker.0.domain.get().cloned().flatten();
        self.reply(to, &Reported { report, domain });
    }

    /// A request that is `None` is unreadable.
    pub fn requests(
        &self,
        address: &str,
    ) -> impl Stream<Item = (ReplyTo, Option<DeployRequest>, Bytes)> + use<> {
        self.listen(address).flat_map(|(reply, mut rest)| {
            let end = memchr::memchr(b'\n', &rest).map_or(rest.len(), |at| at + 1);
            let request = serde_json::from_slice(&rest.split_to(end)).ok();
            stream::iter(reply.map(|reply| (reply, request, rest)))
        })
    }

    pub fn answer(&self, to: &ReplyTo, answer: &DeployAnswer) {
        self.reply(to, answer);
    }

    fn reply(&self, to: &ReplyTo, body: &impl Serialize) {
        let body = serde_json::to_vec(body).unwrap_or_default();
        self.broker.0.pool.control.publish(&to.0, "", &body).ok();
    }
}

/// The command's side: a pipeline's running hosts, as far as they have been heard.
pub struct Fleet {
    pub store: VersionStore,
    inbox: String,
    reports: Subscription,
    notices: broadcast::Receiver<Notice>,
    /// With how long each has left calls unanswered. Time without a broker does not count.
    heard: BTreeMap<String, (DeployReport, Duration)>,
}

impl Fleet {
    pub fn new(store: VersionStore) -> Self {
        let (notices, inbox) = (store.broker.notices(), new_inbox(&store));
        let reports = store.broker.subscribe(&inbox, None);
        Self { store, inbox, reports, notices, heard: BTreeMap::new() }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &DeployReport> {
        self.heard.values().map(|(report, _)| report)
    }

    /// Brings [`Self::hosts`] up to date. It takes a moment, so it can be called in a loop.
    pub async fn call_roll(&mut self) -> Result<(), Blocker> {
        let (began, is_first) = (Instant::now(), self.heard.is_empty());
        let sent = self.publish("all", &self.inbox, b"");
        if sent.is_ok() {
            self.heard.values_mut().for_each(|(_, silence)| *silence += CALL_EVERY);
        }
        let is_open = is_first && sent.is_ok();
        let mut until = began + if is_open { FIRST_ANSWER_WITHIN } else { CALL_EVERY };
        while let Ok(Some(answer)) = timeout_at(until, self.reports.next()).await {
            until = until.min(Instant::now() + PATIENCE);
            if let Ok(Reported { report, domain }) = serde_json::from_slice(&answer.payload)
                && domain.zip(self.store.broker.evident_domain()).is_none_or(|(a, b)| a == b)
            {
                self.heard.insert(report.address.clone(), (report, Duration::ZERO));
            }
        }
        self.denial()?;
        sent?;
        self.heard.retain(|_, (_, silence)| *silence < GONE_AFTER);
        Ok(())
    }

    /// Asks the host that answered last. After a blocker the request may or may not have been done.
    pub async fn ask(&mut self, request: &DeployRequest, bytes: &[u8]) -> DeployAnswer {
        let silent = || BlockerKind::Broker.because("no host of the pipeline answers");
        let latest = self.heard.iter().min_by_key(|(_, (_, silence))| *silence);
        let address = latest.ok_or_else(silent)?.0.clone();
        let inbox = new_inbox(&self.store);
        let mut answers = self.store.broker.subscribe(&inbox, None);
        let head = serde_json::to_vec(request).unwrap_or_default();
        self.publish(&address, &inbox, &[&head[..], b"\n", bytes].concat())?;
        let answer = timeout_at(Instant::now() + ANSWER_WITHIN, answers.next()).await;
        let Some(answer) = answer.ok().flatten().filter(|it| !it.is_no_responders) else {
            self.denial()?;
            return Err(silent());
        };
        serde_json::from_slice(&answer.payload).unwrap_or_else(|_| {
            let problem = "a host's answer is unreadable; run this command with the same version of Caddis \
                 as the hosts";
            Err(BlockerKind::Conflict.because(problem))
        })
    }

    fn publish(&self, address: &str, reply: &str, body: &[u8]) -> Result<(), Blocker> {
        let VersionStore { broker, namespace, pipeline } = &self.store;
        let subject = namespace.deploy_subject(pipeline, &format!("ask.{address}"));
        broker.0.pool.control.publish(&subject, reply, body)
    }

    fn denial(&mut self) -> Result<(), Blocker> {
        let own = self.store.namespace.deploy_subject(&self.store.pipeline, "");
        while let Ok(notice) = self.notices.try_recv() {
            match notice {
                Notice::Denied { subject, blocker } if subject.starts_with(&own) => {
                    return Err(blocker);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn new_inbox(store: &VersionStore) -> String {
    format!("{}.{}", deploy_inbox(&store.namespace, &store.pipeline), Id::random())
}

impl Broker {
    /// As [`Self::domain`], where that is known without a call to JetStream.
    fn evident_domain(&self) -> Option<String> {
        let server = self.0.dialer.server();
        let stated = self.settings().stated_domain().map(String::from);
        let is_local = self.settings().api_prefix == crate::config::Connection::DEFAULT_API_PREFIX;
        stated.or((server.jetstream && is_local).then_some(server.domain))
    }
}
