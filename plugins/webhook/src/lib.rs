//! Gives GitHub webhook events one shape, and routes each to `repos.<owner>.<name>`.
//!
//! ```text
//! out  {"event":"issues","action":"opened","repository":"octo-org/octo-repo","sender":"octocat",
//!       "ref":null,"number":7,"title":"Typo","url":"https://github.com/octo-org/octo-repo/issues/7"}
//! ```
//!
//! The payload is the webhook's body. `event` is the `X-GitHub-Event` header, and like any other
//! field it is null when unknown. The subject comes from `repository.full_name`, with every byte
//! but letters, digits, `-` and `_` percent-encoded: `octo-org/docs.site` goes to
//! `repos.octo-org.docs%2Esite`.
//!
//! Rejects with `invalid-json`, `no-repository` or `invalid-repository`.

#![forbid(unsafe_code)]

use caddis_sdk::{Failure, Message, Output, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

/// This includes `%`, so two names never share a subject.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// Well above GitHub's own limits, and far below the longest subject that a broker takes.
const MAX_FULL_NAME_BYTES: usize = 256;

#[derive(Deserialize)]
struct Delivery {
    action: Option<String>,
    repository: Option<Repository>,
    sender: Option<Account>,
    #[serde(rename = "ref")]
    git_ref: Option<String>,
    pull_request: Option<Thread>,
    issue: Option<Thread>,
    discussion: Option<Thread>,
}

#[derive(Deserialize)]
struct Repository {
    full_name: String,
}

#[derive(Deserialize)]
struct Account {
    login: String,
}

#[derive(Default, Deserialize)]
struct Thread {
    number: Option<u64>,
    title: Option<String>,
    html_url: Option<String>,
}

#[derive(Serialize)]
struct Event<'a> {
    event: Option<&'a str>,
    action: Option<String>,
    repository: &'a str,
    sender: Option<String>,
    #[serde(rename = "ref")]
    git_ref: Option<String>,
    number: Option<u64>,
    title: Option<String>,
    url: Option<String>,
}

#[caddis_sdk::handler]
fn handle(message: Message) -> Result<Output> {
    let delivery: Delivery = message.json()?;
    let Some(repository) = delivery.repository else {
        return Err(Failure::reject("the event has no repository").code("no-repository"));
    };
    let thread =
        delivery.pull_request.or(delivery.issue).or(delivery.discussion).unwrap_or_default();
    let event = Event {
        event: message.header("X-GitHub-Event"),
        action: delivery.action,
        repository: &repository.full_name,
        sender: delivery.sender.map(|sender| sender.login),
        git_ref: delivery.git_ref,
        number: thread.number,
        title: thread.title,
        url: thread.html_url,
    };
    Ok(Output::json(subject(&repository.full_name)?, &event)?)
}

fn subject(full_name: &str) -> Result<String> {
    match full_name.split_once('/') {
        Some((owner, name))
            if !owner.is_empty() && !name.is_empty() && full_name.len() <= MAX_FULL_NAME_BYTES =>
        {
            Ok(format!(
                "repos.{}.{}",
                utf8_percent_encode(owner, ESCAPED),
                utf8_percent_encode(name, ESCAPED)
            ))
        }
        _ => Err(Failure::reject("the repository's full name is not a valid owner/name")
            .code("invalid-repository")),
    }
}

#[cfg(all(test, not(target_arch = "wasm32")))]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn message(body: Value) -> Message {
        Message::new("github.events", body.to_string())
    }

    fn in_repository(full_name: &str) -> Message {
        message(json!({"repository": {"full_name": full_name}}))
    }

    #[test]
    fn normalises_an_event() {
        let body = json!({
            "action": "opened",
            "repository": {"full_name": "octo-org/octo-repo", "private": false},
            "sender": {"login": "octocat"},
            "issue": {"number": 7, "title": "Typo", "html_url": "https://example.com/7"},
        });
        let output = handle(message(body).with_header("x-github-event", "issues")).unwrap();
        assert_eq!(output.subject, "repos.octo-org.octo-repo");
        let expected = json!({
            "event": "issues", "action": "opened", "repository": "octo-org/octo-repo", "sender": "octocat",
            "ref": null, "number": 7, "title": "Typo", "url": "https://example.com/7",
        });
        assert_eq!(serde_json::from_slice::<Value>(&output.payload).unwrap(), expected);
    }

    #[test]
    fn escapes_names_without_collisions() {
        for (full_name, subject) in [
            ("o/a.b", "repos.o.a%2Eb"),
            ("o/a_b", "repos.o.a_b"),
            ("o/a%2Eb", "repos.o.a%252Eb"),
            ("*/> é", "repos.%2A.%3E%20%C3%A9"),
        ] {
            assert_eq!(handle(in_repository(full_name)).unwrap().subject, subject);
        }
    }

    #[test]
    fn rejects_what_cannot_be_routed() {
        for (message, code) in [
            (message(json!({"action": "created"})), "no-repository"),
            (message(json!({"repository": null})), "no-repository"),
            (in_repository("owner/"), "invalid-repository"),
            (in_repository("name"), "invalid-repository"),
            (in_repository(&"long/".repeat(100)), "invalid-repository"),
        ] {
            let failure = handle(message).unwrap_err();
            assert!(failure.is_reject());
            assert_eq!(failure.problem().code, code);
        }
    }
}
