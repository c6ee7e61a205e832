//! A host around a flow: its driver, its workers and its handler.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::account::{Invariant, Kind, OUTPUTS};
use super::agenda::{Channel, Due};
use super::broker::{DURABLE, MAX_PAYLOAD};
use super::consumer::Peer;
use super::requests::Request;
use super::world::{SECOND, Sabotage, World};
use crate::flow::held::{Custody, Fate};
use crate::flow::{Call, Change, ControlKey, Event, Flows, Input, Lookup, Output, Status};
use crate::model::*;
use crate::stored::ledger::Ledger;

const OUTPUT_BYTES: usize = 1_500;

pub struct Host {
    pub flow: Flows,
    /// Tells this process from others that had its place, and each of its connections from the rest.
    pub process: u64,
    pub connection: u64,
    pub consumer: usize,
    pub wants_link: bool,
    pub is_cut_off: bool,
    pub is_short_of_memory: bool,
    /// While it is frozen, what has come for it meanwhile.
    pub frozen: Option<Vec<Due>>,
    pub status: Status,
    /// How many messages it has counted as deleted from the backlog.
    pub undelivered: u64,
    /// `None` if it is always open.
    pub fence: Option<Option<Instant>>,
    pub queued: VecDeque<Call>,
    pub running: BTreeMap<u64, Call>,
    /// When the last thing sent on each channel arrives, since each keeps its order.
    pub arrivals: [Duration; 4],
    pub wake_at: Option<Duration>,
}

impl Host {
    pub fn may_act(&self, now: Instant) -> bool {
        self.fence.is_none_or(|until| until.is_some_and(|until| now < until))
    }

    pub fn peer(&self, host: usize) -> Peer {
        Peer { host, connection: self.connection }
    }
}

impl World {
    pub fn input(&mut self, index: usize, input: Input) {
        let now = self.clock();
        let Some(host) = &mut self.hosts[index] else { return };
        if self.is_traced && !matches!(input, Input::Tick) {
            println!("{:9.3?} {index} <- {:.300}", self.broker.now, format!("{input:?}"));
        }
        host.flow.handle(input, now);
        while let Some(output) = self.hosts[index].as_mut().and_then(|host| host.flow.poll()) {
            if self.is_traced {
                println!("{:9.3?} {index} -> {:.300}", self.broker.now, format!("{output:?}"));
            }
            self.carry_out(index, output);
        }
        self.check_owners();
        self.start_calls(index);
        let (start, now) = (self.start, self.broker.now);
        let Some(host) = &mut self.hosts[index] else { return };
        host.wake_at = host.flow.next_timeout().map(|at| at - start);
        if host.status.state == State::Stopped {
            return self.restart(index);
        }
        let is_at_rest = host.wake_at.is_none_or(|at| at > now);
        self.broker.account.check(Invariant::NeverSilent, is_at_rest, |_| "a host spins".into());
    }

