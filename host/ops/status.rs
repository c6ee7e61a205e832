//! The broker's counts and the hosts' own word, for each pipeline of a file.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::keys::Keys;
use super::partitions::{self, PartitionStatus};
use super::stores::Figures;
use super::subscriptions;
use crate::broker::{Broker, Roll, VersionStore};
use crate::config::{Config, Mode, Name, StreamName};
use crate::letter_store::Store;
use crate::model::{Blocker, BlockerKind, Failing, HostStatus, State, text};
use crate::stored::versions::Record;

/// So many failed attempts in a row are no longer chance.
const FAILING_FROM: u64 = 3;
/// How long they are told of once no message waits.
const WORTH_TELLING: SignedDuration = SignedDuration::from_mins(10);

/// Which pipelines, crons or webhooks to list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    File,
    /// Also those that only other hosts run, and pipelines of which only dead letters are left.
    Namespace,
}

impl Scope {
    pub(super) fn names<'a>(
        self,
        own: impl Iterator<Item = &'a Name>,
        others: impl Iterator<Item = &'a String>,
    ) -> BTreeSet<String> {
        let others = others.filter(|name| self == Self::Namespace && is_name(name));
        own.map(ToString::to_string).chain(others.cloned()).collect()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct PipelineStatus {
    pub pipeline: String,
    pub state: State,
    /// Empty when all is well.
    pub detail: String,
    /// The parts of `detail`.
    #[serde(skip)]
    pub notes: Vec<String>,
    /// Whether every recent attempt has failed on one of its hosts.
    #[serde(skip)]
    pub is_failing: bool,
    /// Never delivered. Absent where there is no shared consumer to ask.
    pub backlog: Option<u64>,
    pub unacked: Option<u64>,
    pub dead: u64,
    /// Replays that are queued or under way.
    pub replaying: u64,
    #[serde(flatten)]
    pub stores: Figures,
    /// The digests of the deployed versions, with `deploy = true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<String>,
    /// Present under `per_key`.
    #[serde(flatten)]
    pub keys: Option<Keys>,
    pub hosts: Vec<HostStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<PartitionStatus>,
    #[serde(flatten)]
    pub pace: Option<Pace>,
}

/// What two readings tell.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pace {
    pub in_per_second: f64,
    pub out_per_second: f64,
    pub failed_per_second: f64,
    /// Absent while what waits is not shrinking.
    pub drain_seconds: Option<u64>,
}

/// Gives each status its pace, from an earlier reading of the same pipelines.
pub fn measure(statuses: &mut [PipelineStatus], earlier: &[PipelineStatus], elapsed: Duration) {
    for status in statuses {
        if let Ok(index) = earlier.binary_search_by(|then| then.pipeline.cmp(&status.pipeline)) {
            status.measure_since(&earlier[index], elapsed);
        }
    }
}

impl PipelineStatus {
    pub fn waiting(&self) -> u64 {
        self.backlog.unwrap_or(0)
            + self.unacked.unwrap_or(0)
            + self.replaying
            + self.parked().unwrap_or(0)
    }

    pub fn parked(&self) -> Option<u64> {
        self.keys.as_ref()?.parked
    }

    fn measure_since(&mut self, earlier: &Self, elapsed: Duration) {
        let waiting = |status: &Self| status.waiting() as f64;
        let rate = |count: fn(&HostStatus) -> u64| {
            let since = |host: &HostStatus| {
                let then = earlier.hosts.iter().find(|then| then.host == host.host)?;
                Some(count(host).saturating_sub(count(then)) as f64)
            };
            self.hosts.iter().filter_map(since).fold(0.0, |sum, more| sum + more)
                / elapsed.as_secs_f64()
        };
        let (out_per_second, failed_per_second) =
            (rate(|host| host.settled), rate(|host| host.failed));
        let shrinking = (waiting(earlier) - waiting(self)) / elapsed.as_secs_f64();
        let drain_seconds = if waiting(self) == 0.0 {
            Some(0)
        } else {
            (shrinking > 0.0).then(|| (waiting(self) / shrinking).ceil() as u64)
        };
        self.pace = Some(Pace {
            in_per_second: (out_per_second - shrinking).max(0.0),
            out_per_second,
            failed_per_second,
            drain_seconds,
        });
    }
}

