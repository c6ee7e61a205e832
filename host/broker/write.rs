//! Stores a write, and reads what the stream answers.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use serde::Deserialize;
use tokio::time::Instant;

use super::Broker;
use super::api::ApiError;
use super::link::{ANSWER_WITHIN, Request, SharedConnection, Unanswered};
use crate::model::{Answer, BlockerKind, Keeper, Route, Scope, Write};

const WRONG_LAST_SEQUENCE: [ErrorCode; 2] =
    [ErrorCode::STREAM_WRONG_LAST_SEQUENCE, ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT];
const NO_ROOM: [ErrorCode; 5] = [
    ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
    ErrorCode::INSUFFICIENT_RESOURCES,
    ErrorCode::MEMORY_RESOURCES_EXCEEDED,
    ErrorCode::STORAGE_RESOURCES_EXCEEDED,
    ErrorCode::STREAM_STORE_FAILED,
];
/// async-nats has no name for it.
const SOURCE_HEADER_NOT_ALLOWED: ErrorCode = ErrorCode(10227);
/// Refusals of one message's size or headers, by a stream that takes others.
const ABOUT_THE_MESSAGE: &[ErrorCode] = &[
    ErrorCode::BAD_REQUEST,
    ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM,
    ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM,
    ErrorCode::STREAM_NOT_MATCH,
    ErrorCode::STREAM_WRONG_LAST_MESSAGE_ID,
    ErrorCode::STREAM_EXPECTED_LAST_SEQ_PER_SUBJECT_INVALID,
    ErrorCode::STREAM_ROLLUP_FAILED,
    ErrorCode::REQUIRED_API_LEVEL,
    SOURCE_HEADER_NOT_ALLOWED,
    ErrorCode::MESSAGE_TTL_INVALID,
    ErrorCode::MESSAGE_TTL_DISABLED,
    ErrorCode::MESSAGE_INCR_DISABLED,
    ErrorCode::MESSAGE_INCR_MISSING,
    ErrorCode::MESSAGE_INCR_PAYLOAD,
    ErrorCode::MESSAGE_INCR_INVALID,
    ErrorCode::MESSAGE_COUNTER_BROKEN,
    ErrorCode::MESSAGE_SCHEDULES_DISABLED,
    ErrorCode::MESSAGE_SCHEDULES_PATTERN_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_TARGET_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_TTL_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_ROLLUP_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_SOURCE_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_SCHEDULER_INVALID,
    ErrorCode::MESSAGE_SCHEDULES_TIME_ZONE_INVALID,
    ErrorCode::ATOMIC_PUBLISH_DISABLED,
    ErrorCode::ATOMIC_PUBLISH_MISSING_SEQ,
    ErrorCode::ATOMIC_PUBLISH_INCOMPLETE_BATCH,
    ErrorCode::ATOMIC_PUBLISH_UNSUPPORTED_HEADER,
    ErrorCode::ATOMIC_PUBLISH_INVALID_BATCH_ID,
    ErrorCode::ATOMIC_PUBLISH_TOO_LARGE_BATCH,
    ErrorCode::ATOMIC_PUBLISH_INVALID_BATCH_COMMIT,
    ErrorCode::ATOMIC_PUBLISH_CONTAINS_DUPLICATE_MESSAGE,
];
/// The same, where the code is that of a full stream. The last is how 2.10 spells it.
const STORE_FAILURES_ABOUT_THE_MESSAGE: [&str; 3] =
    ["maximum messages per subject exceeded", "message too large", "message to large"];

/// Any service may listen on an output's subject and answer with JSON, so a reply must name a stream.
/// Other fields are ignored, since a newer server may add some.
#[derive(Deserialize)]
struct PubAck<'a> {
    #[serde(borrow, default)]
    stream: Cow<'a, str>,
    #[serde(borrow, default)]
    domain: Cow<'a, str>,
    #[serde(default)]
    seq: u64,
    #[serde(default)]
    duplicate: bool,
    error: Option<ApiError>,
}

impl PubAck<'_> {
    fn names_a_stream(&self) -> bool {
        let is_allowed = |byte| byte > b' ' && !matches!(byte, b'.' | b'*' | b'>' | b'/' | b'\\');
        !self.stream.is_empty() && self.stream.bytes().all(is_allowed)
    }
}

