//! Asks who listens where acks and dead letters go.
//!
//! The API stays within its JetStream domain, but these subjects cross a leaf link. So a consumer or
//! a stream with the same name on the other side gets them too. No probe stores or settles anything.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{try_join, try_join_all};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Broker;
use super::api::ApiError;
use super::link::{ANSWER_WITHIN, Unanswered};
use super::provision::USER_INFO;
use super::pull::pull_call;
use crate::config::Connection;
use crate::model::{
    AckPrefix, Blocker, BlockerKind, ConsumerName, Header, Namespace, Probe, Route, Write,
};

const MAX_ANSWERS: usize = 16;
/// How much later than the first answer a twin's may come.
const TWIN_WITHIN: Duration = Duration::from_millis(500);
/// A change of leader can leave a subject with no listener, or with two, for a moment.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);

/// Where the acks for one consumer go.
enum Acks {
    Home(AckPrefix),
    Astray(Blocker),
    /// The account may not ask.
    Unknown,
}

/// What the domains whose servers issue the newer form of ack have of one consumer.
struct NewerAcks {
    own: AckPrefix,
    is_own_heard: bool,
    /// How many have a consumer with its names.
    consumers: usize,
}

impl Broker {
    /// Shows the server that a consumer is in use, and takes no message.
    ///
    /// An ack would not do: the account may be allowed only a form of subject that no delivery has
    /// shown yet, and the server overlooks acks if the threshold was set after the consumer was made.
    pub fn keep_alive(&self, ConsumerName { stream, name }: &ConsumerName) {
        // No message is as small as this pull.
        let pull = br#"{"batch":1,"max_bytes":1,"no_wait":true}"#;
        let subject = self.api_subject(&pull_call(stream, name));
        // One that is lost is followed by another in time.
        _ = self.0.pool.control.publish(&subject, &self.new_inbox(), pull);
    }

    /// Fails if a write to one of the namespace's own streams would be stored in another too.
    pub async fn refuse_twin(&self, namespace: &Namespace) -> Result<(), Blocker> {
        self.probe(namespace, &[]).await?.twin_stream.map_or(Ok(()), Err)
    }

    /// Where dead letters, and the acks for each of `consumers`, would go.
    pub async fn probe(
        &self,
        namespace: &Namespace,
        consumers: &[Arc<ConsumerName>],
    ) -> Result<Probe, Blocker> {
        let look = async || {
            let acks = try_join_all(consumers.iter().map(|consumer| self.probe_acks(consumer)));
            let (twin_stream, acks) = try_join(self.probe_own_subjects(namespace), acks).await?;
            let mut probe = Probe { twin_stream, ..Probe::default() };
            for (consumer, acks) in consumers.iter().zip(acks) {
                match acks {
                    Acks::Home(prefix) => probe.ack_prefixes.push((consumer.clone(), prefix)),
                    Acks::Astray(blocker) => _ = probe.stray_acks.get_or_insert(blocker),
                    Acks::Unknown => {}
                }
            }
            Ok::<_, Blocker>(probe)
        };
        let first = look().await?;
        if first.blocker().is_none() {
            return Ok(first);
        }
        sleep(LOOK_AGAIN_AFTER).await;
        look().await
    }

    /// Caddis makes its streams together, so one stands for all. Every stream that stores the
    /// subject refuses a write that expects a name which none can have.
    async fn probe_own_subjects(&self, namespace: &Namespace) -> Result<Option<Blocker>, Blocker> {
        #[derive(Deserialize)]
        struct Refusal {
            stream: String,
            error: Option<ApiError>,
        }
        let headers = vec![Header::new("Nats-Expected-Stream", "*")];
        let write =
            Write::new(namespace.parts_subject("probe"), headers, Bytes::new(), Route::Stored);
        let answers = self.answers(&write).await?.unwrap_or_default();
        let refusals =
            answers.iter().filter_map(|answer| serde_json::from_slice::<Refusal>(answer).ok());
        let mut streams: Vec<String> =
            refusals.filter(|it| it.error.is_some()).map(|it| it.stream).collect();
        // While ours does not exist, whichever answers is another.
        let own = namespace.parts_stream();
        if let Some(at) = streams.iter().position(|name| *name == own)
            && (streams.len() > 1 || self.stream(&own).await?.is_some())
        {
            streams.remove(at);
        }
        Ok(streams.first().map(|twin| {
            BlockerKind::Conflict.because(format!(
                "another stream, {}, also stores the subjects of namespace `{namespace}`, so dead \
                 letters and replays would reach both. It is probably across a leaf link; give \
                 each JetStream domain a `namespace` of its own, or deny `{namespace}.>` on the \
                 link",
                twin.escape_debug()
            ))
        }))
    }

