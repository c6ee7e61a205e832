//! One async-nats connection, with the failures that it reports only on the side.

use std::time::Duration;

use async_nats::connection::State;
use async_nats::{
    ConnectErrorKind, Event, HeaderMap, HeaderName, HeaderValue, Request, RequestErrorKind,
};
use bytes::Bytes;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::broadcast::{self, error::RecvError};

use super::{Identity, unreachable};
use crate::config::Connection;
use crate::model::headers::{HOPS, MESSAGE_ID};
use crate::model::{Blocker, BlockerKind, Header, Stamp};

pub const ANSWER_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// It may come up later.
    #[error("{0}")]
    Unreachable(Blocker),
    /// Waiting would not help.
    #[error("{0}")]
    Refused(String),
}

#[derive(Clone, Debug)]
pub enum Notice {
    /// A shared connection broke; whatever was in flight on it may be lost.
    Disconnected(Blocker),
    Connected,
    /// The account may not use this subject.
    Denied {
        subject: String,
        blocker: Blocker,
    },
}

/// Why a request got no answer.
pub enum Unanswered {
    NoResponders,
    Because(Blocker),
}

pub struct Client {
    pub nats: async_nats::Client,
    /// The latest reason for being disconnected.
    trouble: Arc<Mutex<Blocker>>,
    notices: broadcast::Sender<Notice>,
}

impl Client {
    pub async fn connect(
        settings: &Connection,
        identity: &Identity,
        purpose: &str,
        notices: broadcast::Sender<Notice>,
    ) -> Result<Self, ConnectError> {
        let trouble = Arc::new(Mutex::new(unreachable(settings, "the connection was lost")));
        let urls: Vec<String> =
            settings.servers.iter().map(|s| format!("nats://{}:{}", s.host, s.port)).collect();
        let context = (settings.clone(), trouble.clone(), notices.clone());
        let nats = identity
            .options()
            .name(format!("caddis {purpose}"))
            .custom_inbox_prefix(&settings.inbox_prefix)
            // Three silent intervals end a half-open connection.
            .ping_interval(Duration::from_secs(2))
            .reconnect_delay_callback(|tries| {
                Duration::from_millis(100) * (tries.clamp(1, 10) as u32 - 1)
            })
            // A full subscription drops replies. The budgets bound what can arrive.
            .subscription_capacity(1 << 20)
            .event_callback(move |event| {
                let (settings, trouble, notices) = &context;
                if let Some(notice) = notice_of(event, settings, &mut trouble.lock()) {
                    notices.send(notice).ok();
                }
                std::future::ready(())
            })
            .connect(urls)
            .await
            .map_err(|error| explain(&error, settings))?;
        Ok(Self { nats, trouble, notices })
    }

    /// Why nothing can be sent now, if that is so.
    pub fn trouble(&self) -> Option<Blocker> {
        (self.nats.connection_state() != State::Connected).then(|| self.trouble.lock().clone())
    }

    /// Uses an inbox of its own, since async-nats never forgets an unanswered request on the shared
    /// one. A denial or a lost connection ends the wait at once, with its real reason.
    pub async fn request(
        &self,
        subject: String,
        headers: &[Header],
        payload: Bytes,
    ) -> Result<Bytes, Unanswered> {
        let mut notices = self.notices.subscribe();
        if let Some(trouble) = self.trouble() {
            return Err(Unanswered::Because(trouble));
        }
        let inbox = self.nats.new_inbox();
        let request = Request::new()
            .inbox(inbox.clone())
            .headers(header_map(headers, None))
            .payload(payload)
            .timeout(None);
        let failure = async {
            loop {
                match notices.recv().await {
                    Ok(Notice::Denied { subject: denied, blocker })
                        if denied == subject || denied == inbox =>
                    {
                        return blocker;
                    }
                    Ok(Notice::Disconnected(blocker)) if self.trouble().is_some() => {
                        return blocker;
                    }
                    Err(RecvError::Closed) => std::future::pending().await,
                    _ => {}
                }
            }
        };
        let broker = |problem: String| Unanswered::Because(BlockerKind::Broker.because(problem));
        tokio::select! {
            answer = self.nats.send_request(subject.clone(), request) => match answer {
                Ok(answer) => Ok(answer.payload),
                Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(Unanswered::NoResponders),
                Err(error) => Err(broker(format!("cannot send to `{subject}`: {error}"))),
            },
            blocker = failure => Err(Unanswered::Because(blocker)),
            () = tokio::time::sleep(ANSWER_WITHIN) => {
                Err(broker(format!("the broker did not answer `{subject}`: it is overloaded, or has no leader")))
            }
        }
    }
}

