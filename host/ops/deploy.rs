//! Deploys, promotes and rolls back, through a pipeline's running hosts.

use std::time::Duration;

use anyhow::{Context as _, anyhow, bail, ensure};
use jiff::Timestamp;
use sha2::{Digest as _, Sha256};
use tokio::time::{Instant, sleep};

use crate::broker::{Broker, DeployReport, DeployRequest, Fleet, VersionStore};
use crate::model::text::{self, Line};
use crate::model::{BlockerKind, Id, Namespace};
use crate::stored::versions::{Change, Component, Record, Refusal, Standing, Trial, Version};

const MAX_CHUNK_BYTES: usize = 512 << 10;
/// For a broker or a host to come back, before a request is given up.
const RETRY_FOR: Duration = Duration::from_secs(30);
/// How long a canary waits for hosts that have just started.
const LOADS_WITHIN: Duration = Duration::from_secs(5);
const LOAD_WITHIN: Duration = Duration::from_secs(600);
const SWITCH_WITHIN: Duration = Duration::from_secs(150);
const READ_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub enum Progress {
    Uploading { sent: u64, bytes: u64 },
    Loading { ready: usize, hosts: usize },
    Switching { ready: usize, hosts: usize },
    Canary { percent: u8, left: Duration },
}

pub type Watcher<'a> = &'a (dyn Fn(Progress) + Sync);

pub struct Release<'a> {
    pub wasm: &'a [u8],
    pub by: &'a str,
    pub note: &'a str,
    pub trial: Option<Trial>,
}

/// How a deploy, a promotion or a rollback ended.
pub struct Ended {
    pub version: Version,
    pub standing: Standing,
    pub hosts: usize,
}

pub struct Deployer {
    fleet: Fleet,
}

impl Deployer {
    pub fn new(broker: &Broker, namespace: &Namespace, pipeline: &str) -> Self {
        Self { fleet: Fleet::new(VersionStore::new(broker, namespace, pipeline)) }
    }

    /// With no host running, only a user with a host's permissions can read it.
    pub async fn record(&mut self) -> anyhow::Result<Record> {
        let Err(error) = self.find_hosts().await else {
            return self.ask(&DeployRequest::Read, &[]).await;
        };
        let record = self.fleet.store.read().await.ok();
        record.filter(|record| *record != Record::default()).ok_or(error)
    }

    /// Returns when every host runs the version, or its canary has ended.
    pub async fn deploy(
        &mut self,
        Release { wasm, by, note, trial }: Release<'_>,
        watcher: Watcher<'_>,
    ) -> anyhow::Result<Ended> {
        self.find_hosts().await?;
        let (id, digest) = (Id::random(), hex::encode(Sha256::digest(wasm)));
        if let Some(trial) = trial {
            trial.check(self.fleet.hosts().any(|host| host.has_state))?;
            let until = Instant::now() + LOADS_WITHIN;
            while self.fleet.hosts().all(|host| host.running.is_none()) {
                ensure!(
                    Instant::now() < until,
                    "no host runs a version yet that a canary could be compared with; wait until one does, \
                     or deploy without --canary"
                );
                tokio::time::sleep(LOADS_WITHIN / 50).await;
                self.find_hosts().await?;
            }
        }
        // Half, since a stored message may be read back in base64.
        let most = MAX_CHUNK_BYTES.min(self.fleet.store.broker.max_payload() / 2).max(1);
        let chunks = u32::try_from(wasm.len().div_ceil(most))?;
        let component = Component { digest, upload: id, bytes: wasm.len() as u64, chunks };
        let chunk_bytes = component.chunk_bytes();
        self.change(Change::Stage { id, component, by: by.into(), note: note.into() }).await?;
        let uploading = async {
            for (index, chunk) in (0..).zip(wasm.chunks(chunk_bytes)) {
                let sent = u64::from(index) * chunk_bytes as u64;
                watcher(Progress::Uploading { sent, bytes: wasm.len() as u64 });
                self.ask(&DeployRequest::Chunk { id, index }, chunk).await?;
            }
            self.change(Change::Uploaded { id }).await.map(drop)
        };
        let uploaded = uploading.await;
        let last = trial.map_or(Change::GoLive { id }, |trial| Change::BeginCanary { id, trial });
        self.finish(id, uploaded, last, watcher).await
    }

