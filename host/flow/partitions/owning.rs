//! Starts a flow for each partition that the host is granted, and drains those that it must give up.

use std::time::{Duration, Instant};

use super::assignment::Wish;
use super::lanes::{COPIER, lane_of};
use super::{Partitioned, share};
use crate::flow::drain::LEAVE_WITHIN;
use crate::flow::life_cycle::GIVE_WAY_WITHIN;
use crate::flow::shard::PATIENCE;
use crate::flow::{Change, Flow, Input, Output, Settings, Stop};
use crate::model::{BlockerKind, State};

/// Whether the host can work.
#[derive(Default)]
pub struct Fitness {
    /// Since when it has had its lease, and has not rested.
    working_since: Option<Instant>,
    /// Since when the broker's state has disagreed with its settings.
    refused_since: Option<Instant>,
    /// Until when it leaves the partitions to others.
    rest: Option<Instant>,
    /// How often it has rested since a call succeeded. Each rest is twice as long as the last.
    pub rests: u32,
}

impl Flow {
    fn grant(&mut self, until: Option<Instant>) {
        if let Some(leadership) = self.shard.ownership.leadership_mut() {
            leadership.lease.grant(until);
        }
        self.follow_lease();
    }
}

impl Partitioned {
    pub(super) fn stop(&mut self, cause: Stop) {
        self.exit_at.get_or_insert(self.port.now + self.settings.drain_timeout);
        let now = self.now();
        self.lanes.tell_all(|| Input::Stop(cause), now);
    }

    pub(super) fn reload(&mut self, settings: Settings, has_new_handler: bool) {
        let now = self.now();
        self.sharing.set_term(settings.pipeline.ack_wait.0, now.instant);
        self.pool.reload(&settings, now.instant);
        self.settings = settings;
        self.fitness = Fitness { working_since: self.fitness.working_since, ..Fitness::default() };
        self.follow_budget();
        for lane in Vec::from_iter(self.lanes.iter().map(|lane| lane.ticket.lane)) {
            let settings = Box::new(self.settings_of(lane));
            self.lanes.tell(lane, Input::Reload { settings, has_new_handler }, now);
        }
    }

    pub(super) fn follow_budget(&mut self) {
        let (budget, count) = (share::for_partitions(&self.settings, self.max_payload), self.count);
        self.budget = budget;
        self.lanes.wake_all(|lane, flow| {
            if lane != COPIER {
                flow.take_share(budget, count);
            }
        });
    }

    /// Has the flows act exactly while their partitions are granted.
    pub(super) fn follow_sharing(&mut self) {
        if !std::mem::take(&mut self.sharing.has_news) {
            return;
        }
        let (now, until) = (self.now(), self.sharing.until);
        self.port.push(Output::Fence(until));
        self.is_shown = false;
        let mut kept = 0;
        for partition in 0..self.count {
            let (lane, is_granted) =
                (lane_of(partition), self.sharing.granted.contains(&partition));
            if is_granted && self.lanes.get(lane).is_none() {
                self.start_flow(lane);
            }
            let Some(flow) = self.lanes.wake(lane) else { continue };
            flow.handle(Input::Tick, now);
            flow.grant(until.filter(|_| is_granted));
            if flow.shard.stopping.is_some() {
                continue;
            }
            if is_granted && kept < self.sharing.quota && self.exit_at.is_none() {
                kept += 1;
                continue;
            }
            if self.fitness.rest.is_some() {
                flow.settings.drain_timeout = flow.settings.drain_timeout.min(GIVE_WAY_WITHIN);
            }
            flow.handle(Input::Stop(Stop::Shutdown), now);
        }
    }

    fn start_flow(&mut self, lane: usize) {
        let (now, seed) = (self.now(), self.random.u64(..));
        let mut flow = Flow::new(self.settings_of(lane), self.max_payload, seed, now);
        flow.take_share(self.budget, self.count);
        self.connections.inform(&mut flow, now);
        // Whatever was on its way to the lane's last flow arrives before this one pulls.
        flow.unsubscribe();
        self.lanes.insert(lane, flow);
    }

    /// A partition is given back once its flow has stopped and its calls have ended.
    pub(super) fn retire_if_done(&mut self, lane: usize) {
        let Some(partition) = super::lanes::partition_of(lane) else { return };
        if self.lanes.get(lane).is_some_and(|lane| lane.state == State::Stopped) {
            self.pool.abort(lane);
            self.pool.clear(lane);
            if !self.pool.has_calls_of(lane) {
                self.port.push(Output::UnsubscribeLane(lane));
                self.lanes.remove(lane);
                self.sharing.give_back(partition);
                self.is_shown = false;
            }
        }
    }

    pub(super) fn show_partitions(&mut self) {
        // A hand-over of many partitions is told once, when it is over.
        if self.lanes.any_partition_is(State::Draining)
            || std::mem::replace(&mut self.is_shown, true)
        {
            return;
        }
        let owned = self.sharing.granted.iter().filter(|_| self.sharing.until.is_some());
        if !owned.clone().eq(&self.shown) {
            self.shown = owned.copied().collect();
            self.port.push(Output::Log(Change::Partitions(self.shown.clone())));
        }
    }

    /// A host joins once it has seen that the broker agrees with its settings.
    pub(super) fn choose_wish(&mut self) {
        let now = self.port.now;
        let Some(copier) = self.lanes.get(COPIER) else { return };
        if let Some(exit_at) = &mut self.exit_at {
            if copier.state == State::Stopped && self.lanes.partitions() == 0 {
                *exit_at = (*exit_at).min(now + LEAVE_WITHIN);
            }
            return self.sharing.wish(Wish::Leave);
        }
        let (refresher, fitness) = (&copier.flow.refresher, &mut self.fitness);
        if refresher.seen_at.is_some() {
            self.sharing.join(now);
        }
        fitness.rest.take_if(|until| now >= *until);
        let is_working = self.sharing.until.is_some() && fitness.rest.is_none();
        fitness.working_since = is_working.then(|| fitness.working_since.unwrap_or(now));
        let refusal = refresher.trouble.as_ref().filter(|it| it.kind != BlockerKind::Broker);
        fitness.refused_since = refusal.map(|_| fitness.refused_since.unwrap_or(now));
        let troubles = [
            (self.pool.dispatcher.outages.host_fault(), Duration::ZERO),
            (fitness.refused_since.zip(refusal), Duration::ZERO),
            // If the broker is away for all, the lease ends before this.
            (self.connections.lost(), self.sharing.term()),
        ];
        let lasting = troubles.into_iter().find_map(|(trouble, grace)| {
            let (since, blocker) = trouble?;
            (now >= since.max(fitness.working_since?) + PATIENCE.0 + grace).then_some(blocker)
        });
        if let Some(blocker) = lasting {
            let length = GIVE_WAY_WITHIN + PATIENCE.1.min(PATIENCE.0 * (1 << fitness.rests.min(8)));
            fitness.rest = Some(now + length);
            fitness.rests += 1;
            self.port.push(Output::Log(Change::GivingWay(blocker.clone())));
        }
        self.sharing.wish(if fitness.rest.is_some() { Wish::Rest } else { Wish::Work });
    }
}