/// Also lists pipelines that are not in the file, if their hosts run on because they refused it.
pub async fn status(
    config: &Config,
    broker: &Broker,
    scope: Scope,
) -> Result<Vec<PipelineStatus>, Blocker> {
    let store = Store { broker, namespace: &config.namespace };
    let (roll, dead) = tokio::join!(broker.call_roll(&config.namespace), store.counts());
    let (Roll { hosts: mut running, mut elsewhere }, dead) = (roll?, dead?);
    let left_behind =
        running.iter().filter(|(_, hosts)| hosts.iter().any(|host| host.reload_error.is_some()));
    let mut names = scope.names(config.pipelines.keys(), running.keys().chain(dead.keys()));
    names.extend(left_behind.map(|(name, _)| name.clone()));
    let each = names.into_iter().map(|name| {
        let (hosts, dead) = (running.remove(&name).unwrap_or_default(), dead.get(&name).copied());
        let other_domain = elsewhere.remove(&name);
        of_pipeline(config, store, name, hosts, other_domain, dead.unwrap_or(0))
    });
    Ok(join_all(each).await)
}

/// A name from the broker goes into subjects and addresses.
fn is_name(text: &str) -> bool {
    Name::try_from(text.to_owned()).is_ok()
}

async fn of_pipeline(
    config: &Config,
    store: Store<'_>,
    name: String,
    mut hosts: Vec<HostStatus>,
    other_domain: Option<String>,
    dead: u64,
) -> PipelineStatus {
    hosts.sort_by(|a, b| a.host.cmp(&b.host));
    let (broker, pipeline) = (store.broker, config.pipelines.get(&*name));
    let shared = match pipeline {
        Some(pipeline) => pipeline.shared_consumer(&name),
        None => hosts.iter().find_map(|host| host.consumer.clone()).filter(|it| {
            [&it.stream, &it.name].iter().all(|&name| StreamName::try_from(name.clone()).is_ok())
        }),
    };
    let consumer = async {
        let Some(shared) = &shared else { return Ok(None) };
        broker.consumer(&shared.stream, &shared.name).await
    };
    let stores =
        OptionFuture::from(pipeline.map(|it| Figures::of(broker, &config.namespace, &name, it)));
    let (consumer, stores, is_paused, layout, replaying) = tokio::join!(
        consumer,
        stores,
        broker.is_paused(&config.namespace, &name),
        broker.layout(&config.namespace, &name),
        store.replaying(&name)
    );
    let unanswered = [is_paused.as_ref().err(), layout.as_ref().err(), replaying.as_ref().err()];
    let unanswered = unanswered.into_iter().flatten().find(|it| it.kind == BlockerKind::Broker);
    let unanswered = unanswered.map(|blocker| blocker.detail.clone());
    let (is_paused, stores) = (is_paused.unwrap_or(false), stores.unwrap_or_default());

    let mut notes =
        Vec::from_iter(is_paused.then(|| format!("`caddis resume {name}` ends the pause")));
    let is_core = pipeline.is_some_and(|it| it.mode == Mode::Core);
    if is_paused && (is_core || hosts.iter().any(|host| host.is_core)) {
        notes.push(
            "it reads core NATS, so messages that come during the pause are discarded".into(),
        );
    }
    if hosts.is_empty() {
        notes.push(match other_domain.as_deref() {
            None if pipeline.is_none() => "no host runs it now, but it has dead letters".into(),
            None => "no host is running it, or none can reach the broker".into(),
            Some("") => "its hosts use a JetStream with no domain; to see them, connect to their \
                         server and leave out `domain`"
                .into(),
            Some(domain) => format!(
                "its hosts use another JetStream domain; to see them, set `domain = {:?}` under [nats]",
                text::clip(domain, 100)
            ),
        });
    }
    notes.extend(notes_on(&hosts));
    notes.extend(stores.warnings());
    let tags = hosts.iter_mut().filter_map(|host| host.settings_tag.take()).collect();
    if broker.settings_differ(&config.namespace, &name, tags).await {
        notes.push(
            "its hosts run different settings or secrets; give them all the same config and \
             secrets, and reload"
                .into(),
        );
    }
    match &consumer {
        Ok(None) if hosts.is_empty() && shared.is_some() => {
            notes.push("its consumer does not exist yet".into())
        }
        Err(blocker) if !notes.contains(&blocker.detail) => notes.push(blocker.detail.clone()),
        _ => {}
    }
    let mut consumer = consumer.ok().flatten();
    if consumer.is_some() || shared.is_none() {
        notes.extend(unanswered.filter(|it| !notes.contains(it)));
    }
    let mut partitions = Vec::new();
    let count =
        layout.ok().flatten().map(|it| it.partitions).or(pipeline.and_then(|it| it.partitions));
    if let Some((count, consumer)) = count.zip(consumer.as_mut()) {
        match partitions::of_pipeline(broker, &config.namespace, &name, count).await {
            Ok(found) => partitions = found,
            Err(blocker) => notes.push(blocker.detail),
        }
        partitions::add_to(consumer, &partitions);
    }
    let unowned = partitions::find_owners(&mut partitions, &hosts);
    let mut versions = Record::default();
    if pipeline.is_some_and(|pipeline| pipeline.deploy) {
        let store = VersionStore::new(broker, &config.namespace, &name);
        versions = store.read().await.unwrap_or_default();
    }
    let states = hosts.iter().map(|host| host.state).chain(is_paused.then_some(State::Paused));
    let states = states.chain(unowned.as_ref().map(|_| State::Blocked));
    notes.extend(unowned.map(|blocker| blocker.detail).filter(|it| !notes.contains(it)));
    let has_keys = pipeline
        .map_or_else(|| hosts.iter().any(|host| host.keys.is_some()), |it| it.per_key.is_some());
    let keys = match has_keys {
        true => Some(Keys::of(broker, &config.namespace, &name, &hosts).await),
        false => None,
    };
    let unacked = match shared {
        Some(_) => consumer.as_ref().map(|consumer| consumer.unacked),
        None => Some(sum(&hosts, |host| host.held as u64)),
    };
    let failing = failing(&hosts, unacked);
    notes.extend(failing.clone());
    PipelineStatus {
        keys,
        state: states.max().unwrap_or(State::Stopped),
        pace: None,
        live: versions.live.map(|live| live.component.digest),
        canary: versions.canary.map(|canary| canary.version.component.digest),
        detail: notes.join("; "),
        notes,
        is_failing: failing.is_some(),
        backlog: consumer.as_ref().map(|consumer| consumer.backlog),
        unacked,
        dead,
        replaying: replaying.unwrap_or(0),
        stores,
        pipeline: name,
        hosts,
        partitions,
    }
}

