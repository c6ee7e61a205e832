//! Makes a pipeline's stores, and sees that they stay what they were.

use futures_util::future::{join_all, try_join_all};

use super::plan::Planned;
use super::prepare_consumers::Reader;
use super::stores::{self, ORDER_KEY, SCHEDULES_LEVEL, StoreKind, StoreSpec};
use super::{Pass, Provisioner, Resource, Visit, not_ready};
use crate::broker::resources::OWNER;
use crate::broker::{ConsumerInfo, StreamInfo};
use crate::config::Pipeline;
use crate::model::{Blocker, BlockerKind};

/// Empty for a pipeline with neither state nor timers.
#[derive(Clone, Debug, Default)]
pub struct Stores {
    streams: Vec<(StoreSpec, StreamInfo)>,
    /// The consumer of the timers that are due.
    pub timers: Option<ConsumerInfo>,
}

impl Stores {
    pub fn timer_room(&self) -> Option<u64> {
        self.streams.iter().find(|(store, _)| store.kind == StoreKind::Timers)?.1.room()
    }
}

impl Provisioner {
    /// The stores as they are now, unless a part of them is gone or is another.
    pub async fn observe_stores(&self, known: &Stores) -> Result<Option<Stores>, Blocker> {
        let streams = try_join_all(known.streams.iter().map(async |(store, before)| {
            let now = self.broker.stream(&before.config.name).await?;
            let same = now.filter(|now| now.created == before.created);
            same.iter().try_for_each(|it| check_live(store, it))?;
            Ok::<_, Blocker>(same.map(|now| (store.clone(), now)))
        }));
        let Some(streams) = streams.await?.into_iter().collect() else { return Ok(None) };
        let Some(before) = &known.timers else { return Ok(Some(Stores { streams, timers: None })) };
        let now = self.broker.consumer(&before.stream_name, &before.name).await?;
        let same = now.filter(|now| now.created == before.created && now.config == before.config);
        Ok(same.map(|now| Stores { streams, timers: Some(now) }))
    }
}

fn check_live(store: &StoreSpec, stream: &StreamInfo) -> Result<(), Blocker> {
    if !stream.has_leader() {
        let name = &stream.config.name;
        return Err(BlockerKind::Broker.because(format!("stream {name} has no leader")));
    }
    store.check_settings(&stream.config)
}

impl Visit<'_> {
    /// Refuses the stores among these that are not fit to use.
    pub(super) async fn guard_stores(
        &self,
        plan: &mut [Planned],
        pass: Pass,
    ) -> Result<(), Blocker> {
        let open = plan.iter_mut().filter(|it| it.refusal.is_none() && it.spec.store.is_some());
        let each = join_all(open.map(async |planned| {
            match self.guard_store(planned, pass).await {
                Err(blocker) if blocker.kind == BlockerKind::Broker => return Err(blocker),
                result => planned.refusal = result.err(),
            }
            Ok(())
        }));
        each.await.into_iter().collect()
    }

    async fn guard_store(&self, planned: &mut Planned, pass: Pass) -> Result<(), Blocker> {
        let Some(store) = planned.spec.store.clone() else { return Ok(()) };
        let namespace = &self.config.namespace;
        let lacks_schedules = planned.live.as_ref().is_none_or(|it| !it.config.has_schedules());
        if store.kind == StoreKind::Timers
            && lacks_schedules
            && self.account().await?.api_level().is_some_and(|it| it < SCHEDULES_LEVEL)
        {
            let is_here = !self.broker.may_be_beyond_leaf();
            return Err(store.too_old(is_here.then(|| self.broker.version())));
        }
        let history = store.history(self.broker, namespace).await?;
        if history.is_some() && planned.live.is_none() {
            // Another host may have made both since the stream was looked for.
            self.forget(&Resource::Stream(store.stream(namespace)));
            planned.live = self.stream(&store.stream(namespace)).await?;
        }
        if pass != Pass::Remake(store.kind) {
            store.check_survival(namespace, planned.live.as_ref(), history.as_ref())?;
        }
        let Some(live) = planned.live.clone() else { return Ok(()) };
        store.check_key(&live, history.as_ref())?;
        let may_edit = self.config.provision && live.config.metadata.contains_key(OWNER);
        if let Some(key) = store.key.as_ref().filter(|_| may_edit && pass == Pass::Start)
            && live.config.metadata.get(ORDER_KEY) != Some(key)
        {
            planned.spec.config = planned.outcome().config;
            planned.spec.config.metadata.insert(ORDER_KEY.into(), key.clone());
            planned.changes.push(format!("its order key to `{key}`"));
        }
        check_live(&store, &planned.outcome())
    }

    /// Comes after their streams have been planned and made.
    pub(super) async fn prepare_stores(
        &self,
        name: &str,
        pipeline: &Pipeline,
    ) -> Result<Stores, Blocker> {
        let streams = StoreSpec::all_of(name, pipeline).map(async |store| {
            let stream = self.accept_store(&store).await?;
            Ok::<_, Blocker>((store, stream))
        });
        let streams = try_join_all(streams).await?;
        let reader = self.timer_reader(name, pipeline);
        let step = self.plan_reader(reader.as_ref()).await;
        Ok(Stores { streams, timers: self.prepare_reader(reader.as_ref(), step).await? })
    }

    pub(super) fn timer_reader(&self, name: &str, pipeline: &Pipeline) -> Option<Reader> {
        pipeline.timers.map(|_| Reader {
            stream: self.config.namespace.timer_stream(name),
            settings: stores::timer_reader(self.config, name, pipeline),
            check: Some(stores::check_timer_reader),
        })
    }

    /// For a command that writes to a store. Under [`Pass::Remake`] it also makes one that has gone,
    /// which the hosts go on refusing until it is accepted.
    pub async fn make_store(&self, store: &StoreSpec, pass: Pass) -> Result<(), Blocker> {
        let namespace = &self.config.namespace;
        let needed = [store.stream(namespace), super::bucket_stream(&namespace.control_bucket())];
        let plan = self.plan_streams(Some(&store.pipeline), pass).await?;
        for planned in plan.iter().filter(|it| needed.contains(&it.spec.config.name)) {
            self.apply(planned.step()?).await?;
        }
        Ok(())
    }

    /// Has every host take the stream that is there now for the store.
    pub async fn accept_store(&self, store: &StoreSpec) -> Result<StreamInfo, Blocker> {
        let (broker, namespace) = (self.broker, &self.config.namespace);
        let stream = self.stream(&store.stream(namespace)).await?.ok_or_else(not_ready)?;
        // An older server takes settings that it does not know, and leaves them out.
        check_live(store, &stream)?;
        let known = store.history(broker, namespace).await?;
        store.remember(broker, namespace, &stream, known).await.map(|()| stream)
    }
}
