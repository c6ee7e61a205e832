//! The host's side of `caddis:handler/requests`.

use std::sync::Arc;

use super::bindings::{headers_in, headers_out, requests, types};
use super::bodies::Bodies;
use super::calls::{Calls, MAX_BODY_BYTES};
use super::outputs::{add_trace_if, next_hop};
use super::state::State;
use crate::model::headers::{self, HOPS};
use crate::model::{
    CapabilityError, Header, Message, NoReply, Route, ServiceReply, ServiceRequest, SizeLimits,
    Write, subject,
};

/// What a call's requests need to know of it.
#[derive(Clone, Default)]
pub struct Occasion {
    /// The most that any of its messages has made.
    hops: u32,
    sizes: Arc<SizeLimits>,
}

impl Occasion {
    pub fn of(messages: &[Arc<Message>], sizes: &Arc<SizeLimits>) -> Self {
        Self { hops: messages.iter().map(|it| it.hops()).max().unwrap_or(0), sizes: sizes.clone() }
    }
}

impl requests::Host for State {
    async fn send(
        &mut self,
        subject: String,
        headers: Vec<types::Header>,
        payload: Vec<u8>,
    ) -> Result<requests::Reply, requests::Error> {
        let message = Write::new(subject, headers_out(headers), payload.into(), Route::Stored);
        let bodies = self.last_answer.insert(Bodies::new(&self.calls));
        let request = self.calls.admit_request(message)?;
        bodies.count(request.message.weight());
        let asking = self.calls.spawn_request(|calls| {
            let bodies = bodies.clone();
            async move {
                let reply = calls.ask(request).await?;
                bodies.count(reply.payload.len() + headers::weight(&reply.headers));
                Ok::<_, CapabilityError>(reply)
            }
        });
        let ServiceReply { headers, payload } = asking.await?;
        Ok(requests::Reply { headers: headers_in(headers), payload })
    }
}

impl Calls {
    fn admit_request(&self, mut message: Write) -> Result<ServiceRequest, CapabilityError> {
        let settings = &self.handler.settings;
        let invalid = |problem: &str| CapabilityError::Invalid(problem.into());
        subject::validate(&message.subject)
            .map_err(|problem| invalid(&format!("the subject is invalid: {problem}")))?;
        let grant = self.grant_for(&message.subject)?.to_owned();
        message.headers.retain(|header| !headers::is_hosts(&header.name));
        message.headers.iter().try_for_each(Header::validate).map_err(invalid)?;

        let (Occasion { hops, sizes }, trace) = self.occasion();
        let hops = next_hop(hops, &settings.limits).map_err(|(_, reason)| invalid(&reason))?;
        message.headers.push(Header::new(HOPS, hops.to_string()));
        let sizes =
            SizeLimits { max_payload: sizes.max_payload.min(MAX_BODY_BYTES), streams: Vec::new() };
        if message.size() > MAX_BODY_BYTES {
            return Err(invalid("the request is larger than 16 MiB"));
        }
        sizes.check(&message).map_err(|problem| invalid(&problem))?;
        add_trace_if(&mut message, &trace, |message| sizes.check(message).is_ok());
        self.spend_request()?;
        Ok(ServiceRequest { message, grant, timeout: settings.limits.request_timeout.0 })
    }

    fn grant_for(&self, asked: &str) -> Result<&str, CapabilityError> {
        let settings = &self.handler.settings;
        if subject::is_reserved(asked, &settings.reserved) {
            return Err(self.forbid(asked, "it belongs to NATS or to Caddis"));
        }
        if let Some(barred) = settings.barred.iter().find(|it| subject::covers(&it.filter, asked)) {
            return Err(self.forbid(asked, &barred.reason));
        }
        let grant = settings.allow.request.iter().find(|grant| subject::covers(grant, asked));
        grant.map(|grant| &**grant).ok_or_else(|| self.deny("a request on", "request", asked))
    }

    /// A denial that no grant would lift.
    fn forbid(&self, subject: &str, reason: &str) -> CapabilityError {
        let subject = self.transcript.mask().head(subject, 300);
        let denial = format!("a request on `{subject}` is denied: {reason}");
        self.transcript.deny(&denial);
        CapabilityError::Denied(denial)
    }

    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, CapabilityError> {
        let (subject, limits) = (request.message.subject.clone(), &self.handler.settings.limits);
        let reply = self.fenced(self.grants.requests.ask(request)).await;
        let reply = reply.map_err(|why| match why {
            NoReply::NoResponders => CapabilityError::Unavailable("no service listens".into()),
            NoReply::Timeout => CapabilityError::Unavailable(format!(
                "no service answered within {}",
                limits.request_timeout
            )),
            NoReply::Broker(why) => CapabilityError::Unavailable(why),
            NoReply::Stream(name) => self.forbid(&subject, &crate::config::stored_by(&name)),
            NoReply::Invalid(why) => CapabilityError::Invalid(why),
        })?;
        if reply.payload.len() + headers::weight(&reply.headers) > MAX_BODY_BYTES {
            return Err(CapabilityError::Invalid("the reply is larger than 16 MiB".into()));
        }
        Ok(reply)
    }
}
