//! Who may see the console, and which requests may change something.
//!
//! A session is an id and a time of expiry, signed with the token. So every host with that token
//! accepts it until it is signed out, and a new token ends them all.

use std::net::SocketAddr;
use std::time::Instant;

use axum::Extension;
use axum::body::{Body, to_bytes};
use axum::extract::{RawQuery, Request};
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse as _, Redirect, Response};
use bytes::Bytes;
use cookie::{Cookie, CookieJar, Key, SameSite};
use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;
use sha2::{Digest as _, Sha256, Sha512};
use subtle::ConstantTimeEq as _;
use tokio::time::timeout;

use super::back::Back;
use super::page::{self, Attempt, Page, Problem};
use super::sessions::Session;
use super::throttle::{self, Throttled};
use super::{App, LONGEST_PAGE, State};
use crate::admin::Peer;
use crate::model::{Id, Secret};

/// An edited payload of 1 MiB, with every byte escaped and every line break doubled.
pub const MAX_FORM_BYTES: usize = 7 << 20;
const MAX_SIGN_IN_BYTES: usize = 64 << 10;
const SESSION_SECONDS: i64 = 12 * 3_600;
const SIGN_OUT: &str = "/sign-out";
const SIGNED_OUT: &str = "/?signed-out";

/// Someone who has shown the token.
#[derive(Clone)]
pub struct Visitor {
    pub peer: SocketAddr,
    /// What the forms of this session carry, and another site cannot know. A bearer needs none.
    proof: Option<String>,
    session: Option<Session>,
}

impl Visitor {
    pub fn proof_field(&self) -> Markup {
        html! { @if let Some(proof) = &self.proof { input type="hidden" name="proof" value=(proof); } }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    token: String,
    next: String,
    proof: String,
}

impl Fields {
    fn of(encoded: &[u8]) -> Self {
        serde_html_form::from_bytes(encoded).unwrap_or_default()
    }
}

/// Hashing first makes the time the same for any length, too.
fn is_same(given: &str, known: &str) -> bool {
    Sha256::digest(given).ct_eq(&Sha256::digest(known)).into()
}

fn signing_key(token: &Secret) -> Key {
    Key::from(&Sha512::new_with_prefix("session key of ").chain_update(token.expose()).finalize())
}

fn sign(name: &str, token: &Secret, Session { expires, id }: &Session) -> Option<Cookie<'static>> {
    let mut jar = CookieJar::new();
    jar.signed_mut(&signing_key(token)).add((name.to_owned(), format!("{expires}.{id}")));
    jar.get(name).cloned()
}

/// The session in a cookie that this token has signed.
fn verify(token: &Secret, given: &Cookie<'_>) -> Option<Session> {
    let genuine =
        CookieJar::new().signed(&signing_key(token)).verify(given.clone().into_owned())?;
    let (expires, id) = genuine.value().split_once('.')?;
    Some(Session { expires: expires.parse().ok()?, id: id.into() })
}

fn is_token(app: &App, token: &Secret, given: &str, peer: SocketAddr) -> Result<bool, Throttled> {
    let check = || is_same(given.trim(), token.expose()).then_some(());
    Ok(app.throttle.guess(peer, Instant::now(), check)?.is_some())
}

fn texts(headers: &HeaderMap, name: header::HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok())
}

fn cookies<'a>(app: &App, headers: &'a HeaderMap) -> impl Iterator<Item = Cookie<'a>> {
    let all = texts(headers, header::COOKIE).flat_map(Cookie::split_parse).flatten();
    all.filter(|cookie| cookie.name() == app.cookie_name)
}

async fn recognise(
    app: &App,
    token: &Secret,
    headers: &HeaderMap,
    peer: SocketAddr,
) -> Result<Option<Visitor>, Throttled> {
    let bearer = texts(headers, header::AUTHORIZATION)
        .filter_map(|value| value.split_once(' '))
        .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is_bearer = bearer.map_or(Ok(false), |(_, given)| is_token(app, token, given, peer));
    if matches!(is_bearer, Ok(true)) {
        return Ok(Some(Visitor { peer, proof: None, session: None }));
    }
    for cookie in Vec::from_iter(cookies(app, headers)) {
        if let Some(session) = live_session(app, token, &cookie, peer).await? {
            // Only whoever has the cookie can work this out, and it does not give the cookie away.
            let proof = hex::encode(Sha256::digest(format!("form of {}", cookie.value())));
            return Ok(Some(Visitor { peer, proof: Some(proof), session: Some(session) }));
        }
    }
    is_bearer.map(|_| None)
}

async fn live_session(
    app: &App,
    token: &Secret,
    cookie: &Cookie<'_>,
    peer: SocketAddr,
) -> Result<Option<Session>, Throttled> {
    // A cookie can be made from a guess at the token. One that this host knows is no guess, so
    // others' guesses lock out nobody who is signed in.
    let is_known = app.sessions.remembers(cookie.value());
    let session = match is_known {
        true => verify(token, cookie),
        false => app.throttle.guess(peer, Instant::now(), || verify(token, cookie))?,
    };
    let Some(session) = session.filter(|session| session.lasts_beyond(Timestamp::now())) else {
        return Ok(None);
    };
    // Without the broker, this host cannot tell whether a session that is new to it has ended.
    let is_live = (app.sessions.share(app).await || is_known) && !app.sessions.has_ended(&session);
    if is_live {
        app.sessions.remember(cookie.value());
    }
    Ok(is_live.then_some(session))
}

