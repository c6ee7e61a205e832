//! One webhook of one reading of the config, and the stream behind it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::Counts;
use super::refusal::Refusal;
use super::signature::{Key, Verifier};
use crate::broker::Broker;
use crate::broker::provision::{OutputStream, Visit};
use crate::config::{Config, ConfigError, Webhook};
use crate::model::webhook::{Ending, Report};
use crate::model::{self, Answer, Blocker, BlockerKind, SizeLimits, Write};

const FIRST_LOOK_MAY_TAKE: Duration = Duration::from_secs(3);

pub struct Hook {
    pub name: String,
    pub counts: Arc<Counts>,
    pub(super) settings: Webhook,
    /// Absent where the file says that anyone may post.
    pub(super) verifier: Option<Verifier>,
    /// Absent until the stream has been looked at. An error means that it may keep nothing.
    stream: watch::Sender<Option<Result<SizeLimits, Blocker>>>,
}

impl Hook {
    /// Reads its secrets. One that takes the place of another goes on with its counts.
    pub fn load(
        config: &Config,
        name: &str,
        settings: &Webhook,
        before: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        let verifier = settings.signed().map(|signed| {
            let parse = |secret: &_| Key::parse(signed.scheme, secret);
            let stand_in = config.stand_in_secret.as_ref().and_then(|it| parse(it).ok());
            let mut keys = Vec::new();
            for key in config.webhook_keys(name, signed, parse) {
                match key {
                    Err(error) if stand_in.is_some() => tracing::warn!(
                        "{}; only the secret of this `caddis dev` works in its place",
                        error.summary()
                    ),
                    key => keys.push(key?),
                }
            }
            Ok(Verifier::new(signed, keys, stand_in))
        });
        let same_stream = before.filter(|it| it.settings.subject == settings.subject);
        Ok(Self {
            name: name.into(),
            counts: before.map(|it| it.counts.clone()).unwrap_or_default(),
            settings: settings.clone(),
            verifier: verifier.transpose()?,
            stream: watch::Sender::new(same_stream.and_then(|it| it.stream.borrow().clone())),
        })
    }

    /// Some streams confirm a message and keep nothing, so a confirmation alone is not enough.
    /// Returns what stands in the way.
    pub async fn look_at_stream(&self, broker: &Broker, visit: &Visit<'_>) -> Option<BlockerKind> {
        let (webhook, before) = (&self.name, self.stream.borrow().clone());
        let found = visit.keeping_stream(&self.settings.subject).await;
        let trouble = found.as_ref().err().map(|blocker| blocker.kind);
        let now = match found {
            Ok(info) => Ok(broker.limits_of(&[OutputStream { info, read: None }])),
            Err(it) if matches!(it.kind, BlockerKind::Missing | BlockerKind::Conflict) => Err(it),
            // A stream that was well may still be, and a write will tell.
            Err(it) => before.clone().filter(Result::is_ok).unwrap_or(Err(it)),
        };
        match (before.and_then(Result::err), &now) {
            (None, Err(blocker)) => tracing::warn!(webhook, "cannot store requests: {blocker}"),
            (Some(_), Ok(_)) => tracing::info!(webhook, "can store requests again"),
            _ => {}
        }
        self.stream.send_replace(Some(now));
        trouble
    }

    /// Succeeds only once the stream has the message, or an earlier one with its id.
    pub(super) async fn store(&self, broker: &Broker, write: &Write) -> Result<Ending, Refusal> {
        if self.stream.borrow().is_none() {
            let mut looks = self.stream.subscribe();
            timeout(FIRST_LOOK_MAY_TAKE, looks.changed()).await.ok();
        }
        match &*self.stream.borrow() {
            Some(Ok(limits)) => {
                limits.check(write).map_err(|problem| Refusal::new(Ending::TooLarge, problem))?
            }
            _ => return Err(unavailable()),
        }
        let blocker = match broker.store_first_in_public(write).await {
            Answer::Conflict => return Ok(Ending::Repeated),
            // About this id alone, whose first request may be on its way.
            Answer::FalseDuplicate => return Err(unavailable()),
            answer => match answer.into_result(&write.subject) {
                Ok(_) => return Ok(Ending::Stored),
                Err(model::Refusal::ForNow(blocker)) => blocker,
                // Such as a full subject. The request is not at fault, so its sender should try again.
                Err(model::Refusal::Never(why)) => BlockerKind::Full.because(why),
            },
        };
        self.counts.failed(blocker);
        Err(unavailable())
    }

    pub fn blocker(&self, broker: Option<&Broker>) -> Option<Blocker> {
        let Some(broker) = broker else {
            return Some(BlockerKind::Broker.because("the host is waiting for the broker"));
        };
        let of_stream = || self.stream.borrow().clone()?.err();
        broker.trouble().or_else(of_stream).or_else(|| self.counts.failure())
    }

    pub fn report(&self, broker: &Broker) -> Report {
        Report { blocker: self.blocker(Some(broker)), ..self.counts.report() }
    }
}

/// The cause is for the operator, since it names streams and servers.
pub(super) fn unavailable() -> Refusal {
    Refusal::new(Ending::Unavailable, "it cannot be stored now")
}