fn sum(hosts: &[HostStatus], count: fn(&HostStatus) -> u64) -> u64 {
    hosts.iter().map(count).fold(0, u64::saturating_add)
}

/// Messages that back off make no new failures, so the note stays for as long as they wait.
fn failing(hosts: &[HostStatus], unacked: Option<u64>) -> Option<String> {
    let is_current =
        |it: &Failing| unacked > Some(0) || Timestamp::now() - WORTH_TELLING < it.last_at;
    let failing =
        Vec::from_iter(hosts.iter().filter_map(|host| {
            Some((&host.host, host.failing.as_ref().filter(|it| is_current(it))?))
        }));
    worst_run(&failing, hosts.len())
}

/// Where only some hosts fail, one stray failure on another must not hide the worst of them.
fn worst_run(failing: &[(&String, &Failing)], hosts: usize) -> Option<String> {
    let attempts = failing.iter().map(|(_, it)| it.attempts).fold(0, u64::saturating_add);
    let (attempts, place, latest) = match failing.len() == hosts {
        true => (attempts, String::new(), failing.iter().max_by_key(|(_, it)| it.last_at)?.1),
        false => {
            let (host, worst) = failing.iter().max_by_key(|(_, it)| it.attempts)?;
            (worst.attempts, format!(" on {host}"), *worst)
        }
    };
    (attempts >= FAILING_FROM).then(|| {
        let attempts = text::grouped(attempts);
        format!(
            "the last {attempts} attempts{place} all failed, the latest with {}",
            latest.last_failure
        )
    })
}

