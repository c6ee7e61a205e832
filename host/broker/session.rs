//! Keeps a pipeline's own connection open, and ends it without dropping what is on its way.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::Broker;
use super::link::{Connection, Event, MAX_MESSAGE_BYTES, RawMessage};
use crate::model::{Blocker, BlockerKind};

pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// Whatever has missed two heartbeats is gone.
pub const SILENCE: Duration = Duration::from_secs(5);
/// A pull counts a message's subject and reply beside its headers and payload.
const DELIVERY_OVERHEAD: usize = 8 << 10;

pub struct Session {
    pub broker: Broker,
    purpose: String,
    /// None once closed, and for a moment after a refusal.
    connection: Option<Connection>,
    is_closing: bool,
    /// They are numbered from 0.
    subscriptions: usize,
    pub trouble: Option<Blocker>,
    /// The most bytes that one delivery can count for.
    pub largest_message: usize,
    timer: Pin<Box<Sleep>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// It has no subscriptions yet.
    Opened,
    /// Something came, or nothing changed.
    Continues,
    /// A heartbeat's time has passed.
    Tick,
    Ended,
}

impl Session {
    pub fn new(broker: &Broker, purpose: String) -> Self {
        Self {
            broker: broker.clone(),
            connection: Some(Connection::new(broker, purpose.clone())),
            purpose,
            is_closing: false,
            subscriptions: 0,
            trouble: None,
            largest_message: largest_message(broker.max_payload()),
            timer: Box::pin(sleep(HEARTBEAT)),
        }
    }

    pub fn is_open(&self) -> bool {
        !self.is_closing && self.connection.as_ref().is_some_and(Connection::is_open)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closing && self.connection.is_none()
    }

    pub fn publish(&mut self, subject: &str, reply: &str, payload: &str) {
        if let Some(connection) = &mut self.connection {
            connection.publish(subject.as_bytes(), reply.as_bytes(), payload.as_bytes());
        }
    }

    /// `target` is a subject, and perhaps a queue group after a space.
    pub fn subscribe(&mut self, target: &str) {
        if let Some(connection) = &mut self.connection {
            connection.subscribe(self.subscriptions, target, None);
        }
        self.subscriptions += 1;
    }

    pub fn close(&mut self) {
        self.trouble = None;
        self.is_closing = true;
        self.connection.take_if(|connection| !connection.is_open());
        if let Some(connection) = &mut self.connection {
            (0..self.subscriptions).for_each(|sid| connection.unsubscribe(sid));
            connection.flush();
            self.timer.as_mut().reset(Instant::now() + Duration::from_secs(1));
        }
    }

    /// Waits until something arrives or changes. It may be cancelled at any point. An error from
    /// `on_message` ends the connection.
    pub async fn receive(
        &mut self,
        mut on_message: impl FnMut(RawMessage<'_>) -> Result<(), Blocker>,
    ) -> News {
        if self.is_closed() {
            return std::future::pending().await;
        }
        let Some(connection) = &mut self.connection else {
            self.timer.as_mut().await;
            self.connection = Some(Connection::new(&self.broker, self.purpose.clone()));
            return News::Continues;
        };
        let (mut news, mut refusal) = (News::Continues, None);
        let receiving = connection.receive(|event| match event {
            Event::Message(message) => refusal = refusal.take().or(on_message(message).err()),
            Event::Denied { blocker, .. } => refusal = Some(blocker),
            Event::Flushed => news = News::Ended,
            Event::Lost(blocker) => (self.trouble, news) = (Some(blocker), News::Ended),
            Event::Opened { max_payload } => {
                self.largest_message = self.largest_message.max(largest_message(max_payload));
                // Other troubles are over only once a subscription has worked.
                self.trouble.take_if(|trouble| trouble.kind == BlockerKind::Broker);
                (self.subscriptions, news) = (0, News::Opened);
            }
        });
        tokio::select! {
            biased;
            () = receiving => {}
            () = &mut self.timer => {
                self.timer.as_mut().reset(Instant::now() + HEARTBEAT);
                news = if self.is_closing { News::Ended } else { News::Tick };
            }
        }
        if refusal.is_some() {
            (self.connection, self.trouble, news) = (None, refusal, News::Ended);
            self.timer.as_mut().reset(Instant::now() + Duration::from_millis(500));
        }
        if self.is_closing && news == News::Ended {
            (self.connection, self.trouble) = (None, None);
        }
        news
    }
}

fn largest_message(max_payload: usize) -> usize {
    max_payload.saturating_add(DELIVERY_OVERHEAD).min(MAX_MESSAGE_BYTES)
}
