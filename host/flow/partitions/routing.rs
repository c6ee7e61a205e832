//! Carries each input to the flows that it concerns, and marks their outputs so that answers find
//! their way back.

use std::time::Instant;

use super::Partitioned;
use super::lanes::{COPIER, Ticket, lane_of};
use super::share::Load;
use crate::flow::dispatch::Policy;
use crate::flow::io::Asker;
use crate::flow::shard::Phase;
use crate::flow::{
    Announcement, Change, ControlKey, Depth, Flow, Found, Input, Lookup, LookupId, Now, Output,
};
use crate::model::{Blocker, LinkEvent, Outcomes, Source, State, WriteId, WriterEvent};

/// A write's id has its lane in these bits, which no budget has room for an outbox to reach.
const LANE_SHIFT: u32 = 22;
const LANE_BITS: WriteId = 0x3ff << LANE_SHIFT;

/// What a new flow must be told of the connections that it shares.
#[derive(Default)]
pub struct Connections {
    is_wanted: bool,
    /// With its `max_payload`.
    open: Option<usize>,
    link_lost: Option<(Instant, Blocker)>,
    writer_lost: Option<(Instant, Blocker)>,
}

impl Connections {
    pub fn inform(&self, flow: &mut Flow, now: Now) {
        let opened = self.open.map(|max_payload| LinkEvent::Opened { max_payload });
        let link = opened.or(self.link_lost.clone().map(|(_, why)| LinkEvent::Lost(why)));
        let writer = self.writer_lost.clone().map(|(_, why)| Input::Writer(WriterEvent::Lost(why)));
        link.map(Input::Link).into_iter().chain(writer).for_each(|input| flow.handle(input, now));
    }

    pub fn lost(&self) -> Option<(Instant, &Blocker)> {
        self.link_lost.as_ref().or(self.writer_lost.as_ref()).map(|(since, why)| (*since, why))
    }
}

fn note_loss(lost: &mut Option<(Instant, Blocker)>, why: &Blocker, now: Instant) {
    *lost = Some((lost.take().map_or(now, |(since, _)| since), why.clone()));
}

impl Partitioned {
    pub(super) fn handle(&mut self, input: Input, now: Now) {
        self.has_news = true;
        self.port.set_time(now);
        let now = self.now();
        if self.sharing.expire(now.instant) {
            // First, so that a host which was frozen does nothing more on a lease that has ended.
            self.port.push(Output::Log(Change::LeaseEnded));
            self.follow_sharing();
        }
        match input {
            Input::Tick => {}
            Input::Link(event) => self.on_link(event, now),
            Input::Returned(call, outcomes) => {
                let lanes = &mut self.lanes;
                let visit = |lane, change: &mut dyn FnMut(&mut Flow)| {
                    lanes.wake(lane).into_iter().for_each(change)
                };
                if self.pool.on_return(call, outcomes, now, visit) {
                    self.fitness.rests = 0;
                }
            }
            Input::Writer(event) => self.on_writer(event, now),
            Input::Found(LookupId(asker), found) => self.on_found(asker, found, now),
            // These are about the pipeline's own stream.
            Input::Announced(Announcement::MessageDeleted(_) | Announcement::StreamDeleted(_)) => {
                self.lanes.tell(COPIER, input, now)
            }
            Input::Announced(word) => self.lanes.tell_all(|| Input::Announced(word), now),
            Input::Reload { settings, has_new_handler } => self.reload(*settings, has_new_handler),
            Input::Stop(cause) => self.stop(cause),
        }
    }

