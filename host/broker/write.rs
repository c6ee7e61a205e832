//! Sends writes without waiting, and gathers the answers.

use std::sync::Arc;

use async_nats::{StatusCode, Subscriber};
use futures_util::{FutureExt as _, StreamExt as _};
use serde::Deserialize;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::coop::unconstrained;

use super::Broker;
use super::api::ApiError;
use super::client::{Unanswered, header_map};
use crate::model::{Blocker, BlockerKind, Refusal, Route, Write, WriteId};

const MESSAGE_TOO_LARGE: u32 = 10054;
const HEADERS_TOO_LARGE: u32 = 10097;
const WRONG_LAST_SEQUENCE: [u32; 2] = [10071, 10164];
const NO_ROOM: [u32; 4] = [10002, 10023, 10047, 10077];

#[derive(Debug)]
pub enum Answer {
    /// The sequence in the stream; 0 for a core write.
    Done(u64),
    NoStream,
    /// The subject's last sequence was not the one that the write expected.
    Conflict,
    Refused(ApiError),
    /// The stream has seen the id, but does not say that it stored the message.
    FalseDuplicate,
    Unsent(Blocker),
}

impl Answer {
    pub(super) fn read(reply: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Confirmation {
            #[serde(default)]
            seq: u64,
            #[serde(default)]
            duplicate: bool,
            error: Option<ApiError>,
        }
        match serde_json::from_slice(reply) {
            Ok(Confirmation { error: Some(error), .. })
                if WRONG_LAST_SEQUENCE.contains(&error.err_code) =>
            {
                Self::Conflict
            }
            Ok(Confirmation { error: Some(error), .. }) => Self::Refused(error),
            Ok(Confirmation { seq: sequence @ 1.., .. }) => Self::Done(sequence),
            Ok(Confirmation { duplicate: true, .. }) => Self::FalseDuplicate,
            // A plain subscriber answered.
            _ => Self::NoStream,
        }
    }

    /// The sequence, or why the write to `subject` was not stored.
    pub fn into_result(self, subject: &str) -> Result<u64, Refusal> {
        let for_now =
            |kind: BlockerKind, detail: String| Err(Refusal::ForNow(kind.because(detail)));
        match self {
            Self::Done(sequence) => Ok(sequence),
            Self::Unsent(blocker) => Err(Refusal::ForNow(blocker)),
            Self::NoStream => for_now(
                BlockerKind::Missing,
                format!(
                    "no stream stores `{subject}`; declare one under [streams] or create it, or wait for its leader"
                ),
            ),
            Self::FalseDuplicate => for_now(
                BlockerKind::Broker,
                format!(
                    "the stream behind `{subject}` takes a write for a duplicate that it has not stored; \
                     this ends with its duplicate window"
                ),
            ),
            Self::Conflict => {
                for_now(BlockerKind::Broker, format!("a write to `{subject}` met another"))
            }
            Self::Refused(ApiError { err_code, description }) => {
                let said =
                    format!("the stream behind `{subject}` refuses the write: {description}");
                if [MESSAGE_TOO_LARGE, HEADERS_TOO_LARGE].contains(&err_code) {
                    Err(Refusal::Never(said))
                } else if NO_ROOM.contains(&err_code) {
                    for_now(
                        BlockerKind::Full,
                        format!("{said}; it is full, so make room or raise its limits"),
                    )
                } else {
                    for_now(BlockerKind::Broker, said)
                }
            }
        }
    }
}

type Batch = Vec<(WriteId, Arc<Write>)>;

/// Has a reply inbox of its own, so no shared pool of permits can starve it. Its caller bounds
/// what is queued.
pub struct Writer {
    queue: UnboundedSender<Batch>,
    inbox: String,
    replies: Subscriber,
    /// Answers that do not come from the broker.
    local: UnboundedReceiver<(WriteId, Answer)>,
}

impl Broker {
    /// Stores one write and waits for the answer.
    pub async fn store(&self, write: &Write) -> Answer {
        match self
            .0
            .writes
            .request(write.subject.clone(), &write.headers, write.payload.clone())
            .await
        {
            Ok(reply) => Answer::read(&reply),
            Err(Unanswered::NoResponders) => Answer::NoStream,
            Err(Unanswered::Because(blocker)) => Answer::Unsent(blocker),
        }
    }

