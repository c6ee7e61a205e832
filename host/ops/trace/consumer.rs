//! What a pipeline's consumer says of a message.
//!
//! The broker gives the ack floor, the last delivery, and how many messages between them are not
//! acked. It does not say which those are.

use jiff::Timestamp;

use super::case::{Cases, Finding, Input};
use super::{State, Tracer};
use crate::broker::provision::is_exposed;
use crate::broker::{ConsumerInfo, Lookup, StreamInfo};
use crate::config::{Ack, Mode, Pipeline, Retention, Start};
use crate::model::{Blocker, subject, text};

pub async fn look(tracer: Tracer<'_>, cases: &mut Cases<'_>) {
    let for_all = match cases.pipeline.mode {
        Mode::Core => Some(Finding::unknown(
            "a core pipeline has no consumer, so the broker has no record of what it got",
        )),
        Mode::Ephemeral => Some(Finding::unknown(
            "each host has a consumer of its own, which goes when the host stops",
        )),
        Mode::Durable | Mode::Adopt => ask(tracer, cases).await.unwrap_or_else(|blocker| {
            Some(Finding::unknown(format!("its consumer cannot be read: {}", blocker.detail)))
        }),
    };
    if let Some(finding) = for_all {
        cases.each.iter_mut().for_each(|case| case.finding = finding.clone());
    }
}

/// Returns a finding if it is the same for every message.
async fn ask(tracer: Tracer<'_>, cases: &mut Cases<'_>) -> Result<Option<Finding>, Blocker> {
    let (broker, name, pipeline) = (tracer.broker, cases.name, cases.pipeline);
    let Some(consumer) = broker.consumer(&pipeline.stream, pipeline.consumer(name)).await? else {
        let will_come = pipeline.mode == Mode::Durable && pipeline.start == Start::All;
        let state = if will_come { State::Waiting } else { State::Unknown };
        return Ok(Some(Finding::new(state, "the pipeline's consumer does not exist yet")));
    };
    if pipeline.mode == Mode::Adopt {
        let filters = consumer.config.filters();
        cases.each.retain(|case| subject::any_covers(&filters, &case.input.subject));
    }
    let mut sequences = Vec::from_iter(cases.each.iter().map(|case| case.input.sequence));
    sequences.sort_unstable();
    let mut view = View {
        tracer,
        pipeline,
        stored: broker.existing(&pipeline.stream, &sequences).await?,
        stream: broker.led_stream(&pipeline.stream).await?,
        is_paused: consumer.paused || broker.is_paused(&tracer.config.namespace, name).await?,
        advisories: match consumer.max_deliver() {
            Some(_) => tracer.own_stream(&tracer.config.namespace.advisory_stream(name)).await?,
            None => None,
        },
        consumer,
        window: None,
    };
    for case in &mut cases.each {
        case.got_from = case.got_from.max(view.consumer.created);
        case.finding = view.judge(case.input).await?;
        if case.finding.state == State::Done && view.may_have_skipped() {
            let why = "it was acked, or this server passed it over when another of the consumer's subjects was purged";
            case.finding = Finding::unknown(why).over();
        }
        case.share = Some(case.input.sequence as f64 / view.consumer.delivered.stream_seq as f64);
        let is_undelivered = case.input.sequence > view.consumer.delivered.stream_seq;
        case.may_have_outputs = !(is_undelivered && case.finding.state == State::Waiting);
    }
    Ok(None)
}

struct View<'a> {
    tracer: Tracer<'a>,
    pipeline: &'a Pipeline,
    consumer: ConsumerInfo,
    stream: StreamInfo,
    /// Those of the messages that the stream still had after the look at the consumer.
    stored: Vec<u64>,
    is_paused: bool,
    /// Where the broker tells of messages that have reached `max_deliver`.
    advisories: Option<StreamInfo>,
    window: Option<Window>,
}

/// The consumer's messages above the floor, up to the last delivery.
#[derive(Clone, Copy, Default)]
struct Window {
    /// It is what holds the floor down.
    first: u64,
    is_all_unacked: bool,
}

