//! The one sender of handlers' HTTP requests.

mod address;

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context as _;
use async_trait::async_trait;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use reqwest::Client;
use url::Host;

use address::{CheckedResolver, NotPublic};
pub use address::{Resolver, SystemResolver};

use crate::model::{CapabilityError, Header, Http, HttpRequest, HttpResponse, Reach, headers};
use crate::tls;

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
    resolver: Arc<dyn Resolver>,
    /// A pool for each reach, so that a connection made for an exact origin never serves a wildcard.
    /// They are made on first use, which spares most hosts from loading the system's certificates.
    clients: [[OnceLock<reqwest::Result<Client>>; 2]; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Connection {
    Pooled,
    Fresh,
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
        Ok(Self { authorities, resolver, clients: Default::default() })
    }

    fn client(&self, reach: Reach, connection: Connection) -> Result<&Client, CapabilityError> {
        let build = || {
            let authorities = [tls::system_authorities(), self.authorities.clone()].concat();
            let tls = tls::trusting(authorities).with_no_client_auth();
            // Under a wildcard the guest picks the names, so its idle connections must not pile up.
            let idle = Duration::from_secs(if reach == Reach::PublicOnly { 5 } else { 60 });
            Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .no_proxy()
                .dns_resolver(Arc::new(CheckedResolver::new(self.resolver.clone(), reach)))
                .tls_backend_preconfigured(tls)
                .pool_idle_timeout(idle)
                .pool_max_idle_per_host(if connection == Connection::Fresh {
                    0
                } else {
                    usize::MAX
                })
                .user_agent(concat!("caddis/", env!("CARGO_PKG_VERSION")))
                .build()
        };
        let client = self.clients[reach as usize][connection as usize].get_or_init(build).as_ref();
        client.map_err(|error| {
            CapabilityError::Unavailable(format!(
                "the host cannot set up HTTP: {}",
                root_cause(error)
            ))
        })
    }
}

#[async_trait]
impl Http for Sender {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, CapabilityError> {
        let origin = request.url.origin().ascii_serialization();
        // The cause alone is shown: the URL may hold a key.
        let failed = |error: reqwest::Error| match root_cause(&error) {
            cause if cause.is::<NotPublic>() => CapabilityError::Denied(cause.to_string()),
            cause if error.is_builder() => CapabilityError::Invalid(cause.to_string()),
            cause => CapabilityError::Unavailable(format!("{origin} did not answer: {cause}")),
        };
        let literal = match request.url.host() {
            Some(Host::Ipv4(address)) => Some(IpAddr::from(address)),
            Some(Host::Ipv6(address)) => Some(IpAddr::from(address)),
            _ => None,
        };
        if literal.is_some_and(|address| !address::is_within(request.reach, address)) {
            return Err(CapabilityError::Denied(NotPublic.to_string()));
        }
        let method = Method::from_bytes(request.method.as_bytes())
            .ok()
            .filter(|method| method != Method::CONNECT);
        let method =
            method.ok_or_else(|| CapabilityError::Invalid("the method is not allowed".into()))?;
        let mut headers = header_map(&request.headers).map_err(CapabilityError::Invalid)?;
        if matches!(method, Method::POST | Method::PUT | Method::PATCH) {
            // Some servers insist on it even for an empty body.
            headers.insert(http::header::CONTENT_LENGTH, request.body.len().into());
        }
        let pooled = self.client(request.reach, Connection::Pooled)?;
        let first = pooled.request(method, request.url).headers(headers).body(request.body);
        let first = first.build().map_err(failed)?;
        let second = first.method().is_safe().then(|| first.try_clone()).flatten();
        let mut response = match (pooled.execute(first).await, second) {
            // A server may close an idle connection just as a request arrives. The rest of the pool
            // may be as stale.
            (Err(error), Some(second)) if was_closed(&error) => {
                self.client(request.reach, Connection::Fresh)?.execute(second).await
            }
            (answer, _) => answer,
        }
        .map_err(failed)?;

        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(failed)? {
            if body.len() + chunk.len() > request.max_response_bytes {
                let most = bytesize::ByteSize(request.max_response_bytes as u64);
                return Err(CapabilityError::Other(format!(
                    "the answer from {origin} is larger than {most}"
                )));
            }
            body.extend_from_slice(&chunk);
        }
        let headers = response.headers().iter();
        let headers = headers.map(|(name, value)| {
            Header::new(name.as_str(), String::from_utf8_lossy(value.as_bytes()))
        });
        Ok(HttpResponse { status: response.status().as_u16(), headers: headers.collect(), body })
    }
}

fn header_map(list: &[Header]) -> Result<HeaderMap, String> {
    if list.len() > MAX_HEADERS || headers::block_len(list) > MAX_HEADER_BYTES {
        return Err(format!("a request may have {MAX_HEADERS} headers, of 64 KiB in all"));
    }
    let mut map = HeaderMap::new();
    for header in list {
        let name = HeaderName::try_from(&header.name).map_err(|_| "a header's name is invalid")?;
        let value = HeaderValue::try_from(&header.value)
            .map_err(|_| format!("header `{name}` has an invalid value"))?;
        if HOST_HEADERS.contains(&name.as_str()) {
            return Err(format!("header `{name}` is the host's to set"));
        }
        if name != http::header::CONTENT_LENGTH {
            map.append(name, value);
        }
    }
    Ok(map)
}

/// Whether a connection that stood ended before an answer came.
fn was_closed(error: &reqwest::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let cause = root_cause(error);
    let is_ended = |it: &hyper::Error| it.is_incomplete_message() || it.is_canceled();
    let is_cut = |it: &io::Error| {
        matches!(it.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
    };
    !error.is_connect()
        && (cause.downcast_ref().is_some_and(is_ended) || cause.downcast_ref().is_some_and(is_cut))
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}
