//! Fits a config to the empty, single server that `caddis dev` starts.

use super::{Config, Filter, Mode, Nats, Stream, StreamName};
use crate::model::subject;

impl Config {
    /// Drops `[nats]` and replicas, and declares stand-ins for streams that are made elsewhere.
    pub fn for_private_broker(mut self) -> Self {
        (self.nats, self.provision, self.dlq.replicas) = (Nats::default(), true, None);
        self.environment = Default::default();
        self.streams.values_mut().for_each(|stream| stream.replicas = None);
        self.buckets.values_mut().for_each(|bucket| bucket.replicas = None);

        // There is no worker here to take over from.
        let adopted = self.pipelines.values_mut().filter(|pipeline| pipeline.mode == Mode::Adopt);
        adopted.for_each(|pipeline| pipeline.mode = Mode::Durable);

        let pipelines = self.pipelines.values();
        let inputs = self
            .consumers()
            .map(|(_, pipeline)| pipeline)
            .filter(|pipeline| !self.streams.contains_key(&pipeline.stream))
            .filter(|pipeline| {
                !pipeline.stream.strip_prefix("KV_").is_some_and(|it| self.buckets.contains_key(it))
            });
        let mut wanted: Vec<(StreamName, Filter)> = inputs
            .flat_map(|pipeline| {
                pipeline.subjects.iter().map(|filter| (pipeline.stream.clone(), filter.clone()))
            })
            .collect();
        if let Ok(outputs) = StreamName::try_from("DEV_OUTPUTS".to_owned()) {
            let grants = pipelines.flat_map(|pipeline| &pipeline.allow.publish);
            let grants = grants.chain(self.cron.values().map(|cron| &cron.subject));
            let grants = grants.chain(self.webhooks.values().map(|webhook| &webhook.subject));
            wanted.extend(grants.map(|filter| (outputs.clone(), filter.clone())));
        }
        for (stream, filter) in wanted {
            let overlaps = |stream: &Stream| subject::any_overlap(&stream.subjects, &[&filter]);
            if !self.streams.values().any(overlaps)
                && !subject::any_overlap(&self.namespace.own_subjects(), &[&filter])
            {
                self.stand_ins.insert(stream.clone());
                self.streams.entry(stream).or_default().subjects.push(filter);
            }
        }
        self
    }
}
