//! What a call has done so far to each of its messages' state and timers.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;

use super::budget::Charge;
use super::calls::Calls;
use super::outputs::{Breach, MAX_OUTPUTS, OutputRules};
use super::timers::Unfinished;
use crate::model::{Changes, Id, KeyState, Message, Output, SizeLimits, TimerName};

/// For all of a call's messages together.
const MAX_BYTES: usize = 32 << 20;
/// The budget is charged in steps of this size, and the first is free.
const STEP_BYTES: usize = 64 << 10;

/// Lives for one call, in a pipeline with `state` or `timers`.
pub struct Drafts {
    calls: Arc<Calls>,
    sizes: Arc<SizeLimits>,
    /// When the call began.
    now_ms: u64,
    /// In the order of the messages.
    each: Vec<Draft>,
    /// Sorted. Empty for a call with one message.
    places: Vec<(Id, usize)>,
    room: Room,
}

struct Draft {
    input: Arc<Message>,
    value: Option<Option<Bytes>>,
    /// Each timer has the number of its `set`. `None` is a cancellation.
    named: BTreeMap<String, Option<(usize, Unfinished)>>,
    unnamed: Vec<(usize, Unfinished)>,
    sets: usize,
    /// How many timers the key's record would list. Counted on first use.
    listed: Option<usize>,
}

/// The memory that the drafts take.
#[derive(Default)]
struct Room {
    bytes: usize,
    charged: usize,
    charge: Option<Charge>,
    has_run_out: bool,
}

impl Drafts {
    pub fn new(calls: &Arc<Calls>, messages: &[Arc<Message>], sizes: &Arc<SizeLimits>) -> Self {
        let draft = |input: &Arc<Message>| {
            let (value, named, unnamed, sets, listed) = Default::default();
            Draft { input: input.clone(), value, named, unnamed, sets, listed }
        };
        let mut places = Vec::new();
        if messages.len() > 1 {
            places.extend(messages.iter().map(|message| message.id).zip(0..));
            places.sort_unstable();
        }
        let now = calls.clock().unwrap_or_else(Timestamp::now);
        Self {
            calls: calls.clone(),
            sizes: sizes.clone(),
            now_ms: now.as_millisecond().try_into().unwrap_or(0),
            each: messages.iter().map(draft).collect(),
            places,
            room: Room::default(),
        }
    }

    /// Whether a message may have fared otherwise alone: the batch ran out of room, or has a
    /// message beside its own replay, which no id tells apart.
    pub fn is_crowded(&self) -> bool {
        self.room.has_run_out && self.each.len() > 1
            || self.places.windows(2).any(|pair| pair[0].0 == pair[1].0)
    }

    /// The changes for each message, in order.
    pub fn finish(self) -> impl Iterator<Item = Option<Box<Changes>>> {
        let Self { calls, sizes, each, .. } = self;
        each.into_iter().map(move |Draft { input, value, named, mut unnamed, .. }| {
            let mut changes = Changes { value, ..Changes::default() };
            for (name, timer) in named {
                match timer {
                    Some(timer) => unnamed.push(timer),
                    None => changes.cancelled.push(name),
                }
            }
            if !unnamed.is_empty() {
                unnamed.sort_unstable_by_key(|(number, _)| *number);
                let timers = unnamed.into_iter().map(|(_, timer)| timer).collect();
                changes.timers = rules(&calls, &input, &sizes).finish(timers);
            }
            (changes != Changes::default()).then(|| Box::new(changes))
        })
    }

    fn place(&self, id: &str) -> Result<usize, Breach> {
        let place = |id: Id| match &*self.each {
            [only] => (only.input.id == id).then_some(0),
            _ => self.places.binary_search_by_key(&id, |it| it.0).ok().map(|at| self.places[at].1),
        };
        id.parse().ok().and_then(place).ok_or_else(|| unknown_id(&self.calls, id))
    }

    pub fn get(&mut self, id: &str) -> Result<Option<Vec<u8>>, Breach> {
        let Draft { input, value, .. } = &self.each[self.place(id)?];
        let stored = &rules(&self.calls, input, &self.sizes).need_key("state")?.value;
        let value = value.as_ref().unwrap_or(stored).as_deref();
        self.room.cover(&self.calls, value.map_or(0, <[u8]>::len));
        Ok(value.map(<[u8]>::to_vec))
    }

    pub fn set(&mut self, id: &str, new: Option<Vec<u8>>) -> Result<(), Breach> {
        let place = self.place(id)?;
        let Draft { input, value, .. } = &mut self.each[place];
        rules(&self.calls, input, &self.sizes).need_key("state")?;
        let size = new.as_ref().map_or(0, Vec::len);
        let most = self.calls.handler.settings.max_value.map_or(0, |most| most.0);
        if size as u64 > most {
            let fix = "keep less under one key, or raise `state.max_value`";
            return Err((
                "invalid",
                format!("the value has {size} bytes, and the limit is {most}; {fix}"),
            ));
        }
        self.room.exchange(&self.calls, value.iter().flatten().map(Bytes::len).sum(), size)?;
        *value = Some(new.map(Bytes::from));
        Ok(())
    }

