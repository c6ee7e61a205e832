//! HTTP that sends nothing, and gives the answers that it was handed.

use async_trait::async_trait;
use parking_lot::Mutex;

use super::difference::{self, Change};
use crate::config::cases::Exchange;
use crate::model::{CapabilityError, Http, HttpRequest, HttpResponse};

#[derive(Default)]
pub struct Canned(Mutex<Record>);

#[derive(Default)]
pub struct Record {
    /// Each is used once.
    pub unused: Vec<Exchange>,
    /// The first request that had no answer here.
    pub unanswered: Option<HttpRequest>,
    /// How requests differed from those expected.
    pub changes: Vec<Change>,
}

impl Canned {
    pub fn new(exchanges: Vec<Exchange>) -> Self {
        Self(Mutex::new(Record { unused: exchanges, ..Record::default() }))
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
        let Some(index) = record.unused.iter().position(is_it) else {
            record.unanswered.get_or_insert(request);
            return Err(CapabilityError::Unavailable(
                "this is a rehearsal, so the request was not sent".into(),
            ));
        };
        let exchange = record.unused.remove(index);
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