    fn on_link(&mut self, mut event: LinkEvent, now: Now) {
        let lanes = &mut self.lanes;
        let lane = match &mut event {
            LinkEvent::Delivered { slot, .. } | LinkEvent::Status { slot, .. } => slot.take_lane(),
            LinkEvent::Denied(Some(_), _) => COPIER,
            LinkEvent::DeniedInLane(lane, source, why) => {
                let denial = LinkEvent::Denied(Some(*source), why.clone());
                return lanes.tell(*lane, Input::Link(denial), now);
            }
            LinkEvent::Denied(None, why) => {
                return lanes.tell_all(|| Input::Link(LinkEvent::Denied(None, why.clone())), now);
            }
            LinkEvent::Flushed => {
                let Some(ticket) = self.flushes.pop_front() else { return };
                return lanes.answer(ticket, Input::Link(event), now);
            }
            &mut LinkEvent::Opened { max_payload } => {
                self.connections.open = Some(max_payload);
                self.connections.link_lost = None;
                lanes.tell_all(|| Input::Link(LinkEvent::Opened { max_payload }), now);
                self.max_payload = self.max_payload.max(max_payload);
                return self.follow_budget();
            }
            LinkEvent::Lost(why) => {
                self.connections.open = None;
                note_loss(&mut self.connections.link_lost, why, now.instant);
                self.flushes.clear();
                return lanes.tell_all(|| Input::Link(LinkEvent::Lost(why.clone())), now);
            }
        };
        lanes.tell(lane, Input::Link(event), now);
    }

    fn on_writer(&mut self, event: WriterEvent, now: Now) {
        match &event {
            WriterEvent::Answer(..) | WriterEvent::Denied { .. } => {}
            WriterEvent::Opened => self.connections.writer_lost = None,
            WriterEvent::Lost(why) => {
                note_loss(&mut self.connections.writer_lost, why, now.instant)
            }
        }
        match event {
            WriterEvent::Answer(id, answer) => {
                let own = Input::Writer(WriterEvent::Answer(id & !LANE_BITS, answer));
                self.lanes.tell(((id & LANE_BITS) >> LANE_SHIFT) as usize, own, now)
            }
            event => self.lanes.tell_all(|| Input::Writer(event.clone()), now),
        }
    }

    fn on_found(&mut self, asker: Asker, found: Result<Found, Blocker>, now: Now) {
        let own = |asker, found| Input::Found(LookupId(asker), found);
        match asker {
            Asker::Lease => {
                let is_running = |partition| self.lanes.get(lane_of(partition)).is_some();
                self.sharing.on_answer(found, is_running, &mut self.port);
                self.follow_sharing();
            }
            Asker::Refresher => {
                for (ticket, found) in
                    self.looks.on_answer(found, self.lanes.partitions(), now.instant)
                {
                    self.lanes.answer(ticket, own(Asker::Refresher, found), now);
                }
            }
            Asker::Probe => {
                self.looks.note_probe(&found);
                self.lanes.tell(COPIER, own(Asker::Probe, found), now);
                for partition in 0..self.count {
                    self.share_probe(lane_of(partition));
                }
            }
            Asker::Rate(serial) => self.pool.dispatcher.on_rate_answer(serial, found, now.instant),
            Asker::Lane(inner) => self.lanes.answer(inner.0, own(inner.1, found), now),
            _ => {}
        }
    }

    fn share_probe(&mut self, lane: usize) {
        let now = self.now();
        let Some(flow) = self.lanes.get(lane).map(|lane| &lane.flow) else { return };
        if let Some(found) = self.looks.probe_for(flow.shard.consumer(Source::Stream)) {
            self.lanes.tell(lane, Input::Found(LookupId(Asker::Probe), Ok(found)), now);
        }
    }

