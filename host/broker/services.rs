//! Handlers' requests to NATS services.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::link::Unanswered;
use super::{Broker, StreamInfo};
use crate::model::{Blocker, NoReply, Requester, ServiceReply, ServiceRequest, headers, subject};

/// How long a stream that someone else has made may go unnoticed.
const STREAMS_LAST: Duration = Duration::from_secs(10);

type Streams = Arc<[StreamInfo]>;

pub struct Asker {
    broker: Broker,
    /// By grant: the streams that would answer some of its subjects, and when to look again.
    streams: Mutex<HashMap<String, (Streams, Instant)>>,
}

impl StreamInfo {
    /// Whether it would store a request on some subject of its own, and confirm that in place of a
    /// service. With `no_ack` it only listens in, which is how requests are recorded on purpose.
    pub fn answers_requests(&self) -> bool {
        !self.config.is_on("no_ack")
    }
}

impl Asker {
    pub fn new(broker: Broker) -> Self {
        Self { broker, streams: Mutex::default() }
    }

    /// One request renews an old list. The others use it meanwhile, and also if JetStream is down.
    async fn streams_under(&self, grant: &str) -> Result<Streams, Blocker> {
        let (now, mut old) = (Instant::now(), None);
        if let Some((known, renew_at)) = self.streams.lock().get_mut(grant) {
            if now < *renew_at {
                return Ok(known.clone());
            }
            *renew_at = now + STREAMS_LAST;
            old = Some(known.clone());
        }
        let found = match self.find_streams(grant).await {
            Ok(found) => found,
            Err(blocker) => return old.ok_or(blocker),
        };
        self.streams.lock().insert(grant.into(), (found.clone(), now + STREAMS_LAST));
        Ok(found)
    }

    async fn find_streams(&self, grant: &str) -> Result<Streams, Blocker> {
        let mut found = Vec::new();
        for name in self.broker.stream_names(grant).await? {
            found.extend(self.broker.stream(&name).await?.filter(StreamInfo::answers_requests));
        }
        Ok(found.into())
    }
}

#[async_trait]
impl Requester for Asker {
    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, NoReply> {
        let ServiceRequest { message, grant, timeout } = request;
        let until = Instant::now() + timeout;
        let streams = timeout_at(until, self.streams_under(&grant)).await;
        let streams = streams
            .map_err(|_| NoReply::Broker("JetStream did not list its streams in time".into()))?
            .map_err(|blocker| NoReply::Broker(blocker.detail))?;
        let stores = |it: &&StreamInfo| subject::any_covers(&it.config.subjects, &message.subject);
        if let Some(stream) = streams.iter().find(stores) {
            return Err(NoReply::Stream(stream.config.name.clone()));
        }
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
