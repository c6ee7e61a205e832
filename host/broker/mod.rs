//! Everything that speaks to NATS. The only code that names async-nats.

mod advisories;
mod api;
mod client;
mod control;
mod identity;
mod kv;
mod link;
mod listen;
pub mod provision;
mod pull;
mod resources;
mod session;
mod settle;
mod status;
mod wire;
mod write;

use std::sync::Arc;

use tokio::sync::broadcast;

pub use advisories::Advisory;
pub use api::{ApiError, Lookup, StoredMessage};
pub use client::{ConnectError, Notice};
pub use kv::Buckets;
pub use listen::Listener;
pub use pull::{Pulled, Puller};
pub use resources::{ConsumerInfo, StreamInfo};
pub use settle::{Settler, ack_subjects};
pub use write::{Answer, Writer};

use crate::config::Connection;
use crate::model::{Blocker, BlockerKind};
use client::Client;
use identity::Identity;

const OLDEST_SERVER: (i64, i64) = (2, 10);

/// The connections that a process shares. Each pipeline also pulls on one of its own.
#[derive(Clone)]
pub struct Broker(Arc<Shared>);

struct Shared {
    settings: Connection,
    identity: Identity,
    /// API calls, acks and renewals, which must never queue behind a large write.
    control: Client,
    writes: Client,
    notices: broadcast::Sender<Notice>,
}

impl Broker {
    /// Tries once. From then on the connections mend themselves.
    pub async fn connect(settings: &Connection) -> Result<Self, ConnectError> {
        let identity = Identity::new(settings).map_err(ConnectError::Refused)?;
        let notices = broadcast::Sender::new(256);
        let control = Client::connect(settings, &identity, "control", notices.clone()).await?;
        if !control.nats.is_server_compatible(OLDEST_SERVER.0, OLDEST_SERVER.1, 0) {
            return Err(ConnectError::Refused(format!(
                "the broker at {} is nats-server {}, and Caddis needs 2.10 or later; upgrade it",
                settings.describe(),
                control.nats.server_info().version
            )));
        }
        let writes = Client::connect(settings, &identity, "writes", notices.clone()).await?;
        Ok(Self(Arc::new(Shared {
            settings: settings.clone(),
            identity,
            control,
            writes,
            notices,
        })))
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.notices.subscribe()
    }

    /// Why the broker cannot be reached now, if that is so.
    pub fn trouble(&self) -> Option<Blocker> {
        self.0.control.trouble().or_else(|| self.0.writes.trouble())
    }

    /// The most bytes of headers and payload in one message.
    pub fn max_payload(&self) -> usize {
        self.0.writes.nats.max_payload()
    }

    /// Where the broker is, fit to show.
    pub fn describe(&self) -> String {
        self.0.settings.describe()
    }

    pub fn version(&self) -> String {
        self.0.control.nats.server_info().version
    }

    /// Whether JetStream is known to run on the one server that this process is connected to.
    fn is_single_server(&self) -> bool {
        let info = self.0.control.nats.server_info();
        info.jetstream
            && info.cluster.is_none()
            && self.0.settings.api_prefix == Connection::DEFAULT_API_PREFIX
    }

    fn api_subject(&self, call: &str) -> String {
        format!("{}.{call}", self.0.settings.api_prefix)
    }
}

fn unreachable(settings: &Connection, why: &str) -> Blocker {
    BlockerKind::Broker
        .because(format!("cannot reach the broker at {}: {why}", settings.describe()))
}
