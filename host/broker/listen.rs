//! A core NATS subscription in a queue group.

use super::Broker;
use super::session::{News, Session};
use crate::model::{Blocker, Delivery, Message, Namespace, Source, Ticket, subject};

pub struct Listener {
    session: Session,
    /// Each subject with the queue group.
    targets: Vec<String>,
    own_subjects: Vec<String>,
    received: u64,
}

impl Broker {
    pub fn listener(
        &self,
        subjects: &[impl AsRef<str>],
        group: &str,
        namespace: &Namespace,
    ) -> Listener {
        Listener {
            session: Session::new(self, format!("listen {group}")),
            targets: subjects
                .iter()
                .map(|subject| format!("{} {group}", subject.as_ref()))
                .collect(),
            own_subjects: namespace.own_subjects(),
            received: 0,
        }
    }
}

impl Listener {
    pub fn trouble(&self) -> Option<&Blocker> {
        self.session.trouble.as_ref()
    }

    pub fn is_open(&self) -> bool {
        self.session.is_open()
    }

    pub fn is_closed(&self) -> bool {
        self.session.is_closed()
    }

    pub fn close(&mut self) {
        self.session.close();
    }

    /// Waits until something arrives or changes. It may be cancelled at any point.
    pub async fn receive(&mut self, deliveries: &mut Vec<Delivery>) {
        let news = self.session.receive(|raw| {
            // Whoever publishes chooses the reply subject, and must not aim the host at the system's.
            let may_answer = |reply: &&str| {
                subject::validate(reply).is_ok()
                    && !reply.starts_with('$')
                    && !subject::any_covers(&self.own_subjects, reply)
            };
            let reply_to = str::from_utf8(raw.reply).ok().filter(may_answer).map(str::to_owned);
            self.received += 1;
            let ticket = Ticket { source: Source::Core, sequence: self.received, stored_at_ns: 0 };
            deliveries.push(Delivery {
                ticket,
                message: Message { reply_to, ..raw.decode(None, 1) },
                receipt: None,
            });
            Ok(())
        });
        match news.await {
            News::Opened => self.targets.iter().for_each(|target| self.session.subscribe(target)),
            News::Tick if self.session.is_open() => {
                // A denial would have ended the connection by now.
                self.session.trouble = None;
            }
            _ => {}
        }
    }
}
