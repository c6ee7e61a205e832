//! A private authority, and one certificate from it for servers and clients alike.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject as _;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;

pub struct Certificates(TempDir);

impl Certificates {
    /// Writes `ca.pem`, `cert.pem` and `key.pem`.
    pub fn new() -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "Test authority");
        let authority =
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let names =
            CertificateParams::new(["127.0.0.1".to_owned(), "api.shop.test".to_owned()]).unwrap();
        let certificate = names.signed_by(&key, &authority).unwrap();
        let files = Self(TempDir::new().unwrap());
        for (name, pem) in
            [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())]
        {
            std::fs::write(files.path(name), pem).unwrap();
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}.pem", self.0.path().display())
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.acceptor_for(WebPkiClientVerifier::no_client_auth())
    }

    /// Takes only clients with a certificate from this authority.
    pub fn mutual_acceptor(&self) -> TlsAcceptor {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(self.path("ca")).unwrap()).unwrap();
        #[expect(deprecated, reason = "the product uses ring too")]
        let clients = WebPkiClientVerifier::builder(roots.into()).build();
        self.acceptor_for(clients.unwrap())
    }

    fn acceptor_for(&self, clients: Arc<dyn ClientCertVerifier>) -> TlsAcceptor {
        let chain = vec![CertificateDer::from_pem_file(self.path("cert")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.path("key")).unwrap();
        #[expect(deprecated, reason = "the product uses ring too")]
        let config = rustls::ServerConfig::builder()
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key);
        TlsAcceptor::from(Arc::new(config.unwrap()))
    }
}
