//! One instance of a handler: how it is made, called, and readied for the next call.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use smallvec::SmallVec;
use wasmtime::Store;
use wasmtime::component::TypedFunc;

use super::Handler;
use super::budget::Need;
use super::calls::Calls;
use super::drafts::Drafts;
use super::input::Input;
use super::limiter::Footprint;
use super::reset::{Snapshot, new_faults};
use super::state::{MAX_HANDLES, Returned, State};
use crate::model::{HostFault, Message, SizeLimits};

/// The most data in one crossing from guest to host, unless the message itself is near that.
const MAX_CROSSING_BYTES: usize = 32 << 20;
/// What making an instance takes before any of its pages is counted.
const FIRST_BYTES: usize = 64 << 10;
/// A reused instance is replaced once it has grown by this much, or by a quarter of its limit.
const MAX_REUSE_GROWTH: usize = 16 << 20;
/// The host's own code in an instance does not spend the handler's fuel.
const AMPLE_FUEL: u64 = 1 << 40;

/// One for each message of a call, which most often has only one.
pub type Each<T> = SmallVec<[T; 1]>;

pub struct Instance {
    pub store: Store<State>,
    /// Made in the first call, since start functions are guest code and run under its limits.
    function: Option<Function>,
    pub fate: Fate,
    /// Whether a page may have been written for the first time since the last reset.
    has_faulted: bool,
    pub calls_served: u32,
    /// Dropped after the store, so that the budget's slots are never free before the pool's.
    pub footprint: Arc<Footprint>,
}

