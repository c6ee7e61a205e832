//! Finds what the messages have led to: stored outputs, and timers that wait.
//!
//! An output does not name its input. But its `Nats-Msg-Id` is a hash of the input's id, so each
//! later message that the pipeline may have published is tested against each input.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::case::{Case, Cases, MAX_MESSAGES, Trail};
use super::find::loss;
use super::reading::{earliest, may_have_lost};
use super::{Timer, Tracer};
use crate::broker::StoredMessage;
use crate::config::Pipeline;
use crate::model::headers::{self, HOPS, MESSAGE_ID};
use crate::model::{Blocker, Id, IdBuilder, Message, output_id, subject};
use crate::stored::timer::Scheduled;

/// Of one message in one pipeline. The same goes for its timers.
const MAX_OUTPUTS: usize = 100;
/// A call's outputs are stored together, so the search for more ends this many messages after one.
const READ_ON_FOR: u64 = 50_000;
/// A replay that succeeds leaves no count behind, so this many are tried.
const REPLAYS_TRIED: u32 = 3;
const MAX_REPLAYS_TRIED: u32 = 25;

pub async fn look(tracer: Tracer<'_>, all: &mut [Cases<'_>], trail: &mut Trail<'_>) {
    let mut parents = Vec::new();
    for Cases { name, pipeline, each } in all {
        let base = output_id::base(&tracer.config.namespace, name);
        let cases = each.iter_mut().filter(|case| case.may_have_outputs);
        parents.extend(cases.map(|case| Parent::new(name, pipeline, &base, case)));
    }
    // Timers come first, since one that fires meanwhile becomes an output.
    let with_timers = parents.iter().filter(|parent| parent.pipeline.timers.is_some());
    for name in BTreeSet::from_iter(with_timers.map(|parent| parent.name)) {
        let mut own = Vec::from_iter(parents.iter_mut().filter(|parent| parent.name == name));
        if let Err(blocker) = in_timers(tracer, name, &mut own).await {
            tell(&mut own, &format!("not all timers were read: {}", blocker.detail));
        }
    }
    let mut grants_by_stream = BTreeMap::<String, BTreeSet<&str>>::new();
    for grant in BTreeSet::from_iter(parents.iter().flat_map(|parent| parent.grants.clone())) {
        match tracer.broker.stream_names(grant).await {
            Ok(streams) => {
                streams
                    .into_iter()
                    .for_each(|it| _ = grants_by_stream.entry(it).or_default().insert(grant));
            }
            Err(blocker) => {
                let mut own =
                    Vec::from_iter(parents.iter_mut().filter(|it| it.grants.contains(&grant)));
                tell(
                    &mut own,
                    &format!("outputs on {grant} were not looked for: {}", blocker.detail),
                );
            }
        }
    }
    for (stream, grants) in grants_by_stream {
        let writes_there =
            |it: &&mut Parent<'_, '_>| it.grants.iter().any(|it| grants.contains(it));
        let mut own = Vec::from_iter(parents.iter_mut().filter(writes_there));
        let filter = grants.first().filter(|_| grants.len() == 1).unwrap_or(&">");
        if let Err(blocker) = in_stream(tracer, &stream, filter, &mut own, trail).await {
            tell(&mut own, &format!("stream {stream} may have more outputs: {}", blocker.detail));
        }
    }
}

/// A message whose outputs in one pipeline are looked for.
struct Parent<'a, 'b> {
    name: &'b str,
    pipeline: &'b Pipeline,
    case: &'a mut Case<'b>,
    grants: Vec<&'b str>,
    base: IdBuilder,
    since: Timestamp,
    /// The message as it was first run, and as each replay would have it.
    runs: Vec<Message>,
    /// The most outputs with one payload that have been found.
    repeats: u64,
    last_output_at: Option<Timestamp>,
    /// How many more messages of this stream to test, once they are later than its last output.
    patience: u64,
    is_full: bool,
}

impl<'a, 'b> Parent<'a, 'b> {
    fn new(
        name: &'b str,
        pipeline: &'b Pipeline,
        base: &IdBuilder,
        case: &'a mut Case<'b>,
    ) -> Self {
        let guessed = if case.may_have_failed { REPLAYS_TRIED } else { 0 };
        let replays = 0..=case.replays.max(guessed).min(MAX_REPLAYS_TRIED);
        let grants = pipeline.allow.publish.iter().chain(&pipeline.allow.publish_core);
        Self {
            name,
            pipeline,
            grants: grants.map(|grant| &**grant).collect(),
            base: base.clone(),
            since: earliest(case.input.stored_at),
            runs: replays.map(|replays| Message { replays, ..case.input.stub.clone() }).collect(),
            case,
            repeats: 0,
            last_output_at: None,
            patience: READ_ON_FOR,
            is_full: false,
        }
    }

    fn is_looking(&self) -> bool {
        self.patience > 0 && !self.is_full
    }

