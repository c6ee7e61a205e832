//! Sends `wasi:http` requests the same way as Caddis's own.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt as _, Full};
use tokio::sync::Semaphore;
use wasmtime::component::{Linker, Resource};
use wasmtime::{StoreContextMut, ensure};
use wasmtime_wasi_http::p2::bindings::http::types::{
    HostOutgoingRequest as _, Method, OutgoingRequest, Scheme,
};
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks, WasiHttpView as _};

use super::bodies::Bodies;
use super::calls::{Calls, MAX_BODY_BYTES};
use super::encoding;
use super::state::State;
use crate::model::{CapabilityError, Header, Room as _};

/// Requests that one instance may have under way; more wait for their turn.
const MAX_IN_FLIGHT: usize = 8;
/// Response bodies that one instance may leave unread.
const MAX_UNREAD_BYTES: usize = 4 * MAX_BODY_BYTES;

type Done = Box<dyn Future<Output = Result<(), Error>> + Send>;

/// Links `wasi:http`, with a bound on the texts that its requests keep and it does not bound itself.
pub fn add_to_linker(linker: &mut Linker<State>) -> wasmtime::Result<()> {
    type Request = Resource<OutgoingRequest>;
    type Store<'a> = StoreContextMut<'a, State>;
    fn short(text: Option<&String>) -> wasmtime::Result<()> {
        ensure!(
            text.is_none_or(|text| text.len() <= 1 << 10),
            "a request's method, scheme or authority is longer than 1 KiB"
        );
        Ok(())
    }
    let method = |mut store: Store<'_>, (request, method): (Request, Method)| {
        short(if let Method::Other(text) = &method { Some(text) } else { None })?;
        Ok((store.data_mut().http().set_method(request, method)?,))
    };
    let scheme = |mut store: Store<'_>, (request, scheme): (Request, Option<Scheme>)| {
        short(if let Some(Scheme::Other(text)) = &scheme { Some(text) } else { None })?;
        Ok((store.data_mut().http().set_scheme(request, scheme)?,))
    };
    let authority = |mut store: Store<'_>, (request, authority): (Request, Option<String>)| {
        short(authority.as_ref())?;
        Ok((store.data_mut().http().set_authority(request, authority)?,))
    };
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(linker)?;
    let mut types = linker.allow_shadowing(true).instance("wasi:http/types@0.2.12")?;
    types.func_wrap("[method]outgoing-request.set-method", method)?;
    types.func_wrap("[method]outgoing-request.set-scheme", scheme)?;
    types.func_wrap("[method]outgoing-request.set-authority", authority)
}

pub struct Hooks {
    calls: Arc<Calls>,
    /// Made on first use: most instances never send a request.
    bounds: Option<Bounds>,
}

#[derive(Clone)]
struct Bounds {
    in_flight: Arc<Semaphore>,
    unread: Arc<Semaphore>,
}

impl Hooks {
    pub fn new(calls: Arc<Calls>) -> Self {
        Self { calls, bounds: None }
    }

    /// Whether a request or a response is left over, which the next call would pay for.
    pub fn has_leftovers(&self) -> bool {
        self.bounds.as_ref().is_some_and(|bounds| Arc::strong_count(&bounds.unread) > 1)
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
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            unread: Arc::new(Semaphore::new(MAX_UNREAD_BYTES)),
        });
        let bounds = bounds.clone();
        Box::new(self.calls.spawn_request(|calls| async move {
            Ok((send(&calls, bounds, request).await?, Box::new(async { Ok(()) }) as Done))
        }))
    }

    fn set_host_header(&mut self) -> bool {
        false
    }

    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        64 << 10
    }
}

async fn send(
    calls: &Arc<Calls>,
    bounds: Bounds,
    request: http::Request<WasiBody>,
) -> Result<http::Response<WasiBody>, Error> {
    let (head, mut frames) = request.into_parts();
    let url = head.uri.to_string();
    calls.reach(&url).map_err(wasi_error)?;
    let _turn = bounds.in_flight.acquire().await;
    // One buffer, since a frame for each of a guest's writes would take far more than their bytes.
    let (mut body, bodies) = (Vec::new(), Bodies::new(calls));
    while let Some(frame) = frames.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        bodies.make(chunk.len()).await;
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY_BYTES {
            return Err(Error::HttpRequestBodySize(None));
        }
    }
    let headers = head.headers.iter();
    let headers = headers
        .map(|(name, value)| Header::new(name.as_str(), String::from_utf8_lossy(value.as_bytes())));
    let mut answer = calls
        .http(head.method.to_string(), &url, headers.collect(), body.into(), &bodies)
        .await
        .map_err(wasi_error)?;
    // A client that names encodings decodes them itself, and may check the bytes as they were sent.
    if !head.headers.contains_key(http::header::ACCEPT_ENCODING) {
        answer = encoding::decode(answer, &*bodies).await.map_err(wasi_error)?;
    }

    let size = u32::try_from(answer.body.len()).unwrap_or(u32::MAX);
    let unread = bounds.unread.try_acquire_many_owned(size);
    let unread = unread.map_err(|_| Error::HttpResponseBodySize(Some(size.into())))?;
    let body = Full::new(Bytes::from(answer.body)).map_err(move |never| {
        // The closure lives as long as the body, and so do the permit and the charge in it.
        let _held = (&unread, &bodies);
        Error::from(never)
    });
    let mut response = http::Response::builder().status(answer.status);
    for Header { name, value } in answer.headers {
        response = response.header(name, value);
    }
    response.body(body.boxed_unsync()).map_err(|_| Error::HttpProtocolError)
}

fn wasi_error(error: CapabilityError) -> Error {
    match error {
        CapabilityError::Denied(_) => Error::HttpRequestDenied,
        CapabilityError::Unavailable(_) => Error::DestinationUnavailable,
        other => Error::InternalError(Some(other.to_string())),
    }
}
