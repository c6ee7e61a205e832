//! What the broker's connections and handlers' HTTPS calls share.

use rustls::client::WantsClientCert;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};

pub type Certificates = Vec<CertificateDer<'static>>;

/// `None` if there are none, or one is broken.
pub fn certificates(pem: &[u8]) -> Option<Certificates> {
    let found: Certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().ok()?;
    (!found.is_empty()).then_some(found)
}

/// Passes over damaged blocks, so that one does not cost a bundle the rest. `None` if none is left.
pub fn authorities(pem: &[u8]) -> Option<Certificates> {
    // Each is read from its own start, since a block that was cut short would spoil the next.
    let starts = memchr::memmem::find_iter(pem, b"-----BEGIN CERTIFICATE-----");
    let found: Certificates =
        starts.filter_map(|start| CertificateDer::from_pem_slice(&pem[start..]).ok()).collect();
    (!found.is_empty()).then_some(found)
}

pub fn system_authorities() -> Certificates {
    rustls_native_certs::load_native_certs().certs
}

/// The start of a client's settings, which trusts only these authorities.
pub fn trusting(authorities: Certificates) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
    )]
    ClientConfig::builder().with_root_certificates(roots)
}
