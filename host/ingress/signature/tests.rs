//! The makers' own libraries sign in `tests/e2e/webhooks/makers.rs`.

use http::HeaderValue;
use ring::signature::{Ed25519KeyPair, KeyPair as _};

use super::*;
use crate::config::Config;

const NOW: u64 = 1_800_000_000;
const SECRET: &str = "whsec_c2l4dGVlbiBieXRlcyEhIQ==";
const BODY: &[u8] = b"{\"a\":\"\xff\"}";
const SCHEMES: [&str; 5] = [
    "scheme = 'github'",
    "scheme = 'hmac-sha256', header = 'X-Sig'",
    "scheme = 'hmac-sha256', header = 'X-Sig', prefix = 'v1='",
    "scheme = 'stripe'",
    "scheme = 'standard'",
];

type Headers = Vec<(String, String)>;

fn verifier(scheme: &str, secrets: &[&str], stand_in: Option<&str>) -> Verifier {
    let text =
        format!("[ingress]\n[webhooks.w]\nsubject = 'a'\nverify = {{ {scheme}, secret = 's' }}");
    let config = Config::parse("".as_ref(), &text).unwrap();
    let signed = config.webhooks["w"].signed().unwrap();
    let key = |secret: &str| Key::parse(signed.scheme, &Secret::new(secret)).unwrap();
    Verifier::new(signed, secrets.iter().copied().map(key).collect(), stand_in.map(key))
}

fn signed(scheme: &str, time: u64) -> Headers {
    verifier(scheme, &[], Some(SECRET)).sign("id-1", time, BODY)
}

fn judge(verifier: &Verifier, headers: &Headers, body: &[u8]) -> Result<(), Ending> {
    let entry = |(name, value): &(String, String)| {
        Some((name.parse().unwrap(), HeaderValue::from_str(value).ok()?))
    };
    let headers = HeaderMap::from_iter(headers.iter().filter_map(entry));
    verifier.claim(&headers).and_then(|it| verifier.check(&it, body, NOW)).map_err(|it| it.ending)
}

fn with_last(mut headers: Headers, change: impl Fn(&str) -> String) -> Headers {
    let (_, value) = headers.last_mut().unwrap();
    *value = change(value);
    headers
}

#[test]
fn any_secret_of_the_list_may_sign_and_nothing_signed_may_change() {
    for scheme in SCHEMES {
        let (headers, rotating) = (signed(scheme, NOW), verifier(scheme, &["bmV3", SECRET], None));
        assert_eq!(judge(&rotating, &headers, BODY), Ok(()), "{scheme}");
        let mut results = vec![
            judge(&verifier(scheme, &["bmV3"], None), &headers, BODY),
            judge(&rotating, &headers, b"{}"),
        ];
        for index in 0..headers.len() {
            let mut changed = headers.clone();
            changed[index].1 += "0";
            results.push(judge(&rotating, &changed, BODY));
            changed.remove(index);
            results.push(judge(&rotating, &changed, BODY));
        }
        assert!(results.iter().all(|it| *it == Err(Ending::BadSignature)), "{scheme}: {results:?}");
    }
}

#[test]
fn a_time_beyond_the_tolerance_is_stale_on_either_side() {
    for scheme in &SCHEMES[3..] {
        for (more, most) in [("", 300), (", tolerance = '1h'", 3_600)] {
            let verifier = verifier(&format!("{scheme}{more}"), &[SECRET], None);
            let times = [NOW - most - 1, NOW - most, NOW + most, NOW + most + 1, u64::MAX];
            let results = times.map(|time| judge(&verifier, &signed(scheme, time), BODY));
            let stale = Err(Ending::Stale);
            assert_eq!(results, [stale, Ok(()), Ok(()), stale, stale], "{scheme}");
        }
        assert_eq!(judge(&verifier(scheme, &[], Some(SECRET)), &signed(scheme, 1), BODY), Ok(()));
    }
}

#[test]
fn one_good_signature_among_several_is_enough_if_it_is_of_version_one() {
    let (zeros, blank) = ("0".repeat(64), BASE64_STANDARD.encode([0; 32]));
    let others = [format!("v1={zeros},v0=x,"), format!("v1,{blank} v2,x ")];
    for (scheme, others) in SCHEMES[3..].iter().zip(others) {
        let verifier = verifier(scheme, &[SECRET], None);
        let among = with_last(signed(scheme, NOW), |own| format!("{others}{own}"));
        assert_eq!(judge(&verifier, &among, BODY), Ok(()));
        let older = |own: &str| format!("{others}{}", own.replacen("v1", "v0", 1));
        let older = with_last(signed(scheme, NOW), older);
        assert_eq!(judge(&verifier, &older, BODY), Err(Ending::BadSignature));
    }
}

#[test]
fn a_second_time_does_not_freshen_stripes_signature() {
    let verifier = verifier(SCHEMES[3], &[SECRET], None);
    let before = with_last(signed(SCHEMES[3], 1), |old| format!("t={NOW},{old}"));
    let after = with_last(signed(SCHEMES[3], 1), |old| format!("{old},t={NOW}"));
    assert_eq!(judge(&verifier, &before, BODY), Err(Ending::BadSignature));
    assert_eq!(judge(&verifier, &after, BODY), Err(Ending::Stale));
}

#[test]
fn a_public_key_checks_an_ed25519_signature() {
    let pair = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
    let public = format!("whpk_{}", BASE64_STANDARD.encode(pair.public_key()));
    let signature = pair.sign(&[format!("id-1.{NOW}.").as_bytes(), BODY].concat());
    let headers = with_last(signed(SCHEMES[4], NOW), |_| {
        format!("v1a,{}", BASE64_STANDARD.encode(signature))
    });
    let verifier = verifier(SCHEMES[4], &[&public], None);
    assert_eq!(judge(&verifier, &headers, BODY), Ok(()));
    assert_eq!(judge(&verifier, &headers, b"{}"), Err(Ending::BadSignature));
    // Anyone may know a public key, so it must not serve as a shared one.
    let forged = self::verifier(SCHEMES[4], &[], Some(&public[5..])).sign("id-1", NOW, BODY);
    assert_eq!(judge(&verifier, &forged, BODY), Err(Ending::BadSignature));
    for unfit in ["whsec_", "whsec_!", "whpk_AAAA", "whsk_AAAA"] {
        assert!(Key::parse(Scheme::Standard, &Secret::new(unfit)).is_err(), "{unfit}");
    }
}

#[test]
fn fuzz_no_header_passes_for_another_body() {
    for scheme in SCHEMES {
        let (verifier, headers) = (verifier(scheme, &[SECRET], None), signed(scheme, NOW));
        crate::fuzz::text(&[&headers.last().unwrap().1], |value| {
            let headers = with_last(headers.clone(), |_| value.into());
            assert_eq!(judge(&verifier, &headers, b""), Err(Ending::BadSignature));
        });
    }
}
