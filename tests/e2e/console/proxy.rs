//! A browser that reaches the console through a proxy with TLS, and whose session expires.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::{Html, IntoResponse as _, Response};
use http::StatusCode;
use serde_json::json;

use super::Site;
use super::browser::{Browser, PHONE};
use crate::support::*;

/// Like most proxies, it names the host behind it in `Host`, and has its own page for an outage.
async fn forward(port: u16, incoming: Request) -> Response {
    let (head, body) = incoming.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let sending = tokio::task::spawn_blocking(move || {
        let own = ["host", "content-length", "connection"];
        let passed = head.headers.iter().filter(|(name, _)| !own.contains(&name.as_str()));
        let mut lines = Vec::from_iter(
            passed.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())),
        );
        lines.extend([format!("Host: 127.0.0.1:{port}"), "X-Forwarded-Proto: https".into()]);
        let lines = Vec::from_iter(lines.iter().map(String::as_str));
        request(
            port,
            &format!("{} {}", head.method, head.uri),
            &lines,
            str::from_utf8(&body).unwrap(),
        )
    });
    let Some(reply) = sending.await.unwrap() else {
        return (StatusCode::BAD_GATEWAY, Html("<main id=main>Bad gateway</main>")).into_response();
    };
    let headers = reply.head.lines().filter_map(|line| line.split_once(": "));
    let response = headers.fold(Response::builder(), |it, (name, value)| it.header(name, value));
    response.status(reply.status).body(reply.body.into()).unwrap()
}

#[test]
fn behind_tls_an_expired_session_loses_no_edit_and_an_outage_shows() {
    let (mut site, front) = (Site::with_letters(1), Port::reserve());
    let port = site.port.number;
    let routes = axum::Router::new().fallback(move |request: Request| forward(port, request));
    let _proxy = serve(&front, Some(Certificates::new().acceptor()), Arc::default(), routes);
    let origin = format!("https://127.0.0.1:{}", front.number);
    let browser = Browser::at(origin.clone(), PHONE);
    let expire = || {
        let (name, value) = site.session_until(1);
        let cookie = json!({ "url": origin, "name": name, "value": value, "secure": true, "httpOnly": true });
        browser.devtools("Network.setCookie", cookie);
    };
    browser.open("/letters/1/edit");
    browser.sign_in();
    assert_eq!(browser.devtools("Network.getCookies", json!({}))["cookies"][0]["secure"], true);

    browser.fill("textarea", "echo");
    expire();
    browser.press("Replay 1 dead letter");
    browser.wait_for("[role=alert]", "That was not done, because your session has ended");
    browser.inspect("session-ended");
    browser.sign_in();
    browser.wait_for_address("/letters/1/edit");
    browser.press("Replay 1 dead letter");
    browser.wait_for("#outcome", "1 succeeded");
    assert_eq!(site.rig.nats.count("OUT"), 1);

    browser.open("/pipelines/p");
    expire();
    browser.wait_for("[role=alert]", "Your session has ended");
    browser.sign_in();
    browser.wait_for("h1", "running");
    site.host.kill();
    wait_until("the page to say so", || {
        browser.evaluate("document.querySelector('#stale').checkVisibility()") == true
    });
    assert_has(browser.text("title"), "Out of date");
    assert_lacks(browser.text("main"), "Bad gateway");
    assert_eq!(json!(browser.complaints()), json!([]));
}
