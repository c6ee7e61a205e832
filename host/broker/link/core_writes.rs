//! Finds out which core writes the server has taken. It confirms none, so a PING follows them, and
//! any denial comes before the PONG.
//!
//! A denial names the subject that was checked, which is another if the account maps it. So where
//! names do not account for the denials, the writes before that PONG are in doubt and go again. From
//! the first such denial on, each core write goes between two PINGs, which leaves no doubt.

use std::collections::{BTreeSet, VecDeque};
use std::hash::{BuildHasher as _, RandomState};

use super::router::Token;
use super::send_buffer::SendBuffer;
use crate::model::{Blocker, BlockerKind, Write};

#[derive(Default)]
pub struct CoreWrites {
    /// Those that no PING follows yet.
    open: Batch,
    /// One for each unanswered PING, oldest first.
    closed: VecDeque<Batch>,
    /// How many of those PINGs the connection has yet to be told of.
    new_pings: usize,
    goes_one_by_one: bool,
    hasher: RandomState,
}

#[derive(Default)]
struct Batch {
    /// Each with the hash of its subject, which spares a copy.
    writes: Vec<(Token, u64)>,
    /// Those that a denial has named.
    denied: Vec<(Token, u64, Blocker)>,
    /// A denial that named none of them.
    other_denial: Option<Blocker>,
    /// It is one write, and nothing else was sent since the PING before.
    is_alone: bool,
}

impl CoreWrites {
    pub fn queue(&mut self, write: &Write, token: Token, queued: &mut SendBuffer) {
        if self.goes_one_by_one {
            self.close(queued);
        }
        queued.write(write, &[]);
        self.open.writes.push((token, self.hasher.hash_one(&write.subject)));
        if self.goes_one_by_one {
            self.open.is_alone = true;
            self.close(queued);
        }
    }

    fn close(&mut self, queued: &mut SendBuffer) {
        queued.put([b"PING\r\n"]);
        self.closed.push_back(std::mem::take(&mut self.open));
        self.new_pings += 1;
    }

    /// Before `queued` is sent. Returns how many PINGs it holds.
    pub fn finish(&mut self, queued: &mut SendBuffer) -> usize {
        if !self.open.writes.is_empty() {
            self.close(queued);
        }
        std::mem::take(&mut self.new_pings)
    }

    /// Whether a denial that comes now could name one of the writes.
    pub fn has_sent(&self, subject: &str) -> bool {
        let hash = self.hasher.hash_one(subject);
        self.closed.front().is_some_and(|batch| batch.writes.iter().any(|(_, it)| *it == hash))
    }

    pub fn on_denied(&mut self, subject: &str, blocker: &Blocker) {
        let Some(batch) = self.closed.front_mut() else { return };
        self.goes_one_by_one = true;
        let hash = self.hasher.hash_one(subject);
        match batch.writes.iter().position(|(_, it)| *it == hash) {
            Some(at) => batch.denied.push((batch.writes.remove(at).0, hash, blocker.clone())),
            None => batch.other_denial = Some(blocker.clone()),
        }
    }

    /// The writes before the oldest PING, each with why it must go again, if it must.
    pub fn on_flushed(&mut self) -> impl Iterator<Item = (Token, Option<Blocker>)> + use<> {
        let Batch { writes, denied, other_denial, is_alone } =
            self.closed.pop_front().unwrap_or_default();
        let named: BTreeSet<u64> = denied.iter().map(|(_, hash, _)| *hash).collect();
        let is_named_too = writes.iter().any(|(_, hash)| named.contains(hash));
        let refusal = match other_denial {
            Some(denial) if is_alone => Some(denial.kind.because(format!(
                "the account maps the subject of a core output to another, and {denial}"
            ))),
            None if !is_named_too => None,
            _ => Some(BlockerKind::Broker.because(
                "the broker denied one of several writes without saying which, so Caddis sends \
                 each again",
            )),
        };
        let denied = denied.into_iter().map(|(token, _, denial)| (token, Some(denial)));
        denied.chain(writes.into_iter().map(move |(token, _)| (token, refusal.clone())))
    }

    /// The socket is gone, and with it all that was queued.
    pub fn forget(&mut self) {
        *self = Self { goes_one_by_one: self.goes_one_by_one, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Route;

    const DENIED: Option<BlockerKind> = Some(BlockerKind::Denied);
    const IN_DOUBT: Option<BlockerKind> = Some(BlockerKind::Broker);

    /// What becomes of each write, if these denials come before the PONG with the number `pong`.
    fn send(
        core: &mut CoreWrites,
        subjects: &[&str],
        pong: usize,
        denials: &[&str],
    ) -> Vec<Option<BlockerKind>> {
        let (mut queued, mut answers) = (SendBuffer::default(), Vec::new());
        for (id, subject) in (0..).zip(subjects) {
            let write = Write::new((*subject).into(), Vec::new(), "".into(), Route::Core);
            core.queue(&write, Token { writer: 2, id }, &mut queued);
        }
        for number in 0..core.finish(&mut queued) {
            for subject in denials.iter().filter(|_| number == pong) {
                core.on_denied(subject, &BlockerKind::Denied.because("no"));
            }
            answers.extend(core.on_flushed());
        }
        answers.sort_by_key(|(token, _)| token.id);
        answers.into_iter().map(|(_, refusal)| Some(refusal?.kind)).collect()
    }

    #[test]
    fn writes_are_in_doubt_unless_names_account_for_the_denials() {
        for (denials, expected) in [
            (&[][..], [None, None, None]),
            (&["b", "b"], [None, DENIED, DENIED]),
            (&["mapped"], [IN_DOUBT; 3]),
            (&["b", "b", "b"], [IN_DOUBT, DENIED, DENIED]),
            (&["b"], [IN_DOUBT, DENIED, IN_DOUBT]),
        ] {
            let answers = send(&mut CoreWrites::default(), &["a", "b", "b"], 0, denials);
            assert_eq!(answers, expected, "{denials:?}");
        }
    }

    #[test]
    fn after_a_denial_no_write_is_in_doubt() {
        let mut core = CoreWrites::default();
        assert_eq!(send(&mut core, &["a"], 0, &["mapped"]), [IN_DOUBT]);
        core.forget();
        assert_eq!(send(&mut core, &["a", "b"], 3, &["mapped"]), [None, DENIED]);
        assert_eq!(send(&mut core, &["a", "b"], 2, &["stored"]), [None, None]);
    }
}
