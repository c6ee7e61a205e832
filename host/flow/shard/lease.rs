//! Agrees on one active host, by compare-and-set on a key.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::flow::io::{Asker, Port};
use crate::flow::{ControlKey, Found, Lookup};
use crate::model::{Blocker, BlockerKind, KvExpect};

pub struct LeaderLease {
    token: String,
    term: Duration,
    pub standing: Standing,
    wish: Wish,
    next: Next,
    /// The key's revision, and when this host first read it.
    seen: (u64, Instant),
    /// Whether any other host that wants it should have it first.
    pub defers: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Active {
        until: Instant,
    },
    /// Another host has it.
    Standby,
    Unknown(Option<Blocker>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wish {
    /// Take it when it is free, from that time on.
    Hold(Instant),
    /// Give it up, and perhaps seek it again later.
    Release {
        returns: bool,
    },
    Released,
}

#[derive(Clone, Copy)]
enum Next {
    Read(Instant),
    Reading,
    Taking {
        until: Instant,
    },
    Releasing,
    /// Nothing: the host's lease on its partitions stands for this one.
    Granted,
}

/// The value of the key.
#[derive(Serialize, Deserialize)]
struct Holder {
    token: String,
    /// Others take over once the key has not changed for this long by their own clocks.
    term: Duration,
}

pub fn lease_term(ack_wait: Duration) -> Duration {
    ack_wait.max(Duration::from_secs(1))
}

/// The holder stops before others may start, even if its clock runs a little slow.
pub fn safe_part(term: Duration) -> Duration {
    term.mul_f64(0.9)
}

impl LeaderLease {
    pub fn new(token: String, ack_wait: Duration, now: Instant) -> Self {
        let mut lease = Self {
            token,
            term: ack_wait,
            standing: Standing::Unknown(None),
            wish: Wish::Hold(now),
            next: Next::Read(now),
            seen: (0, now),
            defers: false,
        };
        lease.set_term(ack_wait);
        lease
    }

    pub fn set_term(&mut self, ack_wait: Duration) {
        self.term = lease_term(ack_wait);
    }

    pub fn term(&self) -> Duration {
        self.term
    }

    fn interval(&self) -> Duration {
        (self.term / 5).min(Duration::from_secs(1))
    }

    pub fn held_until(&self, now: Instant) -> Option<Instant> {
        match self.standing {
            Standing::Active { until } if now < until => Some(until),
            _ => None,
        }
    }

    /// From now on the caller says for how long the lease is held, and it has no key.
    pub fn grant(&mut self, until: Option<Instant>) {
        self.next = Next::Granted;
        if matches!(self.wish, Wish::Hold(_)) {
            self.standing = until.map_or(Standing::Standby, |until| Standing::Active { until });
        }
    }

    /// Lets another host take over at once.
    pub fn release(&mut self, returns: bool, now: Instant) {
        self.wish = Wish::Release { returns };
        self.standing = Standing::Unknown(None);
        if let Next::Read(at) = &mut self.next {
            *at = now;
        }
    }

    pub fn is_releasing(&self) -> bool {
        matches!(self.wish, Wish::Release { .. })
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        match self.next {
            Next::Read(at) if self.wish != Wish::Released => Some(at),
            _ => None,
        }
    }

    pub fn advance(&mut self, port: &mut Port) {
        if matches!(self.next, Next::Granted) && self.is_releasing() {
            self.wish = Wish::Released;
        }
        if self.next_timeout().is_some_and(|at| port.now >= at) {
            self.next = Next::Reading;
            port.look_up(Asker::Lease, Lookup::Read(ControlKey::LeaderLease));
        }
    }

    pub fn on_answer(&mut self, found: Result<Found, Blocker>, port: &mut Port) {
        let now = port.now;
        let asked = self.next;
        self.next = Next::Read(now + self.interval());
        match (asked, found) {
            (Next::Reading, Ok(found)) => self.on_value(found, port),
            // The wish changed while a renewal was under way.
            (Next::Taking { .. }, _) if self.is_releasing() => self.next = Next::Read(now),
            _ if self.is_releasing() => self.end_release(now),
            (Next::Taking { until }, Ok(Found::Done)) => self.standing = Standing::Active { until },
            // A renewal that seemed lost may have come between. The next reading tells.
            (_, Ok(_)) => self.next = Next::Read(now),
            (_, Err(_)) if self.held_until(now).is_some() => {}
            (_, Err(error)) => {
                let problem = format!("hosts cannot agree on the active one: {error}");
                self.standing = Standing::Unknown(Some(BlockerKind::Broker.because(problem)));
            }
        }
    }

    fn on_value(&mut self, found: Found, port: &mut Port) {
        let now = port.now;
        let (holder, expect) = match found {
            Found::Value(entry) => {
                if self.seen.0 != entry.revision {
                    self.seen = (entry.revision, now);
                }
                let holder = serde_json::from_slice::<Holder>(&entry.value).ok();
                (holder, KvExpect::Revision(entry.revision))
            }
            _ => (None, KvExpect::Absent),
        };
        let is_own = holder.as_ref().is_some_and(|holder| holder.token == self.token);
        let is_taken = !is_own && holder.is_some_and(|holder| now - self.seen.1 < holder.term);
        let value = match self.wish {
            Wish::Release { .. } if is_own => {
                self.next = Next::Releasing;
                None
            }
            Wish::Release { .. } | Wish::Released => return self.end_release(now),
            Wish::Hold(from) if is_taken || now < from => {
                if is_taken && self.defers {
                    self.wish = Wish::Hold(now + 3 * self.interval());
                }
                self.standing = if is_taken { Standing::Standby } else { Standing::Unknown(None) };
                return;
            }
            Wish::Hold(_) => {
                let until = now + safe_part(self.term);
                // A shorter term binds as soon as it may have been stored.
                if let Standing::Active { until: old } = &mut self.standing {
                    *old = until.min(*old);
                }
                self.next = Next::Taking { until };
                let holder = Holder { token: self.token.clone(), term: self.term };
                Some(serde_json::to_vec(&holder).unwrap_or_default().into())
            }
        };
        port.look_up(Asker::Lease, Lookup::Write(ControlKey::LeaderLease, value, expect));
    }

    /// Every other host gets to read the key at least twice before this one seeks it again.
    fn end_release(&mut self, now: Instant) {
        self.wish = match self.wish {
            Wish::Release { returns: true } => Wish::Hold(now + 3 * self.interval()),
            _ => Wish::Released,
        };
    }
}
