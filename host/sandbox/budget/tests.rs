use std::pin::pin;
use std::task::{Context, Wake};

use futures_util::FutureExt as _;
use futures_util::future::join_all;
use tokio::task::yield_now;

use super::*;
use crate::model::{Route, Write};

/// 1,100 bytes for calls, of which 300 are the reserve. Large calls can ask for 650, and small for 750.
fn budget() -> Arc<Budget> {
    let budget = Arc::new(Budget::of(1_600, 12));
    std::mem::forget(budget.reserve(300));
    budget
}

fn claim(budget: &Arc<Budget>) -> Claim {
    Claim::new(budget.clone(), Waits::new("p".into()))
}

fn bytes(bytes: usize) -> Need {
    Need { bytes, slots: 0 }
}

fn at_once(budget: &Arc<Budget>, need: Need) -> (Claim, Charge) {
    let (claim, charge) = (claim(budget), budget.charge());
    claim.take(&charge, need).now_or_never().expect("no wait").unwrap();
    (claim, charge)
}

impl Idle for Mutex<Option<Charge>> {
    fn evict(&self) {
        drop(self.lock().take());
    }
}

#[tokio::test]
async fn calls_that_all_want_their_whole_limit_all_finish_within_the_budget() {
    for seed in 0..50 {
        let (budget, mut random) = (budget(), fastrand::Rng::with_seed(seed));
        let calls = (0..40).map(|_| {
            let (budget, mut random) = (budget.clone(), random.fork());
            tokio::spawn(async move {
                let (claim, charge) = (claim(&budget), budget.charge());
                claim.take(&charge, Need { bytes: 10, slots: random.usize(1..=4) }).await.unwrap();
                for _ in 0..random.usize(..10) {
                    claim.take(&charge, bytes(random.usize(..30))).await.unwrap();
                    let used = budget.ledger.lock().used;
                    assert!(used.bytes <= 1_100 && used.slots <= 12, "seed {seed}: {used:?}");
                    yield_now().await;
                }
                drop(charge);
                claim.end_call();
            })
        });
        let ended = tokio::time::timeout(Duration::from_secs(30), join_all(calls)).await;
        assert!(ended.expect("no deadlock").iter().all(Result::is_ok), "seed {seed}");
        assert_eq!(budget.charged(), 0);
    }
}

#[tokio::test]
async fn idle_instances_go_before_the_reserve_is_touched_and_no_more_than_needed() {
    let budget = budget();
    let idle = [300, 300].map(|size| {
        let (idle, charge) = (Arc::new(Mutex::new(None)), at_once(&budget, bytes(size)).1);
        charge.offer_for_eviction(Arc::downgrade(&idle) as Weak<dyn Idle>);
        *idle.lock() = Some(charge);
        idle
    });
    let (claim, _charge) = at_once(&budget, bytes(200));
    assert!(!claim.has_reserve());
    assert_eq!(idle.map(|idle| idle.lock().is_some()), [false, true]);
}

#[tokio::test]
async fn an_overdraft_stops_all_calls_but_one_until_it_ends() {
    let (budget, stopped) = (budget(), Need::default());
    let outputs = budget.charge();
    outputs.add(900);
    assert!(at_once(&budget, stopped).0.has_reserve());
    let (second, charge) = (claim(&budget), budget.charge());
    let mut waiting = pin!(second.take(&charge, stopped));
    assert!(futures_util::poll!(&mut waiting).is_pending());
    assert_eq!((budget.charged(), second.waits.calls()), (900, 1));
    drop(outputs);
    waiting.await.unwrap();
}

#[tokio::test]
async fn a_call_that_can_never_fit_is_the_hosts_fault() {
    let budget = budget();
    let (claim, charge) = at_once(&budget, bytes(1_000));
    let fault = claim.take(&charge, bytes(101)).now_or_never().unwrap().unwrap_err();
    assert!(fault.0.contains("raise `memory_budget`"), "{fault}");
}

#[tokio::test]
async fn a_request_that_outlives_its_call_cannot_keep_the_reserve() {
    let budget = budget();
    let (claim, charge) = at_once(&budget, bytes(650));
    claim.end_call();
    assert!(claim.take(&charge, bytes(100)).now_or_never().is_none());
    assert!(at_once(&budget, bytes(100)).0.has_reserve());
}