pub async fn only_with_token(app: State, mut request: Request, next: Next) -> Response {
    let Some(token) = app.roster.borrow().console_token.clone() else {
        let text = "This serves /healthz, /readyz and /metrics. For the console, set `token` under [admin].\n";
        return (StatusCode::NOT_FOUND, text).into_response();
    };
    request.extensions_mut().insert(token);
    next.run(request).await
}

/// Stands before every page, and puts the frame around what it returns.
pub async fn guard(
    app: State,
    Extension(token): Extension<Secret>,
    Extension(Peer(peer)): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let is_reading = [Method::GET, Method::HEAD].contains(request.method());
    let wanted = request.uri().path_and_query().map_or("/", PathAndQuery::as_str);
    let wanted = local_path(wanted).to_owned();
    let visitor = match recognise(&app, &token, request.headers(), peer).await {
        Ok(Some(visitor)) => visitor,
        Ok(None) => return turn_away(&app, request.headers(), &wanted, is_reading),
        Err(Throttled) => {
            return throttled(if wanted == SIGN_OUT { "/" } else { &wanted }, is_reading);
        }
    };
    let back = Back::in_query(request.uri().query()).unwrap_or_default();
    let mut attempt = (!is_reading).then_some(Attempt { address: wanted, form: None });
    let answering = async {
        let _turn = app.pages.acquire().await;
        let (mut head, mut body) = request.into_parts();
        if let Some(attempt) = &mut attempt {
            let form = to_bytes(body, MAX_FORM_BYTES).await.map_err(|_| Problem::too_large())?;
            check_change(&head.headers, &form, &visitor)?;
            body = attempt.form.insert(form).clone().into();
        }
        head.extensions.insert(visitor.clone());
        Ok(next.run(Request::from_parts(head, body)).await)
    };
    let answer = timeout(LONGEST_PAGE, answering).await.unwrap_or_else(|_| Err(Problem::slow()));
    let mut response = answer.into_response();
    let problem = response.extensions_mut().remove::<Problem>();
    let problem = problem.map(|problem| problem.page(attempt.as_ref(), &back));
    match problem.or_else(|| response.extensions_mut().remove::<Page>()) {
        Some(page) => {
            // The answer to a form has no address to fetch again.
            let page = if is_reading { page } else { page.live_if(false) };
            (response.status(), Html(page::frame(&page, Some(&visitor)))).into_response()
        }
        None => response,
    }
}

/// A GET of any change's address asks whether to make it, so signing in leads there.
fn turn_away(app: &App, headers: &HeaderMap, wanted: &str, is_reading: bool) -> Response {
    let (next, notice) = if [SIGN_OUT, SIGNED_OUT].contains(&wanted) {
        ("/", Some("You are signed out."))
    } else if is_reading {
        (wanted, cookies(app, headers).next().map(|_| "Your session has ended. Sign in again."))
    } else {
        (
            wanted,
            Some(
                "That was not done, because your session has ended. Sign in, and Caddis offers it again.",
            ),
        )
    };
    // A stale cookie would count as a guess each time it came. But another site's form comes
    // without the cookie, which may be a good one.
    let removal = cookies(app, headers).next().map(|_| cookie_removal(app));
    (removal, form(next, notice)).into_response()
}

fn check_change(headers: &HeaderMap, form: &Bytes, visitor: &Visitor) -> Result<(), Problem> {
    // A proxy may add the bearer token to any request of a browser.
    let is_foreign = headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin");
    let proof = visitor.proof.as_ref();
    if is_foreign || proof.is_some_and(|proof| !is_same(&Fields::of(form).proof, proof)) {
        let title = "The form came from an earlier sign-in, or from another site";
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            title,
            "If you meant to do this, start again.",
        ));
    }
    Ok(())
}

fn form(next: &str, complaint: Option<&str>) -> Response {
    let body = html! {
        form.card.sign-in method="post" action="/sign-in" {
            img src="/assets/icon.svg" alt="" width="40" height="40";
            h1 { "Sign in to Caddis" }
            p.quiet { "Enter the " code { "token" } " under " code { "[admin]" } " in this host’s config." }
            @if let Some(complaint) = complaint { p.notice.warning role="alert" { (complaint) } }
            input type="hidden" name="next" value=(next);
            label { "Token" input type="password" name="token" autocomplete="current-password" required autofocus; }
            button.primary { "Sign in" }
        }
    };
    let html = Html(page::frame(&Page::new("Sign in", body), None));
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], html).into_response()
}

