//! Reads what a cron's ticker decides by.

use super::provision::Provisioner;
use super::resources::duration;
use super::{Broker, Buckets, Lookup, Need, StoredMessage, StreamInfo};
use crate::config::Retention;
use crate::cron::{Claim, Guard, Place, Record, Target, Trace, View};
use crate::model::{Blocker, Namespace};

/// How many of other publishers' messages are read in search of a tick.
const LONGEST_SEARCH: usize = 1_000;

impl Broker {
    /// With its revision.
    pub async fn cron_record(
        &self,
        namespace: &Namespace,
        name: &str,
    ) -> Result<Option<(Record, u64)>, Blocker> {
        let (bucket, key) = (namespace.control_bucket(), Record::key(name));
        let entry = Buckets::control(self.clone()).entry(&bucket, &key).await?;
        entry.map(|it| Ok((Record::decode(name, &it.value)?, it.revision))).transpose()
    }

    pub async fn cron_view(
        &self,
        provisioner: &Provisioner,
        namespace: &Namespace,
        name: &str,
        subject: &str,
    ) -> Result<View, Blocker> {
        let record = self.cron_record(namespace, name).await?;
        let claim = record.as_ref().and_then(|(record, _)| record.claim.as_ref());
        let target = self.target(provisioner, name, subject, claim).await;
        let now = Buckets::control(self.clone()).time(&namespace.control_bucket()).await?;
        Ok(View { record, target, now })
    }

    /// The search comes last, so a tick that it misses fails any guard made from the rest.
    async fn target(
        &self,
        provisioner: &Provisioner,
        name: &str,
        subject: &str,
        claim: Option<&Claim>,
    ) -> Result<Target, Blocker> {
        let mut stream = provisioner.visit().keeping_stream(subject).await?;
        if !stream.has_leader() {
            stream = self.led_stream(&stream.config.name).await?;
        }
        let StreamInfo { config, created, state, .. } = stream;
        let last = self.read(&config.name, Lookup::Last { subject }, Need::HEAD).await?;
        let trace = match claim {
            Some(claim) => self.trace(name, &config.name, state.last_seq, claim).await?,
            None => Trace::Absent,
        };
        Ok(Target {
            keeps_acked: config.retention == Retention::Limits,
            duplicate_window: duration(config.duplicate_window),
            place: Place { subject: subject.into(), stream: config.name, created },
            last_sequence: state.last_seq,
            last_on_subject: last.map_or(0, |message| message.sequence),
            trace,
        })
    }

    async fn trace(
        &self,
        name: &str,
        stream: &str,
        last_sequence: u64,
        claim: &Claim,
    ) -> Result<Trace, Blocker> {
        let is_tick = |message: &StoredMessage| claim.is_met_by(name, &message.header_block);
        let first = claim.after.saturating_add(1);
        if claim.guard == Guard::Stream {
            if last_sequence < first {
                return Ok(Trace::Absent);
            }
            return Ok(match self.read(stream, Lookup::Sequence(first), Need::HEAD).await? {
                Some(message) if is_tick(&message) => Trace::Found,
                Some(_) => Trace::Absent,
                None => Trace::Unknown,
            });
        }
        let (filter, mut from) = (&*claim.place.subject, first);
        for _ in 0..LONGEST_SEARCH {
            match self.read(stream, Lookup::Next { filter, from }, Need::HEAD).await? {
                Some(message) if is_tick(&message) => return Ok(Trace::Found),
                Some(message) => from = message.sequence.saturating_add(1),
                None => {
                    let StreamInfo { config, state, .. } = self.led_stream(stream).await?;
                    let is_whole = state.first_seq <= first
                        && state.num_deleted == 0
                        && !config.rest.contains_key("subject_transform");
                    let is_sure = is_whole || state.last_seq < first;
                    return Ok(if is_sure { Trace::Absent } else { Trace::Unknown });
                }
            }
        }
        Ok(Trace::Unknown)
    }
}
