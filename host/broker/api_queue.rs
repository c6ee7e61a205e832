//! Bounds the API calls that are in flight, and lets callers with the same question share one.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt as _;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A server drops every queued API request once 10,000 wait, and many hosts may start together.
const MAX_IN_FLIGHT: usize = 256;

pub struct ApiQueue<T>(Arc<State<T>>);

struct State<T> {
    room: Semaphore,
    unsent: Mutex<HashMap<String, WeakShared<BoxFuture<'static, T>>>>,
}

impl<T> Default for ApiQueue<T> {
    fn default() -> Self {
        Self(Arc::new(State { room: Semaphore::new(MAX_IN_FLIGHT), unsent: Mutex::default() }))
    }
}

impl<T: Clone + Send + Sync + 'static> ApiQueue<T> {
    pub async fn send(&self, call: impl Future<Output = T>) -> T {
        let _room = self.0.room.acquire().await;
        call.await
    }

    /// For a call that changes nothing. A caller shares only a call that is still unsent, so no
    /// answer is older than its question.
    pub async fn ask(&self, question: String, call: impl Future<Output = T> + Send + 'static) -> T {
        let shared = {
            let mut unsent = self.0.unsent.lock();
            unsent.get(&question).and_then(WeakShared::upgrade).unwrap_or_else(|| {
                let (state, key) = (self.0.clone(), question.clone());
                let sending = async move {
                    let _room = state.room.acquire().await;
                    state.unsent.lock().remove(&key);
                    call.await
                };
                let shared = sending.boxed().shared();
                // A question stays behind if all of its callers give up.
                if unsent.len() == unsent.capacity() {
                    unsent.retain(|_, call| call.upgrade().is_some());
                }
                unsent.extend(shared.downgrade().map(|call| (question, call)));
                shared
            })
        };
        // Lets the others that are ready ask too.
        tokio::task::yield_now().await;
        shared.await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Answers with how many calls have been sent, itself included.
    async fn call(sent: Arc<AtomicUsize>, until: Arc<Semaphore>) -> usize {
        let number = sent.fetch_add(1, Relaxed) + 1;
        until.acquire().await.ok();
        number
    }

    async fn release_at(sent: &AtomicUsize, count: usize, gate: &Semaphore) {
        while sent.load(Relaxed) < count {
            sleep(Duration::from_millis(1)).await;
        }
        sleep(Duration::from_millis(10)).await;
        assert_eq!(sent.load(Relaxed), count);
        gate.close();
    }

    #[tokio::test]
    async fn a_question_is_shared_until_it_is_sent() {
        let (queue, sent, gate) =
            (ApiQueue::default(), Arc::default(), Arc::new(Semaphore::new(0)));
        let ask = || queue.ask("same".into(), call(Arc::clone(&sent), gate.clone()));
        let late = async {
            while sent.load(Relaxed) == 0 {
                sleep(Duration::from_millis(1)).await;
            }
            tokio::join!(ask(), async { gate.close() }).0
        };
        let (early, late) = tokio::join!(join_all((0..20).map(|_| ask())), late);
        assert_eq!((early, late), (vec![1; 20], 2));
    }

    #[tokio::test]
    async fn calls_past_the_bound_wait_for_an_answer() {
        let (queue, sent, gate) =
            (ApiQueue::default(), Arc::default(), Arc::new(Semaphore::new(0)));
        let call = || call(Arc::clone(&sent), gate.clone());
        tokio::join!(
            join_all((0..200).map(|number| queue.ask(number.to_string(), call()))),
            join_all((0..200).map(|_| queue.send(call()))),
            release_at(&sent, MAX_IN_FLIGHT, &gate)
        );
        assert_eq!(sent.load(Relaxed), 400);
    }
}
