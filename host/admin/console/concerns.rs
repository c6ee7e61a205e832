//! How well something is. Every badge and every notice comes from here, so that they agree, and
//! nothing is green while there is a word to say about it.

use maud::{Markup, html};

use super::readings::Reading;
use super::widgets::{Tone, plain, with_code};
use crate::model::{Blocker, Holdup, HostStatus, State, WaitingKey, text};
use crate::ops::cron::CronStatus;
use crate::ops::status::{PipelineStatus, deletions};
use crate::ops::webhooks::WebhookStatus;

/// The overview folds the rest away.
const MAX_OPEN: usize = 4;
const MAX_NAMED: usize = 6;

/// Ordered with the worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Condition {
    Blocked,
    Stopped,
    Failing,
    Paused,
    Troubled,
    /// The broker does not answer.
    Unknown,
    Well,
}

#[derive(PartialEq)]
pub struct Health {
    state: State,
    condition: Condition,
    notes: Vec<String>,
    advice: Vec<&'static str>,
}

impl Health {
    fn new<'a>(
        reading: &Reading,
        state: State,
        notes: Vec<String>,
        blockers: impl Iterator<Item = &'a Blocker>,
    ) -> Self {
        let mut advice = Vec::from_iter(blockers.map(|blocker| blocker.kind.advice()));
        advice.sort_unstable();
        advice.dedup();
        let condition = match state {
            State::Blocked => Condition::Blocked,
            _ if reading.trouble.is_some() => Condition::Unknown,
            State::Stopped => Condition::Stopped,
            State::Paused => Condition::Paused,
            _ if notes.is_empty() => Condition::Well,
            _ => Condition::Troubled,
        };
        Self { state, condition, notes, advice }
    }

    pub fn of_pipeline(reading: &Reading, status: &PipelineStatus) -> Self {
        let notes = status.notes.iter().cloned().chain(more_notes(status)).collect();
        let blockers = status.hosts.iter().filter_map(|host| host.blocker.as_ref());
        let mut health = Self::new(reading, status.state, notes, blockers);
        if status.is_failing {
            health.condition = health.condition.min(Condition::Failing);
        }
        if deletions(&status.hosts).is_some() {
            health.advice.push(
                "If the stream’s limits deleted them, raise those or set `discard = \"new\"`.",
            );
        }
        if status.hosts.iter().any(|host| host.reload_error.is_some()) {
            health.advice.push("Mend what the reload failed on, and send SIGHUP again.");
        }
        health
    }

    /// A host that has no trouble of its own is still no better than the pipeline that it runs.
    pub fn of_host(&self, host: &HostStatus) -> Self {
        let condition = match (host.state, self.condition) {
            (State::Blocked, _) => Condition::Blocked,
            (_, Condition::Unknown) => Condition::Unknown,
            (State::Paused, _) => Condition::Paused,
            (_, Condition::Failing) if host.failing.is_some() => Condition::Failing,
            (_, Condition::Well) => Condition::Well,
            _ => Condition::Troubled,
        };
        Self { state: host.state, condition, notes: Vec::new(), advice: Vec::new() }
    }

    pub fn of_cron(reading: &Reading, status: &CronStatus) -> Self {
        let blockers = status.hosts.iter().filter_map(|host| host.blocker.as_ref());
        Self::new(reading, status.state, as_notes(&status.detail), blockers)
    }

    pub fn of_webhook(reading: &Reading, status: &WebhookStatus) -> Self {
        let blockers = status.hosts.iter().filter_map(|host| host.blocker.as_ref());
        Self::new(reading, status.state, as_notes(&status.detail), blockers)
    }

    pub fn label(&self) -> String {
        match (self.condition, self.state) {
            (Condition::Unknown, _) => "unknown".into(),
            (Condition::Failing, State::Running) => "failing".into(),
            (_, state) => state.to_string(),
        }
    }

    pub fn tone(&self) -> Tone {
        match self.condition {
            Condition::Blocked | Condition::Stopped | Condition::Failing => Tone::Danger,
            Condition::Paused | Condition::Troubled => Tone::Warning,
            Condition::Well if self.state == State::Running => Tone::Good,
            Condition::Well | Condition::Unknown => Tone::Neutral,
        }
    }

    pub fn badge(&self) -> Markup {
        let mark = (self.condition == Condition::Troubled).then_some("See the notice at the top");
        html! { span class={ "state " (self.tone()) } title=[mark] { (self.label()) } }
    }

    /// What follows the name, or the names.
    fn verdict(&self, is_several: bool) -> String {
        match (self.condition, is_several) {
            (Condition::Troubled, false) => "needs a look".into(),
            (Condition::Troubled, true) => "need a look".into(),
            (_, false) => format!("is {}", self.label()),
            (_, true) => format!("are {}", self.label()),
        }
    }

    /// Empty if there is nothing to say.
    pub fn notice(&self, names: &[Markup]) -> Markup {
        html! { @if !self.notes.is_empty() {
            section class={ "notice " (self.tone()) } {
                h2 {
                    @for (index, name) in names.iter().take(MAX_NAMED).enumerate() { @if index > 0 { ", " } (name) }
                    @if names.len() > MAX_NAMED { " and " (names.len() - MAX_NAMED) " more" }
                    " " (self.verdict(names.len() > 1))
                }
                ul { @for note in &self.notes { li { (with_code(note)) } } }
                @if !self.advice.is_empty() {
                    p { strong { "What to do:" } @for advice in &self.advice { " " (with_code(advice)) } }
                }
            }
        } }
    }
}

