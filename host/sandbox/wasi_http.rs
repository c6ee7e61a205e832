//! Sends `wasi:http` requests the same way as Caddis's own.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt as _, Full, Limited};
use tokio::sync::Semaphore;
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use super::calls::{Calls, MOST_BODY_BYTES};
use crate::model::{CapabilityError, Header};

/// Requests that one instance may have under way; more wait for their turn.
const MOST_IN_FLIGHT: usize = 8;
/// Response bodies that one instance may leave unread.
const MOST_UNREAD_BYTES: usize = 4 * MOST_BODY_BYTES;

type Done = Box<dyn Future<Output = Result<(), Error>> + Send>;

pub struct Hooks {
    calls: Calls,
    /// Made on first use: most instances never send a request.
    bounds: Option<Bounds>,
}

#[derive(Clone)]
struct Bounds {
    in_flight: Arc<Semaphore>,
    unread: Arc<Semaphore>,
}

impl Hooks {
    pub fn new(calls: Calls) -> Self {
        Self { calls, bounds: None }
    }
}

impl WasiHttpHooks for Hooks {
    /// The guest's own timeouts are ignored: `limits.http_timeout` applies.
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        _: Option<RequestOptions>,
        _: Done,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, Done), Error>> + Send> {
        let bounds = self.bounds.get_or_insert_with(|| Bounds {
            in_flight: Arc::new(Semaphore::new(MOST_IN_FLIGHT)),
            unread: Arc::new(Semaphore::new(MOST_UNREAD_BYTES)),
        });
        let (calls, bounds) = (self.calls.clone(), bounds.clone());
        Box::new(async move {
            Ok((send(&calls, bounds, request).await?, Box::new(async { Ok(()) }) as Done))
        })
    }

    fn set_host_header(&mut self) -> bool {
        false
    }

    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        64 << 10
    }
}

async fn send(
    calls: &Calls,
    bounds: Bounds,
    request: http::Request<WasiBody>,
) -> Result<http::Response<WasiBody>, Error> {
    let _turn = bounds.in_flight.acquire().await;
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MOST_BODY_BYTES).collect().await;
    let body = body.map_err(|_| Error::HttpRequestBodySize(None))?.to_bytes();
    let headers = head.headers.iter();
    let headers = headers
        .map(|(name, value)| Header::new(name.as_str(), String::from_utf8_lossy(value.as_bytes())));
    let answer =
        calls.http(head.method.to_string(), &head.uri.to_string(), headers.collect(), body).await;
    let answer = answer.map_err(|error| match error {
        CapabilityError::Denied(_) => Error::HttpRequestDenied,
        CapabilityError::Unavailable(_) => Error::DestinationUnavailable,
        other => Error::InternalError(Some(other.to_string())),
    })?;

    let size = u32::try_from(answer.body.len()).unwrap_or(u32::MAX);
    let unread = bounds.unread.try_acquire_many_owned(size);
    let unread = unread.map_err(|_| Error::HttpResponseBodySize(Some(size.into())))?;
    let body = Full::new(Bytes::from(answer.body)).map_err(move |never| {
        // The closure lives as long as the body, and so does the permit in it.
        let _unread = &unread;
        Error::from(never)
    });
    let mut response = http::Response::builder().status(answer.status);
    for Header { name, value } in answer.headers {
        response = response.header(name, value);
    }
    response.body(body.boxed_unsync()).map_err(|_| Error::HttpProtocolError)
}