    pub async fn promote(&mut self, watcher: Watcher<'_>) -> anyhow::Result<Ended> {
        self.find_hosts().await?;
        let canary = self.ask(&DeployRequest::Read, &[]).await?.canary;
        let id = canary
            .context("no canary is running; `caddis versions` shows which version is live")?
            .version
            .id;
        let record = self.change(Change::Promote { id }).await?;
        self.await_end(id, record, watcher).await
    }

    /// Ends a canary, or else goes to the previous version. With the start of a `digest`, it ends any
    /// canary and goes to that version.
    pub async fn roll_back(
        &mut self,
        digest: Option<&str>,
        by: &str,
        watcher: Watcher<'_>,
    ) -> anyhow::Result<Ended> {
        self.find_hosts().await?;
        let record = self.ask(&DeployRequest::Read, &[]).await?;
        let target = digest.map(|start| choose(&record, start)).transpose()?;
        let is_earlier = target.is_some_and(|(standing, _)| standing != Standing::Live);
        if let Some(canary) = &record.canary {
            let (id, reason) = (canary.version.id, format!("rolled back by {by}"));
            let record = self.change(Change::RollBack { id, reason }).await?;
            if !is_earlier {
                return self.await_end(id, record, watcher).await;
            }
        } else if let Some((Standing::Live, live)) = target {
            return self.await_end(live.id, record.clone(), watcher).await;
        }
        let target = target.map(|(_, version)| version).or(record.previous()).context(
            "there is no previous version; name one from `caddis versions`. To go back to the \
             config's `handler`, deploy that file",
        )?;
        let (id, digest) = (Id::random(), target.component.digest.clone());
        self.change(Change::StageEarlier { id, digest, by: by.into() }).await?;
        self.finish(id, Ok(()), Change::GoLive { id }, watcher).await
    }

    /// Takes a staged version through its `last` change, if every host can load it.
    async fn finish(
        &mut self,
        id: Id,
        so_far: anyhow::Result<()>,
        last: Change,
        watcher: Watcher<'_>,
    ) -> anyhow::Result<Ended> {
        let loaded = match so_far {
            Ok(()) => self.await_loads(id, watcher).await,
            failed => failed,
        };
        let error = match loaded {
            Err(error) => error.context("nothing has changed"),
            Ok(()) => match self.change(last).await {
                Ok(record) => return self.await_end(id, record, watcher).await,
                Err(error) if error.is::<Refusal>() => error,
                Err(error) => error.context("it may have gone live; see `caddis versions`"),
            },
        };
        // Only tidiness depends on this.
        self.fleet.ask(&DeployRequest::Change(Change::Abandon { id }), &[]).await.ok();
        Err(error)
    }

    async fn await_loads(&mut self, id: Id, watcher: Watcher<'_>) -> anyhow::Result<()> {
        let (began, mut read_at) = (Instant::now(), Instant::now());
        let verdict = |host: &DeployReport| Some(host.staged.clone().filter(|it| it.0 == id)?.1);
        loop {
            self.fleet.call_roll().await.ok();
            for host in self.fleet.hosts() {
                if let Some(Err(problem)) = verdict(host) {
                    bail!("host {} cannot load it: {problem}", host.host);
                }
            }
            let (ready, hosts) = self.count(|host| verdict(host).is_some());
            if ready == hosts && hosts > 0 {
                return Ok(());
            }
            watcher(Progress::Loading { ready, hosts });
            if read_at.elapsed() >= READ_EVERY {
                let staged = self.ask(&DeployRequest::Read, &[]).await?.staged;
                ensure!(staged.is_some_and(|it| it.version.id == id), Refusal::Superseded);
                read_at = Instant::now();
            }
            let limit = text::duration(LOAD_WITHIN);
            ensure!(began.elapsed() < LOAD_WITHIN, "{ready} of {hosts} hosts loaded it in {limit}");
        }
    }

