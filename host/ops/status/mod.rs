//! The broker's counts and the hosts' own word, for each pipeline of a file.

mod notes;

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use serde::Serialize;

pub use notes::deletions;

use super::keys::Keys;
use super::partitions::{self, PartitionStatus};
use super::stores::Figures;
use crate::broker::{Broker, Roll, VersionStore};
use crate::config::{Config, Mode, Name, StreamName};
use crate::letter_store::Store;
use crate::model::{Blocker, BlockerKind, HostStatus, State, text};
use crate::stored::versions::Record;
use notes::{failing, left_over, notes_on, sum};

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
    if let Some((count, own)) = count.zip(consumer.as_mut()) {
        match partitions::add_to(own, broker, &config.namespace, &name, count).await {
            Ok(found) => partitions = found,
            Err(blocker) => {
                notes.push(blocker.detail);
                consumer = None;
            }
        }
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
        true => Some(Keys::of(broker, &config.namespace, &name, &hosts, &partitions).await),
        false => None,
    };
    let unacked = match shared {
        Some(_) => consumer.as_ref().map(|consumer| consumer.unacked),
        None => Some(sum(&hosts, |host| host.held as u64)),
    };
    let failing = failing(&hosts, unacked);
    notes.extend(failing.clone().or_else(|| left_over(&hosts, consumer.as_ref()?)));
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