impl View<'_> {
    async fn judge(&mut self, input: &Input) -> Result<Finding, Blocker> {
        if !subject::any_covers(&self.consumer.config.filters(), &input.subject) {
            return Ok(Finding::unknown("the config names its subject, but the consumer does not"));
        }
        if input.is_delete_marker {
            return Ok(Finding::new(
                State::Skipped,
                "it is a delete marker, which no handler sees",
            ));
        }
        if let Some(finding) = self.before_start(input).await? {
            return Ok(finding.over());
        }
        if self.stored.binary_search(&input.sequence).is_err() {
            let why = "it has left its stream, and the broker does not say whether by an ack";
            return Ok(Finding::unknown(why).over());
        }
        if input.sequence > self.consumer.delivered.stream_seq {
            return Ok(match self.is_paused {
                true => Finding::new(State::Waiting, "the pipeline is paused"),
                false => Finding::plain(State::Waiting),
            });
        }
        if self.pipeline.ack == Ack::None {
            let why = "it was delivered, and with ack = \"none\" the broker hears no more of it";
            return Ok(Finding::unknown(why).over());
        }
        if input.sequence > self.consumer.floor() {
            return self.above_floor(input.sequence).await;
        }
        let is_watched = |it: &StreamInfo| it.state.messages == 0 && it.created <= input.stored_at;
        if self.consumer.max_deliver().is_some()
            && !self.advisories.as_ref().is_some_and(is_watched)
        {
            let why = "it was acked, or the broker gave it up at the consumer's max_deliver";
            // An advisory that waits may yet become its dead letter, whatever outputs it has.
            let may_become_letter =
                self.advisories.as_ref().is_some_and(|it| it.state.messages > 0);
            let finding = Finding::unknown(why);
            return Ok(if may_become_letter { finding } else { finding.over() });
        }
        Ok(Finding::SETTLED)
    }

    /// A purge does that even if it removes nothing, so it may have left no sign.
    fn may_have_skipped(&self) -> bool {
        let filters = self.filters_on_broker().len();
        is_exposed(filters, &self.stream.config, &self.tracer.broker.version())
    }

    /// The floor also lies above what the consumer has never delivered.
    async fn before_start(&self, input: &Input) -> Result<Option<Finding>, Blocker> {
        let ConsumerInfo { config, created, .. } = &self.consumer;
        let is_before = match &*config.deliver_policy {
            "by_start_sequence" => input.sequence < config.opt_start_seq,
            "last" | "last_per_subject" if input.stored_at < *created => {
                let is_last = self.was_last(input).await?;
                if is_last && self.stream.state.num_deleted > 0 {
                    let why = "it is older than the consumer, which may have begun with a message that has gone";
                    return Ok(Some(Finding::unknown(why)));
                }
                !is_last
            }
            _ => self.starts_at().is_some_and(|start| input.stored_at < start),
        };
        // A host that makes a lost consumer again lets it begin where the old one had come to.
        let is_remade = config.opt_start_seq > 0
            && self.pipeline.start != Start::Sequence(config.opt_start_seq)
            && self.pipeline.mode != Mode::Adopt;
        Ok(is_before.then(|| match is_remade {
            true => Finding::unknown("the consumer was made again, and begins after this message"),
            false => Finding::new(State::Skipped, "the consumer starts after this message"),
        }))
    }

    fn starts_at(&self) -> Option<Timestamp> {
        let ConsumerInfo { config, created, .. } = &self.consumer;
        config.opt_start_time.or((config.deliver_policy == "new").then_some(*created))
    }

    /// Whether nothing that the stream still has had replaced it when the consumer was made.
    async fn was_last(&self, input: &Input) -> Result<bool, Blocker> {
        let filters = match &*self.consumer.config.deliver_policy {
            "last" => self.filters_on_broker(),
            _ => vec![input.subject.clone()],
        };
        for filter in &filters {
            let next = Lookup::Next { filter, from: input.sequence + 1 };
            let next = self.tracer.broker.stored_position(&self.stream.config.name, next).await?;
            if next.is_some_and(|next| next.stored_at() < self.consumer.created) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn filters_on_broker(&self) -> Vec<String> {
        let config = &self.consumer.config;
        config.widened_filters().unwrap_or_else(|| config.filters())
    }

    async fn above_floor(&mut self, sequence: u64) -> Result<Finding, Blocker> {
        let pending = match self.pipeline.partitions {
            Some(_) => Finding::new(State::Waiting, "it is being copied to its partition"),
            None => Finding::plain(State::Pending),
        };
        if self.stream.config.retention == Retention::Workqueue || self.pipeline.ack == Ack::All {
            return Ok(pending);
        }
        let window = match self.window {
            Some(window) => window,
            None => self.read_window().await?,
        };
        self.window = Some(window);
        let consumer = &self.consumer;
        // Otherwise the floor may have stayed behind at a message that is no longer pending.
        let is_floor_exact = consumer.max_deliver().is_none()
            && !consumer.config.deliver_policy.starts_with("last")
            && consumer.floor() + 1 >= self.stream.state.first_seq;
        Ok(if window.is_all_unacked || is_floor_exact && sequence == window.first {
            pending
        } else if is_floor_exact && consumer.unacked == 1 && sequence > window.first {
            Finding::SETTLED
        } else {
            Finding::unknown(format!(
                "it was delivered; {} from {} to {} still lack an ack, and the broker does not say which",
                text::count(consumer.unacked, "message"),
                consumer.floor() + 1,
                consumer.delivered.stream_seq,
            ))
        })
    }

    async fn read_window(&self) -> Result<Window, Blocker> {
        let start = self.starts_at().unwrap_or(Timestamp::MIN);
        let first = self.tracer.range(&self.stream, start).await?.0.max(self.consumer.floor() + 1);
        let filters = self.filters_on_broker();
        let filter = if let [one] = &filters[..] { one } else { ">" };
        let range = (first, self.consumer.delivered.stream_seq);
        let mut reading = self.tracer.read(&self.stream.config.name, filter, range, true);
        let (mut window, mut count) = (Window::default(), 0);
        while let Some(stored) = reading.next().await? {
            if subject::any_covers(&filters, &stored.subject) {
                window.first = if count == 0 { stored.sequence } else { window.first };
                count += 1;
            }
            if count > self.consumer.unacked {
                reading.close().await;
                return Ok(window);
            }
        }
        Ok(Window { is_all_unacked: true, ..window })
    }
}
