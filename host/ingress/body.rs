//! Reads a request's body, within its limit and the memory that all share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt as _;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::refusal::Refusal;
use super::webhooks::Traffic;
use crate::config::Size;
use crate::model::webhook::Ending;

/// Each connection may have this much for nothing, so large bodies never hold up small ones.
const SMALL: usize = 32 << 10;
/// A body that falls behind this pace gives up its share to one that waits.
const WHOLE_WITHIN: Duration = Duration::from_secs(1);
const GRACE: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// The memory of `max_buffered`.
pub struct Room {
    kibibytes: Semaphore,
    waiting: AtomicUsize,
    traffic: Arc<Traffic>,
}

/// Adds to a figure for as long as it lives.
pub struct Counted<'a>(&'a AtomicUsize, usize);

impl<'a> Counted<'a> {
    pub fn new(figure: &'a AtomicUsize, amount: usize) -> Self {
        figure.fetch_add(amount, Relaxed);
        Self(figure, amount)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

pub struct Share<'a> {
    _permit: SemaphorePermit<'a>,
    counted: Counted<'a>,
    since: Instant,
}

/// What has arrived so far.
#[derive(Default)]
pub struct Body<'a> {
    bytes: Vec<u8>,
    /// Stays when the bytes are taken, since they are held until the broker has answered.
    share: Option<Share<'a>>,
    pub length: usize,
}

impl Body<'_> {
    pub fn reserved(&self) -> usize {
        self.share.as_ref().map_or(0, |share| share.counted.1)
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

/// Refuses by the declared length alone.
pub fn check_length(incoming: &Incoming, most: Size) -> Result<(), Refusal> {
    if incoming.size_hint().lower() > most.0 { Err(too_large(most)) } else { Ok(()) }
}

fn too_large(most: Size) -> Refusal {
    Refusal::new(Ending::TooLarge, format!("the body is over the `max_body` of {} bytes", most.0))
}

fn kibibytes(bytes: u64) -> u32 {
    bytes.div_ceil(1 << 10).try_into().unwrap_or(u32::MAX)
}

impl Room {
    pub fn new(size: Size, traffic: Arc<Traffic>) -> Self {
        let kibibytes = Semaphore::new(kibibytes(size.0) as usize);
        Self { kibibytes, waiting: AtomicUsize::new(0), traffic }
    }

    pub async fn read<'a>(
        &'a self,
        incoming: &mut Incoming,
        most: Size,
        body: &mut Body<'a>,
    ) -> Result<(), Refusal> {
        let longest = incoming.size_hint().exact().unwrap_or(most.0).min(most.0) as usize;
        body.bytes.reserve_exact(longest.min(SMALL));
        loop {
            let frame = match &body.share {
                None => incoming.frame().await,
                Some(share) => tokio::select! {
                    biased;
                    frame = incoming.frame() => frame,
                    () = self.wanted_back(share, body.length) => return Err(Refusal::new(
                        Ending::Busy,
                        "the body arrives too slowly, and other requests are waiting for its \
                         memory",
                    )),
                },
            };
            let Some(frame) = frame else { return Ok(()) };
            let broken = |_| Refusal::new(Ending::Malformed, "the body is cut off or malformed");
            let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
            body.length += data.len();
            if body.length > longest {
                return Err(too_large(most));
            }
            // All at once, or many bodies that each had a part could wait for each other.
            if body.length > SMALL && body.share.is_none() {
                body.share = Some(self.share(longest).await?);
                body.bytes.reserve_exact(longest - body.bytes.len());
            }
            body.bytes.extend_from_slice(&data);
        }
    }

    async fn share(&self, bytes: usize) -> Result<Share<'_>, Refusal> {
        let wanted = kibibytes(bytes as u64);
        let permit = match self.kibibytes.try_acquire_many(wanted) {
            Ok(permit) => permit,
            Err(_) => {
                let _waiting = Counted::new(&self.waiting, 1);
                let permit = timeout(LONGEST_WAIT, self.kibibytes.acquire_many(wanted)).await;
                let busy = || {
                    Refusal::new(Ending::Busy, "the bodies of other requests fill `max_buffered`")
                };
                permit.ok().and_then(Result::ok).ok_or_else(busy)?
            }
        };
        let counted = Counted::new(&self.traffic.buffered, bytes);
        Ok(Share { _permit: permit, counted, since: Instant::now() })
    }

    async fn wanted_back(&self, share: &Share<'_>, arrived: usize) {
        let earned = WHOLE_WITHIN.mul_f64(arrived as f64 / share.counted.1 as f64);
        sleep_until(share.since + GRACE + earned).await;
        while self.waiting.load(Relaxed) == 0 {
            sleep(GRACE).await;
        }
    }
}
