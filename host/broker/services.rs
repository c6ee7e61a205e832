//! Handlers' requests to NATS services.

use async_trait::async_trait;
use tokio::time::{Instant, timeout_at};

use super::Broker;
use super::link::Unanswered;
use super::stream_guard::StreamGuard;
use crate::model::{NoReply, Requester, ServiceReply, ServiceRequest, headers};

pub struct Asker {
    broker: Broker,
    guard: StreamGuard,
}

impl Asker {
    /// Its background work runs on the caller's runtime.
    pub fn new(broker: Broker) -> Self {
        Self { guard: StreamGuard::new(broker.clone()), broker }
    }
}

#[async_trait]
impl Requester for Asker {
    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, NoReply> {
        let ServiceRequest { message, grant, timeout } = request;
        let until = Instant::now() + timeout;
        timeout_at(until, self.guard.admit(&grant, &message.subject))
            .await
            .map_err(|_| NoReply::Broker("JetStream did not list its streams in time".into()))??;
        let reply = self.broker.0.pool.bulk.ask_service(&message).next(until).await;
        let reply = reply.map_err(|why| match why {
            Unanswered::NoResponders => NoReply::NoResponders,
            Unanswered::TimedOut => NoReply::Timeout,
            Unanswered::Unfit(why) => NoReply::Invalid(why),
            Unanswered::Because(blocker) => NoReply::Broker(blocker.detail),
        })?;
        let headers = headers::parse(&reply.header_block)
            .map_err(|problem| NoReply::Invalid(format!("the reply is malformed: {problem}")))?;
        Ok(ServiceReply { headers, payload: reply.payload.into() })
    }
}
