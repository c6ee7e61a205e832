//! Lets two hosts find out whether their settings are equal, and tells nobody anything else.
//!
//! Anyone could try guesses at a secret against a hash of the settings. So each host hashes them to
//! a point `P` of the Ristretto group, and shows only its tag `aP`, for a random `a` that it keeps.
//! Two hosts then multiply each other's tags. `a(bQ)` equals `b(aP)` only if `P` equals `Q`. To try
//! a guess takes an answer from a host, which gives few.

use std::collections::HashMap;
use std::num::NonZero;

use curve25519_dalek::ristretto::CompressedRistretto;
use curve25519_dalek::{RistrettoPoint, Scalar};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

/// Tags that a host has not seen before: so many at once, and then one a second.
const BURST: NonZero<u32> = NonZero::new(256).unwrap();
const MAX_REMEMBERED: usize = 1_024;

pub struct Seal {
    key: Scalar,
    pub tag: String,
    products: Mutex<HashMap<String, String>>,
    limiter: DefaultDirectRateLimiter,
}

fn encode(point: RistrettoPoint) -> String {
    hex::encode(point.compress().as_bytes())
}

impl Seal {
    pub fn new(digest: &[u8; 64]) -> Self {
        let key = Scalar::from_bytes_mod_order_wide(&rand::random());
        Self {
            key,
            tag: encode(RistrettoPoint::from_uniform_bytes(digest) * key),
            products: Mutex::default(),
            limiter: RateLimiter::direct(Quota::per_second(NonZero::<u32>::MIN).allow_burst(BURST)),
        }
    }

    /// `None` if that is no tag, or if too many new ones have come.
    pub fn multiply(&self, tag: &str) -> Option<String> {
        let mut products = self.products.lock();
        if let Some(product) = products.get(tag) {
            return Some(product.clone());
        }
        self.limiter.check().ok()?;
        let point = CompressedRistretto(hex::FromHex::from_hex(tag).ok()?).decompress()?;
        if products.len() >= MAX_REMEMBERED {
            products.clear();
        }
        Some(products.entry(tag.into()).or_insert(encode(point * self.key)).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_settings_have_different_tags_and_equal_products() {
        let [first, same, other] = [1, 1, 2].map(|byte| Seal::new(&[byte; 64]));
        let agree = |a: &Seal, b: &Seal| a.multiply(&b.tag).unwrap() == b.multiply(&a.tag).unwrap();
        assert_ne!(first.tag, same.tag);
        assert!(agree(&first, &same) && !agree(&first, &other));
    }

    #[test]
    fn guesses_run_out_and_known_hosts_are_still_answered() {
        let [seal, known] = [1, 1].map(|byte| Seal::new(&[byte; 64]));
        let product = seal.multiply(&known.tag).unwrap();
        let is_refused = |_| {
            (0..BURST.get()).for_each(|_| assert_eq!(seal.multiply("no tag"), None));
            seal.multiply(&Seal::new(&[2; 64]).tag).is_none()
        };
        assert!((0..3).any(is_refused));
        assert_eq!(seal.multiply(&known.tag), Some(product));
    }
}
