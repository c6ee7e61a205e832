//! One HTTP/1.1 connection. It has no task: the request that uses it drives it.

use std::error::Error;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt as _;
use http::{Request, Uri};
use http_body_util::{BodyExt as _, Full};
use hyper::client::conn::http1;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tower::ServiceExt as _;

use super::address::CheckedResolver;
use crate::model::{Header, HttpResponse, Room};

pub type AnyError = Box<dyn Error + Send + Sync>;
pub type Outgoing = Request<Full<Bytes>>;
type Socket = TokioIo<Either<TcpStream, Box<TlsStream<TcpStream>>>>;

const PROBE_EVERY: Duration = Duration::from_secs(15);

pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// Absent once it has closed.
    driver: Option<Box<http1::Connection<Socket, Full<Bytes>>>>,
}

/// Why a request has no response.
pub enum Failure {
    /// The connection had closed before any of the request was written.
    Unsent(Box<Outgoing>, hyper::Error),
    Unanswered(hyper::Error),
    TooLarge,
    Other(AnyError),
}

impl Connection {
    /// The connector asks `resolver` about a name. An address in `origin` must have been checked.
    pub async fn open(
        origin: String,
        resolver: CheckedResolver,
        tls: Option<Arc<ClientConfig>>,
    ) -> Result<Self, AnyError> {
        let origin = Uri::try_from(origin)?;
        let mut connector = HttpConnector::new_with_resolver(resolver);
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_keepalive(Some(PROBE_EVERY));
        connector.set_keepalive_interval(Some(PROBE_EVERY));
        connector.set_keepalive_retries(Some(3));
        #[cfg(target_os = "linux")]
        connector.set_tcp_user_timeout(Some(2 * PROBE_EVERY));
        let plain = connector.oneshot(origin.clone()).await?.into_inner();
        let socket = match tls {
            None => Either::Left(plain),
            Some(tls) => {
                let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
                let name = ServerName::try_from(host.to_owned())?;
                Either::Right(Box::new(TlsConnector::from(tls).connect(name, plain).await?))
            }
        };
        let (sender, driver) = http1::handshake(TokioIo::new(socket)).await?;
        Ok(Self { sender, driver: Some(Box::new(driver)) })
    }

    /// Sends a request and reads its whole response, whose body may have `most` bytes.
    pub async fn exchange(
        &mut self,
        request: Outgoing,
        most: usize,
        room: Option<&dyn Room>,
    ) -> Result<HttpResponse, Failure> {
        let answer = self.sender.try_send_request(request);
        let mut reading = pin!(async {
            let answer = answer.await.map_err(|mut error| match error.take_message() {
                Some(request) => Failure::Unsent(Box::new(request), error.into_error()),
                None => Failure::Unanswered(error.into_error()),
            });
            let ((head, mut frames), mut body) = (answer?.into_parts(), Vec::new());
            while let Some(frame) = frames.frame().await {
                let frame = frame.map_err(|error| Failure::Other(error.into()))?;
                let chunk = frame.into_data().unwrap_or_default();
                if body.len() + chunk.len() > most {
                    return Err(Failure::TooLarge);
                }
                if let Some(room) = room {
                    room.make(chunk.len()).await;
                }
                body.extend_from_slice(&chunk);
            }
            let headers = head.headers.iter().map(|(name, value)| {
                Header::new(name.as_str(), String::from_utf8_lossy(value.as_bytes()))
            });
            Ok(HttpResponse { status: head.status.as_u16(), headers: headers.collect(), body })
        });
        poll_fn(|context| {
            self.drive(context);
            reading.as_mut().poll(context)
        })
        .await
    }

    /// Whether it can take a request. This is when an idle one notices that the server has closed it.
    pub fn is_usable(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.sender.is_ready()
    }

    /// An error reaches the request or its body, at the latest when the driver is dropped.
    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.poll_unpin(context).is_ready());
    }
}