    /// Waits for the end of a canary, if it is one, and then for the hosts to follow the record.
    async fn await_end(
        &mut self,
        id: Id,
        mut record: Record,
        watcher: Watcher<'_>,
    ) -> anyhow::Result<Ended> {
        while let Some(canary) = record.canary.as_ref().filter(|it| it.version.id == id) {
            let left = canary.until.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            watcher(Progress::Canary { percent: canary.percent, left });
            sleep(READ_EVERY).await;
            let read = self.ask(&DeployRequest::Read, &[]).await;
            record = read.context("the hosts will end the canary; see `caddis versions`")?;
        }
        let (standing, version) = record.find(id).ok_or(Refusal::Superseded)?;
        let follows = |host: &DeployReport| match standing {
            Standing::Live => {
                host.serving.first() == Some(&id)
                    && host.running.as_ref() == Some(&version.component.digest)
            }
            _ => !host.serving.contains(&id),
        };
        let (began, mut read_at) = (Instant::now(), Instant::now());
        loop {
            self.fleet.call_roll().await.ok();
            let (ready, hosts) = self.count(follows);
            if ready == hosts {
                return Ok(Ended { version: version.clone(), standing, hosts });
            }
            watcher(Progress::Switching { ready, hosts });
            if read_at.elapsed() >= READ_EVERY {
                let read = self.ask(&DeployRequest::Read, &[]).await;
                let now =
                    read.context("the change is made, and each host applies it as soon as it can")?;
                ensure!(now.find(id).is_some_and(|it| it.0 == standing), Refusal::Superseded);
                read_at = Instant::now();
            }
            ensure!(
                began.elapsed() < SWITCH_WITHIN,
                "the change is made, but only {ready} of {hosts} hosts have applied it; see \
                 `caddis status`"
            );
        }
    }

    fn count(&self, is_ready: impl Fn(&DeployReport) -> bool) -> (usize, usize) {
        (self.fleet.hosts().filter(|host| is_ready(host)).count(), self.fleet.hosts().count())
    }

    async fn find_hosts(&mut self) -> anyhow::Result<()> {
        self.fleet.call_roll().await?;
        let VersionStore { pipeline, namespace, .. } = &self.fleet.store;
        ensure!(
            self.fleet.hosts().next().is_some(),
            "no running host takes deploys for pipeline `{pipeline}` in namespace `{namespace}`; \
             start one whose file gives that pipeline `deploy = true`"
        );
        Ok(())
    }

    async fn change(&mut self, change: Change) -> anyhow::Result<Record> {
        self.ask(&DeployRequest::Change(change), &[]).await
    }

    /// Every request is safe to repeat, with any host.
    async fn ask(&mut self, request: &DeployRequest, bytes: &[u8]) -> anyhow::Result<Record> {
        let until = Instant::now() + RETRY_FOR;
        loop {
            match self.fleet.ask(request, bytes).await {
                Err(blocker) if blocker.kind == BlockerKind::Broker && Instant::now() < until => {
                    self.fleet.call_roll().await.ok();
                }
                answer => return Ok(answer??),
            }
        }
    }
}

fn choose<'a>(record: &'a Record, start: &str) -> anyhow::Result<(Standing, &'a Version)> {
    let start = start.strip_prefix("sha256:").unwrap_or(start).to_ascii_lowercase();
    let mut found = record.versions().filter(|(_, it)| it.component.digest.starts_with(&start));
    let problem = match (found.next(), found.next()) {
        (Some((Standing::Canary, _)), None) => "only the canary has a digest that starts with",
        (Some(found), None) => return Ok(found),
        (None, _) => "no kept version has a digest that starts with",
        _ => "several versions have a digest that starts with",
    };
    Err(anyhow!("{problem} `{}`; `caddis versions` lists them", Line(&start)))
}
