//! Counts a call's time, and ends the call when that runs out or the host aborts it.
//!
//! The call's time is the CPU time of its polls, plus the time from each poll that blocked to the
//! next wake. The time from a wake to the next poll is a wait for a core, and does not count. Reading
//! CPU time takes a system call, so the first two polls, of at most three slices, do not count either.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::{Sleep, sleep};

use crate::model::{HostFault, clock};

/// Watches one call at a time.
pub struct Watchdog {
    shared: Arc<Shared>,
    /// The call is polled with this, which notes the time of each wake.
    waker: Waker,
    /// Left running between calls, since it does no harm by being early and is costly to set.
    timer: Mutex<Option<Pin<Box<Sleep>>>>,
}

/// Why a call was ended.
pub enum Ended {
    TimedOut,
    Aborted(HostFault),
}

/// While this lives, the call waits for a core, so its time stands still.
pub struct Pause(Arc<Shared>);

#[derive(Default)]
struct Shared(Mutex<Account>);

#[derive(Default)]
struct Account {
    counted: Duration,
    counting_since: Option<Instant>,
    /// Absent if the call has ended with it.
    first_poll_ended: Option<Instant>,
    second_poll: Duration,
    /// When the latest poll began, unless that is the first.
    resumed_at: Option<Instant>,
    /// The call's task, from a poll that blocked until the next wake.
    blocked: Option<Waker>,
    is_woken: bool,
    pauses: usize,
    fault: Option<HostFault>,
}

impl Account {
    /// Must follow every change of `blocked` or `pauses`.
    fn update(&mut self) {
        if let Some(since) = self.counting_since.take() {
            self.counted += since.elapsed();
        }
        self.counting_since = (self.blocked.is_some() && self.pauses == 0).then(Instant::now);
    }

    fn unblock(&mut self) -> Option<Waker> {
        let task = self.blocked.take();
        self.update();
        task
    }
}

impl Default for Watchdog {
    fn default() -> Self {
        let shared = Arc::<Shared>::default();
        Self { waker: shared.clone().into(), shared, timer: Mutex::default() }
    }
}

impl Watchdog {
    /// Polls the call until it ends, has taken `limit`, or is aborted.
    pub async fn watch<T>(
        &self,
        limit: Duration,
        mut call: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Ended> {
        let mut polls = 0_u32;
        poll_fn(|context| {
            polls = polls.saturating_add(1);
            let resumed_at = self.begin_poll(polls == 1);
            let began = (polls > 2).then(clock::thread_cpu_time);
            let poll = call.as_mut().poll(&mut Context::from_waker(&self.waker));
            let mut account = self.shared.0.lock();
            if let Some(began) = began {
                account.counted += clock::thread_cpu_time().saturating_sub(began);
            } else if let Some(began) = resumed_at {
                account.second_poll = began.elapsed();
            }
            if let Some(fault) = account.fault.take() {
                return Poll::Ready(Err(Ended::Aborted(fault)));
            }
            if poll.is_ready() {
                return poll.map(Ok);
            }
            let first_poll_ended = *account.first_poll_ended.get_or_insert_with(Instant::now);
            let left = limit.saturating_sub(account.counted);
            if left.is_zero() {
                return Poll::Ready(Err(Ended::TimedOut));
            }
            if account.is_woken {
                context.waker().wake_by_ref();
            } else {
                account.blocked = Some(context.waker().clone());
                account.update();
            }
            drop(account);
            let mut timer = self.timer.lock();
            timer.take_if(|it| polls == 1 && it.deadline().into_std() > first_poll_ended + left);
            // The call's time never passes faster than the timer's, so the timer is never late.
            while timer.as_mut().is_none_or(|timer| timer.as_mut().poll(context).is_ready()) {
                *timer = Some(Box::pin(sleep(left)));
            }
            Poll::Pending
        })
        .await
    }

    fn begin_poll(&self, is_first: bool) -> Option<Instant> {
        let mut account = self.shared.0.lock();
        if is_first {
            *account = Account { pauses: account.pauses, ..Account::default() };
        } else {
            account.unblock();
            account.is_woken = false;
            account.resumed_at = Some(Instant::now());
        }
        account.resumed_at
    }

    /// Whether the call has waited, and has been running again for less than this.
    pub fn has_resumed_within(&self, span: Duration) -> bool {
        self.shared.0.lock().resumed_at.is_some_and(|at| at.elapsed() < span)
    }

    /// The call's time up to the start of its latest poll.
    pub fn elapsed(&self) -> Duration {
        self.shared.0.lock().counted
    }

    /// The time of the call that has just ended, with the polls that do not count. It started at `began`.
    pub fn total(&self, began: Instant) -> Duration {
        let account = self.shared.0.lock();
        account.first_poll_ended.unwrap_or_else(Instant::now).saturating_duration_since(began)
            + account.second_poll
            + account.counted
    }

    pub fn pause(&self) -> Pause {
        let mut account = self.shared.0.lock();
        account.pauses += 1;
        account.update();
        Pause(self.shared.clone())
    }

    /// Ends the call, from any task. It never returns, so the guest has no error to catch.
    pub async fn abort<T>(&self, fault: HostFault) -> T {
        self.shared.0.lock().fault = Some(fault);
        self.waker.wake_by_ref();
        std::future::pending().await
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let task = {
            let mut account = self.0.lock();
            account.is_woken = true;
            account.unblock()
        };
        if let Some(task) = task {
            task.wake();
        }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let mut account = self.0.0.lock();
        account.pauses -= 1;
        account.update();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::task::yield_now;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(50);

    async fn times_out(watchdog: &Watchdog, call: impl Future<Output = ()>) -> bool {
        matches!(watchdog.watch(LIMIT, pin!(call)).await, Err(Ended::TimedOut))
    }

    #[tokio::test]
    async fn computing_and_sleeping_count() {
        let watchdog = Watchdog::default();
        let computing = async {
            loop {
                yield_now().await;
            }
        };
        assert!(times_out(&watchdog, computing).await);
        assert!(times_out(&watchdog, std::future::pending()).await);
        assert!(!times_out(&watchdog, yield_now()).await, "the next call starts from zero");
    }

    #[tokio::test]
    async fn a_pause_does_not_count_and_time_goes_on_after_it() {
        let watchdog = Watchdog::default();
        let mut has_resumed = false;
        let call = async {
            let pause = watchdog.pause();
            sleep(3 * LIMIT).await;
            drop(pause);
            has_resumed = true;
            std::future::pending().await
        };
        assert!(times_out(&watchdog, call).await && has_resumed);
    }

    #[tokio::test]
    async fn the_time_from_a_wake_to_the_next_poll_does_not_count() {
        let watchdog = Watchdog::default();
        let (answer, answered) = tokio::sync::oneshot::channel();
        let call = async {
            answered.await.unwrap();
            yield_now().await;
        };
        let hog = async {
            answer.send(()).unwrap();
            std::thread::sleep(3 * LIMIT);
        };
        assert!(!tokio::join!(biased; times_out(&watchdog, call), hog).0);
    }
}
