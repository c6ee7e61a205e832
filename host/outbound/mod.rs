//! The one sender of handlers' HTTP requests.

mod address;
mod connection;
mod pool;

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Context as _;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, HOST, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use percent_encoding::percent_decode_str;
use rustls::ClientConfig;
use url::{Host, Position, Url};

use address::{CheckedResolver, NotPublic};
pub use address::{Resolver, SystemResolver};
use connection::{AnyError, Connection, Failure, Outgoing};
use pool::Pool;

use crate::model::{CapabilityError, Header, Http, HttpRequest, HttpResponse, Reach, headers};
use crate::tls;

const AGENT: &str = concat!("caddis/", env!("CARGO_PKG_VERSION"));
const MAX_HEADERS: usize = 1_000;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// These would let a guest reach another site behind the same address, or break the framing.
const HOST_HEADERS: [&str; 9] = [
    "host",
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub struct Sender {
    authorities: tls::Certificates,
    /// Made on first use, which spares most hosts from loading the system's certificates.
    tls: OnceLock<Arc<ClientConfig>>,
    /// One for each reach, so that a connection made for an exact origin never serves a wildcard.
    exact: (CheckedResolver, Pool),
    wildcard: (CheckedResolver, Pool),
}

impl Sender {
    /// `ca` names a PEM file of authorities to trust beside the system's.
    pub fn new(ca: Option<&Path>, resolver: Arc<dyn Resolver>) -> anyhow::Result<Self> {
        let mut authorities = Vec::new();
        if let Some(path) = ca {
            let pem =
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            authorities = tls::authorities(&pem)
                .with_context(|| format!("{} holds no PEM certificate", path.display()))?;
        }
        Ok(Self {
            authorities,
            tls: OnceLock::new(),
            exact: (CheckedResolver::new(resolver.clone(), Reach::Anywhere), Pool::new(60)),
            // The guest picks the names, so its idle connections must not pile up.
            wildcard: (CheckedResolver::new(resolver, Reach::PublicOnly), Pool::new(5)),
        })
    }

    fn tls(&self) -> Arc<ClientConfig> {
        let build = || {
            let authorities = [tls::system_authorities(), self.authorities.clone()].concat();
            Arc::new(tls::trusting(authorities).with_no_client_auth())
        };
        self.tls.get_or_init(build).clone()
    }

    async fn exchange(
        &self,
        HttpRequest { url, reach, max_response_bytes, room, .. }: &HttpRequest,
        mut outgoing: Outgoing,
        may_use_pool: bool,
    ) -> Result<HttpResponse, Failure> {
        let origin = &url[..Position::BeforePath];
        let (resolver, pool) = if *reach == Reach::Anywhere { &self.exact } else { &self.wildcard };
        let open = || {
            let tls = (url.scheme() == "https").then(|| self.tls());
            Connection::open(origin.into(), resolver.clone(), tls)
        };
        loop {
            let idle = may_use_pool.then(|| pool.take(origin)).flatten();
            let was_idle = idle.is_some();
            // Boxed, since opening is rare and its state is large.
            let connection: Result<_, AnyError> = match idle {
                Some(idle) => Ok(idle),
                None if may_use_pool => Box::pin(pool.open_or_take(origin, open())).await,
                None => Box::pin(open()).await,
            };
            let mut connection = connection.map_err(Failure::Other)?;
            match connection.exchange(outgoing, *max_response_bytes, room.as_deref()).await {
                Ok(response) => {
                    pool.put(origin, connection);
                    return Ok(response);
                }
                Err(Failure::Unsent(unsent, _)) if was_idle => outgoing = *unsent,
                Err(failure) => return Err(failure),
            }
        }
    }
}

#[async_trait]
impl Http for Sender {
    async fn send(&self, mut request: HttpRequest) -> Result<HttpResponse, CapabilityError> {
        let literal = match request.url.host() {
            Some(Host::Ipv4(address)) => Some(IpAddr::from(address)),
            Some(Host::Ipv6(address)) => Some(IpAddr::from(address)),
            _ => None,
        };
        if literal.is_some_and(|address| !address::is_within(request.reach, address)) {
            return Err(CapabilityError::Denied(NotPublic.to_string()));
        }
        let login = take_login(&mut request.url);
        let build = || outgoing(&request, login.as_deref()).map_err(CapabilityError::Invalid);
        let (mut next, mut is_first) = (build()?, true);
        let is_safe = next.method().is_safe();
        loop {
            match self.exchange(&request, next, is_first).await {
                Ok(response) => return Ok(response),
                // A server may close an idle connection just as a request arrives. The rest of the
                // pool may be as stale.
                Err(Failure::Unsent(unsent, _)) if is_first => next = *unsent,
                Err(Failure::Unanswered(error)) if is_first && is_safe && was_closed(&error) => {
                    next = build()?
                }
                Err(failure) => return Err(explain(failure, &request)),
            }
            is_first = false;
        }
    }
}

/// The origin and the cause alone are shown: the URL may hold a key.
fn explain(failure: Failure, request: &HttpRequest) -> CapabilityError {
    let origin = request.url.origin().ascii_serialization();
    let error: AnyError = match failure {
        Failure::Unsent(_, error) | Failure::Unanswered(error) => error.into(),
        Failure::Other(error) => error,
        Failure::TooLarge => {
            let most = bytesize::ByteSize(request.max_response_bytes as u64);
            return CapabilityError::Other(format!(
                "the answer from {origin} is larger than {most}"
            ));
        }
    };
    match root_cause(&*error) {
        cause if cause.is::<NotPublic>() => CapabilityError::Denied(cause.to_string()),
        cause if cause.is::<http::uri::InvalidUri>() => CapabilityError::Invalid(cause.to_string()),
        cause => CapabilityError::Unavailable(format!("{origin} did not answer: {cause}")),
    }
}

/// Turns a URL's user and password into the value of an `Authorization` header.
fn take_login(url: &mut Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    url.set_password(None).and(url.set_username("")).ok()?;
    let login: Vec<u8> = percent_decode_str(&login).collect();
    Some(format!("Basic {}", BASE64_STANDARD.encode(login)))
}

fn outgoing(request: &HttpRequest, login: Option<&str>) -> Result<Outgoing, String> {
    let HttpRequest { method, url, headers, body, .. } = request;
    let method = Method::from_bytes(method.as_bytes()).ok().filter(|it| it != Method::CONNECT);
    let method = method.ok_or("the method is not allowed")?;
    let invalid = |error: &dyn Error| format!("the URL is invalid: {error}");
    let value = |text: &str| HeaderValue::try_from(text).map_err(|error| invalid(&error));
    let mut headers = header_map(headers)?;
    if matches!(method, Method::POST | Method::PUT | Method::PATCH) {
        // Some servers insist on it even for an empty body.
        headers.insert(CONTENT_LENGTH, body.len().into());
    }
    if let Some(login) = login {
        headers.entry(AUTHORIZATION).or_insert(value(login)?);
    }
    headers.entry(ACCEPT).or_insert(const { HeaderValue::from_static("*/*") });
    headers.entry(USER_AGENT).or_insert(const { HeaderValue::from_static(AGENT) });
    headers.insert(HOST, value(&url[Position::BeforeHost..Position::AfterPort])?);
    let path = PathAndQuery::try_from(&url[Position::BeforePath..Position::AfterQuery]);
    let mut outgoing = Outgoing::new(body.clone().into());
    *outgoing.uri_mut() = path.map_err(|error| invalid(&error))?.into();
    (*outgoing.method_mut(), *outgoing.headers_mut()) = (method, headers);
    Ok(outgoing)
}

fn header_map(list: &[Header]) -> Result<HeaderMap, String> {
    if list.len() > MAX_HEADERS || headers::block_len(list) > MAX_HEADER_BYTES {
        return Err(format!("a request may have {MAX_HEADERS} headers, of 64 KiB in all"));
    }
    let mut map = HeaderMap::with_capacity(list.len() + 5);
    for header in list {
        let name = HeaderName::try_from(&header.name).map_err(|_| "a header's name is invalid")?;
        let value = HeaderValue::try_from(&header.value)
            .map_err(|_| format!("header `{name}` has an invalid value"))?;
        if HOST_HEADERS.contains(&name.as_str()) {
            return Err(format!("header `{name}` may be set only by Caddis"));
        }
        if name != CONTENT_LENGTH {
            map.append(name, value);
        }
    }
    Ok(map)
}

/// Whether a connection that stood ended before an answer came.
fn was_closed(error: &hyper::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let cause = root_cause(error);
    let is_ended = |it: &hyper::Error| it.is_incomplete_message() || it.is_canceled();
    let is_cut = |it: &io::Error| {
        matches!(it.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
    };
    cause.downcast_ref().is_some_and(is_ended) || cause.downcast_ref().is_some_and(is_cut)
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
