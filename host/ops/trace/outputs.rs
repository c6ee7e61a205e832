//! Finds what the messages have led to: stored outputs, and timers that wait.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::case::{Case, Cases, MAX_MESSAGES, Trail};
use super::find::loss;
use super::lineage::{Child, Found, Kind, Lineage, Origin};
use super::reading::{earliest, may_have_lost};
use super::{Timer, Tracer};
use crate::broker::StoredMessage;
use crate::config::Pipeline;
use crate::model::headers::{self, HOPS, MESSAGE_ID};
use crate::model::{Blocker, IdBuilder, Message, output_id, text};
use crate::stored::timer::Scheduled;

/// Of one message in one pipeline. The same goes for its timers.
const MAX_OUTPUTS: usize = 100;
/// A call's outputs are stored together, so the search for more ends this many messages after one.
const READ_ON_FOR: u64 = 50_000;
/// How many messages around the likeliest place of an output are tried first, and for how many inputs.
const GUESSED_AMONG: u64 = 50_000;
const MAX_GUESSES: usize = 4;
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
    last_output_at: Option<Timestamp>,
    is_full: bool,
}

impl<'a, 'b> Parent<'a, 'b> {
    fn new(
        name: &'b str,
        pipeline: &'b Pipeline,
        base: &IdBuilder,
        case: &'a mut Case<'b>,
    ) -> Self {
        let grants = pipeline.allow.publish.iter().chain(&pipeline.allow.publish_core);
        Self {
            name,
            pipeline,
            grants: grants.map(|grant| &**grant).collect(),
            base: base.clone(),
            since: earliest(case.input.stored_at),
            case,
            last_output_at: None,
            is_full: false,
        }
    }

    fn origin(&self) -> Origin {
        let Case { input, may_have_failed, replays, .. } = &*self.case;
        let guessed = if *may_have_failed { REPLAYS_TRIED } else { 0 };
        let replays = 0..=guessed.max(*replays).min(MAX_REPLAYS_TRIED);
        Origin {
            base: self.base.clone(),
            has_timers: self.pipeline.timers.is_some(),
            runs: replays.map(|replays| Message { replays, ..input.stub.clone() }).collect(),
            stored_at: input.stored_at,
            hops: input.hops,
        }
    }

    /// When its outputs seem to have ended. Timers may fire at any time.
    fn ended_at(&self) -> Option<Timestamp> {
        self.last_output_at.filter(|_| self.pipeline.timers.is_none())
    }

    fn note(&mut self, note: String) {
        let notes = &mut self.case.step.notes;
        notes.extend((!notes.contains(&note)).then_some(note));
    }

    fn note_run(&mut self, found: Found) {
        if found.is_of_replay {
            self.note("what follows came of a replay, perhaps with a corrected payload".into());
        }
    }

    fn keep(&mut self, stream: &str, stored: StoredMessage, is_gone: bool, trail: &mut Trail<'_>) {
        self.last_output_at = self.last_output_at.max(Some(stored.stored_at));
        let step = &mut self.case.step;
        let has_room = step.outputs.len() < MAX_OUTPUTS;
        match has_room.then(|| trail.add(stream, stored, is_gone)).flatten() {
            Some(index) if step.outputs.contains(&index) => {}
            Some(index) => step.outputs.push(index),
            None => {
                self.is_full = true;
                self.note(format!(
                    "it has more outputs; a trace shows {MAX_OUTPUTS} for each message, and {MAX_MESSAGES} messages in all"
                ));
            }
        }
    }
}

fn tell(parents: &mut [&mut Parent<'_, '_>], note: &str) {
    parents.iter_mut().for_each(|parent| parent.note(note.into()));
}

fn tell_if_cut_short(parents: &mut [&mut Parent<'_, '_>], lineage: &Lineage, stream: &str) {
    for (_, parent) in parents.iter_mut().enumerate().filter(|(at, _)| lineage.is_cut_short(*at)) {
        parent.note(format!(
            "to save time, not all of stream {stream} was tested against it; a trace of this message alone tests more"
        ));
    }
}

/// From when on no more outputs are expected, once each message has one.
fn ended_at(parents: &[&mut Parent<'_, '_>]) -> Option<Timestamp> {
    let mut open = parents.iter().filter(|parent| !parent.is_full);
    open.try_fold(Timestamp::MIN, |latest, parent| Some(latest.max(parent.ended_at()?)))
}

fn since(parents: &[&mut Parent<'_, '_>]) -> Timestamp {
    parents.iter().map(|parent| parent.since).min().unwrap_or(Timestamp::MAX)
}

