//! Deployed components, in chunks in their pipeline's stream. Only hosts write there.

use std::collections::BTreeSet;

use bytes::Bytes;
use futures_util::{StreamExt as _, stream};
use sha2::{Digest as _, Sha256};

use super::{Lookup, Need, VersionStore};
use crate::model::{Blocker, BlockerKind, Refusal, Route, Write};
use crate::stored::versions::Component;

const READS_AT_ONCE: usize = 4;

impl VersionStore {
    /// `chunk` is its number from 0, or a wildcard.
    fn subject(&self, component: &Component, chunk: impl std::fmt::Display) -> String {
        let Component { digest, upload, .. } = component;
        self.namespace.code_subject(&self.pipeline, &format!("{digest}.{upload}.{chunk}"))
    }

    pub async fn has_stream(&self) -> Result<bool, Blocker> {
        Ok(self.broker.stream(&self.stream()).await?.is_some())
    }

    pub async fn put_chunk(
        &self,
        component: &Component,
        index: u32,
        bytes: Bytes,
    ) -> Result<(), Blocker> {
        let write = Write::new(self.subject(component, index), Vec::new(), bytes, Route::Stored);
        let subjects = self.namespace.code_subject(&self.pipeline, ">");
        match self.broker.store(&write).await.into_result(&subjects) {
            Ok(_) => Ok(()),
            Err(Refusal::ForNow(blocker)) => Err(blocker),
            Err(Refusal::Never(reason)) => Err(BlockerKind::Full.because(reason)),
        }
    }

    pub async fn has_all_chunks(&self, component: &Component) -> Result<bool, Blocker> {
        let (stream, filter) = (self.stream(), self.subject(component, "*"));
        Ok(self.broker.count_by_subject(&stream, &filter).await?.len() == component.chunks as usize)
    }

    /// The component's bytes, which have its digest. The blocker is [`BlockerKind::Handler`] if they
    /// are lost or damaged. Hashing them takes a while, so this is not for an I/O thread.
    pub async fn fetch(&self, component: &Component) -> Result<Vec<u8>, Blocker> {
        let name = self.stream();
        let spoilt = |how: &str| {
            let digest = &component.digest;
            BlockerKind::Handler.because(format!(
                "version {digest:.12} is {how} stream {name}; deploy it again, or roll back"
            ))
        };
        let read = |index| {
            let (name, subject) = (&name, self.subject(component, index));
            async move {
                let lookup = Lookup::Last { subject: &subject };
                self.broker.read_in_turn(name, lookup, Need::WHOLE).await
            }
        };
        let mut chunks = stream::iter(0..component.chunks).map(read).buffered(READS_AT_ONCE);
        let mut wasm = Vec::new();
        while let Some(chunk) = chunks.next().await {
            wasm.extend_from_slice(&chunk?.ok_or_else(|| spoilt("missing from"))?.payload);
            if wasm.len() as u64 > component.bytes {
                return Err(spoilt("damaged in"));
            }
        }
        let is_intact = hex::encode(Sha256::digest(&wasm)) == component.digest;
        if is_intact { Ok(wasm) } else { Err(spoilt("damaged in")) }
    }

    /// Deletes the uploads that the record does not name. The list is read first: an upload is in the
    /// record before its first chunk is stored, and never returns to it once it has left.
    pub async fn prune(&self) -> Result<(), Blocker> {
        let (stream, all) = (self.stream(), self.namespace.code_subject(&self.pipeline, ">"));
        let stored = self.broker.count_by_subject(&stream, &all).await?;
        let record = self.read().await?;
        let uploads = stored.keys().filter_map(|it| Some(format!("{}.*", it.rsplit_once('.')?.0)));
        let mut unused: BTreeSet<String> = uploads.filter(|_| !record.is_lost).collect();
        record.components().for_each(|kept| _ = unused.remove(&self.subject(kept, "*")));
        for filter in unused {
            self.broker.purge(&stream, &filter, None).await?;
        }
        Ok(())
    }
}
