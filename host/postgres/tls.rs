//! What each `sslmode` checks of a server, and the hash that binds a login to its certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use sha2::{Digest as _, Sha256, Sha384, Sha512};
use tokio_rustls::TlsConnector;

use crate::config::{ChannelBinding, DatabaseAccess, SslMode};
use crate::tls::{self, Certificates};

#[derive(Debug)]
struct Verifier {
    /// `None` takes any certificate.
    roots: Option<RootCertStore>,
    /// Those of `sslrootcert`. A server may present one of them as its own.
    pinned: Certificates,
    checks_name: bool,
    /// Without this, even a certificate too old in its format to be read will do, as for libpq.
    checks_key: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

pub fn connector(access: &DatabaseAccess) -> Result<TlsConnector, String> {
    let url = &access.url;
    let own = access.roots.as_ref().map(|pem| {
        tls::authorities(pem.expose().as_bytes())
            .ok_or("the file of sslrootcert has no certificate")
    });
    let own = own.transpose()?;
    let checks_name = url.ssl_mode == SslMode::VerifyFull;
    let roots = own.clone().or_else(|| checks_name.then(tls::system_authorities)).map(|trusted| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        roots
    });
    let builder = tls::trusting(Vec::new());
    let verifier = Verifier {
        checks_key: roots.is_some() || url.channel_binding == ChannelBinding::Require,
        algorithms: builder.crypto_provider().signature_verification_algorithms,
        pinned: own.unwrap_or_default(),
        roots,
        checks_name,
    };
    let mut config = match &access.identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => {
            let chain = tls::certificates(certificate.expose().as_bytes());
            let chain = chain.ok_or("the file of sslcert has no certificate")?;
            let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
                .map_err(|_| "the file of sslkey has no unencrypted PEM key")?;
            builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| format!("sslcert and sslkey cannot be used: {error}"))?
        }
    };
    config.dangerous().set_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(config).into())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            if !self.pinned.iter().any(|pinned| **pinned == **certificate) {
                let algorithms = self.algorithms.all;
                verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms)?;
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.checks_key {
            true => verify_tls12_signature(message, certificate, signature, &self.algorithms),
            false => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.checks_key {
            true => verify_tls13_signature(message, certificate, signature, &self.algorithms),
            false => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// SCRAM's `tls-server-end-point`: the certificate under the hash of its own signature. `None` for
/// a kind of signature that names no hash.
pub fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
    const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";
    let (_signed, rest) = element(element(certificate)?.0)?;
    let (identifier, _) = element(element(rest)?.0)?;
    Some(match identifier.split_last()? {
        (11, RSA) | (2, ECDSA) => Sha256::digest(certificate).to_vec(),
        (12, RSA) | (3, ECDSA) => Sha384::digest(certificate).to_vec(),
        (13, RSA) | (4, ECDSA) => Sha512::digest(certificate).to_vec(),
        _ => return None,
    })
}

/// The content of the first element of DER, and what follows that element.
fn element(der: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match der {
        [_, short @ ..=0x7f, rest @ ..] => (u16::from(*short), rest),
        [_, 0x81, low, rest @ ..] => (u16::from(*low), rest),
        [_, 0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
        _ => return None,
    };
    rest.split_at_checked(length.into())
}
