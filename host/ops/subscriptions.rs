//! How many subscriptions a host needs on one connection, and whether the broker allows them.

use crate::broker::Broker;
use crate::config::{Config, Mode, Pipeline};
use crate::model::PullSlot;

/// The inbox, and the two questions of `caddis status`.
const OF_THE_HOST: usize = 3;
/// Its pauses, its stream's deletion, and two for deleted messages.
const OF_A_CONSUMER: usize = 4;
/// The roll of a deploy, and its requests.
const FOR_DEPLOYS: usize = 2;

/// On the control connection, or on a pipeline's own if that takes more.
pub fn needed(config: &Config) -> usize {
    let is_core = |pipeline: &&Pipeline| pipeline.mode == Mode::Core;
    let shared = config.pipelines.values().map(|it| if is_core(&it) { 1 } else { OF_A_CONSUMER });
    let core = config.pipelines.values().filter(is_core);
    let own = core.map(|pipeline| PullSlot::PER_SOURCE + pipeline.subjects.len());
    // The copier reads the stream, replays and timers.
    let counts = config.pipelines.values().filter_map(|pipeline| pipeline.partitions);
    let own = own.chain(counts.map(|count| PullSlot::PER_SOURCE * (3 + usize::from(count))));
    let of_crons = usize::from(!config.cron.is_empty());
    let of_webhooks = usize::from(config.ingress.is_some());
    let deploys = config.pipelines.values().filter(|it| it.deploy).count() * FOR_DEPLOYS;
    own.fold(OF_THE_HOST + of_crons + of_webhooks + deploys + shared.sum::<usize>(), usize::max)
}

pub fn shortage(needed: usize) -> String {
    format!(
        "the broker allows too few subscriptions on a connection, so a host may miss deleted \
         messages or block; raise `max_subscriptions`, or `subs` in a JWT, to {needed}, and \
         restart the hosts"
    )
}

/// The server does not state its limit, so this takes as many as a host would.
pub async fn are_allowed(needed: usize, broker: &Broker) -> bool {
    // The connection's own inbox is one.
    let _held = Vec::from_iter((1..needed).map(|_| broker.subscribe(&broker.new_inbox(), None)));
    // A refusal comes ahead of any answer to this, and of its denial.
    broker.stream_names(&broker.new_inbox()).await.ok();
    !broker.is_oversubscribed()
}
