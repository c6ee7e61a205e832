//! One message on a shared connection, and the wait for its answer.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt as _;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::router::{OF_A_HANDLER, REQUESTS, Token};
use super::shared::SharedConnection;
use super::subscription::Received;
use crate::model::{Blocker, BlockerKind, Write};

const MAX_UNREAD_REPLIES: usize = 16;

/// Why a message got no answer.
#[derive(Debug)]
pub enum Unanswered {
    NoResponders,
    TimedOut,
    /// It was not sent, and never can be; the text says why.
    Unfit(String),
    Because(Blocker),
}

impl Unanswered {
    pub fn explain(self, subject: &str) -> Blocker {
        let subject = subject.escape_debug();
        BlockerKind::Broker.because(match self {
            Self::Because(blocker) => return blocker,
            Self::NoResponders => format!("nobody listens on `{subject}`"),
            Self::TimedOut => {
                format!("the broker did not answer `{subject}`: it is overloaded, or has no leader")
            }
            Self::Unfit(why) => format!("cannot send to `{subject}`: {why}"),
        })
    }
}

/// The router's end of a request.
pub struct Waiter {
    pub subject: String,
    pub reply: oneshot::Sender<Result<Bytes, Unanswered>>,
    /// Takes every reply in place of `reply`, which is left for a failure.
    pub gatherer: Option<mpsc::Sender<Received>>,
}

/// Dropping it forgets the request, so a late answer finds nobody.
pub struct Request {
    connection: Arc<SharedConnection>,
    id: u64,
    reply: oneshot::Receiver<Result<Bytes, Unanswered>>,
}

impl SharedConnection {
    /// Queues the message at once, so that requests leave in the order of the calls. The answer to
    /// a core write is empty, and comes when the server has read it.
    pub fn request(self: &Arc<Self>, write: &Write) -> Request {
        self.send(write, None, None)
    }

    /// For a request that several may answer, or whose answer has headers.
    pub fn gather(self: &Arc<Self>, write: &Write) -> Replies {
        let (gatherer, replies) = mpsc::channel(MAX_UNREAD_REPLIES);
        Replies { request: self.send(write, None, Some(gatherer)), replies }
    }

    /// For a handler's request, which takes one reply. Its id is random, so that a service cannot
    /// answer what another was asked.
    pub fn ask_service(self: &Arc<Self>, write: &Write) -> Replies {
        self.ask_strangers(write, 1)
    }

    /// As [`Self::gather`], on a subject of the user's, whose subscribers learn where replies go.
    pub fn gather_in_public(self: &Arc<Self>, write: &Write) -> Replies {
        self.ask_strangers(write, MAX_UNREAD_REPLIES)
    }

    fn ask_strangers(self: &Arc<Self>, write: &Write, most: usize) -> Replies {
        let ((gatherer, replies), id) = (mpsc::channel(most), rand::random::<u64>() | OF_A_HANDLER);
        Replies { request: self.send(write, Some(id), Some(gatherer)), replies }
    }

    fn send(
        self: &Arc<Self>,
        write: &Write,
        id: Option<u64>,
        gatherer: Option<mpsc::Sender<Received>>,
    ) -> Request {
        let (sender, reply) = oneshot::channel();
        let waiter = Waiter { subject: write.subject.clone(), reply: sender, gatherer };
        let mut router = self.router();
        let id = id.unwrap_or_else(|| router.next_number() as u64);
        match router.write(write, Token { writer: REQUESTS, id }) {
            Ok(()) => _ = router.requests.insert(id, waiter),
            Err(why) => _ = waiter.reply.send(Err(why)),
        }
        Request { connection: self.clone(), id, reply }
    }
}

impl Request {
    /// A denial or a lost connection ends the wait at once, with its real reason.
    pub async fn reply(mut self, within: Duration) -> Result<Bytes, Unanswered> {
        match tokio::time::timeout(within, &mut self.reply).await {
            Ok(Ok(reply)) => reply,
            _ => Err(Unanswered::TimedOut),
        }
    }

    /// As [`Self::reply`], with no limit in time. It must not be called again once it is ready.
    pub fn poll_reply(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Unanswered>> {
        // An answer that is there takes nothing from the task's budget, so many can be taken at once.
        match self.reply.try_recv() {
            Ok(reply) => Poll::Ready(reply),
            Err(oneshot::error::TryRecvError::Closed) => Poll::Ready(Err(Unanswered::TimedOut)),
            Err(oneshot::error::TryRecvError::Empty) => {
                self.reply.poll_unpin(context).map(|it| it.unwrap_or(Err(Unanswered::TimedOut)))
            }
        }
    }
}

pub struct Replies {
    request: Request,
    replies: mpsc::Receiver<Received>,
}

impl Replies {
    pub async fn next(&mut self, until: Instant) -> Result<Received, Unanswered> {
        match timeout_at(until, self.replies.recv()).await {
            Ok(Some(reply)) => Ok(reply),
            // The router drops its end when it fails the request.
            Ok(None) if !self.request.reply.is_terminated() => Err((&mut self.request.reply)
                .await
                .ok()
                .and_then(Result::err)
                .unwrap_or(Unanswered::TimedOut)),
            _ => Err(Unanswered::TimedOut),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.reply.is_terminated() {
            self.connection.router().requests.remove(&self.id);
        }
    }
}
