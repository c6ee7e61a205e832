//! The status of a file's webhooks, and what `check` says about them.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::check::{Finding, Level};
use super::status::Scope;
use crate::broker::{Broker, StreamInfo};
use crate::config::{Config, Key, Period, Webhook};
use crate::ingress::Hook;
use crate::model::webhook::Report;
use crate::model::{Blocker, SizeLimits, State, subject, text};

/// How long a refusal stays in the detail.
const WORTH_TELLING: SignedDuration = SignedDuration::from_mins(10);
/// What a server gives a stream that states none.
const USUAL_WINDOW: Period = Period::from_secs(120);

/// The counts are those of the running hosts, each since its start.
#[derive(Clone, Debug, Serialize)]
pub struct WebhookStatus {
    pub webhook: String,
    pub state: State,
    /// Empty when all is well.
    pub detail: String,
    pub path: String,
    pub subject: String,
    pub scheme: &'static str,
    pub stored: u64,
    pub repeated: u64,
    pub refused: u64,
    pub last_accepted: Option<Timestamp>,
    pub hosts: Vec<Report>,
}

pub async fn status(
    config: &Config,
    broker: &Broker,
    scope: Scope,
) -> Result<Vec<WebhookStatus>, Blocker> {
    if config.webhooks.is_empty() && scope == Scope::File {
        return Ok(Vec::new());
    }
    let mut running = broker.gather_webhook_status(&config.namespace).await?;
    let each = scope.names(config.webhooks.keys(), running.keys()).into_iter().map(|name| {
        of_webhook(&name, config.webhooks.get(&*name), running.remove(&name).unwrap_or_default())
    });
    Ok(each.collect())
}

fn of_webhook(name: &str, webhook: Option<&Webhook>, mut hosts: Vec<Report>) -> WebhookStatus {
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    let refusal = hosts.iter().filter_map(|host| host.last_refusal.as_ref()).max_by_key(|it| it.at);
    let refusal = refusal.filter(|it| Timestamp::now() - WORTH_TELLING < it.at);
    let (state, detail) = match hosts.iter().find_map(|host| host.blocker.as_ref()) {
        Some(blocker) => (State::Blocked, Some(blocker.detail.clone())),
        None if hosts.is_empty() => {
            (State::Stopped, Some("no host is serving it, or none can reach the broker".into()))
        }
        None => (
            State::Running,
            refusal.map(|it| format!("a request was refused at {:.0}: {}", it.at, it.reason)),
        ),
    };
    let total = |count: fn(&Report) -> u64| hosts.iter().map(count).fold(0, u64::saturating_add);
    WebhookStatus {
        webhook: name.into(),
        state,
        detail: detail.unwrap_or_default(),
        path: webhook.map(|it| it.path(name)).unwrap_or_default(),
        subject: webhook.map(|it| it.subject.to_string()).unwrap_or_default(),
        scheme: webhook.map_or("", Webhook::scheme),
        stored: total(|host| host.stored),
        repeated: total(|host| host.repeated),
        refused: total(|host| host.refused.values().copied().fold(0, u64::saturating_add)),
        last_accepted: hosts.iter().filter_map(|host| host.last_accepted).max(),
        hosts,
    }
}

/// What needs no broker.
pub fn findings(config: &Config) -> Vec<Finding> {
    let mut found = Vec::new();
    for (name, webhook) in &config.webhooks {
        let (path, subject) = (webhook.path(name), &webhook.subject);
        found.push(Level::Ok.says(format!("webhook `{name}` stores POST {path} on `{subject}`")));
        // A check often runs where the secrets are not.
        if let Err(error) = Hook::load(config, name, webhook, None) {
            found.push(Level::Warning.says(error.summary()));
        }
        if webhook.signed().is_none() {
            found.push(Level::Warning.says(format!(
                "webhook `{name}` has verify = \"none\", so it stores what anyone sends to its port"
            )));
        }
    }
    found
}

/// `live` is the stream that stores its subject, if that exists yet.
pub(super) fn stream_findings(
    config: &Config,
    name: &str,
    webhook: &Webhook,
    live: Option<&StreamInfo>,
    limits: &SizeLimits,
) -> Vec<Finding> {
    let mut found = Vec::new();
    let most = limits.streams.iter().filter_map(|it| it.max_message_bytes);
    let most = most.fold(limits.max_payload, usize::min);
    if let Some(stated) = webhook.max_body.filter(|stated| stated.0 > most as u64) {
        found.push(Level::Warning.says(format!(
            "webhook `{name}` has a max_body of {stated}, but a request over {most} bytes gets 413; \
             raise the server's max_payload, or the stream's max_msg_size"
        )));
    }
    let mut streams = config.streams.values();
    let declared = streams.find(|it| subject::any_covers(&it.subjects, &webhook.subject));
    let of_live = live.map(|it| Duration::from_nanos(it.config.duplicate_window.unsigned_abs()));
    let window = declared.and_then(|it| it.duplicate_window).map(|it| it.0).or(of_live);
    let unstated =
        declared.and_then(|it| it.max_age).map_or(USUAL_WINDOW, |it| it.min(USUAL_WINDOW));
    let window = text::duration(window.unwrap_or(unstated.0));
    found.push(Level::Note.says(match &webhook.id {
        None => format!(
            "webhook `{name}` has no `id`, so a request that is sent again is stored again; \
             set one, or give its pipelines `dedupe` or `once`"
        ),
        Some(key) => {
            let has_body = *key == Key::Id || webhook.has_forgeable_id();
            let key = if has_body { "header:Nats-Msg-Id".into() } else { key.to_string() };
            format!(
                "webhook `{name}` recognises a repeated request only within its stream's \
                 duplicate window of {window}; to catch later repeats, give its pipelines \
                 `dedupe` or `once` with the key \"{key}\""
            )
        }
    }));
    found
}