    pub async fn writer(&self) -> Result<Writer, Blocker> {
        let nats = &self.0.writes.nats;
        let inbox = format!("{}.", nats.new_inbox());
        let replies = nats.subscribe(format!("{inbox}*")).await;
        let replies = replies
            .map_err(|error| BlockerKind::Broker.because(format!("cannot subscribe: {error}")))?;
        let ((queue, batches), (answers, local)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        tokio::spawn(send_all(self.clone(), inbox.clone(), batches, answers));
        Ok(Writer { queue, inbox, replies, local })
    }
}

impl Writer {
    pub fn send(&self, batch: Batch) {
        if !batch.is_empty() {
            self.queue.send(batch).ok();
        }
    }

    /// Waits for one answer and takes all that have come. It may be cancelled at any point.
    pub async fn receive(&mut self, answers: &mut Vec<(WriteId, Answer)>) {
        tokio::select! {
            Some(reply) = self.replies.next() => answers.extend(self.read(&reply)),
            Some(answer) = self.local.recv() => answers.push(answer),
            else => std::future::pending().await,
        }
        while let Some(Some(reply)) = unconstrained(self.replies.next()).now_or_never() {
            answers.extend(self.read(&reply));
        }
        answers.extend(std::iter::from_fn(|| self.local.try_recv().ok()));
    }

    fn read(&self, reply: &async_nats::Message) -> Option<(WriteId, Answer)> {
        let id = reply.subject.strip_prefix(&self.inbox)?.parse().ok()?;
        let is_unheard = reply.status == Some(StatusCode::NO_RESPONDERS);
        Some((id, if is_unheard { Answer::NoStream } else { Answer::read(&reply.payload) }))
    }
}

async fn send_all(
    broker: Broker,
    inbox: String,
    mut batches: UnboundedReceiver<Batch>,
    answers: UnboundedSender<(WriteId, Answer)>,
) {
    let client = &broker.0.writes;
    while let Some(batch) = batches.recv().await {
        let trouble = client.trouble();
        let mut core = Vec::new();
        for (id, write) in batch {
            if let Some(trouble) = &trouble {
                answers.send((id, Answer::Unsent(trouble.clone()))).ok();
                continue;
            }
            let (subject, headers, payload) = (
                write.subject.clone(),
                header_map(&write.headers, write.stamp),
                write.payload.clone(),
            );
            let sent = match write.route {
                Route::Stored => {
                    client
                        .nats
                        .publish_with_reply_and_headers(
                            subject,
                            format!("{inbox}{id}"),
                            headers,
                            payload,
                        )
                        .await
                }
                Route::Core => client
                    .nats
                    .publish_with_headers(subject, headers, payload)
                    .await
                    .map(|()| core.push(id)),
            };
            if let Err(error) = sent {
                let is_too_large = error.kind() == async_nats::PublishErrorKind::MaxPayloadExceeded;
                let err_code = if is_too_large { MESSAGE_TOO_LARGE } else { 0 };
                answers
                    .send((
                        id,
                        Answer::Refused(ApiError { err_code, description: error.to_string() }),
                    ))
                    .ok();
            }
        }
        // Core writes stay in the budget until they have left the process.
        if !core.is_empty() && client.nats.flush().await.is_ok() {
            for id in core {
                answers.send((id, Answer::Done(0))).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sequence_above_zero_confirms() {
        let result = |reply: &str| Answer::read(reply.as_bytes()).into_result("out");
        assert_eq!(result(r#"{"stream":"OUT","seq":7,"duplicate":true}"#), Ok(7));
        for reply in [
            r#"{"stream":"OUT","seq":0,"duplicate":true}"#,
            r#"{"error":{"err_code":10077},"seq":7}"#,
            "{}",
            "ok",
            "",
        ] {
            assert!(matches!(result(reply), Err(Refusal::ForNow(_))), "{reply}");
        }
        assert!(matches!(result(r#"{"error":{"err_code":10054}}"#), Err(Refusal::Never(_))));
    }
}
