//! How the model broker answers a flow's lookups.

use std::sync::Arc;

use super::broker::{ADVISORIES, Broker, MAX_PAYLOAD, REPLAYS, TIMERS};
use crate::config::Mode;
use crate::flow::{Claimant, ControlKey, Found, Holder, Lookup, Mark};
use crate::model::*;

impl Broker {
    /// `consumer` is the one that the asking host reads its stream with.
    pub fn look_up(&mut self, lookup: Lookup, consumer: usize) -> Found {
        match lookup {
            Lookup::Snapshot { .. } => Found::Snapshot(Box::new(self.snapshot(consumer))),
            Lookup::Partitions { partitions, .. } => {
                self.look_at_partitions(self.snapshot(consumer), &partitions)
            }
            Lookup::Probe(consumers) => {
                let with_prefix = |it: Arc<ConsumerName>| (it.clone(), AckPrefix(it.name.clone()));
                Found::Probe(Box::new(Probe {
                    twin_stream: self.has_twin.then(|| BlockerKind::Conflict.because("a twin")),
                    stray_acks: None,
                    ack_prefixes: consumers.into_iter().map(with_prefix).collect(),
                }))
            }
            Lookup::Read(key) => {
                self.control.get(&key).cloned().map_or(Found::Nothing, Found::Value)
            }
            Lookup::ReadTimed(key) => {
                self.meter.lookups += 1;
                Found::Timed(self.control.get(&key).cloned(), self.meter.broker_time(self.now))
            }
            Lookup::Write(key, value, expect) => self.write(key, value.map(Vec::from), expect),
            Lookup::Swap(key, value, expect) => match self.write(key, Some(value.into()), expect) {
                Found::Done => Found::Revision(self.revision),
                conflict => conflict,
            },
            Lookup::Queue { has_census } => Found::Queue(Box::new(self.describe_queue(has_census))),
            Lookup::Fetch(source, stub, _) => self.fetch(source, &stub),
            Lookup::Exists(Claimant { source, sequence, .. }) => {
                match self.streams[source as usize].contains_key(&sequence) {
                    true => Found::Done,
                    false => Found::Nothing,
                }
            }
            Lookup::Claim { key, claimant, replacing } => match self.claims.get(&key).copied() {
                Some((_, _, Mark::Done)) => Found::Taken(None),
                Some((revision, holder, mark))
                    if holder.id != claimant.id && Some(revision) != replacing =>
                {
                    let is_waiting = mark == Mark::Waiting;
                    Found::Taken(Some(Holder { revision, claimant: Some(holder), is_waiting }))
                }
                _ => self.mark(key, claimant, Mark::Running),
            },
            Lookup::Mark { key, claimant, mark } => {
                let own = self.claims.get(&key).filter(|(_, holder, _)| holder.id == claimant.id);
                match (own.map(|(.., mark)| *mark), mark) {
                    (_, Mark::Done) => self.mark(key, claimant, mark),
                    (None | Some(Mark::Done), _) => Found::Done,
                    (Some(Mark::Waiting), Mark::Running) => self.mark(key, claimant, Mark::Waiting),
                    _ => self.mark(key, claimant, mark),
                }
            }
            Lookup::Report(_, report) => {
                self.account.reported(report.letter as usize, report.ending);
                Found::Done
            }
            Lookup::Gaps(stream, sequences) if &*stream != "IN" => {
                Found::Gaps(sequences.filter(|it| !self.queue.stored.contains_key(it)).collect())
            }
            Lookup::Gaps(_, sequences) => {
                let stream = &self.streams[Source::Stream as usize];
                Found::Gaps(sequences.filter(|sequence| !stream.contains_key(sequence)).collect())
            }
            Lookup::NextMessage { stream, filters, after } if &*stream != "IN" => {
                let mut later = self.queue.stored.range(after + 1..);
                let next = later.find(|(_, stored)| filters.contains(&stored.0));
                next.map_or(Found::Nothing, |(sequence, _)| Found::Sequence(*sequence))
            }
            Lookup::NextMessage { after, .. } => {
                let next = self.streams[Source::Stream as usize].range(after + 1..).next();
                next.map_or(Found::Nothing, |(sequence, _)| Found::Sequence(*sequence))
            }
            Lookup::CopyExists(stream, page) if stream.contains("PARKED") => {
                if self.parking.pages.contains_key(&page) { Found::Done } else { Found::Nothing }
            }
            Lookup::FetchCopy { position, member, attempt } => {
                let message = self.queue.fetch(position.sequence, member, attempt);
                message.map_or(Found::Nothing, |message| Found::Message(Box::new(message)))
            }
            Lookup::CopyExists(_, sequence) => match self.queue.stored.contains_key(&sequence) {
                true => Found::Done,
                false => Found::Nothing,
            },
            Lookup::FreeCopy(_, filter) => {
                self.queue.purge(&filter);
                Found::Done
            }
            Lookup::Record(name) => Found::Record(name, Box::new(self.stores.read(name))),
            Lookup::FreeRecordParts(name, before) => {
                self.stores.free_parts(name, before);
                Found::Done
            }
            Lookup::Parking(_) => unreachable!("the world runs errands"),
            Lookup::FreeParts(_) => Found::Done,
            Lookup::Route { subject, .. } => {
                Found::Route { is_stored: !subject.ends_with("stray"), is_grant_stored: true }
            }
            Lookup::DeleteConsumer => {
                self.consumers[consumer].is_deleted = true;
                Found::Done
            }
        }
    }

