//! The part of an ack subject that names its consumer, for acks that no delivery gives a subject for.

use sha2::{Digest as _, Sha256};

use crate::model::{AckPrefix, ConsumerName};

impl AckPrefix {
    /// Every consumer with these names hears it, in any domain and whichever form its server issues.
    pub(super) fn older(ConsumerName { stream, name }: &ConsumerName) -> Self {
        Self(format!("$JS.ACK.{stream}.{name}"))
    }

    /// What a server with `js_ack_fc_v2` issues.
    pub(super) fn newer(domain: &str, account: &str, consumer: &ConsumerName) -> Self {
        const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
        let digit = |byte: &u8| char::from(DIGITS[usize::from(*byte) % DIGITS.len()]);
        let account: String = Sha256::digest(account).iter().take(8).map(digit).collect();
        let domain = if domain.is_empty() { "_" } else { domain };
        Self(format!("$JS.ACK.{domain}.{account}.{}.{}", consumer.stream, consumer.name))
    }

    pub(super) fn of(subject: &str) -> Self {
        let length = if subject.split('.').count() == 9 { 4 } else { 6 };
        Self(subject.split('.').take(length).collect::<Vec<_>>().join("."))
    }

    /// As if the message had come in the delivery with this number.
    pub(super) fn subject(&self, sequence: u64, number: u64) -> String {
        format!("{}.1.{sequence}.{number}.0.0", self.0)
    }

    /// For a message that never was. A consumer hears and answers it like any other.
    pub(super) fn idle_subject(&self) -> String {
        self.subject(1 << 59, 0)
    }
}
