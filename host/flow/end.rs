//! Finds out whether a consumer that shows no backlog has really delivered all that its stream had.
//!
//! Waves wait for that, and so do parked messages, in `keys/spans.rs`.

use super::io::Asker;
use super::{Flow, Found, Lookup};
use crate::model::{Blocker, BlockerKind, ConsumerSnapshot};

#[derive(Default)]
pub struct End {
    /// For a partition: how far the source had been copied before the latest snapshot.
    pub copied_to: u64,
    /// A moment at which the consumer had delivered all that there was.
    pub reached: Option<Box<Moment>>,
    is_asking: bool,
}

/// The consumer showed no backlog when its stream ended at `last_sequence`.
#[derive(Debug)]
pub struct Moment {
    pub consumer: ConsumerSnapshot,
    pub copied_to: u64,
    last_sequence: u64,
}

impl Flow {
    pub(super) fn look_for_the_end(&mut self, consumer: &ConsumerSnapshot, last_sequence: u64) {
        let copied_to = self.end.copied_to;
        let moment = Box::new(Moment { consumer: consumer.clone(), copied_to, last_sequence });
        if consumer.reached >= last_sequence {
            self.end.reached = Some(moment);
        } else if !std::mem::replace(&mut self.end.is_asking, true) {
            // In a cluster, the consumer counts its backlog in a replica of the stream, which may lag.
            let lookup = Lookup::NextMessage {
                stream: consumer.name.stream.clone(),
                filters: consumer.filters.clone(),
                after: consumer.reached,
            };
            self.port.look_up(Asker::End(moment), lookup);
        }
    }

    pub(super) fn on_next_message(&mut self, moment: Box<Moment>, found: Result<Found, Blocker>) {
        self.end.is_asking = false;
        let delivered_to = match found {
            Ok(Found::Sequence(next)) => next.saturating_sub(1).min(moment.last_sequence),
            Err(blocker) if blocker.kind == BlockerKind::Broker => return,
            // Where the stream may not be read, the consumer's word must do.
            Ok(_) | Err(_) => moment.last_sequence,
        };
        self.waves.note_delivered(delivered_to, &moment.consumer);
        self.end.reached = (delivered_to == moment.last_sequence).then_some(moment);
    }
}