    fn carry_out(&mut self, index: usize, output: Output) {
        let Some(host) = &mut self.hosts[index] else { return };
        let (process, consumer) = (host.process, host.consumer);
        match output {
            Output::Connect => {
                host.wants_link = true;
                if !host.is_cut_off {
                    self.send_to_host(
                        index,
                        Channel::Link,
                        Input::Link(LinkEvent::Opened { max_payload: MAX_PAYLOAD }),
                    );
                }
            }
            Output::Pull(mut pull) => {
                if self.sabotage == Some(Sabotage::IgnorePullSizes) {
                    pull.amount = Amount { messages: 1_000, bytes: 1 << 30 };
                }
                self.send_to_broker(index, Channel::Link, Request::Pull(pull))
            }
            Output::KeepAlive { consumer } => {
                let (now, id) = (self.broker.now, consumer.name.parse::<usize>().unwrap());
                let consumer = &mut self.broker.consumers[id];
                let neglect = now - std::mem::replace(&mut consumer.kept_alive_at, now);
                consumer.longest_neglect = consumer.longest_neglect.max(neglect);
            }
            Output::Listen => self.send_to_broker(index, Channel::Link, Request::Listen),
            Output::Unsubscribe => self.send_to_broker(index, Channel::Link, Request::Unsubscribe),
            Output::UnsubscribeLane(lane) => {
                self.send_to_broker(index, Channel::Link, Request::UnsubscribeLane(lane))
            }
            Output::Flush => self.send_to_broker(index, Channel::Link, Request::Flush),
            Output::Ack(command) => {
                self.send_to_broker(index, Channel::Link, Request::Ack(command))
            }
            Output::TryDeniedAcks => self.send_to_broker(index, Channel::Link, Request::TryAcks),
            Output::AckDeleted { prefix, sequences, number } => self.send_to_broker(
                index,
                Channel::Link,
                Request::AckDeleted(prefix, sequences, number),
            ),
            Output::Write(id, _) if host.is_cut_off => {
                let answer = WriterEvent::Answer(id, Answer::Unsent(super::world::unreachable()));
                self.schedule(
                    Duration::from_micros(1),
                    Due::Input(index, process, Input::Writer(answer)),
                );
            }
            Output::Write(id, write) => {
                self.send_to_broker(index, Channel::Writes, Request::Write(id, write))
            }
            Output::Lookup(id, mut lookup) => {
                if let Lookup::Write(
                    ControlKey::HandBacks | ControlKey::PartitionHandBacks(_),
                    value,
                    _,
                ) = &mut lookup
                    && self.sabotage == Some(Sabotage::LoseRecords)
                {
                    *value = None;
                }
                if let Lookup::Swap(_, value, _) = &mut lookup
                    && self.sabotage == Some(Sabotage::LoseBookings)
                {
                    let mut ledger = Ledger::decode(value).unwrap();
                    (ledger.head.through, ledger.bookings) = (None, Vec::new());
                    *value = ledger.encode().into();
                }
                if let Lookup::Write(ControlKey::Partitions, Some(value), _) = &mut lookup
                    && self.sabotage == Some(Sabotage::ShortenLeases)
                {
                    *value =
                        String::from_utf8_lossy(value).replace("_ms\":2000", "_ms\":200").into();
                }
                let latency = self.latency();
                self.schedule(latency, Due::Lookup { host: index, process, consumer, id, lookup });
            }
            Output::Call(call) => host.queued.push_back(call),
            Output::Recall => self.recall(index),
            Output::EndCalls => {
                host.queued.clear();
                host.running.clear();
            }
            Output::Fence(until) => host.fence = Some(until),
            Output::Sizes(_) => {}
            Output::Report(Event::Undelivered(more)) => {
                host.undelivered += more.certain;
                let is_true = consumer != DURABLE || host.undelivered <= self.broker.undelivered;
                self.broker.account.check(Invariant::NeverSilent, is_true, |_| {
                    "a host reports a loss that is none".into()
                });
            }
            Output::Report(event) => self.report(consumer, &event),
            // Only a lost connection or a slow broker keeps a record from being stored.
            Output::Log(Change::Unrecorded(_)) => {
                self.broker.account.items.iter_mut().for_each(|it| it.wasted += 1)
            }
            // What is cut short at the end of a drain is as good as crashed.
            Output::Log(Change::OutOfTime(_)) => {
                self.broker.account.disturb(index, self.broker.now + SECOND)
            }
            Output::Log(Change::Unsaved(_)) => {
                let parked = self.broker.account.items.iter_mut().filter(|it| it.copies > 0);
                let was_full = self.broker.parking.has_refused_progress;
                parked.for_each(|item| item.is_disturbed |= was_full);
            }
            Output::Log(_) => {}
            Output::Status(status) => self.show(index, status),
        }
    }

    fn report(&mut self, consumer: usize, event: &Event) {
        let account = &mut self.broker.account;
        match event {
            Event::Handled(message)
            | Event::Skipped(message)
            | Event::DeadLettered { message, .. } => {
                account.items[self.broker.ids[&message.id]].finished_by.insert(consumer);
            }
            Event::Trial(_, seen) => self.tally.count(seen),
            Event::Shed => self.shed += 1,
            Event::Gone { .. } => self.gone += 1,
            Event::Published(_) | Event::Retrying { .. } | Event::Undelivered(_) => {}
        }
        account.progress_at = self.broker.now;
    }

    fn show(&mut self, index: usize, mut status: Status) {
        let Some(host) = &mut self.hosts[index] else { return };
        let flows = host.flow.each();
        let entries = || flows.iter().flat_map(|flow| flow.held.iter());
        for (_, entry) in entries().filter(|(_, it)| it.awaits_call() && !it.is_stub()) {
            if matches!(entry.custody, Custody::Host { .. })
                && host.consumer == DURABLE
                && let Some(index) = self.broker.ids.get(&entry.message.id)
            {
                let item = &mut self.broker.account.items[*index];
                item.had_last_copy |= item.is_evicted && self.broker.is_evicting;
            }
        }
        let (budget, settings) = (host.flow.budget(), &self.settings.pipeline);
        // Calls that are under way cannot be told that the room has gone. Replays have a share
        // beside the stream's, and fetches one beside that of the pulls.
        let in_calls = self.most_in_calls * (OUTPUTS * (OUTPUT_BYTES + 200) + 2 * MAX_PAYLOAD);
        // Last copies become dead letters all at once, and are held twice until those are stored.
        let last_copies = entries().map(|(_, entry)| entry).filter(|entry| {
            matches!((entry.custody, &entry.fate), (Custody::Host { .. }, Fate::DeadLetter(..)))
        });
        // A turn is held beside its record, and then beside its outputs. Open records have a quarter.
        let in_records = match settings.has_records() {
            true => 2 * in_calls + budget.total.bytes / 4,
            false => 0,
        };
        let in_letters: usize = last_copies.map(|entry| entry.message.weight()).sum();
        let most = Amount {
            messages: 2 * budget.total.messages + settings.concurrency * settings.batch_size(),
            bytes: budget.total.bytes
                + budget.total.bytes / 8
                + budget.largest_message
                + in_calls
                + in_letters
                + in_records,
        };
        let fits = status.held.messages <= most.messages && status.held.bytes <= most.bytes;
        self.broker
            .account
            .check(Invariant::InBudget, fits, |_| format!("{status:?} is beyond {most:?}"));
        status.blocker.take_if(|_| self.sabotage == Some(Sabotage::HideBlockers));
        host.status = status;
    }

