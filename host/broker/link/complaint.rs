//! What a server's `-ERR` means.

use super::dial::INBOX_DIGITS;
use super::failure::{Failure, Limiter};
use super::wire;
use crate::model::{Blocker, BlockerKind, text};

pub enum Complaint {
    /// The connection stays open.
    Denied {
        subject: String,
        blocker: Blocker,
    },
    Fatal(Failure),
}

impl Complaint {
    pub fn read(said: &[u8]) -> Self {
        let said = wire::error_text(said);
        if let Some(denial) = denial(&said) {
            return denial;
        }
        Self::Fatal(match said.to_ascii_lowercase().as_str() {
            "maximum subscriptions exceeded" => {
                let blocker = BlockerKind::Denied.because(
                    "the broker refuses a subscription, since the connection has as many as the \
                     server, account or user allows; raise `max_subscriptions`, or `subs` in a \
                     JWT, to 3 plus 4 for each pipeline. A core pipeline needs at least 2 plus \
                     the number of its `subjects`",
                );
                return Self::Denied { subject: String::new(), blocker };
            }
            "authorization violation" => Failure::SignIn,
            "user authentication expired" => {
                Failure::Withdrawn("the user's credentials have expired")
            }
            "user authentication revoked" => {
                Failure::Withdrawn("the user's credentials are revoked")
            }
            "account authentication expired" => Failure::Withdrawn("the account has expired"),
            "maximum connections exceeded" => Failure::Crowded(Limiter::Server),
            "maximum account active connections exceeded" => Failure::Crowded(Limiter::Account),
            _ => Failure::Said(text::clip(&said, 300)),
        })
    }
}

fn denial(said: &str) -> Option<Complaint> {
    let (verb, quoted) = said.strip_prefix("Permissions Violation for ")?.split_once('"')?;
    // A subject holds no space, but may hold quotes and backslashes, which the server escapes.
    let escaped = quoted.split(' ').next()?.rsplit_once('"')?.0;
    let verb = if verb.starts_with("Publish") { "publish" } else { "subscribe" };
    let fix = match inbox_prefix(escaped).filter(|_| verb == "subscribe") {
        _ if quoted.ends_with(", too many tokens") => {
            "it has more tokens than the server's `max_subscription_tokens`".into()
        }
        Some(prefix) => format!(
            "replies arrive there, so grant `{prefix}.>`, or set an `inbox_prefix` that the user \
             may subscribe to"
        ),
        None => "grant it, or sign in as a user who has it".to_owned(),
    };
    let blocker = BlockerKind::Denied
        .because(format!("permission to {verb} to `{escaped}` is denied; {fix}"));
    Some(Complaint::Denied { subject: unescape(escaped).unwrap_or(escaped.into()), blocker })
}

/// What stands before the random token of an inbox, which is another each time.
fn inbox_prefix(subject: &str) -> Option<&str> {
    let is_random =
        |token: &&str| token.len() == INBOX_DIGITS && token.bytes().all(|b| b.is_ascii_hexdigit());
    let random = subject.rsplit('.').find(is_random)?;
    subject.rsplit_once(random)?.0.strip_suffix('.')
}

/// Undoes Go's `%q`, as far as a subject can need it.
fn unescape(escaped: &str) -> Option<String> {
    let (mut subject, mut rest) = (String::new(), escaped.chars());
    while let Some(next) = rest.next() {
        let escape = if next == '\\' { rest.next() } else { None };
        let mut code = |digits| {
            let number = u32::from_str_radix(&rest.by_ref().take(digits).collect::<String>(), 16);
            char::from_u32(number.ok()?)
        };
        subject.push(match escape {
            Some('x') => code(2)?,
            Some('u') => code(4)?,
            Some('U') => code(8)?,
            other => other.unwrap_or(next),
        });
    }
    Some(subject)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DENIAL: &str = r#"'Permissions Violation for Publish to "a.\"\\é\x7f\u200b\U000e0001"'"#;

    #[test]
    fn a_denial_gives_its_subject_as_it_was_sent() {
        let Complaint::Denied { subject, .. } = Complaint::read(DENIAL.as_bytes()) else {
            panic!()
        };
        assert_eq!(subject, "a.\"\\é\x7f\u{200b}\u{e0001}");
    }

    #[test]
    fn fuzz_a_denial_is_shown_on_one_line() {
        crate::fuzz::bytes(&[DENIAL], |said| {
            if let Complaint::Denied { blocker, .. } = Complaint::read(said) {
                assert!(!blocker.detail.contains(char::is_control));
            }
        });
    }
}
