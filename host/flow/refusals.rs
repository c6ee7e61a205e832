//! Judges a write that was refused or got no answer: is it one message's failure, or an outage?

use super::held::Fate;
use super::io::Asker;
use super::steps::{Step, Steps};
use super::{Flow, Found, Lookup};
use crate::model::{
    Answer, Blocker, BlockerKind, Cause, Failure, Refusal, Route, Write, WriteId, subject,
};

impl Flow {
    pub(super) fn on_refusal(&mut self, id: WriteId, answer: Answer) {
        let Some((slot, write)) = self.outbox.get(id) else { return };
        if matches!(answer, Answer::Conflict) && self.routes.own_stream(write).is_some() {
            return self.on_conflict(slot);
        }
        let (subject, found_no_stream) = (self.show(write), matches!(answer, Answer::NoStream));
        // A stream gives the same answer when it is full for now and when it is too small for ever.
        match (answer.into_result(&subject), self.sizes.check(write)) {
            (Ok(_), _) => {}
            (Err(_), Err(problem)) => {
                let reason = format!("the write to `{subject}` can never be stored: {problem}");
                self.fail_write(id, "refused", reason);
            }
            (Err(Refusal::Never(reason)), _) => self.fail_write(id, "refused", reason),
            (Err(Refusal::ForNow(blocker)), _) if blocker.kind == BlockerKind::Denied => {
                self.on_denial(id, &blocker)
            }
            (Err(Refusal::ForNow(blocker)), _) if found_no_stream => self.check_route(id, blocker),
            (Err(Refusal::ForNow(blocker)), _) => self.stall(id, blocker),
        }
    }

    /// The operator chose the grants, and can mend a denial of one. A reply subject is the
    /// requester's choice, so its denial must not hold up anyone else.
    pub(super) fn on_denial(&mut self, id: WriteId, blocker: &Blocker) {
        let Some((slot, write)) = self.outbox.get(id) else { return };
        let reply_to = self.held.get(slot).and_then(|entry| entry.message.reply_to.as_ref());
        if reply_to == Some(&write.subject) {
            let reason = format!(
                "the account may not answer on `{}`; grant it that subject or `allow_responses`",
                self.show(write)
            );
            return self.fail_write(id, "denied", reason);
        }
        self.stall(id, blocker.kind.because(self.settings.mask.head(&blocker.detail, 1_000)));
    }

    /// Gives up on the writes whose answers are overdue.
    pub(super) fn expire_writes(&mut self) {
        for id in self.outbox.overdue(self.port.now) {
            let Some((_, write)) = self.outbox.get(id) else { continue };
            if let Some(keeper) = self.routes.stored_elsewhere.remove(&id) {
                self.stall(id, keeper.is_not_enough(&self.show(write)));
                continue;
            }
            let subject = self.show(write);
            let blocker = match self.outbox.may_be_denied(id) {
                // The denial may be another pipeline's, whose secrets this one cannot mask.
                true => BlockerKind::Denied.because(format!(
                    "a write to `{subject}` got no answer, and meanwhile the broker denied another subject, \
                     which its log names; if the account maps the one to the other, permit that too"
                )),
                false => BlockerKind::Broker.because(format!(
                    "a write to `{subject}` got no answer: the broker is slow or has no leader, or no stream stores the subject"
                )),
            };
            // A plain subscriber keeps the server from saying that there is no stream.
            self.check_route(id, blocker);
        }
    }

    fn check_route(&mut self, id: WriteId, blocker: Blocker) {
        let Some((slot, write)) = self.outbox.get(id) else { return };
        let grants = self.settings.pipeline.allow.publish.iter();
        let grants = grants.filter(|grant| subject::covers(grant, &write.subject));
        let grants: Vec<String> = grants.map(ToString::to_string).collect();
        if self.is_dead_letter(slot) || grants.is_empty() || self.routes.knows(&write.subject) {
            return self.stall(id, blocker);
        }
        let subject = write.subject.clone();
        self.outbox.set_aside(id);
        let waiting = self.routes.in_question.entry(subject.clone()).or_default();
        waiting.push((id, blocker));
        if waiting.len() == 1 {
            self.port.look_up(Asker::Route(subject.clone()), Lookup::Route { subject, grants });
        }
    }

    pub(super) fn on_route(&mut self, subject: &str, found: Result<Found, Blocker>) {
        if matches!(found, Ok(Found::Route { is_stored: true, .. })) {
            self.routes.confirm(subject);
        }
        // With no stream behind the grant at all, the operator has yet to make one.
        let is_stray = matches!(found, Ok(Found::Route { is_grant_stored: true, .. }))
            && !matches!(found, Ok(Found::Route { is_stored: true, .. }))
            && !self.routes.knows(subject);
        for (id, blocker) in self.routes.in_question.remove(subject).unwrap_or_default() {
            match self.outbox.get(id) {
                Some((_, write)) if is_stray => {
                    let reason = format!(
                        "no stream stores the output on `{}`; add that subject to a stream, or have the handler use another",
                        self.show(write)
                    );
                    self.fail_write(id, "no-stream", reason);
                }
                _ => self.stall(id, blocker),
            }
        }
    }

    /// For a refusal that is about this one message.
    fn fail_write(&mut self, id: WriteId, code: &str, reason: String) {
        let Some((slot, write)) = self.outbox.get(id) else { return };
        if self.is_dead_letter(slot) && write.route == Route::Core {
            // The letter is stored, and only the word to the requester is lost.
            return self.confirm(id, 0);
        }
        if self.is_dead_letter(slot) || self.routes.own_stream(write).is_some() {
            // A dead letter, a record or a timer has nowhere else to go, so it waits for an operator.
            return self.stall(id, BlockerKind::Full.because(reason));
        }
        if self.is_carried(slot, write) {
            return self.confirm(id, 0);
        }
        self.give_up_write(id, slot, Failure::new(Cause::Output, code, reason));
    }

    pub(super) fn stall(&mut self, id: WriteId, blocker: Blocker) {
        if self.is_copy(id) {
            return self.on_copy_refused(id, Some(blocker), false);
        }
        if blocker.kind != BlockerKind::Broker
            && let Some((slot, write)) = self.outbox.get(id)
            && self.routes.own_stream(write).is_none()
            && self
                .held
                .get_mut(slot)
                .is_some_and(|it| it.may_blame_the_canary(&self.settings.pipeline))
        {
            return self.fail_write(id, "stalled", blocker.detail);
        }
        self.outbox.refuse(id, blocker, self.port.now, &mut self.backoff);
    }

    pub(super) fn stall_in_flight(&mut self, matches: impl Fn(&Write) -> bool, blocker: &Blocker) {
        for id in self.outbox.in_flight(matches) {
            self.stall(id, blocker.clone());
        }
    }

    /// Outputs that cannot be stored may have been the old handler's mistake, so their messages
    /// run again, on the same attempt. Those that a record or a database has committed stand.
    pub(super) fn rerun_unroutable(&mut self) {
        let pipeline = &self.settings.pipeline;
        if !self.outbox.needs_operator() || pipeline.has_records() || pipeline.has_databases() {
            return;
        }
        for slot in self.outbox.stalled_messages() {
            if !self.is_dead_letter(slot)
                && let Some(entry) = self.held.get_mut(slot)
            {
                entry.fate = Fate::Open;
                entry.steps = Steps::of(&[(Step::Call, true)]);
                self.set_writes(slot, Vec::new());
                self.give_up_turn(slot);
                self.proceed(slot);
            }
        }
    }
}
