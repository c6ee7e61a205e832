//! What is known of the connection that carries a shard's pulls and acks.

use std::time::{Duration, Instant};

use crate::flow::Output;
use crate::flow::io::Port;
use crate::model::Blocker;

const TRY_ACKS_EVERY: Duration = Duration::from_secs(1);

pub struct Link {
    state: State,
    /// Flushes that the server has not answered.
    flushes: u32,
    pub max_payload: usize,
    pub delivered_at: Option<Instant>,
    ack_denial: Option<AckDenial>,
}

/// Nothing confirms an ack, so a denial stands until a try meets none before the next flush.
struct AckDenial {
    blocker: Blocker,
    /// Of the last real ack.
    at: Instant,
    /// `None` while a try is under way.
    try_at: Option<Instant>,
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
            ack_denial: None,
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
        if let Some(denial) = &mut self.ack_denial {
            denial.try_at = Some(now);
        }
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
        self.ack_denial.take_if(|denial| denial.try_at.is_none() && self.flushes == 0);
    }

    pub fn is_flushed(&self) -> bool {
        self.flushes == 0
    }

    pub fn ack_denial(&self) -> Option<&Blocker> {
        self.ack_denial.as_ref().map(|denial| &denial.blocker)
    }

    pub fn deny_acks(&mut self, blocker: Blocker, now: Instant) {
        let try_at = Some(now + TRY_ACKS_EVERY);
        match &mut self.ack_denial {
            // The words of a real ack's denial stay, since a try names a message that never was.
            Some(denial) if denial.try_at.is_none() => denial.try_at = try_at,
            denial => *denial = Some(AckDenial { blocker, at: now, try_at }),
        }
    }

    /// A message whose ack was denied comes again. If none has, it may be under another subject.
    pub fn forget_old_denial(&mut self, ack_wait: Duration, now: Instant) {
        self.ack_denial
            .take_if(|denial| denial.try_at.is_some() && now >= denial.at + 2 * ack_wait);
    }

    pub fn try_acks_at(&self) -> Option<Instant> {
        self.ack_denial.as_ref()?.try_at.filter(|_| self.is_open())
    }

    pub fn try_denied_acks(&mut self, port: &mut Port) {
        if self.try_acks_at().is_some_and(|at| port.now >= at)
            && let Some(denial) = &mut self.ack_denial
        {
            denial.try_at = None;
            port.push(Output::TryDeniedAcks);
            self.flush(port);
        }
    }
}