#[tokio::test]
async fn a_small_call_passes_large_ones_that_wait() {
    let budget = budget();
    let (_first, _holder) = (at_once(&budget, bytes(650)), at_once(&budget, bytes(300)));
    let (large, charge) = (claim(&budget), budget.charge());
    let mut waiting = pin!(large.take(&charge, bytes(50)));
    assert!(futures_util::poll!(&mut waiting).is_pending());
    assert!(!at_once(&budget, Need { bytes: 20, slots: 1 }).0.has_reserve());
}

#[tokio::test]
async fn pages_written_without_asking_keep_out_only_their_own_pipelines_small_calls() {
    let (budget, small) = (budget(), Need { bytes: 20, slots: 1 });
    let (_first, _holder) = (at_once(&budget, bytes(650)), at_once(&budget, bytes(100)));
    let (greedy, written) = at_once(&budget, small);
    written.add(200);
    assert!(budget.is_overdrawn());
    assert!(greedy.take(&written, Need::default()).now_or_never().is_none());
    assert!(greedy.take(&budget.charge(), small).now_or_never().is_none());
    let (light, charge) = at_once(&budget, small);
    assert!(light.take(&charge, Need::default()).now_or_never().is_some());

    // Those that wait for their pipeline's share get it in turn.
    let others =
        [(); 2].map(|()| (Claim::new(budget.clone(), light.waits.clone()), budget.charge()));
    let [mut second, mut third] = others.each_ref().map(|(it, own)| Box::pin(it.take(own, small)));
    assert!(
        futures_util::poll!(&mut second).is_pending()
            && futures_util::poll!(&mut third).is_pending()
    );
    drop((second, charge));
    assert!(third.now_or_never().is_some());
}

#[tokio::test]
async fn a_small_call_is_woken_behind_a_long_line_of_another_pipelines() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    let budget = budget();
    let (_first, _holder) = (at_once(&budget, bytes(650)), at_once(&budget, bytes(100)));
    let [(busy, busy_seat), (light, light_seat)] = [(); 2].map(|()| at_once(&budget, bytes(20)));
    let call = |like: &Claim| (Claim::new(budget.clone(), like.waits.clone()), budget.charge());
    let calls: Vec<_> = (0..300).map(|_| call(&busy)).chain([call(&light)]).collect();
    let mut line: Vec<_> =
        calls.iter().map(|(it, own)| Box::pin(it.take(own, bytes(20)))).collect();
    let flags = line.iter_mut().map(|waiting| {
        let flag = Arc::new(Flag(AtomicBool::new(false)));
        assert!(waiting.poll_unpin(&mut Context::from_waker(&flag.clone().into())).is_pending());
        flag
    });
    let flags: Vec<_> = flags.collect();
    drop((busy_seat, light_seat));
    assert!(flags[300].0.load(SeqCst) && !flags[299].0.load(SeqCst));
}

#[tokio::test]
async fn what_the_holder_has_freed_does_not_hide_an_overdraft() {
    let budget = budget();
    let (_first, (holder, body)) = (at_once(&budget, bytes(650)), at_once(&budget, bytes(300)));
    drop(body);
    let written = budget.charge();
    written.add(200);
    assert!(holder.has_reserve() && budget.is_overdrawn());
}

#[test]
fn outputs_beyond_a_share_are_refused_once_they_would_starve_other_pipelines() {
    const MIB: usize = 1 << 20;
    let budget = Arc::new(Budget::of(32 * MIB, 12));
    let [hog, other] = [0, 1].map(|_| Outputs::new(&budget, 2));
    let hold = |outputs: &Arc<Outputs>| {
        let (subject, payload) = ("a".into(), vec![0; 5 * MIB].into());
        let mut writes =
            [Write { subject, headers: Vec::new(), stamp: None, payload, route: Route::Core }];
        outputs.hold(&mut writes, &mut []).map(|()| writes)
    };
    let held = [hold(&hog).unwrap(), hold(&hog).unwrap()];
    assert!(hold(&hog).is_err() && hold(&other).is_ok());
    assert_eq!(budget.charged() / MIB, 8);
    drop(held);
    assert!(budget.charged() == 0 && hold(&hog).is_ok());
}
