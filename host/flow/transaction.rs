//! What a call's transaction means for its messages.
//!
//! The transaction lives and dies with the call, so a worker carries it out, and the flow hears only
//! the outcomes. Under `once` it begins by claiming each message's key in `caddis_handled`.

use super::key;
use crate::config::Key;
use crate::model::{Cause, Failure, Handled, IdBuilder, Message, Outcome, SqlError};
use crate::stored::handled;
use crate::stored::timer::Fired;

/// A longer key is stored as its hash, since an index takes only so much.
const MAX_KEY_BYTES: usize = 500;
const HASHED: &str = "hash:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Commit,
    /// Roll back, and let the outcomes stand.
    RollBack,
    /// Roll back, and run each half of the batch by itself.
    Split,
}

/// The row that a message claims, or why it cannot be run.
pub fn claim(once: &Key, message: &Message) -> Result<Handled, Box<Failure>> {
    // A reminder may well repeat the payload of the message that set it.
    let key = match Fired::of(message) {
        Some(_) => Some(format!("reminder:{}", message.id)),
        None => key::text(once, message).map(|key| {
            let is_own = [HASHED, "reminder:"].iter().any(|own| key.starts_with(own));
            match is_own || key.len() > MAX_KEY_BYTES || key.contains('\0') {
                true => format!("{HASHED}{}", IdBuilder::default().bytes(&*key).finish()),
                false => key.into_owned(),
            }
        }),
    };
    let key = key.ok_or_else(|| {
        let reason =
            format!("`once` needs the key `{once}`, but {}", key::why_missing(once, message));
        Failure::new(Cause::Malformed, "no-key", reason)
    })?;
    Ok(Handled { key, message: message.id.to_string(), version: handled::VERSION, outputs: None })
}

/// For a message whose claim has met a row. Its own earlier run, or the run before its replay, may
/// have died before its outputs were stored. Another message's outputs are that message's to store.
pub fn recall(claim: &Handled, found: &Handled) -> Outcome {
    if found.message != claim.message {
        return Outcome::Duplicate;
    }
    match handled::decode(found.version, found.outputs.as_deref()) {
        Some((outputs, changes)) => Outcome::Outputs(outputs, changes),
        None => lost(
            &SqlError::Unavailable(format!(
                "the message's row in caddis_handled has version {}, and this host cannot read it; \
                 upgrade Caddis",
                found.version
            )),
            false,
        ),
    }
}

/// For the outcomes of the messages that were called together.
pub fn ending(outcomes: &[Outcome], has_begun: bool) -> Ending {
    if outcomes.iter().all(|outcome| matches!(outcome, Outcome::Outputs(..))) {
        return Ending::Commit;
    }
    // One message's statements may be why another has failed, and halves would meet an outage too.
    let is_settled = outcomes.iter().all(Outcome::is_outage)
        || outcomes
            .iter()
            .any(|outcome| matches!(outcome, Outcome::Failed(it) if it.may_have_committed));
    if has_begun && outcomes.len() > 1 && !is_settled { Ending::Split } else { Ending::RollBack }
}

/// For each message of a call whose transaction is lost, whatever its handler has returned.
pub fn lost(error: &SqlError, may_have_committed: bool) -> Outcome {
    let (code, is_outage) = match error {
        SqlError::Unavailable(_) => ("unavailable", true),
        SqlError::InDoubt(_) => ("in-doubt", true),
        SqlError::Refused { sqlstate, .. } => (&**sqlstate, false),
        SqlError::TooLarge(_) => ("too-large", false),
        SqlError::Invalid(_) => ("invalid", false),
    };
    let failure = Failure::new(Cause::Retry, format!("sql-{code}"), error.to_string());
    let failure = Box::new(Failure { may_have_committed, ..failure });
    if is_outage { Outcome::Unavailable(failure) } else { Outcome::Failed(failure) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_stored_as_it_is_unless_it_cannot_be() {
        let key = |id: &str| {
            let payload = serde_json::json!({ "id": id }).to_string();
            let message = Message::decode(None, 1, b"in", "".into(), payload.into());
            claim(&Key::Json(vec!["id".into()]), &message).map(|row| row.key)
        };
        assert_eq!(key("order é").unwrap(), "order é");
        assert_eq!(key("").unwrap_err().code, "no-key");
        let hashed = key(&"x".repeat(501)).unwrap();
        for odd in [&*hashed, "a\0b", "reminder:1"] {
            let stored = key(odd).unwrap();
            assert!(
                stored.starts_with(HASHED) && stored != hashed && stored.len() == 37,
                "{stored}"
            );
        }
    }
}