enum Function {
    Single(TypedFunc<(Input<'static>,), (Returned,)>),
    Batch(TypedFunc<(Vec<Input<'static>>,), (Vec<Returned>,)>),
}

/// What becomes of an instance after a call.
pub enum Fate {
    Dropped,
    /// With its size after its first call.
    Reused(Option<usize>),
    /// It is reset, if it turns out to allow that as it starts.
    Undecided,
    Reset(Start),
}

/// An instance just after its start functions.
pub struct Start {
    snapshot: Snapshot,
    size: usize,
    fuel: u64,
}

impl Instance {
    /// Waits for room in the budget.
    pub async fn new(calls: &Arc<Calls>, fate: Fate) -> Result<Self, HostFault> {
        let Handler { code, budget, .. } = &*calls.handler;
        let footprint = Arc::new(Footprint::new(budget.charge()));
        let need = Need { bytes: FIRST_BYTES, slots: code.needs.slots };
        calls.claim.take(&footprint.charge, need).await?;
        let mut store = Store::new(code.instance.engine(), State::new(calls, &footprint));
        store.limiter_async(|state| &mut state.limiter);
        store.set_max_component_handles(20 * MAX_HANDLES);
        store.epoch_deadline_callback(|store| Ok(store.data().end_slice()));
        Ok(Self { store, function: None, fate, has_faulted: false, calls_served: 0, footprint })
    }

    /// Counts page faults after each poll, since the next may be on another thread.
    pub async fn call(
        &mut self,
        handler: &Handler,
        messages: &[Arc<Message>],
        sizes: &Arc<SizeLimits>,
    ) -> wasmtime::Result<Each<Returned>> {
        let Self { store, function, fate, has_faulted, calls_served, footprint } = self;
        *calls_served = calls_served.saturating_add(1);
        let mut call = pin!(async {
            let state = store.data_mut();
            state.limiter.was_refused = false;
            state.calls.transcript.begin_call(messages.first().map(|message| message.id));
            store.set_epoch_deadline(1);
            let mut fuel = handler.settings.limits.fuel;
            if let Fate::Reset(start) = fate {
                store.set_fuel(AMPLE_FUEL)?;
                start.snapshot.restore_globals(store).await?;
                fuel = start.fuel;
            }
            store.set_fuel(fuel)?;
            let function = match function {
                Some(function) => function,
                None => function.insert(Box::pin(start(store, handler, fate)).await?),
            };
            if handler.settings.max_value.is_some() || handler.settings.has_timers {
                let state = store.data_mut();
                state.drafts = Some(Drafts::new(&state.calls, messages, sizes));
            }
            function.call(store, messages).await
        });
        poll_fn(|context| {
            let (poll, faults) = (call.as_mut().poll(context), new_faults());
            if faults != Some(0) {
                *has_faulted = true;
                footprint.count_faults(faults);
            }
            poll
        })
        .await
    }

    /// Readies the instance for another call, after one that returned, and says whether it could.
    pub fn reset(&mut self) -> bool {
        let state = self.store.data_mut();
        let size = state.limiter.used;
        state.last_answer = None;
        match &mut self.fate {
            Fate::Dropped | Fate::Undecided => false,
            Fate::Reused(first_size) => {
                let quarter = state.settings().limits.memory.0 / 4;
                let most = usize::try_from(quarter).unwrap_or(usize::MAX).min(MAX_REUSE_GROWTH);
                !state.hooks.has_leftovers() && size - *first_size.get_or_insert(size) <= most
            }
            Fate::Reset(start) => {
                let has_faulted = std::mem::take(&mut self.has_faulted);
                let is_reset = size == start.size
                    && state.forget_wasi()
                    && start.snapshot.restore_memories(&mut self.store, has_faulted).is_ok();
                if has_faulted {
                    self.footprint.count_faults(new_faults());
                }
                is_reset
            }
        }
    }
}

async fn start(
    store: &mut Store<State>,
    handler @ Handler { code, entry, .. }: &Handler,
    fate: &mut Fate,
) -> wasmtime::Result<Function> {
    store.set_hostcall_fuel(MAX_CROSSING_BYTES);
    // As by an earlier half of a batch.
    let had_reached_out = store.data().calls.has_reached_out();
    let instance = code.instance.instantiate_async(&mut *store).await?;
    store.data_mut().limiter.is_starting = false;
    let state = store.data();
    if state.has_used_wasi() || state.calls.has_reached_out() && !had_reached_out {
        handler.tell_of_no_resets(
            "its start-up code, such as an `init` in Go, uses the clock, random numbers, output or \
             a service; do that in the call, which is much faster",
        );
    } else if let (Fate::Undecided, Ok(exports)) = (&fate, &code.reset)
        && !(had_reached_out || state.limiter.was_refused)
    {
        let (size, fuel) = (state.limiter.used, store.get_fuel()?);
        store.set_fuel(AMPLE_FUEL)?;
        store.set_hostcall_fuel(usize::MAX);
        if let Some(snapshot) = Snapshot::take(exports, instance, store).await? {
            *fate = Fate::Reset(Start { snapshot, size, fuel });
        }
        store.set_fuel(fuel)?;
    }
    Ok(match entry.takes_batches {
        true => Function::Batch(instance.get_typed_func(store, entry.function)?),
        false => Function::Single(instance.get_typed_func(store, entry.function)?),
    })
}

impl Function {
    async fn call(
        &self,
        store: &mut Store<State>,
        messages: &[Arc<Message>],
    ) -> wasmtime::Result<Each<Returned>> {
        let input_bytes: usize = messages.iter().map(|message| message.payload.len()).sum();
        store.set_hostcall_fuel(MAX_CROSSING_BYTES.max(2 * input_bytes));
        let mut results = Each::new();
        match self {
            Function::Batch(function) => {
                let inputs = messages.iter().map(|message| Input::of(message)).collect();
                results = function.call_async(store, (inputs,)).await?.0.into();
            }
            Function::Single(function) => {
                for message in messages {
                    results.push(function.call_async(&mut *store, (Input::of(message),)).await?.0);
                }
            }
        }
        wasmtime::ensure!(
            results.len() == messages.len(),
            "the handler returned {} results for a batch of {}",
            results.len(),
            messages.len()
        );
        Ok(results)
    }
}
