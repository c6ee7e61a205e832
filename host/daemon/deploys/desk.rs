//! Answers the commands that deploy to one pipeline. Their user may have no other permission, so a
//! request is trusted with this pipeline's versions and nothing else.

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt as _;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Progress;
use crate::broker::provision::Pass;
use crate::broker::{DeployAnswer, DeployReport, DeployRequest, VersionStore};
use crate::model::Id;
use crate::pipeline::{Pipeline, Services};
use crate::stored::versions::{Change, Refusal};

pub struct Desk<'a> {
    pub pipeline: &'a Arc<Pipeline>,
    pub services: &'a Arc<Services>,
    pub store: &'a VersionStore,
    pub address: &'a str,
    /// Told when the record may have changed.
    pub changed: &'a Notify,
    pub(super) progress: &'a Mutex<Progress>,
}

impl Desk<'_> {
    pub async fn serve(&self) {
        let mut requests = pin!(self.store.requests(self.address));
        let mut calls = pin!(self.store.roll_calls());
        let reporting = async {
            while let Some(call) = calls.next().await {
                match call {
                    Some(reply) => self.store.report(&reply, self.report()),
                    None => self.changed.notify_one(),
                }
            }
        };
        let answering = async {
            while let Some((reply, request, bytes)) = requests.next().await {
                let answer = match request {
                    Some(DeployRequest::Read) => self.store.read().await.map(Ok),
                    Some(DeployRequest::Change(change)) => self.change(&change).await,
                    Some(DeployRequest::Chunk { id, index }) => self.chunk(id, index, bytes).await,
                    None => invalid(
                        "the request is unreadable; run the command with the same version of \
                         Caddis as the hosts",
                    ),
                };
                self.store.answer(&reply, &answer);
            }
        };
        tokio::join!(reporting, answering);
    }

    fn report(&self) -> DeployReport {
        let progress = self.progress.lock();
        DeployReport {
            address: self.address.into(),
            host: crate::daemon::host_name(),
            has_state: self.pipeline.settings.state.is_some(),
            running: self.pipeline.health.status("").handler_digest,
            serving: progress.serving.clone(),
            staged: progress.staged.clone(),
        }
    }

    async fn change(&self, change: &Change) -> DeployAnswer {
        let Pipeline { name, settings, .. } = &**self.pipeline;
        if let Change::BeginCanary { trial, .. } = change
            && let Err(refusal) = trial.check(settings.state.is_some())
        {
            return Ok(Err(refusal));
        }
        match change {
            Change::MarkLost => return invalid("only a host may send that request"),
            Change::Stage { .. } if !self.store.has_stream().await? => {
                self.services.provisioner.visit().prepare(name, settings, Pass::Repair).await?;
            }
            // The hosts may have it in memory, but one that starts later needs it from the store.
            Change::GoLive { id } | Change::BeginCanary { id, .. } => {
                let staged = self.store.read().await?.staged;
                if let Some(staged) = staged.filter(|staged| staged.version.id == *id)
                    && !self.store.has_all_chunks(&staged.version.component).await?
                {
                    return Ok(Err(Refusal::NotKept));
                }
            }
            _ => {}
        }
        self.store.change(change).await
    }

    async fn chunk(&self, id: Id, index: u32, bytes: Bytes) -> DeployAnswer {
        let record = self.store.read().await?;
        let Some(staged) = record.staged.as_ref().filter(|staged| staged.version.id == id) else {
            return Ok(Err(Refusal::Superseded));
        };
        let component = &staged.version.component;
        if staged.is_uploaded || index >= component.chunks || bytes.len() > component.chunk_bytes()
        {
            return invalid("the chunk does not belong to the version that is being deployed");
        }
        self.store.put_chunk(component, index, bytes).await?;
        Ok(Ok(record))
    }
}

fn invalid(problem: &str) -> DeployAnswer {
    Ok(Err(Refusal::Invalid(problem.into())))
}
