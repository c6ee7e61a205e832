//! Why a server could not be used, and how to say so.

use std::io;

use jiff::Timestamp;
use rustls::AlertDescription as Alert;

use super::socket;
use super::wire::Garbled;
use crate::config::{Connection, LoginOrigin};
use crate::model::{Blocker, BlockerKind};

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// It may come up later.
    #[error("{0}")]
    Unreachable(Blocker),
    /// It is there, and may take the connection later.
    #[error("{0}")]
    Unready(Blocker),
    /// Waiting would not help.
    #[error("{0}")]
    Refused(String),
}

pub enum Failure {
    Unreachable(String),
    /// It stopped answering on an open connection.
    Silent,
    /// It took a new connection, and the sign-in got no further.
    Stalled,
    /// It sent no greeting, and answers a TLS handshake.
    TlsFirst,
    /// It hung up with an error that has no case here.
    Said(String),
    /// A limit on connections is reached.
    Crowded(Limiter),
    SignIn,
    /// The sign-in was denied, and the user's JWT ended at this time.
    Expired(Timestamp),
    /// The server ended a session, for this reason.
    Withdrawn(&'static str),
    Tls(String),
    /// It sent plain text where its part of the handshake was due.
    NotTls,
    ClientCertificate(&'static str),
    TooOld {
        version: String,
    },
}

pub enum Limiter {
    Server,
    Account,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        // With TLS 1.3 the server's verdict on our certificate comes only after the handshake.
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::AlertReceived(Alert::CertificateRequired)) => {
                Self::ClientCertificate("it demands a client certificate")
            }
            Some(rustls::Error::AlertReceived(Alert::CertificateExpired)) => {
                Self::ClientCertificate("the client certificate has expired")
            }
            Some(rustls::Error::AlertReceived(Alert::BadCertificate | Alert::UnknownCA)) => {
                Self::ClientCertificate("it refuses the client certificate")
            }
            Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
                Self::NotTls
            }
            Some(_) => Self::Tls(error.to_string()),
            None => Self::Unreachable(socket::describe(&error)),
        }
    }
}

impl From<Garbled> for Failure {
    fn from(garbled: Garbled) -> Self {
        Self::Unreachable(garbled.to_string())
    }
}

impl Failure {
    /// Whether the server gave a reason, which says more than another server's silence.
    pub fn is_an_answer(&self) -> bool {
        !matches!(self, Self::Unreachable(_) | Self::Silent | Self::Stalled)
    }

    pub fn explain(self, settings: &Connection) -> ConnectError {
        let broker = format!("the broker at {}", settings.describe());
        let for_now = |detail| ConnectError::Unreachable(BlockerKind::Broker.because(detail));
        let unready = |detail: String| ConnectError::Unready(BlockerKind::Broker.because(detail));
        let tls = |why: &str, fix: &str| format!("TLS with {broker} failed: {why}; {fix}");
        ConnectError::Refused(match self {
            Self::Unreachable(why) => return for_now(format!("cannot reach {broker}: {why}")),
            Self::Silent => return for_now(format!("cannot reach {broker}: it has gone silent")),
            Self::Stalled => {
                return unready(format!(
                    "cannot reach {broker}: it accepts the connection and then says nothing; \
                     check that this is its client port, and that the server is not frozen or \
                     overloaded"
                ));
            }
            Self::TlsFirst => {
                return unready(tls(
                    "it expects the TLS handshake before it sends INFO",
                    "set `tls.first = true` under [nats]",
                ));
            }
            Self::Said(said) => return unready(format!("{broker} hung up, saying '{said}'")),
            Self::Crowded(limiter) => {
                let (whose, setting) = match limiter {
                    Limiter::Server => ("the server", "`max_connections` in the server's config"),
                    Limiter::Account => {
                        ("the account", "`max_connections` in its `limits`, or `conn` in its JWT")
                    }
                };
                return unready(format!(
                    "{broker} refuses the connection, since {whose} has as many as it may; raise \
                     {setting}. Each host needs up to 3 connections plus 1 for each pipeline, and \
                     each command or console needs 2"
                ));
            }
            Self::SignIn => {
                format!("{broker} denied the sign-in; {}", sign_in_fix(settings.login.origin))
            }
            Self::Expired(at) => {
                format!("{broker} denied the sign-in: the credentials expired at {at}; renew them")
            }
            Self::Withdrawn(why) => format!("{broker} ended the connection: {why}"),
            Self::Tls(why) => tls(&why, "check `tls` under [nats]"),
            Self::NotTls => tls(
                "it sends INFO before the TLS handshake",
                "remove `tls.first`, or set `handshake_first` on the server",
            ),
            Self::ClientCertificate(why) => tls(why, "check or renew `tls.cert` and `tls.key`"),
            Self::TooOld { version } => format!(
                "{broker} is nats-server {:.40}, and Caddis needs 2.10 or later; upgrade it",
                version.escape_debug().to_string()
            ),
        })
    }
}

fn sign_in_fix(origin: LoginOrigin) -> &'static str {
    match origin {
        LoginOrigin::Nowhere => "no credentials were given, so set them under [nats] or in the URL",
        LoginOrigin::ReplacedUrl => {
            "Caddis does not send the credentials in the config's `url` to the address in \
             --nats-url or NATS_URL, so add them there, or move them to `user` and `password` or \
             `token` under [nats]"
        }
        LoginOrigin::Url => "the credentials came from the URL, so check them there",
        LoginOrigin::File => "check the credentials, token, user or nkey under [nats]",
        LoginOrigin::FileOverUrl => {
            "the credentials came from [nats], which overrides those in the URL, so correct or \
             remove them there"
        }
        LoginOrigin::Environment => {
            "the credentials came from the NATS_ variables or the nats context, so check those"
        }
    }
}
