//! A guest's calls to the world: each is checked against the grants and the call's allowance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use url::Url;

use super::transcript::Transcript;
use super::{Grants, Handler};
use crate::config::Allow;
use crate::model::{
    CapabilityError, Header, HttpRequest, HttpResponse, KvEntry, KvExpect, Mask, Reach, subject,
};

const MAX_KV_CALLS: u32 = 10_000;
const MAX_HTTP_CALLS: u32 = 1_000;
pub const MAX_BODY_BYTES: usize = 16 << 20;

/// Clones share the counts, since `wasi:http` requests run beside the guest.
#[derive(Clone)]
pub struct Calls {
    handler: Arc<Handler>,
    grants: Grants,
    transcript: Transcript,
    spent: Arc<Mutex<Spent>>,
}

#[derive(Default)]
struct Spent {
    trace: Vec<Header>,
    kv_calls: u32,
    http_calls: u32,
    kv_waiting_since: Option<Instant>,
    kv_outage: Option<String>,
}

impl Calls {
    pub fn new(handler: Arc<Handler>, grants: Grants, transcript: Transcript) -> Self {
        Self { handler, grants, transcript, spent: Arc::default() }
    }

    pub fn begin_call(&self, trace: &[Header]) {
        *self.spent.lock() = Spent { trace: trace.to_vec(), ..Spent::default() };
    }

    /// Why the host's own KV let this call down, if it did: it failed, or the call's time ran out
    /// in a long wait for it.
    pub fn kv_outage(&self) -> Option<String> {
        let spent = self.spent.lock();
        let long = (self.handler.settings.limits.timeout.0 / 2).min(Duration::from_secs(1));
        let hung = spent.kv_waiting_since.filter(|since| since.elapsed() >= long);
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
        self.kv(bucket, key, self.grants.kv.write(bucket, key, value.map(Bytes::from), expect))
            .await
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
        self.spent.lock().kv_waiting_since = Some(Instant::now());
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

    pub async fn http(
        &self,
        method: String,
        url: &str,
        mut headers: Vec<Header>,
        body: Bytes,
    ) -> Result<HttpResponse, CapabilityError> {
        let (url, reach) = self.reach(url)?;
        crate::model::headers::add_trace(&mut headers, &self.spent.lock().trace);
        let origin = url.origin().ascii_serialization();
        if body.len() > MAX_BODY_BYTES {
            return Err(CapabilityError::Invalid(
                "the request's body is larger than 16 MiB".into(),
            ));
        }
        spend(&mut self.spent.lock().http_calls, MAX_HTTP_CALLS, "HTTP requests")?;
        let request =
            HttpRequest { method, url, headers, body, reach, max_response_bytes: MAX_BODY_BYTES };
        let limit = self.handler.settings.limits.http_timeout;
        match tokio::time::timeout(limit.0, self.grants.http.send(request)).await {
            Ok(Err(CapabilityError::Denied(why))) => {
                Err(self.deny(&format!("{why}, so"), "http", &origin))
            }
            Ok(result) => result,
            Err(_) => {
                Err(CapabilityError::Unavailable(format!("{origin} did not answer within {limit}")))
            }
        }
    }

    fn deny(&self, what: &str, key: &str, value: &str) -> CapabilityError {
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
