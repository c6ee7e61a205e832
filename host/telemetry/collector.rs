//! The HTTP client that takes spans to a collector. The library's own reads no TLS variable.

use std::time::Duration;

use anyhow::{Context as _, bail};
use async_trait::async_trait;
use bytes::Bytes;
use opentelemetry_http::{HttpClient, HttpError};
use parking_lot::Mutex;
use reqwest::blocking::Client;
use rustls::ClientConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject as _;

use super::exporter_variable;
use crate::tls;

const FILES: [&str; 3] = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"];

/// What each of [`FILES`] holds, if it is set.
type Pems = [Option<Vec<u8>>; 3];

/// The client is made on the exporter's thread, and again whenever the files have been renewed.
pub struct Collector(Mutex<Option<(Pems, Client)>>);

impl Collector {
    pub fn from_environment() -> anyhow::Result<Self> {
        tls_settings(&read_files()?)?;
        Ok(Self(Mutex::default()))
    }

    fn client(&self) -> anyhow::Result<Client> {
        let mut current = self.0.lock();
        let renewed = read_files().and_then(|pems| {
            if current.as_ref().is_none_or(|(known, _)| *known != pems) {
                let millis = exporter_variable("TIMEOUT").and_then(|text| text.parse().ok());
                let timeout = Duration::from_millis(millis.unwrap_or(10_000));
                let client = Client::builder().tls_backend_preconfigured(tls_settings(&pems)?);
                *current = Some((pems, client.timeout(timeout).build()?));
            }
            Ok(())
        });
        // Files that are being replaced may not fit together yet, so the old client goes on.
        match (&*current, renewed) {
            (Some((_, client)), _) => Ok(client.clone()),
            (None, renewed) => Err(renewed.err().context("there is no HTTP client")?),
        }
    }
}

/// Without the key.
impl std::fmt::Debug for Collector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Collector")
    }
}

#[async_trait]
impl HttpClient for Collector {
    async fn send_bytes(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<http::Response<Bytes>, HttpError> {
        self.client()?.send_bytes(request).await
    }
}

fn read_files() -> anyhow::Result<Pems> {
    let [authority, chain, key] = FILES.map(|name| {
        let read = |path| {
            std::fs::read(path).with_context(|| format!("cannot read OTEL_EXPORTER_OTLP_{name}"))
        };
        exporter_variable(name).map(read).transpose()
    });
    Ok([authority?, chain?, key?])
}

fn tls_settings([authority, chain, key]: &Pems) -> anyhow::Result<ClientConfig> {
    let builder = tls::trusting(match authority {
        Some(pem) => {
            tls::authorities(pem).context("OTEL_EXPORTER_OTLP_CERTIFICATE holds no certificate")?
        }
        None => tls::system_authorities(),
    });
    let (chain, key) = match (chain, key) {
        (None, None) => return Ok(builder.with_no_client_auth()),
        (Some(chain), Some(key)) => (chain, key),
        _ => bail!("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY must be set together"),
    };
    let chain = tls::certificates(chain)
        .context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE holds no certificate, or a broken one")?;
    let key = PrivateKeyDer::from_pem_slice(key).ok();
    let key = key.context("OTEL_EXPORTER_OTLP_CLIENT_KEY holds no private key")?;
    let settings = builder.with_client_auth_cert(chain, key);
    settings.context("OTEL_EXPORTER_OTLP_CLIENT_KEY does not fit the client certificate")
}
