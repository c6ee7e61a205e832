//! Hands a listing's letters over in batches, and reads on while the caller works on one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::dead_letters::Listing;
use super::throttle::Throttle;
use crate::letter_store::{Detail, Letter, MAX_BATCH, MAX_BATCH_BYTES};
use crate::model::{Blocker, clock};

/// After a batch that took longer the next is smaller, so that a slow broker still answers in time.
const SLOW: Duration = Duration::from_secs(2);
/// Latency alone can make a batch slow, so it shrinks no further.
const LEAST: usize = 32;

pub struct Batches {
    letters: mpsc::Receiver<Result<Letter, Blocker>>,
    /// In bytes, for the batch in hand and the next.
    room: Arc<Semaphore>,
    held_bytes: usize,
    size: usize,
    handed_at: Instant,
    failure: Option<Blocker>,
    stop: CancellationToken,
}

impl Batches {
    /// The future does the reading, and must be polled beside the work.
    pub fn of(
        listing: &mut Listing<'_>,
        detail: Detail,
        mut throttle: Option<Throttle>,
        stop: CancellationToken,
    ) -> (Self, impl Future<Output = Infallible>) {
        let (sender, letters) = mpsc::channel(MAX_BATCH);
        let room = Arc::new(Semaphore::new(2 * MAX_BATCH_BYTES));
        let shared = room.clone();
        let reading = async move {
            loop {
                let next = match &mut throttle {
                    Some(throttle) => throttle.next(listing).await,
                    None => listing.next(detail).await,
                };
                let Some(next) = next.transpose() else { break };
                let (bytes, is_last) = (next.as_ref().map_or(0, weight), next.is_err());
                if let Ok(permit) = shared.acquire_many(bytes as u32).await {
                    permit.forget();
                }
                if sender.send(next).await.is_err() || is_last {
                    break;
                }
            }
            drop(sender);
            std::future::pending().await
        };
        let handed_at = clock::now();
        (Self { letters, room, held_bytes: 0, size: 0, handed_at, failure: None, stop }, reading)
    }

    /// Waits for one letter, and takes those behind it too. The first batches are small, so that a
    /// run which fails at once has touched few.
    pub async fn next(&mut self) -> Result<Option<Vec<Letter>>, Blocker> {
        self.room.add_permits(std::mem::take(&mut self.held_bytes));
        self.failure.take().map_or(Ok(()), Err)?;
        let is_slow = clock::now() > self.handed_at + SLOW;
        let size = if is_slow && self.size > LEAST { self.size / 2 } else { 2 * self.size };
        self.size = size.clamp(1, MAX_BATCH);
        let mut next = self.stop.run_until_cancelled(self.letters.recv()).await.flatten();
        let mut batch = Vec::new();
        while let Some(result) = next.take() {
            match result {
                Ok(letter) => {
                    self.held_bytes += weight(&letter);
                    batch.push(letter);
                }
                Err(blocker) if batch.is_empty() => return Err(blocker),
                Err(blocker) => self.failure = Some(blocker),
            }
            if batch.len() < self.size && self.held_bytes < MAX_BATCH_BYTES {
                next = self.letters.try_recv().ok();
            }
        }
        // It grows only by being filled.
        self.size = self.size.min(batch.len().max(self.size / 2));
        self.handed_at = clock::now();
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }
}

fn weight((_, letter): &Letter) -> usize {
    letter.weight().min(2 * MAX_BATCH_BYTES)
}
