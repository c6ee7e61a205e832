//! What is known of each message and pipeline while a trace goes on, and the conclusion from it.

use std::collections::HashMap;

use jiff::Timestamp;

use super::{Report, State, Step, Traced};
use crate::broker::StoredMessage;
use crate::config::{Config, Mode, Pipeline};
use crate::flow::key;
use crate::model::{Id, Message, subject, text};

/// In one report, with the matches.
pub const MAX_MESSAGES: usize = 2_000;
const PREVIEW_BYTES: usize = 200;

/// The report so far, and the messages in it that are still to be examined.
pub struct Trail<'a> {
    config: &'a Config,
    pub report: Report,
    places: HashMap<Id, usize>,
    inputs: Vec<Input>,
    depth: usize,
}

/// What the looks need of a message. Its payload is not kept.
pub struct Input {
    /// Its place in the report.
    pub index: usize,
    pub stub: Message,
    pub sequence: u64,
    pub stored_at: Timestamp,
    pub subject: String,
    pub hops: u32,
    pub is_delete_marker: bool,
    /// Each pipeline that reads it, and the hash of its key there.
    readers: Vec<(String, Option<Id>)>,
}

impl<'a> Trail<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self {
            config,
            report: Report::default(),
            places: HashMap::new(),
            inputs: Vec::new(),
            depth: 0,
        }
    }

    pub fn has(&self, stream: &str, stored: &StoredMessage) -> bool {
        self.places.contains_key(&stored.position(stream).id())
    }

    /// Returns its place in the report, which it may have had before, or `None` if that is full.
    pub fn add(&mut self, stream: &str, stored: StoredMessage, is_gone: bool) -> Option<usize> {
        let (sequence, stored_at, index) =
            (stored.sequence, stored.stored_at, self.report.messages.len());
        let message = stored.into_message(stream, 1);
        if let Some(known) = self.places.get(&message.id) {
            return Some(*known);
        }
        if index >= MAX_MESSAGES {
            return None;
        }
        self.places.insert(message.id, index);
        self.report.messages.push(Traced {
            stream: stream.into(),
            seq: sequence,
            subject: Some(message.subject.clone()),
            id: Some(message.id.to_string()),
            stored_at: Some(stored_at),
            preview: text::preview(&message.payload, PREVIEW_BYTES),
            is_gone,
            depth: self.depth,
            steps: Vec::new(),
        });
        let pipelines = self.config.pipelines.iter();
        let readers = pipelines.filter(|(_, it)| reads(it, stream, &message.subject));
        let readers = readers.map(|(name, it)| {
            (name.to_string(), it.key().and_then(|key| key::hash(key, &message)))
        });
        let readers = Vec::from_iter(readers);
        self.inputs.extend((!readers.is_empty()).then(|| Input {
            index,
            stub: message.stub(),
            sequence,
            stored_at,
            hops: message.hops(),
            is_delete_marker: message.is_delete_marker(),
            subject: message.subject,
            readers,
        }));
        Some(index)
    }

    /// What is added from now on is their output.
    pub fn take_inputs(&mut self) -> Vec<Input> {
        self.depth += 1;
        std::mem::take(&mut self.inputs)
    }
}

/// A core pipeline hears what is published on its subjects, whichever stream stores that.
fn reads(pipeline: &Pipeline, stream: &str, subject: &str) -> bool {
    (pipeline.mode == Mode::Core || *pipeline.stream == *stream)
        && (pipeline.subjects.is_empty() || subject::any_covers(&pipeline.subjects, subject))
}

/// The messages that one pipeline reads.
pub struct Cases<'a> {
    pub name: &'a str,
    pub pipeline: &'a Pipeline,
    pub each: Vec<Case<'a>>,
}

