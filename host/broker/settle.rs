//! The one ordered queue of a pipeline's acks, naks, terms and renewals.

use bytes::Bytes;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinHandle;

use super::Broker;
use super::resources::nanoseconds;
use crate::model::{Settlement, Signal};

/// None of these is confirmed: if one is lost the message comes again, and its writes are known
/// by their ids.
pub struct Settler {
    broker: Broker,
    queue: UnboundedSender<Vec<Signal>>,
    sending: JoinHandle<()>,
}

impl Broker {
    pub fn settler(&self) -> Settler {
        let (queue, batches) = mpsc::unbounded_channel();
        Settler {
            broker: self.clone(),
            queue,
            sending: tokio::spawn(send_all(self.clone(), batches)),
        }
    }
}

impl Settler {
    pub fn send(&self, mut signals: Vec<Signal>) {
        // In an outage, renewals would pile up without end and arrive too late.
        if !signals.is_empty() && self.broker.0.pool.control.trouble().is_some() {
            signals.retain(|signal| signal.settlement.is_some());
        }
        if !signals.is_empty() {
            self.queue.send(signals).ok();
        }
    }

    /// Returns once everything queued is on the control connection, ahead of any later API call.
    pub async fn close(self) {
        drop(self.queue);
        self.sending.await.ok();
    }
}

async fn send_all(broker: Broker, mut batches: UnboundedReceiver<Vec<Signal>>) {
    while let Some(batch) = batches.recv().await {
        for Signal { address, settlement, .. } in batch {
            let body = match settlement {
                // An empty body is an ack, and the cheapest for the server to read.
                Some(Settlement::Ack) => Bytes::new(),
                Some(Settlement::Nak(delay)) if delay.is_zero() => Bytes::from_static(b"-NAK"),
                Some(Settlement::Nak(delay)) => {
                    format!(r#"-NAK {{"delay":{}}}"#, nanoseconds(delay)).into()
                }
                Some(Settlement::Term) => Bytes::from_static(b"+TERM"),
                None => Bytes::from_static(b"+WPI"),
            };
            if let Ok(subject) = str::from_utf8(&address) {
                broker.0.pool.control.publish(subject, "", &body).ok();
            }
        }
    }
}

/// Filters for both forms of a consumer's ack subjects.
pub fn ack_subjects(stream: &str, consumer: &str) -> [String; 2] {
    [format!("$JS.ACK.{stream}.{consumer}.>"), format!("$JS.ACK.*.*.{stream}.{consumer}.>")]
}
