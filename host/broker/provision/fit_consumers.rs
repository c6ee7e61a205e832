//! Fits consumers to the limits of their stream, the account and the server.

use super::account::Account;
use super::{Visit, refusal};
use crate::broker::StreamInfo;
use crate::broker::resources::{ConsumerConfig, limit};
use crate::config::{Mode, Retention};
use crate::model::{Blocker, BlockerKind, subject, text};

impl Visit<'_> {
    /// Lowers what is over a limit, unless the file states it for `pipeline`. Returns a caution.
    pub(super) async fn fit_consumer(
        &self,
        settings: &mut ConsumerConfig,
        stream: &StreamInfo,
        pipeline: Option<&str>,
    ) -> Result<Option<String>, Blocker> {
        let (name, limits) = (&stream.config.name, stream.config.consumer_limits());
        let is_stated = pipeline.is_some_and(|it| self.config.states(it, "max_ack_pending"));
        if limits.inactive_threshold > 0 {
            settings.inactive_threshold =
                settings.inactive_threshold.min(limits.inactive_threshold);
        }
        let account = self.account().await?;
        let tier = account.tier(stream.config.num_replicas);
        let ceilings = [
            (limits.max_ack_pending, format!("stream {name}")),
            (tier.map_or(0, |tier| tier.limits.max_ack_pending), "the account".into()),
        ];
        let asked = settings.max_ack_pending;
        if let Some((most, owner)) = ceilings.iter().filter(|it| (1..asked).contains(&it.0)).min() {
            if let Some(pipeline) = pipeline.filter(|_| is_stated) {
                return Err(BlockerKind::Conflict.because(format!(
                    "pipelines.{pipeline}.max_ack_pending is {asked}, and {owner} allows {most}; \
                     set `max_ack_pending = {most}`, or remove the key"
                )));
            }
            settings.max_ack_pending = *most;
        }
        // The server tells its limit only once the stream exists, so `check` may have passed
        // without it. That is why even a stated value gives way here.
        while self.config.provision
            && let Some(error) = self.broker.try_consumer(name, settings).await?
        {
            let lower = error.pending_limit().filter(|most| *most < settings.max_ack_pending);
            let action = || format!("have consumer `{}` of stream {name}", settings.name);
            settings.max_ack_pending = lower.ok_or_else(|| refusal(&action(), &error))?;
        }
        let most = settings.max_ack_pending;
        Ok((is_stated && most < asked)
            .then(|| format!("the server allows a max_ack_pending of {most}, and not {asked}")))
    }

    /// A work queue gives each subject to one consumer.
    pub(super) async fn check_rivals(
        &self,
        settings: &ConsumerConfig,
        stream: &StreamInfo,
    ) -> Result<(), Blocker> {
        let name = &stream.config.name;
        if stream.config.retention != Retention::Workqueue {
            return Ok(());
        }
        let overlaps = |filters: &[String]| subject::any_overlap(filters, &settings.filters());
        let refuse = |rival: &str, fix: &str| {
            Err(BlockerKind::Conflict.because(format!(
                "consumer `{}` cannot read work queue {name}, since a work queue allows one \
                 consumer for each subject, and `{rival}` reads some of the same subjects; {fix}",
                settings.name
            )))
        };
        // The file's own consumers will have the file's subjects, whatever they have now.
        let own = self
            .config
            .consumers()
            .filter(|(_, it)| *it.stream == **name && it.mode == Mode::Durable);
        let own: Vec<ConsumerConfig> = own
            .map(|(name, pipeline)| self.spec(name, pipeline).settings(pipeline.start))
            .collect();
        let mut earlier = own.iter().take_while(|other| other.name != settings.name);
        if let Some(rival) = earlier.find(|other| overlaps(&other.filters())) {
            return refuse(&rival.name, "give their pipelines separate `subjects`");
        }
        if !self.config.provision {
            return Ok(());
        }
        for rival in self.consumers_of(name).await?.unwrap_or_default().iter() {
            let is_exempt = ["direct", "sourcing"]
                .iter()
                .any(|it| rival.config.rest.get(*it) == Some(&true.into()));
            if !is_exempt
                && own.iter().all(|it| it.name != rival.name)
                && overlaps(&rival.config.filters())
            {
                let fix = format!(
                    "if nothing uses that one any more, delete it with `nats consumer rm {name} {}`. \
                     The work queue keeps every unfinished job",
                    rival.name
                );
                return refuse(&rival.name, &fix);
            }
        }
        Ok(())
    }
}

/// Refuses more new consumers than the stream may have. Both limits count one stream's consumers.
pub fn count_consumers(stream: &StreamInfo, new: usize, account: &Account) -> Result<(), Blocker> {
    let (config, present) = (&stream.config, stream.state.consumer_count as usize);
    let own = config.rest.get("max_consumers").and_then(|most| most.as_i64()).unwrap_or(0);
    let tier = account.tier(config.num_replicas).map_or(0, |tier| tier.limits.max_consumers);
    let limits = [(own, "its own"), (tier, "the account's")];
    let lowest = limits.into_iter().filter_map(|(most, owner)| Some((limit(most)?, owner))).min();
    match lowest {
        Some((most, owner)) if present + new > most => Err(BlockerKind::Conflict.because(format!(
            "stream {} may have {} and has {present}, but this file needs {new} more; raise {owner} max_consumers to {}",
            config.name,
            text::count(most, "consumer"),
            present + new
        ))),
        _ => Ok(()),
    }
}
