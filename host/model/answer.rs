//! What comes back for a write.

use std::fmt;

use smallvec::SmallVec;

use super::{Blocker, BlockerKind, WriteId};

#[derive(Clone, Debug)]
pub enum WriterEvent {
    Answer(WriteId, Answer),
    /// The writes in flight get no answer. Until `Opened`, new ones are answered `Unsent`.
    Lost(Blocker),
    Opened,
    /// About any user of the connection. A core write that it is about is also answered `Unsent`.
    Denied {
        subject: String,
        blocker: Blocker,
    },
}

#[derive(Clone, Debug)]
pub enum Answer {
    /// The sequence in the stream; 0 for a core write.
    Done(u64),
    /// By this stream, which is not yet known to be the one that was meant.
    Stored(u64, Keeper),
    NoStream,
    /// The subject's last sequence was not the one that the write expected.
    Conflict,
    /// With the broker's words.
    Refused(Scope, String),
    /// The stream has seen the id, but does not say that it stored the message.
    FalseDuplicate,
    Unsent(Blocker),
}

/// The stream that confirms a write. A subject crosses a leaf link, so that may be another domain's.
#[derive(Clone, Debug)]
pub struct Keeper {
    /// Inline, so that a confirmation costs no allocation.
    stream: SmallVec<[u8; 32]>,
    domain: SmallVec<[u8; 16]>,
}

impl Keeper {
    pub fn new(stream: &str, domain: &str) -> Self {
        Self {
            stream: SmallVec::from_slice(stream.as_bytes()),
            domain: SmallVec::from_slice(domain.as_bytes()),
        }
    }

    pub fn is_named(&self, stream: &str) -> bool {
        *self.stream == *stream.as_bytes()
    }

    /// Any domain will do where the host does not know its own.
    pub fn is_in(&self, domain: Option<&str>) -> bool {
        // Most have no domain, and `memcmp` is slow on the dangling pointer of an empty text.
        domain.is_none_or(|domain| self.domain.iter().copied().eq(domain.bytes()))
    }

    /// For a write that no other stream has confirmed.
    pub fn is_not_enough(&self, subject: &str) -> Blocker {
        BlockerKind::Missing.because(format!(
            "only {self} confirms a write to `{subject}`; this host's own stream for it is gone, has no leader \
             or cannot be reached"
        ))
    }
}

impl fmt::Display for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.stream.escape_ascii())?;
        if self.domain.is_empty() {
            Ok(())
        } else {
            write!(f, " of domain {}", self.domain.escape_ascii())
        }
    }
}

/// What a refusal is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// This one message. The stream takes others.
    Message,
    /// The stream, the account or the server is full.
    Room,
    Stream,
}

/// Why a write was not stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    ForNow(Blocker),
    /// No wait would help; the text says why.
    Never(String),
}

impl Answer {
    /// The sequence, or why the write to `subject` was not stored.
    pub fn into_result(self, subject: &str) -> Result<u64, Refusal> {
        let for_now =
            |kind: BlockerKind, detail: String| Err(Refusal::ForNow(kind.because(detail)));
        match self {
            Self::Done(sequence) | Self::Stored(sequence, _) => Ok(sequence),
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
                    "the stream that stores `{subject}` rejects a write as a duplicate, although \
                     it has not stored that message; this ends when its duplicate window has \
                     passed"
                ),
            ),
            Self::Conflict => Err(Refusal::Never(format!(
                "a write to `{subject}` conflicts with another write: the last sequence is not \
                 the expected one"
            ))),
            Self::Refused(scope, description) => {
                let said =
                    format!("the stream that stores `{subject}` refuses the write: {description}");
                match scope {
                    Scope::Message => Err(Refusal::Never(said)),
                    Scope::Room => for_now(
                        BlockerKind::Full,
                        format!("{said}; it is full, so make room or raise its limits"),
                    ),
                    Scope::Stream => for_now(BlockerKind::Broker, said),
                }
            }
        }
    }
}