fn notes_on(hosts: &[HostStatus]) -> Vec<String> {
    let mut blockers = Vec::from_iter(hosts.iter().filter_map(|host| host.blocker.as_ref()));
    blockers.sort_by_key(|blocker| blocker.kind);
    blockers.dedup_by_key(|blocker| blocker.kind);
    let mut notes = Vec::from_iter(blockers.iter().map(|blocker| blocker.detail.clone()));
    notes.extend(
        hosts.iter().find_map(|host| host.subscriptions_needed).map(subscriptions::shortage),
    );
    if !hosts.is_empty() && hosts.iter().all(|host| host.state == State::Standby) {
        notes.push("the active host does not answer; another takes over within ack_wait".into());
    }
    notes.extend(hosts.iter().find_map(|HostStatus { host, reload_error, .. }| {
        Some(format!(
            "the last reload failed on {host}, which runs the old version: {}",
            reload_error.as_ref()?
        ))
    }));
    let mut digests = hosts.iter().filter_map(|host| host.handler_digest.as_ref());
    if digests.next().is_some_and(|first| digests.any(|other| other != first)) {
        notes.push("its hosts run different handlers".into());
    }
    if let shed @ 1.. = sum(hosts, |host| host.shed) {
        notes.push(format!(
            "its hosts dropped {}, since they could not keep up",
            text::count(shed, "message")
        ));
    }
    if let calls @ 1.. = sum(hosts, |host| host.waiting_for_memory as u64) {
        notes.push(format!(
            "{} waiting for memory; see `memory_budget`",
            text::count(calls, "call")
        ));
    }
    let waiting = |host: &HostStatus| {
        host.databases.iter().fold(0, |sum: u64, pool| sum.saturating_add(pool.waiting as u64))
    };
    if let calls @ 1.. = sum(hosts, waiting) {
        let calls = text::count(calls, "call");
        notes.push(format!("{calls} waiting for a database connection; see `max_connections`"));
    }
    notes.extend(deletions(hosts));
    if let Some(count @ 1..) = hosts.iter().map(|host| host.passed_over).max() {
        let count = text::count(count, "stored message");
        notes.push(format!("the broker skipped at least {count}; the log says how to get them"));
    }
    notes
}

/// What the stream has deleted unhandled since these hosts started, if anything.
pub fn deletions(hosts: &[HostStatus]) -> Option<String> {
    let most = |count: fn(&HostStatus) -> u64| hosts.iter().map(count).max().unwrap_or(0);
    let certain =
        sum(hosts, |host| host.deleted_unacked).saturating_add(most(|host| host.deleted_backlog));
    let count = match (certain, most(|host| host.deleted_unseen)) {
        (0, 0) => return None,
        (_, 0) => text::count(certain, "message").to_string(),
        (_, unseen) => format!("between {certain} and {} messages", certain.saturating_add(unseen)),
    };
    Some(format!("the stream deleted {count} before they were handled"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_failure_on_another_host_does_not_hide_a_host_that_fails_everything() {
        let run = |attempts, last_at| Failing { attempts, last_at, last_failure: "trap".into() };
        let (a, b) = ("a".to_owned(), "b".to_owned());
        let failing = [(&a, &run(500, Timestamp::MIN)), (&b, &run(1, Timestamp::MAX))];
        assert!(worst_run(&failing, 3).unwrap().starts_with("the last 500 attempts on a all"));
        assert!(worst_run(&failing, 2).unwrap().starts_with("the last 501 attempts all"));
        assert_eq!(worst_run(&failing[1..], 3), None);
    }
}
