//! A guest's calls to the world: each is checked against the grants and the call's allowance.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::bodies::Bodies;
use super::budget::{Charge, Claim, Need};
use super::requests::Occasion;
use super::transcript::Transcript;
use super::watchdog::Watchdog;
use super::{Grants, Handler};
use crate::config::Allow;
use crate::model::{
    CapabilityError, Header, HostFault, HttpRequest, HttpResponse, KvEntry, KvExpect, Mask,
    Message, Reach, SizeLimits, subject,
};

const MAX_KV_CALLS: u32 = 10_000;
const MAX_HTTP_CALLS: u32 = 1_000;
const MAX_REQUESTS: u32 = 1_000;
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// Shared by a sandbox, its instance and the HTTP requests that run beside the guest.
pub struct Calls {
    pub handler: Arc<Handler>,
    pub transcript: Transcript,
    pub watchdog: Watchdog,
    pub claim: Claim,
    pub(super) grants: Grants,
    spent: Mutex<Spent>,
}

#[derive(Default)]
struct Spent {
    trace: Vec<Header>,
    kv_calls: u32,
    http_calls: u32,
    requests: u32,
    /// Only in a pipeline with `allow.request`.
    occasion: Option<Occasion>,
    has_written: bool,
    /// By the call's own time.
    kv_waiting_since: Option<Duration>,
    kv_outage: Option<String>,
}

impl Calls {
    pub fn new(handler: Arc<Handler>, grants: Grants) -> Arc<Self> {
        let transcript = Transcript::new(handler.clone());
        let (watchdog, spent) = Default::default();
        let claim = Claim::new(handler.budget.clone(), handler.waits.clone());
        Arc::new(Self { handler, transcript, watchdog, claim, grants, spent })
    }

    /// Parts from any request that a dropped instance left running, so that it cannot touch the
    /// next call.
    pub fn detach(self: &mut Arc<Self>) {
        if Arc::strong_count(self) > 1 {
            *self = Self::new(self.handler.clone(), self.grants.clone());
        }
    }

    pub fn begin_call(&self, messages: &[Arc<Message>], trace: &[Header], sizes: &Arc<SizeLimits>) {
        let may_ask = !self.handler.settings.allow.request.is_empty();
        let occasion = may_ask.then(|| Occasion::of(messages, sizes));
        *self.spent.lock() = Spent { trace: trace.to_vec(), occasion, ..Spent::default() };
    }

    /// With the call's trace.
    pub(super) fn occasion(&self) -> (Occasion, Vec<Header>) {
        let spent = self.spent.lock();
        (spent.occasion.clone().unwrap_or_default(), spent.trace.clone())
    }

    pub(super) fn spend_request(&self) -> Result<(), CapabilityError> {
        spend(&mut self.spent.lock().requests, MAX_REQUESTS, "NATS requests")
    }

    pub fn clock(&self) -> Option<Timestamp> {
        self.grants.clock
    }

    /// The call's time stands still meanwhile.
    pub async fn wait_for_memory(&self, charge: &Charge, need: Need) -> Result<(), HostFault> {
        let _pause = self.watchdog.pause();
        self.claim.take(charge, need).await
    }

    /// Whether this call has used a bucket or a database, or sent a request.
    pub fn has_reached_out(&self) -> bool {
        if self.grants.sql.as_ref().is_some_and(|sql| sql.has_queried()) {
            return true;
        }
        let spent = self.spent.lock();
        spent.kv_calls + spent.http_calls + spent.requests > 0
    }

    /// The same, without what leaves no trace: reads of a bucket, and SQL, which a failure undoes.
    pub fn has_acted(&self) -> bool {
        let spent = self.spent.lock();
        spent.has_written || spent.http_calls + spent.requests > 0
    }

    /// Why the host's own KV let this call down, if it did: it failed, or the call's time ran out
    /// in a long wait for it.
    pub fn kv_outage(&self) -> Option<String> {
        let spent = self.spent.lock();
        let long = (self.handler.settings.limits.timeout.0 / 2).min(Duration::from_secs(1));
        let hung = spent.kv_waiting_since.filter(|since| self.watchdog.elapsed() >= *since + long);
        spent.kv_outage.clone().or(hung.map(|_| "the key-value store did not answer".into()))
    }

    pub async fn kv_get(
        &self,
        bucket: &str,
        key: &str,
    ) -> Result<Option<KvEntry>, CapabilityError> {
        self.kv(bucket, key, self.grants.kv.get(bucket, key)).await
    }

    pub async fn kv_write(
        &self,
        bucket: &str,
        key: &str,
        value: Option<Vec<u8>>,
        expect: KvExpect,
    ) -> Result<u64, CapabilityError> {
        let _charge = self.handler.budget.charge_if_large(value.as_ref().map_or(0, Vec::len));
        let write = self.grants.kv.write(bucket, key, value.map(Bytes::from), expect);
        let result = self.kv(bucket, key, self.fenced(write)).await;
        let may_be_stored = matches!(result, Ok(_) | Err(CapabilityError::Unavailable(_)));
        self.spent.lock().has_written |= may_be_stored;
        result
    }