    fn has_output(&mut self, stored: &StoredMessage, id: Id, hops: u32) -> bool {
        if !self.is_looking() || stored.stored_at < self.since {
            return false;
        }
        let has_timers = self.pipeline.timers.is_some();
        if !has_timers && self.last_output_at.is_some_and(|at| stored.stored_at > at) {
            self.patience -= 1;
        }
        let is_next_hop = hops == self.case.input.hops.saturating_add(1);
        let (subject, payload) = (&stored.subject, &stored.payload);
        subject::any_covers(&self.grants, subject)
            && (is_next_hop && self.has_made(&self.base.clone(), subject, payload, id)
                || has_timers
                    && self.has_made(&output_id::base_of_timers(&self.base), subject, payload, id))
    }

    fn has_made(&mut self, base: &IdBuilder, subject: &str, payload: &[u8], id: Id) -> bool {
        for run in &self.runs {
            let stem = output_id::stem(base, run, subject);
            if stem.clone().finish() == id {
                return true;
            }
            let nth = output_id::among_several(stem, payload);
            if let Some(occurrence) = (1..=self.repeats + 1).find(|it| nth(*it) == id) {
                self.repeats = self.repeats.max(occurrence);
                return true;
            }
        }
        false
    }

    fn keep(&mut self, stream: &str, stored: StoredMessage, is_gone: bool, trail: &mut Trail<'_>) {
        self.last_output_at = self.last_output_at.max(Some(stored.stored_at));
        self.patience = READ_ON_FOR;
        let step = &mut self.case.step;
        let has_room = step.outputs.len() < MAX_OUTPUTS;
        match has_room.then(|| trail.add(stream, stored, is_gone)).flatten() {
            Some(index) if step.outputs.contains(&index) => {}
            Some(index) => step.outputs.push(index),
            None => {
                self.is_full = true;
                step.notes.push(format!(
                    "it has more outputs; a trace shows {MAX_OUTPUTS} for each message, and {MAX_MESSAGES} messages in all"
                ));
            }
        }
    }
}

fn tell(parents: &mut [&mut Parent<'_, '_>], note: &str) {
    parents.iter_mut().for_each(|parent| parent.case.step.notes.push(note.into()));
}

fn since(parents: &[&mut Parent<'_, '_>]) -> Timestamp {
    parents.iter().map(|parent| parent.since).min().unwrap_or(Timestamp::MAX)
}

/// The id and the hops that a host has put on an output.
fn stamp(stored: &StoredMessage) -> Option<(Id, u32)> {
    let all = headers::parse(&stored.header_block).ok()?;
    Some((headers::find(&all, MESSAGE_ID)?.parse().ok()?, headers::find(&all, HOPS)?.parse().ok()?))
}

async fn in_stream(
    tracer: Tracer<'_>,
    name: &str,
    filter: &str,
    parents: &mut [&mut Parent<'_, '_>],
    trail: &mut Trail<'_>,
) -> Result<(), Blocker> {
    let (stream, since) = (tracer.broker.led_stream(name).await?, since(parents));
    for parent in parents.iter_mut() {
        parent.patience = READ_ON_FOR;
        if may_have_lost(&stream, parent.since) {
            parent.case.step.notes.push(format!("{}, so outputs may have gone", loss(&stream)));
        }
    }
    if stream.config.rest.contains_key("subject_transform") {
        tell(parents, &format!("outputs whose subject stream {name} rewrites cannot be traced"));
    }
    let visit = |stored: StoredMessage, is_gone| {
        let Some((id, hops)) = stamp(&stored) else { return true };
        if let Some(at) = parents.iter_mut().position(|it| it.has_output(&stored, id, hops)) {
            parents[at].keep(name, stored, is_gone, trail);
        }
        parents.iter().any(|parent| parent.is_looking())
    };
    tracer.each_message(&stream, filter, since, visit).await
}

async fn in_timers(
    tracer: Tracer<'_>,
    pipeline: &str,
    parents: &mut [&mut Parent<'_, '_>],
) -> Result<(), Blocker> {
    let name = tracer.config.namespace.timer_stream(pipeline);
    let Some(stream) = tracer.own_stream(&name).await? else { return Ok(()) };
    let mut reading = tracer.read(&name, ">", tracer.range(&stream, since(parents)).await?, false);
    while let Some(stored) = reading.next().await? {
        let Ok(Scheduled { timer, .. }) = Scheduled::decode(&stored.into_message(&name, 1)) else {
            continue;
        };
        let (subject, payload) = (&timer.output.subject, &timer.output.payload);
        for parent in parents.iter_mut().filter(|it| it.case.step.timers.len() < MAX_OUTPUTS) {
            let is_own = match &timer.name {
                Some(name) => (parent.runs.iter())
                    .any(|run| output_id::of_named_timer(&parent.base, run, name) == timer.id),
                None => {
                    let base = output_id::base_of_timers(&parent.base);
                    parent.has_made(&base, subject, payload, timer.id)
                }
            };
            parent.case.step.timers.extend(is_own.then(|| Timer {
                subject: Some(subject.clone()).filter(|it| !it.is_empty()),
                name: timer.name.clone(),
                due: timer.due,
            }));
        }
    }
    Ok(())
}
