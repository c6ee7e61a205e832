//! Checks that a request was signed with one of its webhook's secrets.

mod claim;
#[cfg(test)]
mod tests;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use http::{HeaderMap, HeaderName};
use ring::hmac;
use ring::signature::{ED25519, UnparsedPublicKey};
use subtle::ConstantTimeEq as _;

use super::refusal::Refusal;
use crate::config::{Scheme, Signed};
use crate::model::Secret;
use crate::model::webhook::Ending;
use claim::{Claim, STANDARD_ID, STANDARD_TIME, decode_base64};

pub enum Key {
    Shared(hmac::Key),
    /// Standard Webhooks' Ed25519.
    Public(UnparsedPublicKey<Vec<u8>>),
}

impl Key {
    /// The error is a problem and its fix.
    pub fn parse(scheme: Scheme, secret: &Secret) -> Result<Self, (&'static str, &'static str)> {
        let (secret, shared) = (secret.expose(), |it: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, it));
        // Stripe's begin with `whsec_` too, and are used as they are.
        if scheme != Scheme::Standard {
            return Ok(Self::Shared(shared(secret.as_bytes())));
        }
        let key = match secret.strip_prefix("whpk_") {
            Some(public) => decode_base64(public)
                .filter(|bytes| bytes.len() == 32)
                .map(|bytes| Self::Public(UnparsedPublicKey::new(&ED25519, bytes))),
            None => decode_base64(secret.strip_prefix("whsec_").unwrap_or(secret))
                .filter(|bytes| !bytes.is_empty())
                .map(|bytes| Self::Shared(shared(&bytes))),
        };
        key.ok_or((
            "this is not a Standard Webhooks secret",
            "give it as the sender shows it: `whsec_` or `whpk_`, and then base64",
        ))
    }

    fn made(&self, claim: &Claim<'_>, body: &[u8]) -> bool {
        match self {
            Self::Shared(key) => {
                let right = mac(key, &claim.preamble, body);
                claim.macs.iter().any(|given| given[..].ct_eq(right.as_ref()).into())
            }
            Self::Public(_) if claim.signatures.is_empty() => false,
            Self::Public(key) => {
                let signed = [claim.preamble.concat().as_bytes(), body].concat();
                claim.signatures.iter().any(|given| key.verify(&signed, given).is_ok())
            }
        }
    }
}

fn mac(key: &hmac::Key, preamble: &[&str], body: &[u8]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(key);
    preamble.iter().for_each(|part| context.update(part.as_bytes()));
    context.update(body);
    context.sign()
}

pub struct Verifier {
    scheme: Scheme,
    /// The one that has the signatures.
    header: HeaderName,
    prefix: Option<String>,
    tolerance_seconds: u64,
    keys: Vec<Key>,
    /// The key of `caddis dev`. Its signatures never go stale, so that a printed request keeps working.
    stand_in: Option<Key>,
}

impl Verifier {
    pub fn new(signed: &Signed, keys: Vec<Key>, stand_in: Option<Key>) -> Self {
        let named = signed.header.as_deref().and_then(|name| name.parse().ok());
        let own = match signed.scheme {
            Scheme::Github | Scheme::HmacSha256 => "x-hub-signature-256",
            Scheme::Stripe => "stripe-signature",
            Scheme::Standard => "webhook-signature",
        };
        Self {
            scheme: signed.scheme,
            header: named.unwrap_or(HeaderName::from_static(own)),
            prefix: signed.prefix.clone(),
            tolerance_seconds: signed.tolerance().0.as_secs(),
            keys,
            stand_in,
        }
    }

    /// With one of these, a reader of the stream could send the request again.
    pub fn is_signature(&self, name: &HeaderName) -> bool {
        *name == self.header || self.scheme == Scheme::Github && name == "x-hub-signature"
    }

    /// Needs no body, so that an unsigned request is refused before it takes any memory.
    pub fn claim<'a>(&self, headers: &'a HeaderMap) -> Result<Claim<'a>, Refusal> {
        Claim::read(self.scheme, &self.header, self.prefix.as_deref(), headers).map_err(|name| {
            Refusal::new(Ending::BadSignature, format!("the header {name} is missing or malformed"))
        })
    }

    /// `now` is in seconds since 1970.
    pub fn check(&self, claim: &Claim<'_>, body: &[u8], now: u64) -> Result<(), Refusal> {
        if self.stand_in.as_ref().is_some_and(|key| key.made(claim, body)) {
            return Ok(());
        }
        if !self.keys.iter().any(|key| key.made(claim, body)) {
            return Err(Refusal::new(
                Ending::BadSignature,
                "the signature does not match the body with any configured secret",
            ));
        }
        match claim.time.map(|time| time.abs_diff(now)) {
            Some(off) if off > self.tolerance_seconds => Err(Refusal::new(
                Ending::Stale,
                format!(
                    "the signed time is {off} s from the receiver's clock, and the tolerance is \
                     {} s",
                    self.tolerance_seconds
                ),
            )),
            _ => Ok(()),
        }
    }

    /// The headers with which the stand-in key signs a request.
    pub fn sign(&self, id: &str, now: u64, body: &[u8]) -> Vec<(String, String)> {
        let Some(Key::Shared(key)) = &self.stand_in else { return Vec::new() };
        let (time, mut headers) = (now.to_string(), Vec::new());
        let value = match self.scheme {
            Scheme::Github | Scheme::HmacSha256 => {
                let prefix = self.prefix.as_deref().unwrap_or("sha256=");
                format!("{prefix}{}", hex::encode(mac(key, &[], body)))
            }
            Scheme::Stripe => format!("t={time},v1={}", hex::encode(mac(key, &[&time, "."], body))),
            Scheme::Standard => {
                headers =
                    vec![(STANDARD_ID.into(), id.into()), (STANDARD_TIME.into(), time.clone())];
                format!("v1,{}", BASE64_STANDARD.encode(mac(key, &[id, ".", &time, "."], body)))
            }
        };
        headers.push((self.header.to_string(), value));
        headers
    }
}