fn notice_of(event: Event, settings: &Connection, trouble: &mut Blocker) -> Option<Notice> {
    match event {
        Event::Connected => Some(Notice::Connected),
        Event::Disconnected => {
            *trouble = unreachable(settings, "the connection was lost");
            Some(Notice::Disconnected(trouble.clone()))
        }
        Event::ClientError(async_nats::ClientError::Other(why)) => {
            // The library leaves out which error of the socket it was.
            *trouble = unreachable(settings, &why.replace("IO error", "it takes no connection"));
            None
        }
        Event::ServerError(async_nats::ServerError::Other(text)) => {
            denial(&text).map(|(subject, blocker)| Notice::Denied { subject, blocker })
        }
        _ => None,
    }
}

/// The subject of a "Permissions Violation" from the server, and what to tell the operator.
pub fn denial(error: &str) -> Option<(String, Blocker)> {
    let (verb, quoted) = error.strip_prefix("Permissions Violation for ")?.split_once('"')?;
    let subject = quoted.split('"').next()?;
    let verb = if verb.starts_with("Publish") { "publish" } else { "subscribe" };
    let detail = format!(
        "permission to {verb} to `{subject}` is denied; `caddis check` lists what the account needs"
    );
    Some((subject.to_owned(), BlockerKind::Denied.because(detail)))
}

fn explain(error: &async_nats::ConnectError, settings: &Connection) -> ConnectError {
    let place = settings.describe();
    let said = error.to_string();
    let is_about_certificates = said.contains("certificate") || said.contains("Certificate");
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            ConnectError::Refused(format!(
                "the broker at {place} denied the sign-in; check the credentials, token, user or nkey under [nats]"
            ))
        }
        kind if kind == ConnectErrorKind::Tls || is_about_certificates => ConnectError::Refused(
            format!("TLS with the broker at {place} failed: {said}; check `tls` under [nats]"),
        ),
        _ => {
            ConnectError::Unreachable(unreachable(settings, said.trim_start_matches("IO error: ")))
        }
    }
}

/// Skips what is not a valid header; callers have refused those already.
pub fn header_map(headers: &[Header], stamp: Option<Stamp>) -> HeaderMap {
    let build = || {
        let mut map = HeaderMap::new();
        if let Some(Stamp { id, hops }) = stamp {
            map.insert(async_nats::header::NATS_MESSAGE_ID, id.to_string());
            map.insert(HeaderName::from_static(HOPS), hops.to_string());
        }
        for Header { name, value } in headers {
            if let (Ok(name), Ok(value)) =
                (name.parse::<HeaderName>(), value.parse::<HeaderValue>())
            {
                map.append(name, value);
            }
        }
        map
    };
    // Before 2.11.11 the server misses the id if its name is mentioned earlier in the block, and
    // async-nats writes headers in the order of a randomly seeded map. So draw until the id is first.
    let mentions = |text: &str| text.contains(MESSAGE_ID);
    if !headers.iter().any(|h| h.name != MESSAGE_ID && (mentions(&h.name) || mentions(&h.value))) {
        return build();
    }
    let is_safe = |map: &HeaderMap| {
        let mut order = map.iter().map(|(name, values)| (name.as_ref(), values));
        let first = order.find(|(name, values): &(&str, _)| {
            mentions(name) || values.iter().any(|v| mentions(v.as_str()))
        });
        first.is_some_and(|(name, _)| name == MESSAGE_ID)
    };
    std::iter::repeat_with(build).take(100).find(is_safe).unwrap_or_else(build)
}