    /// Lets one flow do what its news allows.
    pub(super) fn run_round(&mut self, index: usize) {
        let (now, capacity, mut others) = (self.now(), self.pool.call_capacity(), self.lanes.load);
        if self.lanes.starved[0].front().is_some_and(|first| *first != index) {
            others.asked += self.budget.largest_message;
        }
        let Some(lane) = self.lanes.get_mut(index) else { return };
        if lane.state == State::Stopped {
            return self.retire_if_done(index);
        }
        if index != COPIER {
            others.replace(lane.load, Load::default());
            lane.flow.see_others(others, capacity);
        }
        lane.flow.handle(Input::Tick, now);
        let (ticket, mut status) = (lane.ticket, None);
        while let Some(output) = self.lanes.get_mut(index).and_then(|lane| lane.flow.poll()) {
            match output {
                Output::Status(last) => status = Some(last),
                output => self.carry_out(ticket, output),
            }
        }
        let Some((lane, status)) = self.lanes.get_mut(index).zip(status) else { return };
        if lane.flow.dispatcher.outages.suspects() == 0 {
            self.pool.clear(index);
        }
        let makes_calls = lane.flow.call_policy() != Policy::None;
        if std::mem::replace(&mut lane.makes_calls, makes_calls) && !makes_calls {
            self.recall(index);
        }
        if let Some(keys) = status.keys {
            self.lanes.note_keys(index, keys);
        }
        self.lanes.end_round(index, status.state, status.blocker);
        self.retire_if_done(index);
    }

    fn recall(&mut self, lane: usize) {
        let now = self.now();
        for call in self.pool.recall(lane) {
            self.lanes.tell(lane, Input::Returned(call, Outcomes::new()), now);
        }
    }

    fn carry_out(&mut self, ticket: Ticket, output: Output) {
        let (lane, is_copier) = (ticket.lane, ticket.lane == COPIER);
        let output = match output {
            Output::Call(call) => {
                let Some(own) = self.lanes.get(lane) else { return };
                return self.pool.add(lane, call, &own.flow);
            }
            Output::Write(id, write) => Output::Write(id | (lane as WriteId) << LANE_SHIFT, write),
            Output::Pull(mut pull) => {
                pull.slot.put_in_lane(lane);
                Output::Pull(pull)
            }
            Output::Lookup(LookupId(asker), lookup) => return self.look_up(ticket, asker, lookup),
            Output::Connect if std::mem::replace(&mut self.connections.is_wanted, true) => return,
            Output::Unsubscribe => Output::UnsubscribeLane(lane),
            Output::Flush if self.connections.open.is_none() => return,
            Output::Flush => {
                self.flushes.push_back(ticket);
                Output::Flush
            }
            // A message was deleted, which is rare enough to cost the others their places.
            Output::Recall => {
                self.recall(lane);
                Output::Recall
            }
            Output::EndCalls => return self.pool.abort(lane),
            Output::Fence(_) => return,
            Output::Sizes(_) if is_copier => return,
            Output::Log(Change::Active) if is_copier => Output::Log(Change::Copying),
            Output::Log(Change::Active | Change::Deposed | Change::Paused | Change::Resumed)
                if !is_copier =>
            {
                return;
            }
            output => output,
        };
        self.port.push(output);
    }

    fn look_up(&mut self, ticket: Ticket, asker: Asker, mut lookup: Lookup) {
        match (&mut lookup, ticket.partition()) {
            (&mut Lookup::Snapshot { depth, is_busy }, partition) => {
                let is_steady = self.lanes.get(ticket.lane).is_some_and(|lane| {
                    let shard = &lane.flow.shard;
                    matches!(shard.phase, Phase::Running | Phase::Paused) && shard.link.can_settle()
                });
                let is_urgent = partition.is_none() || depth == Depth::Full || !is_steady;
                return self.looks.ask(ticket, depth, is_busy, is_urgent);
            }
            (Lookup::Probe(_), None) => return self.port.look_up(Asker::Probe, lookup),
            (Lookup::Probe(_), Some(_)) => return self.share_probe(ticket.lane),
            (Lookup::Read(key) | Lookup::Write(key, ..), Some(partition))
                if *key == ControlKey::HandBacks =>
            {
                *key = ControlKey::PartitionHandBacks(partition)
            }
            _ => {}
        }
        self.port.look_up(Asker::Lane(Box::new((ticket, asker))), lookup);
    }
}
