//! Which messages of a partition are finished. The broker cannot tell, since one ack covers a whole
//! pack. This is part of the partition's record of hand-backs, and has that record's version.

use serde::{Deserialize, Serialize};

use crate::model::MessageKey;

/// The most that one run adds to the record.
pub const RUN_BYTES: usize = 24;

/// Of a record of hand-backs, in the control bucket.
pub fn key(pipeline: &str, partition: Option<u16>) -> String {
    match partition {
        Some(partition) => format!("handed-back.{pipeline}.{partition}"),
        None => format!("handed-back.{pipeline}"),
    }
}

/// Every message up to one is finished, but for those in `open`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub through: u64,
    /// A message that was stored later is from a queue that was made again.
    pub stored_at_ns: u64,
    /// The first sequence and the length of each run, in order.
    pub open: Vec<(u64, u64)>,
    /// How many finished messages the queue still has.
    pub lingering: u64,
}

impl Progress {
    pub fn in_record(record: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Record {
            progress: Option<Progress>,
        }
        serde_json::from_slice::<Record>(record).ok()?.progress
    }

    pub fn is_finished(&self, key: MessageKey) -> bool {
        let before = &self.open[..self.open.partition_point(|(first, _)| *first <= key.sequence)];
        key.sequence <= self.through
            && key.stored_at_ns <= self.stored_at_ns
            && before.last().is_none_or(|(first, length)| key.sequence.abs_diff(*first) >= *length)
    }

    /// Sequences must come in order.
    pub fn keep_open(&mut self, sequence: u64) {
        match self.open.last_mut() {
            Some((first, length)) if sequence <= *first + *length => {
                *length = (*length).max(sequence + 1 - *first)
            }
            _ => self.open.push((sequence, 1)),
        }
    }

    /// Takes over what an earlier owner knew of messages that this one has not come to.
    pub fn extend(&mut self, earlier: &Self) {
        if earlier.through <= self.through || earlier.stored_at_ns < self.stored_at_ns {
            return;
        }
        let rest = earlier.open.iter().filter_map(|(first, length)| {
            let (first, end) = ((self.through + 1).max(*first), first.saturating_add(*length));
            (first < end).then(|| (first, end - first))
        });
        self.open.extend(rest);
        (self.through, self.stored_at_ns) = (earlier.through, earlier.stored_at_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Source;

    const SAMPLE: &str = r#"{"version":1,"progress":{"through":12,"stored_at_ns":90,"open":[[2,2],[7,3]],"lingering":4}}"#;

    fn finished(progress: &Progress, stored_at_ns: u64) -> Vec<u64> {
        let key = |sequence| MessageKey { source: Source::Stream, sequence, stored_at_ns };
        (1..15).filter(|sequence| progress.is_finished(key(*sequence))).collect()
    }

    #[test]
    fn the_stored_sample_opens_and_is_for_one_queue() {
        let progress = Progress::in_record(SAMPLE.as_bytes()).unwrap();
        assert_eq!(finished(&progress, 90), [1, 4, 5, 6, 10, 11, 12]);
        assert_eq!(finished(&progress, 91), [0; 0]);
    }

    #[test]
    fn a_new_owner_keeps_what_it_has_not_come_to() {
        let earlier = Progress::in_record(SAMPLE.as_bytes()).unwrap();
        for (stored_at_ns, expected) in
            [(80, &[1, 2, 4, 5, 6, 7, 10, 11, 12][..]), (95, &[1, 2, 4, 5, 6, 7])]
        {
            let mut own = Progress { through: 7, stored_at_ns, ..Progress::default() };
            own.keep_open(3);
            own.extend(&earlier);
            assert_eq!(finished(&own, 80), expected);
        }
    }
}
