//! How this process proves who it is, and whom it trusts.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use nkeys::KeyPair;
use rustls::ClientConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject as _;
use serde_json::{Value, json};

use crate::config::{Connection, Login, Tls};
use crate::model::Secret;

pub struct Identity {
    login: Option<Login>,
    /// For a login that signs the server's challenge.
    signer: Option<Signer>,
    pub tls: Option<Arc<ClientConfig>>,
}

struct Signer {
    key: KeyPair,
    jwt: Option<String>,
}

impl Identity {
    /// Errors never quote a secret.
    pub fn new(settings: &Connection) -> Result<Self, String> {
        let signer = match &settings.login {
            Some(Login::Nkey(seed)) => Some(
                Signer::new(seed).ok_or("nats.nkey is not a user's seed, which begins with SU")?,
            ),
            Some(Login::Credentials(text)) => {
                let signer = Signer::new(text).filter(|signer| signer.jwt.is_some());
                Some(signer.ok_or(
                    "the NATS credentials do not hold a JWT and a seed, as a .creds file does",
                )?)
            }
            _ => None,
        };
        let tls = settings.tls.as_ref().map(tls_config).transpose()?;
        Ok(Self { login: settings.login.clone(), signer, tls })
    }

    /// The login's fields of a CONNECT.
    pub fn connect_fields(&self, nonce: &str) -> Value {
        match (&self.login, &self.signer) {
            (Some(Login::Token(token)), _) => json!({ "auth_token": token.expose() }),
            (Some(Login::Password { user, password }), _) => {
                json!({ "user": user.expose(), "pass": password.expose() })
            }
            (_, Some(Signer { key, jwt })) => {
                let signature =
                    BASE64_URL_SAFE_NO_PAD.encode(key.sign(nonce.as_bytes()).unwrap_or_default());
                match jwt {
                    Some(jwt) => json!({ "sig": signature, "jwt": jwt }),
                    None => json!({ "sig": signature, "nkey": key.public_key() }),
                }
            }
            _ => json!({}),
        }
    }
}

impl Signer {
    /// Finds the seed, and the JWT if there is one, among the banners of a credentials file.
    fn new(text: &Secret) -> Option<Self> {
        let words = text.expose().split_whitespace();
        let key = words
            .clone()
            .filter(|word| word.starts_with("SU"))
            .find_map(|word| KeyPair::from_seed(word).ok())?;
        let jwt = words.clone().find(|word| word.starts_with("ey") && word.contains('.'));
        Some(Self { key, jwt: jwt.map(str::to_owned) })
    }
}

pub fn tls_config(tls: &Tls) -> Result<Arc<ClientConfig>, String> {
    let certificates = |key: &str, pem: &Secret| {
        crate::tls::certificates(pem.expose().as_bytes())
            .ok_or(format!("the file that nats.tls.{key} names holds no PEM certificate"))
    };
    let builder = crate::tls::trusting(match &tls.ca {
        Some(pem) => certificates("ca", pem)?,
        None => crate::tls::system_authorities(),
    });
    let Some((cert, key)) = &tls.identity else {
        return Ok(Arc::new(builder.with_no_client_auth()));
    };
    let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
        .map_err(|_| "the file that nats.tls.key names holds no PEM private key")?;
    let config = builder.with_client_auth_cert(certificates("cert", cert)?, key);
    config
        .map(Arc::new)
        .map_err(|error| format!("nats.tls.cert and nats.tls.key cannot be used: {error}"))
}
