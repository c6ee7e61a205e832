//! Keeps the index of dead letters fresh while the console is in use, and frees it when not.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::App;
use crate::model::Blocker;
use crate::ops::dead_letters::Selection;
use crate::ops::index::{Coverage, Found, Index};

const KEPT_UNUSED_FOR: Duration = Duration::from_secs(3_600);
/// After this long, a page shows how far the reading has come.
const PATIENCE: Duration = Duration::from_millis(1_500);
const AT_MOST_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Catalogue {
    index: Index,
    wanted: Notify,
    begun: AtomicU64,
    /// The number of the last refresh that ended, and why it failed, if it did.
    ended: watch::Sender<(u64, Option<Blocker>)>,
}

pub async fn keep_fresh(app: Arc<App>) {
    let Catalogue { index, wanted, begun, ended } = &app.catalogue;
    loop {
        if timeout(KEPT_UNUSED_FOR, wanted.notified()).await.is_err() {
            index.clear();
            continue;
        }
        let number = begun.fetch_add(1, SeqCst) + 1;
        let result = async { index.refresh(app.store().await?).await }.await;
        if result.is_ok() && index.is_sifting() {
            wanted.notify_one();
        }
        ended.send_replace((number, result.err()));
        sleep(AT_MOST_EVERY).await;
    }
}

impl Catalogue {
    /// Begins the first reading.
    pub fn warm(&self) {
        if !self.index.is_read() {
            self.wanted.notify_one();
        }
    }

    pub async fn find(&self, selection: &Selection, up_to: Option<u64>) -> Result<Found, Blocker> {
        self.index.want(&selection.content);
        let (mut ended, next) = (self.ended.subscribe(), self.begun.load(SeqCst) + 1);
        self.wanted.notify_one();
        let is_fresh = match timeout(PATIENCE, ended.wait_for(|(number, _)| *number >= next)).await
        {
            Ok(Ok(ended)) => ended.1.clone().map_or(Ok(true), Err)?,
            _ => false,
        };
        let mut found = self.index.find(selection, up_to);
        // A slow refresh may not even know yet that there is more to read.
        if !is_fresh && matches!(found.coverage, Coverage::Whole) {
            found.coverage = Coverage::Reading(0.0);
        }
        Ok(found)
    }
}
