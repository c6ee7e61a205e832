//! Why JetStream leaves a call unanswered, which depends on the way to it.

use super::link::{Dialer, Unanswered};
use crate::config::Connection;
use crate::model::{Blocker, BlockerKind};

const UNSERVED: &str = "JetStream does not answer";
const LINK: &str = "that its servers are up and the leaf link to them is connected";

/// Whether it says that nobody listens for a call.
pub fn is_unserved(blocker: &Blocker) -> bool {
    blocker.detail.starts_with(UNSERVED)
}

pub fn explain(dialer: &Dialer, why: Unanswered, subject: &str) -> Blocker {
    BlockerKind::Broker.because(match (why, way_there(dialer)) {
        (Unanswered::NoResponders, Some(way)) => format!("{UNSERVED}: {way}"),
        (Unanswered::NoResponders, None) => {
            format!("{UNSERVED}: enable it for the account, or wait until it has started")
        }
        (why @ Unanswered::TimedOut, Some(_)) => {
            format!("{}, or the link to JetStream's servers is down", why.explain(subject))
        }
        (why, _) => return why.explain(subject),
    })
}

/// What to check, if JetStream is not the server's own.
fn way_there(dialer: &Dialer) -> Option<String> {
    let (server, prefix) = (dialer.server(), &dialer.settings.api_prefix);
    Some(match dialer.settings.stated_domain() {
        Some(domain) if domain == server.domain && server.jetstream => return None,
        Some(domain) => format!(
            "domain `{domain}` is not this server's own, so check {LINK}, or correct `domain` \
             under [nats]"
        ),
        None if prefix != Connection::DEFAULT_API_PREFIX => format!(
            "check that the account imports `{prefix}.>` and that the JetStream behind it is up, or \
             correct `api_prefix` under [nats]"
        ),
        None if server.jetstream => return None,
        None => format!(
            "this server has no JetStream, so start nats-server with -js; if JetStream runs on \
             other servers, check {LINK}, and `domain` under [nats]"
        ),
    })
}