impl Answer {
    /// A reply that is not a stream's counts as no stream.
    pub(super) fn read(reply: &[u8]) -> Self {
        // serde would fill a struct from an array too.
        if !reply.starts_with(b"{") {
            return Self::NoStream;
        }
        let Ok(ack) = serde_json::from_slice::<PubAck>(reply) else { return Self::NoStream };
        let is_a_streams = ack.names_a_stream();
        match ack.error {
            Some(error) if WRONG_LAST_SEQUENCE.contains(&error.err_code) => Self::Conflict,
            Some(error) if is_a_streams || error.err_code != ErrorCode::default() => {
                Self::refused(error)
            }
            None if is_a_streams && ack.seq > 0 => {
                Self::Stored(ack.seq, Keeper::new(&ack.stream, &ack.domain))
            }
            None if is_a_streams && ack.duplicate => Self::FalseDuplicate,
            _ => Self::NoStream,
        }
    }

    pub(super) fn unanswered(why: Unanswered, subject: &str) -> Self {
        match why {
            Unanswered::NoResponders => Self::NoStream,
            Unanswered::Because(blocker) => Self::Unsent(blocker),
            Unanswered::Unfit(description) => Self::Refused(Scope::Message, description),
            Unanswered::TimedOut => Self::Unsent(BlockerKind::Broker.because(format!(
                "no stream confirmed a message on `{subject}`: the broker is overloaded or has no leader, \
                 or no stream stores the subject"
            ))),
        }
    }

    fn refused(ApiError { err_code, description }: ApiError) -> Self {
        let is_about_the_message = ABOUT_THE_MESSAGE.contains(&err_code)
            || STORE_FAILURES_ABOUT_THE_MESSAGE.contains(&&*description);
        let scope = match NO_ROOM.contains(&err_code) {
            _ if is_about_the_message => Scope::Message,
            true => Scope::Room,
            false => Scope::Stream,
        };
        Self::Refused(scope, description)
    }
}

/// A write that is on its way.
pub struct PendingWrite {
    request: Request,
    subject: String,
    route: Route,
}

impl PendingWrite {
    pub(super) fn start(connection: &Arc<SharedConnection>, write: &Write) -> Self {
        let request = connection.request(write);
        Self { request, subject: write.subject.clone(), route: write.route }
    }

    pub async fn answer(self, within: Duration) -> Answer {
        match self.request.reply(within).await {
            Ok(_) if self.route == Route::Core => Answer::Done(0),
            Ok(reply) => match Answer::read(&reply) {
                Answer::Stored(sequence, _) => Answer::Done(sequence),
                answer => answer,
            },
            Err(why) => Answer::unanswered(why, &self.subject),
        }
    }
}

impl Broker {
    /// Sends a write at once, so that many can be in flight, in order.
    pub fn start_write(&self, write: &Write) -> PendingWrite {
        PendingWrite::start(&self.0.pool.bulk, write)
    }

    /// As [`Self::store`], but a write whose id the stream has seen is an [`Answer::Conflict`].
    pub async fn store_first(&self, write: &Write) -> Answer {
        self.store_here(write, true, false).await
    }

    /// As [`Self::store_first`], on a subject that others may listen and reply on.
    pub async fn store_first_in_public(&self, write: &Write) -> Answer {
        self.store_here(write, true, true).await
    }

    /// Stores one write and waits for the answer. Only a stream of this domain can confirm it.
    pub async fn store(&self, write: &Write) -> Answer {
        if write.route == Route::Core {
            return self.start_write(write).answer(ANSWER_WITHIN).await;
        }
        self.store_here(write, false, false).await
    }