/// `None` if it lacks the id and the hops that a host puts on an output.
fn as_output(stored: &StoredMessage) -> Option<Child<'_>> {
    let all = headers::parse(&stored.header_block).ok()?;
    let (id, hops) = (headers::find(&all, MESSAGE_ID)?, headers::find(&all, HOPS)?);
    let kind = Kind::Output { hops: hops.parse().ok()?, payload: &stored.payload };
    Some(Child { id: id.parse().ok()?, stored_at: stored.stored_at, label: &stored.subject, kind })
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
        if may_have_lost(&stream, parent.since) {
            parent.case.step.notes.push(format!("{}, so outputs may have gone", loss(&stream)));
        }
    }
    if stream.config.rest.contains_key("subject_transform") {
        tell(parents, &format!("outputs whose subject stream {name} rewrites cannot be traced"));
    }
    let range = tracer.range(&stream, since).await?;
    let first = skip_ahead(tracer, name, filter, range, parents).await?.unwrap_or(range.0);
    if first > range.0 {
        let count = text::grouped(READ_ON_FOR);
        tell(
            parents,
            &format!("stream {name} was read from only {count} messages before the first output"),
        );
    }
    let mut lineage = Lineage::new(parents.iter().map(|parent| parent.origin()));
    let (mut ended, mut patience) = (ended_at(parents), READ_ON_FOR);
    let visit = |stored: StoredMessage, is_gone| {
        let Some(child) = as_output(&stored) else { return true };
        if let Some(found) = lineage.origin_of(&child) {
            parents[found.place].note_run(found);
            parents[found.place].keep(name, stored, is_gone, trail);
            (ended, patience) = (ended_at(parents), READ_ON_FOR);
            return parents.iter().any(|parent| !parent.is_full);
        }
        patience -= u64::from(ended.is_some_and(|ended| stored.stored_at > ended));
        patience > 0
    };
    let read = tracer.each_message(&stream, filter, (first, range.1), since, visit).await;
    if patience == 0 {
        let count = text::grouped(READ_ON_FOR);
        tell(
            parents,
            &format!("stream {name} was read for only {count} messages after the last output"),
        );
    }
    tell_if_cut_short(parents, &lineage, name);
    read
}

/// Where to begin, if each message has an output near its likeliest place. After a backlog, a great
/// many outputs were stored between a message and its own. They come in about the order of their
/// inputs, so an output is about as far through its stream as its input is through the source.
async fn skip_ahead(
    tracer: Tracer<'_>,
    name: &str,
    filter: &str,
    (first, last): (u64, u64),
    parents: &[&mut Parent<'_, '_>],
) -> Result<Option<u64>, Blocker> {
    let window = |parent: &&mut Parent<'_, '_>| {
        // Timers and replays leave outputs at other times too.
        let Case { share, may_have_failed, replays, .. } = *parent.case;
        let runs_once = parent.pipeline.timers.is_none() && !may_have_failed && replays == 0;
        let guess = (share.filter(|it| runs_once && *it <= 1.0)? * last as f64) as u64;
        let from = guess.saturating_sub(GUESSED_AMONG / 2);
        (from > first + READ_ON_FOR).then(|| (from, last.min(from + GUESSED_AMONG)))
    };
    let windows = parents.iter().map(window).collect::<Option<Vec<_>>>();
    let Some(windows) = windows.filter(|it| it.len() <= MAX_GUESSES) else { return Ok(None) };
    let mut earliest = last;
    for (parent, window) in parents.iter().zip(windows) {
        let mut lineage = Lineage::new([parent.origin()].into_iter());
        let mut reading = tracer.read(name, filter, window, false);
        let found = loop {
            let Some(stored) = reading.next().await? else { return Ok(None) };
            if as_output(&stored).and_then(|it| lineage.origin_of(&it)).is_some() {
                break stored.sequence;
            }
        };
        reading.close().await;
        earliest = earliest.min(found);
    }
    Ok(Some(earliest.saturating_sub(READ_ON_FOR).max(first)))
}

async fn in_timers(
    tracer: Tracer<'_>,
    pipeline: &str,
    parents: &mut [&mut Parent<'_, '_>],
) -> Result<(), Blocker> {
    let name = tracer.config.namespace.timer_stream(pipeline);
    let Some(stream) = tracer.own_stream(&name).await? else { return Ok(()) };
    let mut reading = tracer.read(&name, ">", tracer.range(&stream, since(parents)).await?, false);
    let mut lineage = Lineage::new(parents.iter().map(|parent| parent.origin()));
    while let Some(stored) = reading.next().await? {
        let stored_at = stored.stored_at;
        let Ok(Scheduled { timer, .. }) = Scheduled::decode(&stored.into_message(&name, 1)) else {
            continue;
        };
        let (label, kind) = match &timer.name {
            Some(name) => (name, Kind::NamedTimer),
            None => (&timer.output.subject, Kind::Timer { payload: &timer.output.payload }),
        };
        let Some(found) = lineage.origin_of(&Child { id: timer.id, stored_at, label, kind }) else {
            continue;
        };
        let parent = &mut parents[found.place];
        parent.note_run(found);
        let timers = &mut parent.case.step.timers;
        if timers.len() < MAX_OUTPUTS {
            let subject = Some(timer.output.subject).filter(|it| !it.is_empty());
            timers.push(Timer { subject, name: timer.name, due: timer.due });
        } else {
            parent
                .note(format!("it has more timers; a trace shows {MAX_OUTPUTS} for each message"));
        }
    }
    tell_if_cut_short(parents, &lineage, &name);
    Ok(())
}