fn throttled(next: &str, is_reading: bool) -> Response {
    let complaint = format!(
        "{}Too many wrong tokens have come from your address. Wait a few seconds, and try again.",
        if is_reading { "" } else { "That was not done. " }
    );
    let wait = [(header::RETRY_AFTER, throttle::INTERVAL.as_secs())];
    (StatusCode::TOO_MANY_REQUESTS, wait, form(next, Some(&complaint))).into_response()
}

pub async fn sign_in(
    app: State,
    Extension(token): Extension<Secret>,
    Extension(Peer(peer)): Extension<Peer>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    match timeout(LONGEST_PAGE, to_bytes(body, MAX_SIGN_IN_BYTES)).await {
        Ok(Ok(body)) => admit(&app, &token, peer, &headers, &Fields::of(&body)),
        Ok(Err(_)) => StatusCode::PAYLOAD_TOO_LARGE.into_response(),
        Err(_) => StatusCode::REQUEST_TIMEOUT.into_response(),
    }
}

pub async fn follow_link(
    app: State,
    Extension(token): Extension<Secret>,
    Extension(Peer(peer)): Extension<Peer>,
    headers: HeaderMap,
    RawQuery(query): RawQuery,
) -> Response {
    match query.filter(|_| app.link_signs_in) {
        Some(query) => admit(&app, &token, peer, &headers, &Fields::of(query.as_bytes())),
        None => form("/", None),
    }
}

fn admit(
    app: &App,
    token: &Secret,
    peer: SocketAddr,
    headers: &HeaderMap,
    fields: &Fields,
) -> Response {
    let next = local_path(&fields.next);
    let Ok(is_right) = is_token(app, token, &fields.token, peer) else {
        return throttled(next, true);
    };
    let expires = Timestamp::now().as_second() + SESSION_SECONDS;
    let session = Session { expires, id: Id::random().to_string() };
    let Some(session) = sign(&app.cookie_name, token, &session).filter(|_| is_right) else {
        return form(next, Some("That is not the token."));
    };
    app.sessions.remember(session.value());
    tracing::info!(%peer, "console: signed in");
    // Each proxy of a chain may add its own, and the first is the browser's.
    let scheme =
        headers.get("x-forwarded-proto").and_then(|it| it.to_str().ok()?.split(',').next());
    let is_secure = scheme.is_some_and(|scheme| scheme.trim().eq_ignore_ascii_case("https"));
    // Lax, so that a link from a chat or an alert opens signed in.
    let cookie = Cookie::build(session).path("/").http_only(true).same_site(SameSite::Lax);
    ([(header::SET_COOKIE, cookie.secure(is_secure).to_string())], Redirect::to(next))
        .into_response()
}

/// A browser reads `//host` and `/\host` as another site.
fn local_path(next: &str) -> &str {
    let is_local = next.strip_prefix('/').is_some_and(|rest| !rest.starts_with(['/', '\\']));
    if is_local && next.bytes().all(|byte| byte.is_ascii_graphic()) { next } else { "/" }
}

fn cookie_removal(app: &App) -> [(header::HeaderName, String); 1] {
    [(header::SET_COOKIE, Cookie::build((&app.cookie_name, "")).path("/").removal().to_string())]
}

/// For a tab from before the latest sign-in, whose own button has an old proof.
pub async fn ask_to_sign_out(Extension(visitor): Extension<Visitor>) -> Page {
    let body = html! {
        form.dialog method="post" action=(SIGN_OUT) {
            h1 { "Sign out?" }
            p { "That ends this session on every host." }
            (visitor.proof_field())
            div.actions { button.primary { "Sign out" } a.button href="/" { "Cancel" } }
        }
    };
    Page::new("Sign out?", body)
}

pub async fn sign_out(app: State, Extension(visitor): Extension<Visitor>) -> Response {
    let removal = cookie_removal(&app);
    if let Some(session) = visitor.session {
        app.sessions.end(session);
        if !app.sessions.share(&app).await {
            let notice =
                "You are signed out on this host. It will tell the others once the broker answers.";
            return (removal, form("/", Some(notice))).into_response();
        }
    }
    (removal, Redirect::to(SIGNED_OUT)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_at_its_time_and_with_its_token() {
        let (token, at) = (Secret::new("first"), |second| Timestamp::from_second(second).unwrap());
        let given = sign("name", &token, &Session { expires: 100, id: "a".into() }).unwrap();
        assert!(verify(&token, &given).unwrap().lasts_beyond(at(99)));
        assert!(!verify(&token, &given).unwrap().lasts_beyond(at(100)));
        let prolonged = Cookie::new("name", given.value().replace("100.a", "900.a"));
        assert_eq!(verify(&token, &prolonged), None);
        assert_eq!(verify(&Secret::new("second"), &given), None);
    }

    #[test]
    fn signing_in_leads_only_to_this_site() {
        assert_eq!(local_path("/letters?code=a%20b"), "/letters?code=a%20b");
        for elsewhere in
            ["", "//other.test", "/\\other.test", "/\t/other.test", "https://other.test"]
        {
            assert_eq!(local_path(elsewhere), "/");
        }
    }
}
