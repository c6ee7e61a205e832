//! How much a pipeline's stores hold.

use futures_util::future::OptionFuture;
use serde::Serialize;

use super::StoreKind;
use crate::broker::{Broker, StreamInfo};
use crate::config::Pipeline;
use crate::model::Namespace;

/// A figure is absent where the pipeline has no such store, or the broker does not say.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Figures {
    /// Set, and not yet published or run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timers: Option<u64>,
    /// Those of them whose time has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timers_due: Option<u64>,
    /// Records, including those that no longer have a value and wait to be swept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_keys: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_bytes: Option<u64>,
    #[serde(skip)]
    pub fills: [Option<Fill>; 2],
}

/// Of a store that has a size.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    pub kind: StoreKind,
    /// 1 when it blocks its pipeline.
    pub share: f64,
}

impl Figures {
    pub async fn of(
        broker: &Broker,
        namespace: &Namespace,
        name: &str,
        pipeline: &Pipeline,
    ) -> Self {
        let stream = async |kind: StoreKind| match kind.is_used_by(pipeline) {
            true => broker.stream(&kind.stream(namespace, name)).await.ok().flatten(),
            false => None,
        };
        let timer_stream = namespace.timer_stream(name);
        let due = OptionFuture::from(pipeline.timers.map(|_| broker.consumer(&timer_stream, name)));
        let (state, timers, due) =
            tokio::join!(stream(StoreKind::State), stream(StoreKind::Timers), due);
        let fill = |kind, stream: &Option<StreamInfo>| {
            let stream = stream.as_ref()?;
            let (used, room) = (stream.state.bytes as f64, stream.room()? as f64);
            Some(Fill { kind, share: used / (used + room) })
        };
        Self {
            timers: timers.as_ref().map(|it| it.state.messages),
            timers_due: due.and_then(Result::ok).flatten().map(|it| it.backlog + it.unacked),
            state_keys: state.as_ref().map(|it| it.state.messages),
            state_bytes: state.as_ref().map(|it| it.state.bytes),
            fills: [fill(StoreKind::State, &state), fill(StoreKind::Timers, &timers)],
        }
    }

    /// For each store that is nine tenths full.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.fills.into_iter().flatten().filter(|it| it.share >= 0.9).map(|Fill { kind, share }| {
            format!("its store of {kind} is {:.0}% full; raise `{kind}.max_bytes`", share * 100.0)
        })
    }
}
