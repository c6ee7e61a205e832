//! Requests that the makers' own libraries sign.

use std::collections::BTreeMap;
use std::process::Command;

use serde::Deserialize;

use super::Site;
use crate::support::*;

const SECRETS: [&str; 3] =
    ["whsec_Zmlyc3Qgc2VjcmV0IG9mIHRoZSB0ZXN0", "whsec_c2Vjb25kIHNlY3JldA==", "whsec_b3RoZXJz"];

/// A line of `tests/signers/sign.js`.
#[derive(Debug, Deserialize)]
struct Signed {
    scheme: String,
    secret: String,
    /// In seconds, and only for a scheme that signs a time.
    age: Option<i64>,
    headers: BTreeMap<String, String>,
    body: String,
}

#[test]
fn each_scheme_takes_what_its_makers_library_signs() {
    let installed = Command::new(format!("{ROOT}/scripts/signers")).output().unwrap();
    assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
    let script = format!("{}/sign.js", String::from_utf8_lossy(&installed.stdout).trim());

    let schemes = ["github", "stripe", "standard", "hmac-sha256"];
    let webhooks = schemes.map(|scheme| {
        let header = if scheme == "hmac-sha256" { "verify.header = 'X-Signature'" } else { "" };
        format!(
            "[webhooks.{scheme}]\nsubject = 'in.{scheme}'\n\
             verify.scheme = '{scheme}'\nverify.secret = {:?}\n{header}\n",
            &SECRETS[..2]
        )
    });
    let site = Site::new(Version::Newest, "", &webhooks.concat());
    let _host = site.run();

    let printed = Command::new("node").arg(script).args(SECRETS).output().unwrap();
    assert!(printed.status.success(), "{}", String::from_utf8_lossy(&printed.stderr));
    let mut expected = Vec::new();
    for signed in serde_json::Deserializer::from_slice(&printed.stdout).into_iter::<Signed>() {
        let signed = signed.unwrap();
        let headers =
            Vec::from_iter(signed.headers.iter().map(|(name, it)| format!("{name}: {it}")));
        let post = |body: &str| {
            let headers = Vec::from_iter(headers.iter().map(String::as_str));
            site.ask(post_request(&format!("/hooks/{}", signed.scheme), &headers, body.as_bytes()))
        };
        let is_good = signed.secret != SECRETS[2] && signed.age.is_none_or(|age| age.abs() < 300);
        assert_eq!(post(&signed.body).status, if is_good { 202 } else { 401 }, "{signed:?}");
        assert_eq!(post(&format!("{} ", signed.body)).status, 401, "{signed:?}");
        if is_good {
            expected.push((format!("in.{}", signed.scheme), signed.body.into_bytes()));
        }
    }
    let stored =
        site.nats.read("IN").into_iter().map(|it| (it.subject.to_string(), it.payload.to_vec()));
    assert_eq!(Vec::from_iter(stored), expected);
    assert!(schemes.iter().all(|it| expected.iter().any(|(subject, _)| subject[3..] == **it)));
    site.wait_for_metric("webhook_requests_total{webhook=\"stripe\",outcome=\"stale\"} 8");
}