    /// Begins with the older form of ack subject, which every consumer hears.
    async fn probe_acks(&self, consumer: &ConsumerName) -> Result<Acks, Blocker> {
        let (ConsumerName { stream, name }, older) = (consumer, AckPrefix::older(consumer));
        let listeners = self.listeners(&older).await?;
        // Where the API is this account's own, only a consumer with no leader does not listen.
        let is_imported = self.settings().api_prefix != Connection::DEFAULT_API_PREFIX;
        let otherwise = match listeners {
            None => Acks::Unknown,
            Some(0) if is_imported && self.consumer(stream, name).await?.is_some() => {
                Acks::Astray(BlockerKind::Missing.because(format!(
                    "acks do not reach consumer `{name}` of stream {stream}, so each message would run again \
                     and again; import the service `$JS.ACK.>` beside the API, or let it cross the leaf link"
                )))
            }
            Some(0) => return Ok(Acks::Home(older)),
            Some(1) if self.consumer(stream, name).await?.is_some() => return Ok(Acks::Home(older)),
            Some(_) => Acks::Astray(BlockerKind::Conflict.because(format!(
                "another JetStream domain also has a consumer `{name}` on a stream {stream}, and \
                 acks cross the leaf link, so an ack for one would also ack a message of the \
                 other; give this pipeline another `consumer` name and delete the old consumer, \
                 deny `$JS.ACK.{stream}.{name}.>` on the link, or set the feature flag \
                 `js_ack_fc_v2` on every server of both domains"
            ))),
        };
        let is_enough = |newer: &NewerAcks| match listeners {
            None | Some(0) => newer.is_own_heard,
            // A twin whose server issues the older form would be among these, and not among those.
            Some(all) => newer.consumers >= all,
        };
        let newer = self.newer_acks(consumer).await?.filter(is_enough);
        Ok(newer.map_or(otherwise, |newer| Acks::Home(newer.own)))
    }

    /// `None` unless this host's own domain is known to issue the newer form.
    async fn newer_acks(&self, consumer: &ConsumerName) -> Result<Option<NewerAcks>, Blocker> {
        let request = Write::new(USER_INFO.into(), Vec::new(), Bytes::new(), Route::Stored);
        let mut domains = BTreeMap::<String, Option<AckPrefix>>::new();
        // Servers beyond a leaf link answer too, each with its own name for the account.
        for answer in self.answers(&request).await?.unwrap_or_default() {
            let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
            let server = &answer["server"];
            if server["jetstream"] == true {
                let domain = server["domain"].as_str().unwrap_or_default();
                let has_flag = server["feature_flags"]["js_ack_fc_v2"] == true;
                let account = answer["data"]["account"].as_str().filter(|_| has_flag);
                let prefix = account.map(|account| AckPrefix::newer(domain, account, consumer));
                domains.entry(domain.into()).or_insert(prefix).take_if(|_| !has_flag);
            }
        }
        let Some(own) = self.domain().await?.and_then(|own| domains.get(own)?.clone()) else {
            return Ok(None);
        };
        let prefixes: Vec<AckPrefix> = domains.into_values().flatten().collect();
        let listeners = try_join_all(prefixes.iter().map(|prefix| self.listeners(prefix))).await?;
        // Two that hear the same subject are twins in the newer form too.
        let heard = prefixes.iter().zip(listeners).filter(|(_, listeners)| *listeners == Some(1));
        let heard: Vec<&AckPrefix> = heard.map(|(prefix, _)| prefix).collect();
        Ok(Some(NewerAcks { is_own_heard: heard.contains(&&own), consumers: heard.len(), own }))
    }

    /// How many consumers hear such acks, or `None` if the account may not send them.
    async fn listeners(&self, prefix: &AckPrefix) -> Result<Option<usize>, Blocker> {
        let write = Write::new(prefix.idle_subject(), Vec::new(), "+WPI".into(), Route::Stored);
        let answers = self.answers(&write).await?;
        Ok(answers.map(|answers| answers.iter().filter(|answer| answer.is_empty()).count()))
    }

    /// Every answer to one message, or `None` if the account may not send it.
    async fn answers(&self, write: &Write) -> Result<Option<Vec<Bytes>>, Blocker> {
        let (mut replies, mut answers) = (self.0.pool.control.gather(write), Vec::new());
        match replies.next(Instant::now() + ANSWER_WITHIN).await {
            Ok(first) => answers.push(first.payload),
            // A plain subscriber keeps the server from saying that nobody listens.
            Err(Unanswered::NoResponders | Unanswered::TimedOut) => return Ok(Some(answers)),
            Err(Unanswered::Because(denial)) if denial.kind == BlockerKind::Denied => {
                return Ok(None);
            }
            Err(why) => return Err(why.explain(&write.subject)),
        }
        let until = Instant::now() + TWIN_WITHIN;
        while answers.len() < MAX_ANSWERS
            && let Ok(more) = replies.next(until).await
        {
            answers.push(more.payload);
        }
        Ok(Some(answers))
    }
}