pub struct Case<'a> {
    pub input: &'a Input,
    pub key: Option<Id>,
    /// The pipeline cannot have got it before this.
    pub got_from: Timestamp,
    pub finding: Finding,
    /// Its state is not set until the end.
    pub step: Step,
    /// A dead letter that has left its stream may have been this message's.
    pub may_have_failed: bool,
    pub may_have_outputs: bool,
    /// How often it is known to have been replayed.
    pub replays: u32,
    /// Its sequence as a share of the consumer's last delivery.
    pub share: Option<f64>,
}

#[derive(Clone, Default)]
pub struct Finding {
    pub state: State,
    why: Option<String>,
    /// The pipeline will do no more with it, so an output would show that it is done.
    pub is_over: bool,
}

impl Finding {
    pub const SETTLED: Self = Self { state: State::Done, why: None, is_over: true };

    pub fn plain(state: State) -> Self {
        Self { state, why: None, is_over: false }
    }

    pub fn new(state: State, why: impl Into<String>) -> Self {
        Self { why: Some(why.into()), ..Self::plain(state) }
    }

    pub fn unknown(why: impl Into<String>) -> Self {
        Self::new(State::Unknown, why)
    }

    pub fn over(self) -> Self {
        Self { is_over: true, ..self }
    }
}

impl<'a> Cases<'a> {
    pub fn of(config: &'a Config, inputs: &'a [Input]) -> Vec<Self> {
        let all = config.pipelines.iter().map(|(name, pipeline)| {
            let case = |input: &'a Input| {
                let (_, key) = input.readers.iter().find(|(reader, _)| **reader == **name)?;
                Some(Case {
                    input,
                    key: *key,
                    got_from: input.stored_at,
                    finding: Finding::default(),
                    step: Step::default(),
                    may_have_failed: false,
                    // A core message's id is random, so nothing can be linked to it.
                    may_have_outputs: pipeline.mode != Mode::Core,
                    replays: 0,
                    share: None,
                })
            };
            Self { name, pipeline, each: inputs.iter().filter_map(case).collect() }
        });
        all.filter(|cases| !cases.each.is_empty()).collect()
    }

    /// For a look that failed. A message that seemed to be finished may be in that very place.
    pub fn doubt(&mut self, why: &str) {
        for case in self.each.iter_mut().filter(|case| case.finding.is_over) {
            case.finding = Finding::unknown(why);
        }
    }
}

impl Case<'_> {
    /// Whether one of Caddis's streams may have had it and was then deleted, given when that stream
    /// was last made.
    pub fn may_have_gone_with(&self, created: Option<Timestamp>) -> bool {
        created.is_none_or(|created| created > self.got_from)
    }

    pub fn conclude(self, name: &str, pipeline: &Pipeline) -> Step {
        let Self { mut finding, mut step, .. } = self;
        let has_results = !step.outputs.is_empty() || !step.timers.is_empty();
        if finding.is_over && has_results {
            finding = Finding::SETTLED;
        } else if finding.state == State::Done && self.may_have_failed {
            finding = Finding::unknown(
                "the pipeline has finished with it, and it has no dead letter now; but letters have been \
                 replayed, dropped, deleted or have expired since, and no output shows that it succeeded",
            );
        } else if finding.state == State::Unknown && has_results {
            step.notes.push(
                "the handler has run it and returned what follows, so only the ack is in doubt"
                    .into(),
            );
        }
        if finding.state == State::Done && !has_results {
            if pipeline.dedupe.is_some() || pipeline.once.is_some() {
                step.notes.push("it may have been skipped as a duplicate".into());
            }
            if pipeline.mode == Mode::Adopt {
                step.notes.push(
                    "if it is older than the adoption, the earlier worker acked or terminated it"
                        .into(),
                );
            }
            if !pipeline.allow.publish.is_empty() || !pipeline.allow.publish_core.is_empty() {
                step.notes.push(
                    "no output was found; one with a dedupe id, or that no stream stores, cannot be traced"
                        .into(),
                );
            }
        }
        step.notes.splice(0..0, finding.why);
        Step { pipeline: name.into(), state: finding.state, ..step }
    }
}