    async fn store_here(&self, write: &Write, must_be_first: bool, is_public: bool) -> Answer {
        let domain = match self.domain().await {
            Ok(domain) => domain,
            Err(blocker) => return Answer::Unsent(blocker),
        };
        let (bulk, until) = (&self.0.pool.bulk, Instant::now() + ANSWER_WITHIN);
        let mut replies = if is_public { bulk.gather_in_public(write) } else { bulk.gather(write) };
        let mut foreign: Option<Keeper> = None;
        loop {
            match replies
                .next(until)
                .await
                .map(|reply| (Answer::read(&reply.payload), reply.payload))
            {
                Ok((Answer::Stored(sequence, keeper), reply)) if keeper.is_in(domain) => {
                    let is_duplicate = matches!(
                        serde_json::from_slice(&reply),
                        Ok(PubAck { duplicate: true, .. })
                    );
                    return if must_be_first && is_duplicate {
                        Answer::Conflict
                    } else {
                        Answer::Done(sequence)
                    };
                }
                Ok((Answer::Stored(_, keeper), _)) => foreign = Some(keeper),
                Ok((Answer::NoStream, _)) if is_public => {}
                Ok((answer, _)) => return answer,
                Err(why) => {
                    let alone =
                        foreign.map(|keeper| Answer::Unsent(keeper.is_not_enough(&write.subject)));
                    return alone.unwrap_or_else(|| Answer::unanswered(why, &write.subject));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Refusal;

    fn result(reply: &str) -> Result<u64, Refusal> {
        Answer::read(reply.as_bytes()).into_result("out")
    }

    fn kind(reply: &str) -> Option<BlockerKind> {
        match result(reply) {
            Err(Refusal::ForNow(blocker)) => Some(blocker.kind),
            _ => None,
        }
    }

    #[test]
    fn every_form_of_pub_ack_confirms() {
        for reply in [
            r#"{"stream":"OUT","seq":7}"#,
            r#"{"stream":"OUT", "seq":7,"duplicate": true}"#,
            r#"{"stream":"caf\u00e9","domain":"hub","seq":7}"#,
            r#"{"stream":"OUT","seq":7,"val":"12","batch":"b","count":1}"#,
            r#"{"stream":"OUT","seq":7,"of_a_newer_server":[1]}"#,
        ] {
            assert_eq!(result(reply), Ok(7), "{reply}");
        }
    }

    #[test]
    fn another_services_reply_neither_confirms_nor_refuses() {
        for reply in [
            r#"{"seq":7}"#,
            r#"{"stream":"OUT"}"#,
            r#"{"stream":"OUT","seq":0}"#,
            r#"{"stream":"","seq":7}"#,
            r#"{"stream":"orders.eu","seq":7}"#,
            r#"{"stream":true,"seq":7}"#,
            r#"{"stream":"OUT","seq":"7"}"#,
            r#"{"stream":"OUT","seq":7} and more"#,
            r#"{"result":{"stream":"OUT","seq":7}}"#,
            r#"["OUT",7,false,null,null,null,null]"#,
            r#"{"duplicate":true}"#,
            r#"{"error":{"code":400,"description":"message too large"}}"#,
            "{}",
            "ok",
            "",
        ] {
            assert_eq!(kind(reply), Some(BlockerKind::Missing), "{reply}");
        }
    }

    #[test]
    fn a_refusal_is_final_only_if_it_is_about_the_message() {
        let refusal = |code: u32, text: &str| {
            format!(
                r#"{{"error":{{"err_code":{code},"description":"{text}"}},"stream":"OUT","seq":7}}"#
            )
        };
        for (code, text) in [
            (10054, "message size exceeds maximum allowed"),
            (10071, "wrong last sequence: 3"),
            (10077, "maximum messages per subject exceeded"),
            (10077, "message to large"),
            (10111, "rollup not permitted"),
        ] {
            assert!(matches!(result(&refusal(code, text)), Err(Refusal::Never(_))), "{text}");
        }
        for (code, text, expected) in [
            (10077, "maximum messages exceeded", BlockerKind::Full),
            (10077, "maximum bytes exceeded", BlockerKind::Full),
            (10109, "invalid operation on sealed stream", BlockerKind::Broker),
            (10009, "JetStream cluster can not handle request", BlockerKind::Broker),
            (10158, "duplicate message id is in process", BlockerKind::Broker),
        ] {
            assert_eq!(kind(&refusal(code, text)), Some(expected), "{text}");
        }
        let without_code = r#"{"error":{"code":503,"description":"no"},"stream":"OUT","seq":7}"#;
        assert_eq!(kind(without_code), Some(BlockerKind::Broker));
        let false_duplicate = r#"{"stream":"OUT","seq":0,"duplicate":true}"#;
        assert_eq!(kind(false_duplicate), Some(BlockerKind::Broker));
    }
}
