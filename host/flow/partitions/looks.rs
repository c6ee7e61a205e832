//! One look at the broker, and one probe, for all the flows of a pipeline.

use std::time::{Duration, Instant};

use super::lanes::Ticket;
use crate::flow::io::{Asker, Port};
use crate::flow::{Depth, Found, Lookup};
use crate::model::{
    AckPrefix, Blocker, ConsumerSnapshot, PartitionsSnapshot, Probe, Snapshot, Source,
};

/// A look that can wait does so for this long for each partition that the host has, so that others
/// join it.
const REST_FOR_EACH: Duration = Duration::from_millis(2);
/// A little less than an idle flow leaves between its looks, so that all take theirs together.
const ALL_EVERY: Duration = Duration::from_secs(9);

pub struct Looks {
    /// When to have every flow ask.
    pub all_at: Instant,
    waiting: Option<Wanted>,
    under_way: Option<Vec<Ticket>>,
    rest_until: Instant,
    /// As last read, since not every look reads them.
    outputs: Option<Vec<(String, Vec<String>)>>,
    /// The last probe's findings. Inside, `None` if none has worked.
    probe: Option<Option<Probe>>,
}

struct Wanted {
    tickets: Vec<Ticket>,
    depth: Depth,
    is_busy: bool,
    is_urgent: bool,
}

impl Looks {
    pub fn new(now: Instant) -> Self {
        Self {
            all_at: now + ALL_EVERY,
            waiting: None,
            under_way: None,
            rest_until: now,
            outputs: None,
            probe: None,
        }
    }

    pub fn are_all_due(&mut self, now: Instant) -> bool {
        let are_due = now >= self.all_at;
        if are_due {
            self.all_at = now + ALL_EVERY;
        }
        are_due
    }

    /// A flow takes a snapshot to be newer than its question, so it never joins one under way.
    pub fn ask(&mut self, ticket: Ticket, depth: Depth, is_busy: bool, is_urgent: bool) {
        let new = || Wanted { tickets: Vec::new(), depth, is_busy, is_urgent };
        let wanted = self.waiting.get_or_insert_with(new);
        wanted.tickets.push(ticket);
        wanted.depth = wanted.depth.max(depth);
        wanted.is_busy |= is_busy;
        wanted.is_urgent |= is_urgent;
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        (self.waiting.is_some() && self.under_way.is_none()).then_some(self.rest_until)
    }

    pub fn advance(&mut self, port: &mut Port) {
        let is_due = |wanted: &mut Wanted| {
            self.under_way.is_none() && (wanted.is_urgent || port.now >= self.rest_until)
        };
        let Some(Wanted { tickets, depth, is_busy, .. }) = self.waiting.take_if(is_due) else {
            return;
        };
        let partitions = tickets.iter().filter_map(Ticket::partition).collect();
        port.look_up(Asker::Refresher, Lookup::Partitions { partitions, depth, is_busy });
        self.under_way = Some(tickets);
    }

    /// Gives each flow that asked its own snapshot. The host has `owned` partitions.
    pub fn on_answer(
        &mut self,
        found: Result<Found, Blocker>,
        owned: usize,
        now: Instant,
    ) -> Vec<(Ticket, Result<Found, Blocker>)> {
        self.rest_until = now + REST_FOR_EACH * owned as u32;
        let tickets = self.under_way.take().unwrap_or_default().into_iter();
        let PartitionsSnapshot { mut pipeline, queue, queue_created, consumers } = match found {
            Ok(Found::Partitions(snapshot)) => *snapshot,
            Ok(_) => return tickets.map(|ticket| (ticket, Ok(Found::Nothing))).collect(),
            Err(blocker) => return tickets.map(|ticket| (ticket, Err(blocker.clone()))).collect(),
        };
        self.outputs = pipeline.outputs.take().or(self.outputs.take());
        pipeline.outputs = self.outputs.clone();
        let source = pipeline.consumers.iter().find(|(source, _)| *source == Source::Stream);
        let copied_to = source
            .map_or(0, |(_, it)| if it.pending + it.backlog == 0 { u64::MAX } else { it.floor });
        let of_partition = |consumer| Snapshot {
            consumers: vec![(Source::Stream, consumer)],
            stream: queue,
            stream_created: queue_created,
            copied_to,
            ..pipeline.clone()
        };
        let mut consumers = consumers.into_iter();
        let answer = |ticket: Ticket| {
            let snapshot = match ticket.partition() {
                Some(_) => consumers.next()?.map(of_partition),
                None => Ok(pipeline.clone()),
            };
            Some((ticket, snapshot.map(|snapshot| Found::Snapshot(Box::new(snapshot)))))
        };
        tickets.filter_map(answer).collect()
    }

    pub fn note_probe(&mut self, found: &Result<Found, Blocker>) {
        let last = self.probe.get_or_insert_default();
        if let Ok(Found::Probe(probe)) = found {
            *last = Some((**probe).clone());
        }
    }

    /// The copier's probe stands for all: a domain with a twin of the queue has one of the
    /// namespace's other streams too, and acks take one form for every consumer.
    pub fn probe_for(&self, consumer: Option<&ConsumerSnapshot>) -> Option<Found> {
        let Some(probe) = self.probe.as_ref()? else { return Some(Found::Nothing) };
        let prefix = consumer.zip(probe.ack_prefixes.first()).and_then(|(own, (other, prefix))| {
            let head = prefix.0.strip_suffix(&format!("{}.{}", other.stream, other.name))?;
            let own = &own.name;
            Some((own.clone(), AckPrefix(format!("{head}{}.{}", own.stream, own.name))))
        });
        Some(Found::Probe(Box::new(Probe {
            ack_prefixes: Vec::from_iter(prefix),
            ..probe.clone()
        })))
    }
}
