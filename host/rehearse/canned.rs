//! Stands in for HTTP and NATS services: it sends nothing, and gives the answers that it was handed.

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::difference::{self, Change};
use crate::config::cases::{Exchange, ServiceExchange, Step};
use crate::model::{
    CapabilityError, Header, Http, HttpRequest, HttpResponse, NoReply, Requester, ServiceReply,
    ServiceRequest, Write,
};

const NOT_SENT: &str = "this is a test run, so the request was not sent";

#[derive(Default)]
pub struct Canned(Mutex<Record>);

#[derive(Default)]
pub struct Record {
    /// Each is used once.
    http: Vec<Exchange>,
    requests: Vec<ServiceExchange>,
    /// The first request that had no answer here.
    pub unanswered: Option<Unsent>,
    /// How requests differed from those expected.
    pub changes: Vec<Change>,
}

pub struct Unsent {
    /// Its method and URL, or its subject. Either may hold a secret.
    pub name: String,
    pub is_http: bool,
    pub headers: Vec<Header>,
    pub body: Bytes,
}

impl Record {
    /// The URLs and subjects whose answers nothing asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        let urls = self.http.iter().map(|it| it.url.as_str());
        urls.chain(self.requests.iter().map(|it| &*it.subject))
    }
}

impl Canned {
    pub fn new(step: &Step) -> Self {
        let (http, requests) = (step.http.clone(), step.requests.clone());
        Self(Mutex::new(Record { http, requests, ..Record::default() }))
    }

    pub fn take_record(&self) -> Record {
        std::mem::take(&mut self.0.lock())
    }
}

#[async_trait]
impl Http for Canned {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, CapabilityError> {
        let record = &mut *self.0.lock();
        let is_it = |exchange: &Exchange| {
            exchange.url == request.url
                && exchange
                    .method
                    .as_ref()
                    .is_none_or(|method| method.eq_ignore_ascii_case(&request.method))
        };
        let name = request.to_string();
        let Some(index) = record.http.iter().position(is_it) else {
            let HttpRequest { headers, body, .. } = request;
            record.unanswered.get_or_insert(Unsent { name, is_http: true, headers, body });
            return Err(CapabilityError::Unavailable(NOT_SENT.into()));
        };
        let exchange = record.http.remove(index);
        record.changes.extend(difference::of_part(
            &name,
            &exchange.request,
            &request.headers,
            &request.body,
        ));
        if exchange.no_answer {
            return Err(CapabilityError::Unavailable("no answer came".into()));
        }
        Ok(HttpResponse {
            status: exchange.status.and_then(|status| status.try_into().ok()).unwrap_or(200),
            headers: exchange.response.headers(),
            body: exchange.response.body.unwrap_or_default(),
        })
    }
}

#[async_trait]
impl Requester for Canned {
    async fn ask(&self, request: ServiceRequest) -> Result<ServiceReply, NoReply> {
        let record = &mut *self.0.lock();
        let Write { subject: name, headers, payload: body, .. } = request.message;
        let Some(index) = record.requests.iter().position(|it| it.subject == name) else {
            record.unanswered.get_or_insert(Unsent { name, is_http: false, headers, body });
            return Err(NoReply::Broker(NOT_SENT.into()));
        };
        let ServiceExchange { request, reply, no_answer, .. } = record.requests.remove(index);
        record.changes.extend(difference::of_part(&name, &request, &headers, &body));
        if no_answer {
            return Err(NoReply::Timeout);
        }
        Ok(ServiceReply { headers: reply.headers(), payload: reply.body.unwrap_or_default() })
    }
}
