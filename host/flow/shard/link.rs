//! What is known of the connection that carries a shard's pulls and acks.

use std::time::Instant;

use crate::flow::Output;
use crate::flow::io::Port;
use crate::model::Blocker;

pub struct Link {
    state: State,
    /// Flushes that the server has not answered.
    flushes: u32,
    pub max_payload: usize,
    pub delivered_at: Option<Instant>,
    /// When, and why, an ack was last denied.
    pub acks_denied: Option<(Instant, Blocker)>,
}

enum State {
    Unwanted,
    Dialing,
    Lost(Instant, Blocker),
    /// Open since then. The server may have restarted with a new stream, in which an old ack would
    /// settle another message, so acks wait for a snapshot.
    Reopened(Instant),
    Open,
}

impl Link {
    pub fn new(max_payload: usize) -> Self {
        Self {
            state: State::Unwanted,
            flushes: 0,
            max_payload,
            delivered_at: None,
            acks_denied: None,
        }
    }

    pub fn connect(&mut self, port: &mut Port) {
        if matches!(self.state, State::Unwanted) {
            self.state = State::Dialing;
            port.push(Output::Connect);
        }
    }

    pub fn opened(&mut self, max_payload: usize, has_old_acks: bool, now: Instant) {
        self.state = if has_old_acks { State::Reopened(now) } else { State::Open };
        self.max_payload = self.max_payload.max(max_payload);
    }

    pub fn lose(&mut self, blocker: Blocker, now: Instant) {
        self.state = State::Lost(self.lost().map_or(now, |(since, _)| since), blocker);
        self.flushes = 0;
    }

    pub fn on_snapshot(&mut self, asked_at: Instant) {
        if matches!(self.state, State::Reopened(at) if asked_at >= at) {
            self.state = State::Open;
        }
    }

    pub fn lost(&self) -> Option<(Instant, &Blocker)> {
        match &self.state {
            State::Lost(since, blocker) => Some((*since, blocker)),
            _ => None,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Reopened(_))
    }

    pub fn can_settle(&self) -> bool {
        matches!(self.state, State::Open)
    }

    pub fn flush(&mut self, port: &mut Port) {
        if self.is_open() {
            self.flushes += 1;
            port.push(Output::Flush);
        }
    }

    pub fn on_flushed(&mut self) {
        self.flushes = self.flushes.saturating_sub(1);
    }

    pub fn is_flushed(&self) -> bool {
        self.flushes == 0
    }
}