    fn recall(&mut self, index: usize) {
        let Some(host) = &mut self.hosts[index] else { return };
        let process = host.process;
        for call in std::mem::take(&mut host.queued) {
            self.schedule(
                Duration::from_micros(1),
                Due::Input(index, process, Input::Returned(call, Default::default())),
            );
        }
    }

    fn start_calls(&mut self, index: usize) {
        let now = self.clock().instant;
        while let Some(host) = &mut self.hosts[index]
            && host.running.len() < self.settings.pipeline.concurrency
            && host.status.room_for_outputs > 0
            && !host.queued.is_empty()
        {
            if !host.may_act(now) {
                return self.recall(index);
            }
            let (call, consumer, process) =
                (host.queued.pop_front().unwrap(), host.consumer, host.process);
            let is_short_of_memory = host.is_short_of_memory;
            let rivals =
                self.hosts.iter().flatten().filter(|it| it.consumer == consumer && it.may_act(now));
            let in_calls =
                rivals.flat_map(|host| host.running.values()).flat_map(|call| &call.messages);
            let mut running: Vec<usize> =
                in_calls.map(|message| self.broker.ids[&message.id]).collect();
            for message in call.messages.iter().filter(|_| !is_short_of_memory) {
                assert!(
                    !message.payload.is_empty() || !message.subject.is_empty(),
                    "a stub reached the handler"
                );
                let item = self.broker.ids[&message.id];
                self.broker.account.call_started(item, consumer, &running, self.broker.now);
                running.push(item);
            }
            self.meter_call(call.messages.len());
            let (serial, length) = (self.serial(), self.length_of(&call));
            let key = self.broker.account.items[self.broker.ids[&call.messages[0].id]].key;
            self.schedule(
                self.broker.parking.slow.get(&key).copied().unwrap_or(length),
                Due::CallEnd { host: index, process, serial, is_short_of_memory },
            );
            self.hosts[index].as_mut().unwrap().running.insert(serial, call);
        }
    }

    pub fn end_call(&mut self, index: usize, serial: u64, is_short_of_memory: bool) {
        let Some(call) = self.hosts[index].as_mut().and_then(|host| host.running.remove(&serial))
        else {
            return;
        };
        let outcomes: Vec<Outcome> = match is_short_of_memory {
            true => vec![Outcome::HostFault(HostFault("no memory".into()))],
            false if self.settings.pipeline.has_databases() => {
                let may_act = self.hosts[index].as_ref().unwrap().may_act(self.clock().instant);
                self.transact(&call, &call.messages, may_act)
            }
            false => call
                .messages
                .iter()
                .map(|it| self.flawed_outcome(&call).unwrap_or_else(|| self.outcome(it)))
                .collect(),
        };
        let is_per_key = self.settings.pipeline.per_key.is_some();
        if outcomes.iter().any(|outcome| outcome.holds_up_all(is_per_key)) {
            self.recall(index);
        }
        self.input(index, Input::Returned(call, outcomes.into()));
    }

    pub fn outcome(&mut self, message: &Message) -> Outcome {
        let index = self.broker.ids[&message.id];
        let item = &mut self.broker.account.items[index];
        let failure = |cause, retry_after: Option<_>| {
            let code = retry_after.map_or("", |_| "http-503");
            Box::new(Failure { retry_after, ..Failure::new(cause, code, "") })
        };
        let outcome = match item.kind {
            _ if self.service_is_down || self.broker.parking.down.contains(&item.key) => {
                Outcome::Unavailable(failure(Cause::Retry, None))
            }
            Kind::Straggler(delay) if !self.is_healed => {
                Outcome::Unavailable(failure(Cause::Retry, delay))
            }
            Kind::Poison => Outcome::Failed(failure(Cause::Retry, None)),
            Kind::Hurried => Outcome::Failed(failure(Cause::Retry, Some(Duration::ZERO))),
            Kind::Flaky if item.failures == 0 => Outcome::Failed(failure(Cause::Retry, None)),
            Kind::Rejected => Outcome::Failed(failure(Cause::Reject, None)),
            kind => {
                let write = |output| {
                    let end = if kind == Kind::Stray && output == 1 { ".stray" } else { "" };
                    let payload = bytes::Bytes::from_static(&[0; OUTPUT_BYTES]);
                    let subject = format!("out.{index}.{output}{end}");
                    let is_reply = message.reply_to.as_ref() == Some(&subject);
                    let route = if is_reply { Route::Core } else { Route::Stored };
                    Write::new(subject, Vec::new(), payload, route)
                };
                let mut outputs = (0..OUTPUTS).map(write).collect();
                let changes = self.changes(message, &mut outputs);
                return Outcome::Outputs(outputs, changes);
            }
        };
        item.failures += 1;
        outcome
    }
}
