//! The one HTTP sender, against local mocks and a resolver of the test's own.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use async_trait::async_trait;
use caddis::model::{CapabilityError, Http as _, HttpRequest, HttpResponse, Outcome, Reach};
use caddis::outbound::{Resolver, Sender};
use serde_json::json;

use crate::support::*;

/// Gives loopback for every name, and counts the questions.
#[derive(Default)]
struct Loopback(AtomicUsize);

#[async_trait]
impl Resolver for Loopback {
    async fn resolve(&self, _: &str) -> std::io::Result<Vec<IpAddr>> {
        self.0.fetch_add(1, SeqCst);
        Ok(vec![[127, 0, 0, 1].into()])
    }
}

fn get(sender: &Sender, url: &str, reach: Reach) -> Result<HttpResponse, CapabilityError> {
    let request = HttpRequest {
        method: "GET".into(),
        url: url.parse().unwrap(),
        headers: Vec::new(),
        body: "".into(),
        reach,
        max_response_bytes: 99,
    };
    RUNTIME.block_on(sender.send(request))
}

#[test]
fn a_wildcard_never_reaches_loopback_and_an_exact_origin_may() {
    let (mock, names) = (Mock::start(), Arc::new(Loopback::default()));
    let (sender, port) = (Sender::new(None, names.clone()).unwrap(), mock.port.number);
    let named = format!("http://api.shop.test:{port}/ok");
    assert_eq!(get(&sender, &named, Reach::Anywhere).unwrap().status, 200);
    assert_eq!(names.0.load(SeqCst), 1, "it connects to the address that it checked");

    for host in ["api.shop.test", "127.0.0.1", "2130706433", "[::ffff:127.0.0.1]"] {
        let result = get(&sender, &format!("http://{host}:{port}/ok"), Reach::PublicOnly);
        assert!(matches!(result, Err(CapabilityError::Denied(_))), "{host}: {result:?}");
    }
    assert_eq!(mock.calls(), 1);
}

#[test]
fn https_trusts_a_private_authority_only_when_told_to() {
    let (files, mut mock) = (Certificates::new(), Mock::stopped());
    mock.serve(Some(&files));
    let url = |host: &str| format!("https://{host}:{}/ok?key=hunter2", mock.port.number);
    let trusting =
        Sender::new(Some(Path::new(&files.path("ca"))), Arc::new(Loopback::default())).unwrap();
    assert_eq!(get(&trusting, &url("api.shop.test"), Reach::Anywhere).unwrap().status, 200);

    let wary = Sender::new(None, Arc::new(Loopback::default())).unwrap();
    for (sender, host) in [(&wary, "api.shop.test"), (&trusting, "other.shop.test")] {
        let error = get(sender, &url(host), Reach::Anywhere).unwrap_err();
        assert_has(&error, "certificate");
        assert_lacks(error, "hunter2");
    }
}

#[test]
fn both_interfaces_share_the_rules_and_the_connections() {
    let (mock, other) = (Mock::start(), Mock::start());
    let (mut sandbox, origin) = (Sandbox::new(&mock.grant()), mock.origin());
    for verb in ["http", "wasi-http"] {
        assert_eq!(
            sandbox.echo(&format!("{verb} {origin}/ok"))["result"],
            json!([200, "POST ping"])
        );
        assert_eq!(sandbox.echo(&format!("{verb} {origin}/redirect"))["result"][0], 307);
        let denied = sandbox.failure(&format!("{verb} {}/ok", other.origin()));
        assert_has(
            denied.guest_output,
            &format!("[pipelines.p.allow]: http = [{:?}]", other.origin()),
        );
    }
    assert_eq!((mock.calls(), mock.seen.lock().peers.len(), other.calls()), (4, 1, 0));
    for verb in ["http", "wasi-http"] {
        assert_has(
            sandbox.failure(&format!("{verb} {origin}/huge")).reason,
            "larger than 16.0 MiB",
        );
    }
}

#[test]
fn requests_are_bounded_in_time_count_and_form() {
    let mock = Mock::start();
    let origin = mock.origin();
    let outcome = Sandbox::new(&format!("{}limits.http_timeout = \"200ms\"", mock.grant()))
        .run(&format!("http {origin}/hang"));
    assert!(
        matches!(outcome, Outcome::Unavailable(failure) if failure.reason.contains("within 200ms"))
    );

    let mut sandbox = Sandbox::new(&mock.grant());
    for (script, reason) in [
        (format!("http-forever {origin}/ok"), "at most 1000 HTTP requests"),
        (format!("http {origin}/ok Host:inner.test"), "the host's to set"),
        (format!("http {origin}/ok A:b\r\nInjected:1"), "invalid value"),
        ("http file:///absent".into(), "must begin with http"),
    ] {
        assert_has(sandbox.failure(&script).reason, reason);
    }
}