    async fn kv<T>(
        &self,
        bucket: &str,
        key: &str,
        operation: impl Future<Output = Result<T, CapabilityError>>,
    ) -> Result<T, CapabilityError> {
        if !self.handler.settings.allow.has_bucket(bucket) {
            return Err(self.deny("bucket", "kv", bucket));
        }
        check_key(key, self.transcript.mask())?;
        spend(&mut self.spent.lock().kv_calls, MAX_KV_CALLS, "key-value calls")?;
        self.spent.lock().kv_waiting_since = Some(self.watchdog.elapsed());
        let result = operation.await;
        let mut spent = self.spent.lock();
        spent.kv_waiting_since = None;
        if let Err(CapabilityError::Unavailable(reason)) = &result {
            spent.kv_outage = Some(reason.clone());
        }
        result
    }

    /// How far the grants let a request to this URL reach.
    pub fn reach(&self, url: &str) -> Result<(Url, Reach), CapabilityError> {
        let invalid = |problem: String| CapabilityError::Invalid(problem);
        if url.len() > 64 << 10 {
            return Err(invalid("the URL is longer than 64 KiB".into()));
        }
        let url =
            Url::parse(url).map_err(|error| invalid(format!("the URL is invalid: {error}")))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid("the URL must begin with http:// or https://".into()));
        }
        match self.handler.settings.allow.reach(&url) {
            Some(reach) => Ok((url, reach)),
            None => Err(self.deny("origin", "http", &url.origin().ascii_serialization())),
        }
    }

    /// Must run inside [`Self::spawn_request`].
    pub async fn http(
        &self,
        method: String,
        written_url: &str,
        mut headers: Vec<Header>,
        body: Bytes,
        bodies: &Arc<Bodies>,
    ) -> Result<HttpResponse, CapabilityError> {
        let (url, reach) = self.reach(written_url)?;
        crate::model::headers::add_trace(&mut headers, &self.spent.lock().trace);
        let origin = || {
            Url::parse(written_url).map(|it| it.origin().ascii_serialization()).unwrap_or_default()
        };
        if body.len() > MAX_BODY_BYTES {
            return Err(CapabilityError::Invalid(
                "the request's body is larger than 16 MiB".into(),
            ));
        }
        spend(&mut self.spent.lock().http_calls, MAX_HTTP_CALLS, "HTTP requests")?;
        let request = HttpRequest {
            method,
            url,
            headers,
            body,
            reach,
            max_response_bytes: MAX_BODY_BYTES,
            room: Some(bodies.clone()),
        };
        let limit = self.handler.settings.limits.http_timeout;
        match self.fenced(bodies.within(limit.0, self.grants.http.send(request))).await {
            Some(Err(CapabilityError::Denied(why))) => {
                Err(self.deny(&format!("{why}, so"), "http", &origin()))
            }
            Some(Err(CapabilityError::Unavailable(why))) if bodies.has_waited() => {
                let fault = format!("an answer broke off while it waited for memory: {why}");
                self.watchdog.abort(HostFault(fault)).await
            }
            Some(result) => result,
            None => Err(CapabilityError::Unavailable(format!(
                "{} did not answer within {limit}",
                origin()
            ))),
        }
    }

    /// Starts a request on the HTTP threads. Dropping the result cancels it.
    pub fn spawn_request<F, R>(
        self: &Arc<Self>,
        request: R,
    ) -> impl Future<Output = F::Output> + use<F, R>
    where
        R: FnOnce(Arc<Self>) -> F,
        F: Future<Output: Send> + Send + 'static,
    {
        let (request, calls) = (request(self.clone()), self.clone());
        // From the answer until a guest thread takes it, the call waits for a core.
        let task = async move { (request.await, calls.watchdog.pause()) };
        let (task, calls) =
            (AbortOnDropHandle::new(self.handler.share.http.spawn(task)), self.clone());
        async move {
            match task.await {
                Ok((answer, _pause)) => answer,
                Err(error) => {
                    let fault = format!("the host could not finish a request: {error}");
                    calls.watchdog.abort(HostFault(fault)).await
                }
            }
        }
    }

    /// Checks the fence before every poll, so also after each wait on the way out, such as for a
    /// name or a connection.
    pub(super) async fn fenced<T>(&self, effect: impl Future<Output = T>) -> T {
        let result = {
            let mut effect = pin!(effect);
            poll_fn(|context| match self.grants.fence.is_open() {
                true => effect.as_mut().poll(context).map(Ok),
                false => Poll::Ready(Err("this host no longer holds the pipeline's leader lease")),
            })
            .await
        };
        match result {
            Ok(result) => result,
            Err(reason) => self.watchdog.abort(HostFault(reason.into())).await,
        }
    }

    pub fn deny(&self, what: &str, key: &str, value: &str) -> CapabilityError {
        let value = self.transcript.mask().head(value, 300);
        let fix = Allow::how_to_grant(&self.handler.settings.pipeline, key, &value);
        let denial = format!("{what} `{value}` is denied; {fix}");
        self.transcript.deny(&denial);
        CapabilityError::Denied(denial)
    }
}

fn spend(spent: &mut u32, most: u32, what: &str) -> Result<(), CapabilityError> {
    if *spent >= most {
        return Err(CapabilityError::Other(format!("one call may make at most {most} {what}")));
    }
    *spent += 1;
    Ok(())
}

fn check_key(key: &str, mask: &Mask) -> Result<(), CapabilityError> {
    let invalid = |fix| {
        CapabilityError::Invalid(format!("{:?} is not a valid key: {fix}", mask.head(key, 100)))
    };
    subject::validate_key(key).map_err(invalid)
}