    pub fn set_timer(
        &mut self,
        id: &str,
        output: Output,
        due_ms: u64,
        name: Option<String>,
    ) -> Result<(), Breach> {
        let place = self.place(id)?;
        let draft = &mut self.each[place];
        let new = rules(&self.calls, &draft.input, &self.sizes).timer(
            output,
            due_ms,
            name,
            self.now_ms,
        )?;
        let name = new.timer.name.as_deref();
        let is_one_more = name.map_or(new.timer.is_reminder(), |name| !draft.lists(name));
        if is_one_more && *draft.listed() >= KeyState::MAX_TIMERS {
            let most = KeyState::MAX_TIMERS;
            let fix = "cancel some, or use a name again to replace one";
            return Err((
                "other",
                format!("a key may have {most} reminders and named timers; {fix}"),
            ));
        }
        let weight = name.map_or(0, name_weight) + new.timer.weight();
        self.room.exchange(&self.calls, draft.make_place(name)?, weight)?;
        if is_one_more {
            *draft.listed() += 1;
        }
        draft.sets += 1;
        match new.timer.name.clone() {
            Some(name) => _ = draft.named.insert(name, Some((draft.sets, new))),
            None => draft.unnamed.push((draft.sets, new)),
        }
        Ok(())
    }

    pub fn cancel(&mut self, id: &str, name: String) -> Result<(), Breach> {
        let place = self.place(id)?;
        let draft = &mut self.each[place];
        rules(&self.calls, &draft.input, &self.sizes).check_name(&name)?;
        self.room.exchange(&self.calls, draft.make_place(Some(&name))?, name_weight(&name))?;
        if draft.lists(&name) {
            *draft.listed() -= 1;
        }
        draft.named.insert(name, None);
        Ok(())
    }
}

fn rules<'a>(calls: &'a Calls, input: &'a Message, sizes: &'a SizeLimits) -> OutputRules<'a> {
    OutputRules { settings: &calls.handler.settings, input, sizes }
}

pub fn unknown_id(calls: &Calls, id: &str) -> Breach {
    let id = calls.transcript.mask().head(id, 100);
    (
        "invalid",
        format!(
            "no message of this call has the id {id:?}; use the id of a message that the handler was \
         given"
        ),
    )
}

fn name_weight(name: &str) -> usize {
    size_of::<(String, Unfinished)>() + name.len()
}

impl Draft {
    // A reminder has its timer's id, and is no longer listed once it has run.
    fn lists(&self, name: &str) -> bool {
        let stored = || self.input.state.as_ref()?.timers.get(&TimerName::Named(name.into()));
        match self.named.get(name) {
            Some(timer) => timer.is_some(),
            None => stored().is_some_and(|id| *id != self.input.id),
        }
    }

    fn listed(&mut self) -> &mut usize {
        let Message { id, state, .. } = &*self.input;
        let others = state.iter().flat_map(|it| it.timers.values()).filter(|it| *it != id);
        self.listed.get_or_insert_with(|| others.count())
    }

    /// The weight of what a timer or a cancellation with this name would replace.
    fn make_place(&self, name: Option<&str>) -> Result<usize, Breach> {
        match name.and_then(|name| self.named.get_key_value(name)) {
            Some((name, old)) => {
                Ok(name_weight(name) + old.as_ref().map_or(0, |(_, old)| old.timer.weight()))
            }
            None if self.named.len() + self.unnamed.len() < MAX_OUTPUTS => Ok(0),
            None => Err((
                "other",
                format!(
                    "one message may set and cancel {MAX_OUTPUTS} timers; spread them over several"
                ),
            )),
        }
    }
}

impl Room {
    fn exchange(&mut self, calls: &Calls, old: usize, new: usize) -> Result<(), Breach> {
        let bytes = self.bytes - old + new;
        if bytes > MAX_BYTES {
            self.has_run_out = true;
            let problem =
                "one message's state and timers may take 32 MiB; set fewer or smaller ones";
            return Err(("other", problem.into()));
        }
        self.bytes = bytes;
        self.cover(calls, 0);
        Ok(())
    }

    /// Charges the most that the drafts have taken, with a copy on its way to the guest.
    fn cover(&mut self, calls: &Calls, copy: usize) {
        let due = ((self.bytes + copy) / STEP_BYTES * STEP_BYTES).saturating_sub(self.charged);
        if due > 0 {
            self.charge.get_or_insert_with(|| calls.handler.budget.charge()).add(due);
            self.charged += due;
        }
    }
}
