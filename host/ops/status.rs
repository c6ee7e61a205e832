//! The broker's counts and the hosts' own word, for each pipeline of a file.

use serde::Serialize;

use crate::broker::Broker;
use crate::config::{Config, Mode};
use crate::dead_letter::Store;
use crate::model::{Blocker, HostStatus, State, text};

#[derive(Debug, Serialize)]
pub struct PipelineStatus {
    pub pipeline: String,
    pub state: State,
    /// Empty when all is well.
    pub detail: String,
    /// Never delivered. Absent where there is no shared consumer to ask.
    pub backlog: Option<u64>,
    pub unacked: Option<u64>,
    pub dead: u64,
    pub hosts: Vec<HostStatus>,
}

pub async fn status(config: &Config, broker: &Broker) -> Result<Vec<PipelineStatus>, Blocker> {
    let mut running = broker.gather_status(&config.namespace).await?;
    let dead = Store { broker, namespace: &config.namespace }.counts().await?;
    let mut statuses = Vec::new();
    for (name, pipeline) in &config.pipelines {
        let mut hosts = running.remove(&**name).unwrap_or_default();
        hosts.sort_by(|a, b| a.host.cmp(&b.host));
        let is_shared = matches!(pipeline.mode, Mode::Durable | Mode::Adopt);
        let consumer = if is_shared {
            broker.consumer(&pipeline.stream, pipeline.consumer(name)).await
        } else {
            Ok(None)
        };

        let mut notes = Vec::new();
        notes.extend(hosts.iter().find_map(|host| Some(host.blocker.as_ref()?.detail.clone())));
        notes.extend(hosts.is_empty().then(|| "no host is running it".into()));
        match &consumer {
            Ok(None) if hosts.is_empty() && is_shared => {
                notes.push("its consumer does not exist yet".into())
            }
            Err(blocker) if !notes.contains(&blocker.detail) => notes.push(blocker.detail.clone()),
            _ => {}
        }
        let mut digests = hosts.iter().filter_map(|host| host.handler_digest.as_ref());
        if digests.next().is_some_and(|first| digests.any(|other| other != first)) {
            notes.push("its hosts run different handlers".into());
        }
        let sum =
            |count: fn(&HostStatus) -> u64| hosts.iter().map(count).fold(0, u64::saturating_add);
        if let shed @ 1.. = sum(|host| host.shed) {
            notes.push(format!("its hosts shed {} for want of room", text::count(shed, "message")));
        }
        let evicted = hosts.iter().map(|host| host.deleted_backlog).max().unwrap_or(0);
        if let deleted @ 1.. = sum(|host| host.deleted_unacked).saturating_add(evicted) {
            notes.push(format!(
                "the stream deleted {} before they were handled",
                text::count(deleted, "message")
            ));
        }
        let consumer = consumer.ok().flatten();
        statuses.push(PipelineStatus {
            pipeline: name.to_string(),
            state: hosts.iter().map(|host| host.state).max().unwrap_or(State::Stopped),
            detail: notes.join("; "),
            backlog: consumer.as_ref().map(|consumer| consumer.backlog),
            unacked: if is_shared {
                consumer.map(|consumer| consumer.unacked)
            } else {
                Some(sum(|host| host.held as u64))
            },
            dead: dead.get(&**name).copied().unwrap_or(0),
            hosts,
        });
    }
    Ok(statuses)
}
