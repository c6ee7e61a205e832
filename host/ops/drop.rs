//! Drops a selection of dead letters, and saves them first if asked to.

use super::batches::Batches;
use super::dead_letters::Listing;
use super::export::Archive;
use super::replay::Run;
use crate::letter_store::{Detail, Letter};
use crate::model::Blocker;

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
        let (mut batches, reading) = Batches::of(listing, detail, None, self.stop.clone());
        let work = async {
            while let Some(batch) = batches.next().await? {
                let (reserved, before) = (store.reserve(&batch).await?, self.total());
                if let Some(archive) = &mut archive {
                    archive.save(&reserved.letters)?;
                }
                let tell = |(_, letter): &Letter| self.count(&letter.pipeline);
                let result = store.drop(reserved, tell).await;
                progress(self.total());
                result?;
                self.taken += batch.len() as u64 - (self.total() - before);
            }
            Ok::<_, Blocker>(())
        };
        tokio::select! {
            result = work => result?,
            never = reading => match never {},
        }
        self.passed_over += listing.unreadable.count;
        Ok(())
    }
}
