//! Drops a selection of dead letters, and saves them first if asked to.

use futures_util::StreamExt as _;
use futures_util::stream::FuturesUnordered;

use super::dead_letters::Listing;
use super::export::Archive;
use super::replay::Run;
use crate::letter_store::{Detail, MAX_BYTES_AHEAD};
use crate::model::Blocker;

const MAX_BATCH: usize = 256;

impl Run {
    /// With an archive, a letter is deleted only once it is on the disk.
    pub async fn drop(
        &mut self,
        listing: &mut Listing<'_>,
        mut archive: Option<&mut Archive>,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Blocker> {
        let store = listing.store;
        store.broker.refuse_twin(store.namespace).await?;
        let detail = if archive.is_some() { Detail::Whole } else { Detail::Summary };
        // Reserved letters cannot be replayed for a while, so a drop that fails at once takes few.
        let mut size = 1;
        loop {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while batch.len() < size
                && bytes < MAX_BYTES_AHEAD
                && let Some(next) = self.stop.run_until_cancelled(listing.next(detail)).await
                && let Some((sequence, letter)) = next?
            {
                bytes += letter.weight();
                batch.push((sequence, letter));
            }
            if batch.is_empty() {
                self.passed_over += listing.unreadable.count;
                return Ok(());
            }
            size = MAX_BATCH.min(2 * size);
            let count = batch.len();
            let reserved = store.reserve(batch).await?;
            self.taken += (count - reserved.len()) as u64;
            if let Some(archive) = &mut archive {
                archive.save(&reserved)?;
            }
            let mut drops = FuturesUnordered::new();
            for (sequence, letter) in reserved {
                drops.push(async move { (store.drop(sequence, &letter).await, letter.pipeline) });
            }
            let mut failure = None;
            while let Some((result, pipeline)) = drops.next().await {
                match result {
                    Ok(true) => *self.done.entry(pipeline).or_default() += 1,
                    Ok(false) => self.taken += 1,
                    Err(blocker) => failure = Some(blocker),
                }
            }
            progress(self.total());
            failure.map_or(Ok(()), Err)?;
        }
    }
}
