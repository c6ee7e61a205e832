//! How this process proves who it is, and whom it trusts.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use jiff::Timestamp;
use nkeys::KeyPair;
use rustls::ClientConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject as _;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Connection, Login, Tls, UserKey};
use crate::model::Secret;
use crate::tls::Certificates;

const SIGNATURE_BYTES: usize = 64;

pub struct Identity {
    login: Login,
    /// Signs the server's challenge.
    key: Option<KeyPair>,
    jwt: Option<Jwt>,
    pub tls: Option<Tls>,
}

#[derive(Deserialize)]
struct Jwt {
    #[serde(skip)]
    text: String,
    exp: Option<i64>,
}

impl Identity {
    /// Errors never quote a secret.
    pub fn new(settings: &Connection) -> Result<Self, String> {
        let (key, jwt) = match &settings.login.key {
            Some(UserKey::Seed(text)) => {
                let wrong = "the NATS nkey is not a user's seed, which begins with SU";
                (Some(find_seed(text).ok_or(wrong)?), None)
            }
            Some(UserKey::Credentials(text)) => find_seed(text)
                .zip(find_jwt(text))
                .map(|(key, jwt)| (Some(key), Some(jwt)))
                .ok_or("the NATS credentials do not hold a JWT and a seed, each on one line as in a .creds file")?,
            Some(UserKey::Bearer(text)) => {
                (None, Some(find_jwt(text).ok_or("NATS_JWT or `user_jwt` is not a JWT")?))
            }
            None => (None, None),
        };
        if let Some(tls) = &settings.tls {
            // Only a check of the files, so the system's authorities need not be read.
            tls_config(tls, Vec::new)?;
        }
        Ok(Self { login: settings.login.clone(), key, jwt, tls: settings.tls.clone() })
    }

    /// The login's fields of a CONNECT.
    pub fn connect_fields(&self, nonce: &str) -> Value {
        let mut fields = json!({});
        if let Some(token) = &self.login.token {
            fields["auth_token"] = token.expose().into();
        }
        if let Some((user, password)) = &self.login.user_and_password {
            fields["user"] = user.expose().into();
            fields["pass"] = password.expose().into();
        }
        if let Some(key) = &self.key {
            let signature = key.sign(nonce.as_bytes()).unwrap_or_default();
            fields["sig"] = BASE64_URL_SAFE_NO_PAD.encode(signature).into();
        }
        match (&self.jwt, &self.key) {
            (Some(jwt), _) => fields["jwt"] = jwt.text.clone().into(),
            (None, Some(key)) => fields["nkey"] = key.public_key().into(),
            (None, None) => {}
        }
        fields
    }

    /// A server does not say why it denies a sign-in.
    pub fn expired_at(&self) -> Option<Timestamp> {
        let second = self.jwt.as_ref()?.exp.filter(|second| *second > 0)?;
        Timestamp::from_second(second).ok().filter(|end| *end <= Timestamp::now())
    }
}

/// Looks among the banners of a credentials file.
fn find_seed(text: &Secret) -> Option<KeyPair> {
    let words = text.expose().split_whitespace();
    words.filter(|word| word.starts_with("SU")).find_map(|word| KeyPair::from_seed(word).ok())
}

fn find_jwt(text: &Secret) -> Option<Jwt> {
    text.expose().split_whitespace().find_map(|word| {
        let mut parts = word.split('.').map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
        let (_header, claims, signature) = (parts.next()??, parts.next()??, parts.next()??);
        let claims: Jwt = serde_json::from_slice(&claims).ok()?;
        (signature.len() == SIGNATURE_BYTES).then(|| Jwt { text: word.into(), ..claims })
    })
}

pub fn tls_config(
    tls: &Tls,
    default_authorities: fn() -> Certificates,
) -> Result<Arc<ClientConfig>, String> {
    let certificates = |key: &str, pem: &Secret| {
        crate::tls::certificates(pem.expose().as_bytes())
            .ok_or(format!("the file that nats.tls.{key} names holds no PEM certificate"))
    };
    let builder = crate::tls::trusting(match &tls.ca {
        Some(pem) => certificates("ca", pem)?,
        None => default_authorities(),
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
