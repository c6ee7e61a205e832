//! An operator with one account, which issues its users' credentials.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use nkeys::KeyPair;
use serde_json::{Value, json};

pub struct Issuer {
    operator: KeyPair,
    account: KeyPair,
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, expires: i64, claims: Value) -> String {
    let encode = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let body = json!({
        "iat": 1, "exp": expires, "iss": issuer.public_key(), "sub": subject.public_key(), "name": "test", "nats": claims,
    });
    let signed =
        format!("{}.{}", encode(json!({ "typ": "JWT", "alg": "ed25519-nkey" })), encode(body));
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

impl Issuer {
    pub fn new() -> Self {
        Self { operator: KeyPair::new_operator(), account: KeyPair::new_account() }
    }

    /// For a server's config.
    pub fn settings(&self) -> String {
        self.settings_with(json!({ "mem_storage": -1, "disk_storage": -1 }))
    }

    /// The same, with these JetStream limits for the account.
    pub fn settings_with(&self, limits: Value) -> String {
        let (operator, system) = (&self.operator, KeyPair::new_account());
        let preload = |account: &KeyPair, mut limits: Value| {
            ["subs", "data", "payload", "conn"].iter().for_each(|key| limits[key] = json!(-1));
            let claims = json!({ "type": "account", "version": 2, "limits": limits });
            format!("{}: {:?}", account.public_key(), jwt(operator, account, 0, claims))
        };
        format!(
            "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload: {{ {}, {} }}",
            jwt(operator, operator, 0, json!({ "type": "operator", "version": 2 })),
            system.public_key(),
            preload(&system, json!({})),
            preload(&self.account, limits),
        )
    }

    /// A new user's JWT and seed. `expires` is a Unix time, or 0 for never.
    pub fn user(&self, expires: i64, mut claims: Value) -> (String, String) {
        let user = KeyPair::new_user();
        claims["type"] = json!("user");
        claims["version"] = json!(2);
        ["subs", "data", "payload"].iter().for_each(|key| claims[key] = json!(-1));
        (jwt(&self.account, &user, expires, claims), user.seed().unwrap())
    }

    /// A .creds file.
    pub fn credentials(&self, expires: i64) -> String {
        self.credentials_with(expires, json!({}))
    }

    pub fn credentials_with(&self, expires: i64, claims: Value) -> String {
        let (jwt, seed) = self.user(expires, claims);
        format!(
            "-----BEGIN NATS USER JWT-----\r\n{jwt}\r\n------END NATS USER JWT------\r\n\r\n\
             -----BEGIN USER NKEY SEED-----\r\n{seed}\r\n------END USER NKEY SEED------\r\n"
        )
    }
}