    fn snapshot(&self, consumer: usize) -> Snapshot {
        let (mode, stream) = (self.account.settings.mode, &self.streams[Source::Stream as usize]);
        let read = [
            (consumer, mode != Mode::Core),
            (REPLAYS, true),
            (ADVISORIES, mode == Mode::Adopt),
            (TIMERS, self.account.settings.timers.is_some()),
        ];
        let next = self.last_sequences[Source::Stream as usize] + 1;
        let first_sequence = stream.keys().next().copied().unwrap_or(next);
        Snapshot {
            consumers: read.iter().filter(|it| it.1).map(|it| self.describe(it.0)).collect(),
            stream: (mode != Mode::Core).then(|| StreamSnapshot {
                first_sequence,
                last_sequence: next - 1,
                share: self.share,
                has_limits: true,
                gaps: Some(next - first_sequence - stream.len() as u64),
                is_evicting: self.is_evicting,
                max_reread: self.max_reread,
                ..Default::default()
            }),
            is_paused: self.is_paused,
            timer_room: self.stores.timer_room(self.streams[Source::Timer as usize].len()),
            paused_keys: self.parking.paused.clone(),
            domain: Some(self.domain.into()),
            sizes: Arc::new(SizeLimits { max_payload: MAX_PAYLOAD, streams: self.output_limits() }),
            ..Default::default()
        }
    }

    fn output_limits(&self) -> Vec<StreamLimit> {
        Vec::from_iter(self.output_readers.clone().map(|read| StreamLimit {
            stream: "OUT".into(),
            subjects: vec!["out.*.*".into()],
            max_message_bytes: None,
            max_bytes: None,
            read: Some(read),
        }))
    }

    fn write(&mut self, key: ControlKey, value: Option<Vec<u8>>, expect: KvExpect) -> Found {
        let revision = self.control.get(&key).map(|entry| entry.revision);
        if expect != revision.map_or(KvExpect::Absent, KvExpect::Revision) {
            return Found::Conflict;
        }
        self.revision += 1;
        match value {
            Some(value) => self.control.insert(key, KvEntry { value, revision: self.revision }),
            None => self.control.remove(&key),
        };
        Found::Done
    }

    fn mark(&mut self, key: Id, claimant: Claimant, mark: Mark) -> Found {
        self.revision += 1;
        match mark {
            Mark::Free => self.claims.remove(&key),
            _ => self.claims.insert(key, (self.revision, claimant, mark)),
        };
        Found::Done
    }

    fn fetch(&mut self, source: Source, stub: &Message) -> Found {
        let (index, sequence) = (self.ids[&stub.id], stub.position.as_ref().unwrap().sequence);
        let message = self.message(index, sequence, stub.attempt);
        self.heaviest_reread = self.heaviest_reread.max(message.weight());
        Found::Message(Box::new(match source {
            Source::Advisory => message.with_flaw(Failure::new(Cause::MaxDeliveries, "", "")),
            Source::Replay => {
                let parts = index.is_multiple_of(2).then_some(stub.id);
                let history = vec![PastFailure {
                    seq: index as u64,
                    cause: String::new(),
                    code: String::new(),
                    reason: String::new(),
                    attempts: 1,
                    failed_at: Default::default(),
                    replay_run: stub.id.to_string(),
                }];
                let replayed = Replayed {
                    delivery: stub.id,
                    history,
                    parts,
                    stored_outputs: Vec::new(),
                    original_payload: Default::default(),
                };
                Message { replays: 1, replayed: Some(Arc::new(replayed)), ..message }
            }
            _ if self.streams[source as usize].contains_key(&sequence) => message,
            _ => return Found::Nothing,
        }))
    }
}
