//! The way of one request: find its webhook, read it, verify it, store it, and only then answer.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use jiff::Timestamp;

use super::Hook;
use super::body::{self, Body};
use super::connection::{Phase, Watch};
use super::hook::unavailable;
use super::refusal::{Refusal, status};
use super::server::Shared;
use crate::broker::Broker;
use crate::model::webhook::Ending;

const RETRY_AFTER_SECONDS: &str = "5";

pub type Reply = Response<Full<Bytes>>;

pub async fn answer(shared: &Shared, watch: &Watch, request: Request<Incoming>) -> Reply {
    let (webhooks, broker) = (shared.current)();
    let (path, method) = (request.uri().path(), request.method());
    if path == shared.settings.health_path && [Method::GET, Method::HEAD].contains(method) {
        return match broker.is_some_and(|it| it.trouble().is_none()) {
            true => reply(StatusCode::OK, "ok\n"),
            false => reply(StatusCode::SERVICE_UNAVAILABLE, "waiting for the broker\n"),
        };
    }
    let Some(hook) = webhooks.at(path) else {
        let refusal = Refusal::new(Ending::NotFound, "no webhook has this path");
        if webhooks.is_watched {
            tracing::warn!("answered 404: no webhook has the path {path:?}");
        }
        webhooks.traffic.strays.refused(&refusal);
        return refuse(shared, watch, refusal, 0).await;
    };

    let (webhook, mut body) = (&hook.name, Body::default());
    let result = accept(shared, watch, hook, broker.as_ref(), request, &mut body).await;
    let (length, reserved) = (body.length, body.reserved());
    drop(body);
    match result {
        Ok(ending) => {
            hook.counts.accepted(ending, Timestamp::now());
            let text = match ending {
                Ending::Repeated => "stored before, under the same id\n",
                _ => "stored\n",
            };
            if webhooks.is_watched {
                tracing::info!(webhook, "answered 202: {length} bytes, {}", text.trim_end());
            }
            reply(status(ending), text)
        }
        Err(refusal) => {
            if hook.counts.refused(&refusal) || webhooks.is_watched {
                let blocker = hook.blocker(broker.as_ref());
                let cause = blocker.filter(|_| refusal.ending == Ending::Unavailable);
                let reason = cause.as_ref().map_or(&*refusal.reason, |it| &it.detail);
                tracing::warn!(webhook, "answered {}: {reason}", status(refusal.ending).as_u16());
            }
            refuse(shared, watch, refusal, reserved).await
        }
    }
}

async fn accept<'a>(
    shared: &'a Shared,
    watch: &Watch,
    hook: &Hook,
    broker: Option<&Broker>,
    request: Request<Incoming>,
    body: &mut Body<'a>,
) -> Result<Ending, Refusal> {
    let (head, mut incoming) = request.into_parts();
    if head.method != Method::POST {
        return Err(Refusal::new(Ending::WrongMethod, "a webhook takes only POST"));
    }
    let most = hook.settings.max_body();
    body::check_length(&incoming, most)?;
    let claim = hook.verifier.as_ref().map(|it| it.claim(&head.headers)).transpose()?;

    watch.begin_body(&hook.counts, most);
    shared.room.read(&mut incoming, most, body).await?;
    watch.enter(Phase::Answering);

    let payload = body.take();
    if let Some((verifier, claim)) = hook.verifier.as_ref().zip(claim) {
        verifier.check(&claim, &payload, Timestamp::now().as_second().unsigned_abs())?;
    }
    hook.store(broker.ok_or_else(unavailable)?, &hook.message(&head.headers, payload)).await
}

async fn refuse(shared: &Shared, watch: &Watch, refusal: Refusal, reserved: usize) -> Reply {
    watch.enter(Phase::Answering);
    shared.damper.charge(1, watch.bytes_read().max(reserved)).await;
    reply(status(refusal.ending), format!("{}\n", refusal.reason))
}

fn reply(status: StatusCode, text: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(text.into()));
    *reply.status_mut() = status;
    let mut set = |name, value| reply.headers_mut().insert(name, HeaderValue::from_static(value));
    set(header::CONTENT_TYPE, "text/plain");
    match status {
        StatusCode::SERVICE_UNAVAILABLE => set(header::RETRY_AFTER, RETRY_AFTER_SECONDS),
        StatusCode::METHOD_NOT_ALLOWED => set(header::ALLOW, "POST"),
        _ => None,
    };
    reply
}
