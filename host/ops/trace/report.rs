//! What a trace has found.

use jiff::Timestamp;
use serde::Serialize;

use crate::model::text;

#[derive(Debug, Default)]
pub struct Report {
    /// The matches, and then their outputs by depth.
    pub messages: Vec<Traced>,
    /// What the search has left out.
    pub notices: Vec<String>,
    /// How many of the stream's messages were read to find the matches.
    pub searched: u64,
    pub is_stopped: bool,
    /// The search failed after its first match, so there may be more.
    pub has_failed: bool,
}

#[derive(Debug, Default)]
pub struct Traced {
    pub stream: String,
    pub seq: u64,
    /// These three are absent if the message has gone and left no dead letter.
    pub subject: Option<String>,
    pub id: Option<String>,
    pub stored_at: Option<Timestamp>,
    /// The start of the payload, on one line.
    pub preview: String,
    /// Its stream no longer has it.
    pub is_gone: bool,
    /// How many pipelines lie between the match and this message.
    pub depth: usize,
    pub steps: Vec<Step>,
}

/// What one pipeline has done with one message.
#[derive(Debug, Default)]
pub struct Step {
    pub pipeline: String,
    pub state: State,
    pub letter: Option<Letter>,
    /// Places in [`Report::messages`].
    pub outputs: Vec<usize>,
    pub timers: Vec<Timer>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Waiting,
    Pending,
    Done,
    Dead,
    Skipped,
    #[default]
    Unknown,
}

#[derive(Debug)]
pub struct Letter {
    pub seq: u64,
    pub cause: String,
    pub code: String,
    pub reason: String,
}

/// One that the message has set, and that still waits.
#[derive(Debug, Serialize)]
pub struct Timer {
    /// Absent for a reminder.
    pub subject: Option<String>,
    pub name: Option<String>,
    pub due: Timestamp,
}

/// A line of `caddis trace --json`.
#[derive(Serialize)]
pub struct Row<'a> {
    #[serde(flatten)]
    place: Place<'a>,
    id: Option<&'a str>,
    stored_at: Option<Timestamp>,
    gone: bool,
    depth: usize,
    pipeline: Option<&'a str>,
    state: State,
    letter: Option<u64>,
    outputs: Vec<Place<'a>>,
    timers: &'a [Timer],
    notes: Vec<&'a str>,
}

#[derive(Serialize)]
struct Place<'a> {
    stream: &'a str,
    seq: u64,
    subject: Option<&'a str>,
}

impl Traced {
    /// What to say of a match that has no steps.
    pub fn lack_of_steps(&self) -> Option<&'static str> {
        (self.depth == 0 && self.steps.is_empty()).then_some("no pipeline in the config reads it")
    }

    /// An output that is a match too has its own place in a report.
    pub fn is_match(&self) -> bool {
        self.depth == 0
    }

    fn place(&self) -> Place<'_> {
        Place { stream: &self.stream, seq: self.seq, subject: self.subject.as_deref() }
    }

    fn row(&self) -> Row<'_> {
        Row {
            place: self.place(),
            id: self.id.as_deref(),
            stored_at: self.stored_at,
            gone: self.is_gone,
            depth: self.depth,
            pipeline: None,
            state: State::Skipped,
            letter: None,
            outputs: Vec::new(),
            timers: &[],
            notes: self.lack_of_steps().into_iter().collect(),
        }
    }
}

impl Report {
    /// What to add to "No message matches".
    pub fn extent(&self) -> String {
        format!("The search read {}.", text::count(text::grouped(self.searched), "message"))
    }

    pub fn matches(&self) -> impl Iterator<Item = &Traced> {
        self.messages.iter().filter(|message| message.is_match())
    }

    pub fn outputs<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = &'a Traced> {
        step.outputs.iter().map(|index| &self.messages[*index])
    }

    /// One for each step, and one for each match that has none.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.messages.iter().flat_map(move |message| {
            let steps = message.steps.iter().map(move |step| Row {
                pipeline: Some(&step.pipeline),
                state: step.state,
                letter: step.letter.as_ref().map(|letter| letter.seq),
                outputs: self.outputs(step).map(Traced::place).collect(),
                timers: &step.timers,
                notes: step.notes.iter().map(String::as_str).collect(),
                ..message.row()
            });
            steps.chain(message.lack_of_steps().map(|_| message.row()))
        })
    }
}

impl Timer {
    pub fn describe(&self) -> String {
        let name = self.name.as_ref().map(|name| format!(" named {name:?}")).unwrap_or_default();
        match &self.subject {
            Some(subject) => format!("a timer{name} on {subject} is due at {:.0}", self.due),
            None => format!("a reminder{name} is due at {:.0}", self.due),
        }
    }
}