fn as_notes(detail: &str) -> Vec<String> {
    Vec::from_iter((!detail.is_empty()).then(|| detail.into()))
}

fn name_keys(what: &str, keys: &[&str]) -> Option<String> {
    let named = keys.iter().take(MAX_NAMED).map(|key| format!("`{}`", text::clip(key, 40)));
    let (named, more) =
        (Vec::from_iter(named).join(", "), if keys.len() > MAX_NAMED { ", …" } else { "" });
    (!keys.is_empty()).then(|| format!("{what} {}: {named}{more}", text::count(keys.len(), "key")))
}

/// What `caddis status` shows in tables of their own.
fn more_notes(status: &PipelineStatus) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(keys) = &status.keys {
        let down = keys.waiting_keys.iter().filter(|key| key.why == Holdup::Unavailable);
        let down = Vec::from_iter(down.map(WaitingKey::name));
        notes.extend(name_keys("the handler reports an outage for", &down));
        let paused = Vec::from_iter(keys.paused_keys.iter().map(String::as_str));
        notes.extend(name_keys("someone has paused", &paused));
    }
    let mut pools = status.hosts.iter().flat_map(|host| &host.databases);
    notes.extend(pools.find_map(|pool| {
        let problem = pool.problem.as_ref().filter(|it| !status.detail.contains(*it))?;
        Some(format!("the latest try to connect to database `{}` failed: {problem}", pool.database))
    }));
    notes
}

/// All that needs a look, the worst first. Those with the same trouble share a notice.
pub struct Concerns(Vec<(Health, Vec<Markup>)>);

impl Concerns {
    pub fn of(reading: &Reading) -> Self {
        let pipelines = reading.pipelines.iter().map(|it| {
            let link = html! { a href={ "/pipelines/" (it.pipeline) } { (plain(&it.pipeline)) } };
            (Health::of_pipeline(reading, it), link)
        });
        let crons = (reading.crons.iter())
            .map(|it| (Health::of_cron(reading, it), html! { "Cron " (it.cron) }));
        let webhooks = (reading.webhooks.iter())
            .map(|it| (Health::of_webhook(reading, it), html! { "Webhook " (it.webhook) }));
        let mut groups: Vec<(Health, Vec<Markup>)> = Vec::new();
        for (health, name) in pipelines.chain(crons).chain(webhooks) {
            match groups.iter_mut().find(|(same, _)| *same == health) {
                Some((_, names)) => names.push(name),
                None if health.notes.is_empty() => {}
                None => groups.push((health, vec![name])),
            }
        }
        groups.sort_by_key(|(health, _)| health.condition);
        Self(groups)
    }

    /// Such as "2 are blocked", for the title of the tab.
    pub fn summary(&self) -> Option<String> {
        let (worst, _) = self.0.first()?;
        let alike = self.0.iter().filter(|(health, _)| health.condition == worst.condition);
        let count: usize = alike.map(|(_, names)| names.len()).sum();
        Some(format!("{count} {}", worst.verdict(count > 1)))
    }

    pub fn notices(&self) -> Markup {
        let (open, rest) = self.0.split_at(self.0.len().min(MAX_OPEN));
        html! {
            @for (health, names) in open { (health.notice(names)) }
            @if !rest.is_empty() {
                details.notices {
                    summary { "Show " (text::count(rest.len(), "more notice")) }
                    @for (health, names) in rest { (health.notice(names)) }
                }
            }
        }
    }
}

pub fn disconnected(reading: &Reading) -> Markup {
    html! { @if let Some(Blocker { kind, detail }) = &reading.trouble {
        section.notice.danger #disconnected {
            h2 { "No answer from the broker" }
            ul { li { (with_code(detail)) } li { "other hosts, crons, webhooks and the counts cannot be shown until it answers" } }
            p { strong { "What to do: " } (with_code(kind.advice())) }
        }
    } }
}
