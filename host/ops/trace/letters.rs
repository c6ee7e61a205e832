//! Looks for the messages among the dead letters, and among the replays that wait.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use super::case::{Case, Cases, Finding};
use super::reading::{earliest, latest};
use super::{Letter, State, Tracer};
use crate::dead_letter::DeadLetter;
use crate::letter_store::Detail;
use crate::model::{Blocker, Cause, RERUN, text};

/// A replay that fails is a letter again, so the new letters are read after the replays.
const ROUNDS: usize = 3;
const REASON_BYTES: usize = 300;
/// A letter that was missed would read as a success, so this allows for clocks that are far apart.
const LOOK_BACK: SignedDuration = SignedDuration::from_mins(1);

pub async fn look(tracer: Tracer<'_>, all: &mut [Cases<'_>]) {
    let mut places = HashMap::<_, Vec<_>>::new();
    let mut since = Timestamp::MAX;
    for (group, cases) in all.iter().enumerate() {
        for (index, case) in cases.each.iter().enumerate().filter(|(_, it)| it.may_have_outputs) {
            places.entry(case.input.stub.id.to_string()).or_default().push((group, index));
            since =
                since.min(case.input.stored_at.checked_sub(LOOK_BACK).unwrap_or(Timestamp::MIN));
        }
    }
    if places.is_empty() {
        return;
    }
    let mut search =
        Search { tracer, all, places, since, next: None, lost_until: None, created: None };
    let searched = search.run().await;
    let Search { lost_until, created, .. } = search;
    for cases in all {
        for case in &mut cases.each {
            case.may_have_failed = case.may_have_gone_with(created)
                || lost_until.is_some_and(|it| it >= earliest(case.input.stored_at));
        }
        if let Err(blocker) = &searched {
            cases.doubt(&format!(
                "it may be a dead letter, and not all were read: {}",
                blocker.detail
            ));
        }
    }
}

struct Search<'a, 'b> {
    tracer: Tracer<'a>,
    all: &'a mut [Cases<'b>],
    /// By message id, its case in each pipeline.
    places: HashMap<String, Vec<(usize, usize)>>,
    since: Timestamp,
    /// The first letter that has not been read.
    next: Option<u64>,
    /// No letter that is missing or unreadable was stored after this.
    lost_until: Option<Timestamp>,
    /// When the stream of letters was made, if it is there.
    created: Option<Timestamp>,
}

impl<'b> Search<'_, 'b> {
    async fn run(&mut self) -> Result<(), Blocker> {
        self.read_new_letters().await?;
        for _ in 0..ROUNDS {
            self.read_replays().await?;
            if !self.read_new_letters().await? {
                break;
            }
        }
        Ok(())
    }

    fn case_of(&mut self, letter: &DeadLetter) -> Option<&mut Case<'b>> {
        let places = self.places.get(&letter.id)?;
        let is_in_file = self.tracer.config.pipelines.contains_key(&*letter.pipeline);
        // A pipeline that was renamed has kept its consumer, which often has the old name.
        let is_its_own = |Cases { name, pipeline, .. }: &Cases<'_>| match is_in_file {
            true => *name == letter.pipeline,
            false => pipeline.consumer(name) == letter.pipeline,
        };
        if let Some(&(group, index)) =
            places.iter().find(|(group, _)| is_its_own(&self.all[*group]))
        {
            return Some(&mut self.all[group].each[index]);
        }
        for &(group, index) in places.iter().filter(|_| !is_in_file) {
            let Cases { name, pipeline, each } = &mut self.all[group];
            if pipeline.consumer(name) != *name && each[index].finding.state == State::Done {
                let why = format!(
                    "it has failed in pipeline `{}`, which is not in the config and may be this one under an earlier name",
                    text::clip(&letter.pipeline, 100)
                );
                each[index].finding = Finding::unknown(why).over();
            }
        }
        None
    }

    /// Returns whether any had been stored since the last time.
    async fn read_new_letters(&mut self) -> Result<bool, Blocker> {
        let (tracer, name) = (self.tracer, self.tracer.config.namespace.dead_letter_stream());
        let stream = tracer.own_stream(&name).await?;
        self.created = stream.as_ref().map(|stream| stream.created);
        let Some(stream) = stream else { return Ok(false) };
        let (first, last) = match self.next {
            Some(next) => (next, stream.state.last_seq),
            None => tracer.range(&stream, self.since).await?,
        };
        let is_from_front = self.next.is_none() && first <= stream.state.first_seq;
        let mut expected = if is_from_front { 1 } else { first };
        let mut reading = tracer.read(&name, ">", (first, last), true);
        while let Some(stored) = reading.next().await? {
            let letter = tracer.letter(&stored, Detail::Summary).await?;
            if stored.sequence != expected || letter.is_none() {
                self.lost_until = Some(stored.stored_at);
            }
            expected = stored.sequence + 1;
            if let Some(letter) = letter
                && let Some(case) = self.case_of(&letter)
            {
                note_letter(case, stored.sequence, letter);
            }
        }
        if expected <= last {
            self.lost_until = Some(latest(&stream));
        }
        self.next = Some(last + 1);
        Ok(first <= last)
    }

    async fn read_replays(&mut self) -> Result<(), Blocker> {
        let (tracer, namespace) = (self.tracer, &self.tracer.config.namespace);
        let name = namespace.replay_stream();
        let stream = tracer.own_stream(&name).await?;
        let Some(stream) = stream.filter(|it| it.state.messages > 0) else { return Ok(()) };
        let range = tracer.range(&stream, self.since).await?;
        for pipeline in Vec::from_iter(self.all.iter().map(|cases| cases.name)) {
            let reader = tracer.broker.consumer(&name, pipeline).await?;
            let delivered = reader.map_or(0, |reader| reader.delivered.stream_seq);
            let mut reading =
                tracer.read(&name, &namespace.replay_subject(pipeline, "*"), range, true);
            while let Some(stored) = reading.next().await? {
                if let Some(replay) = tracer.letter(&stored, Detail::Summary).await?
                    && let Some(case) = self.case_of(&replay)
                {
                    note_replay(case, &replay, stored.sequence <= delivered);
                }
            }
        }
        Ok(())
    }
}

fn note_letter(case: &mut Case<'_>, seq: u64, letter: DeadLetter) {
    let DeadLetter { cause, code, reason, replays, .. } = letter;
    let is_after_outputs =
        [Cause::Output, Cause::MaxDeliveries].iter().any(|it| it.name() == cause);
    case.may_have_outputs = replays > 0 || is_after_outputs;
    case.replays = case.replays.max(replays);
    case.finding = match replays {
        0 => Finding::plain(State::Dead),
        _ => Finding::new(
            State::Dead,
            format!("it has failed again, after {}", text::count(replays, "replay")),
        ),
    };
    case.step.letter = Some(Letter { seq, cause, code, reason: text::clip(&reason, REASON_BYTES) });
}

fn note_replay(case: &mut Case<'_>, replay: &DeadLetter, is_delivered: bool) {
    // A replay stays in its queue for a moment after it has failed again.
    if case.step.letter.is_some() && case.replays > replay.replays {
        return;
    }
    let why = match &*replay.cause {
        RERUN => "`caddis rerun` has queued it again".into(),
        cause => format!(
            "its dead letter is being replayed, after {}",
            text::failure(cause, &replay.code, &text::clip(&replay.reason, REASON_BYTES))
        ),
    };
    case.finding = Finding::new(if is_delivered { State::Pending } else { State::Waiting }, why);
    case.replays = case.replays.max(replay.replays.saturating_add(1));
    case.may_have_outputs = true;
    case.step.letter = None;
}
