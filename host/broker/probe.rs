//! Asks who listens where acks and dead letters go.
//!
//! The API stays within its JetStream domain, but these subjects cross a leaf link. So a consumer or
//! a stream with the same name on the other side gets them too. No probe stores or settles anything.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Broker;
use super::api::ApiError;
use super::link::{ANSWER_WITHIN, Unanswered};
use super::pull::{idle_ack_subject, pull_call};
use crate::config::Connection;
use crate::model::{Blocker, BlockerKind, ConsumerName, Header, Namespace, Route, Write};

const MAX_ANSWERS: usize = 16;
/// How much later than the first answer a twin's may come.
const TWIN_WITHIN: Duration = Duration::from_millis(500);
/// A change of leader can leave a subject with no listener, or with two, for a moment.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);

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
        self.probe(namespace, &[]).await?.map_or(Ok(()), Err)
    }

    /// Why dead letters, or the acks for one of `consumers`, would go astray, if they would.
    pub async fn probe(
        &self,
        namespace: &Namespace,
        consumers: &[Arc<ConsumerName>],
    ) -> Result<Option<Blocker>, Blocker> {
        let look = async || {
            let acks = join_all(consumers.iter().map(|consumer| self.probe_acks(consumer)));
            let acks = async { acks.await.into_iter().collect::<Result<Vec<_>, _>>() };
            let (own, acks) = try_join(self.probe_own_subjects(namespace), acks).await?;
            Ok(own.or(acks.into_iter().flatten().next()))
        };
        if look().await?.is_none() {
            return Ok(None);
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
                "another stream, {}, also stores the subjects of namespace `{namespace}`, as one beyond a \
                 leaf link does, so dead letters and replays would reach both; give each JetStream domain \
                 a `namespace` of its own, or deny `{namespace}.>` on the link",
                twin.escape_debug()
            ))
        }))
    }

    /// Uses the older form of ack subject. Every consumer hears it, whichever form its own server
    /// issues, and no client can see which form a twin's server issues.
    async fn probe_acks(
        &self,
        ConsumerName { stream, name }: &ConsumerName,
    ) -> Result<Option<Blocker>, Blocker> {
        let write =
            Write::new(idle_ack_subject(stream, name), Vec::new(), "+WPI".into(), Route::Stored);
        let Some(answers) = self.answers(&write).await? else { return Ok(None) };
        let listeners = answers.iter().filter(|answer| answer.is_empty()).count();
        // Where the API is this account's own, only a consumer with no leader does not listen.
        let is_imported = self.settings().api_prefix != Connection::DEFAULT_API_PREFIX;
        let has_twin = match listeners {
            0 if answers.is_empty()
                && is_imported
                && self.consumer(stream, name).await?.is_some() =>
            {
                return Ok(Some(BlockerKind::Missing.because(format!(
                    "acks do not reach consumer `{name}` of stream {stream}, so each message would run again \
                     and again; import the service `$JS.ACK.>` beside the API, or let it cross the leaf link"
                ))));
            }
            0 => false,
            1 => self.consumer(stream, name).await?.is_none(),
            _ => true,
        };
        Ok(has_twin.then(|| {
            BlockerKind::Conflict.because(format!(
                "another JetStream domain also has a consumer `{name}` on a stream {stream}, and acks cross \
                 the leaf link, so each would settle the other's messages; give this pipeline another \
                 `consumer` name and delete the old consumer, or deny `$JS.ACK.{stream}.{name}.>` on the link"
            ))
        }))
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
