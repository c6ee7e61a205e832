//! Everything that speaks to NATS.

mod ack_prefix;
mod advisories;
mod api;
mod api_queue;
mod claims;
mod code;
mod comparison;
mod consumers;
mod control;
mod cron;
mod delete;
mod deploys;
mod key_reads;
mod kv;
pub mod link;
mod mapping;
pub mod parking;
mod probe;
pub mod provision;
mod pull;
mod queue;
mod read;
mod records;
mod resources;
mod services;
mod silence;
mod status;
mod stream_guard;
mod versions;
mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::sync::{OnceCell, broadcast};

pub use advisories::Advisory;
pub use api::ApiError;
pub use claims::{Claims, FirstWrite};
pub use deploys::{
    DeployAnswer, DeployReport, DeployRequest, Fleet, deploy_inbox, deploy_permissions,
};
pub use kv::{Buckets, Unwritten};
pub use link::{ConnectError, Notice, Subscription, Writer};
pub use pull::PipelineLink;
pub use read::{Lookup, Need, Scan, StoredMessage};
pub use records::Records;
pub use resources::{ClusterInfo, ConsumerInfo, StreamInfo};
pub use services::Asker;
pub use status::Roll;
pub use versions::VersionStore;
pub use write::PendingWrite;

use crate::config::Connection;
use crate::model::Blocker;
use link::{Dialer, Pool};

/// The connections that a process shares. Each pipeline also pulls on one of its own.
#[derive(Clone)]
pub struct Broker(Arc<Shared>);

struct Shared {
    dialer: Arc<Dialer>,
    pool: Pool,
    api_queue: api_queue::ApiQueue<Result<bytes::Bytes, Blocker>>,
    /// Whether JetStream has ever spoken of a cluster.
    is_clustered: AtomicBool,
    /// Whether it has spoken of a stream that may lie beyond a leaf link.
    has_far_streams: AtomicBool,
    key_reads: key_reads::KeyReads,
    domain: OnceCell<Option<String>>,
    reads: read::Reads,
}

impl Broker {
    /// Tries once. From then on the connections mend themselves.
    pub async fn connect(settings: &Connection) -> Result<Self, ConnectError> {
        let dialer = Arc::new(Dialer::new(settings)?);
        let pool = Pool::connect(&dialer).await?;
        Ok(Self(Arc::new(Shared {
            dialer,
            pool,
            api_queue: Default::default(),
            is_clustered: AtomicBool::new(false),
            has_far_streams: AtomicBool::new(false),
            key_reads: Default::default(),
            domain: OnceCell::new(),
            reads: read::Reads::default(),
        })))
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.pool.notices.subscribe()
    }

    /// Why the broker cannot be reached now, if that is so.
    pub fn trouble(&self) -> Option<Blocker> {
        self.0.pool.trouble()
    }

    /// The most bytes of headers and payload in one message.
    pub fn max_payload(&self) -> usize {
        self.0.pool.bulk.max_payload()
    }

    /// Where the broker is, fit to show.
    pub fn describe(&self) -> String {
        self.settings().describe()
    }

    pub fn version(&self) -> String {
        self.0.dialer.server().version
    }

    /// A subject for replies that nobody else uses.
    pub fn new_inbox(&self) -> String {
        self.0.dialer.new_inbox()
    }

    /// Publishes an empty message, which is lost if the broker cannot be reached.
    pub fn announce(&self, subject: &str) {
        self.0.pool.control.publish(subject, "", b"").ok();
    }

    pub fn subscribe(&self, subject: &str, queue_group: Option<&str>) -> Subscription {
        self.0.pool.control.subscribe(subject, queue_group)
    }

    /// Whether the broker has refused one of [`Self::subscribe`]'s for being one too many.
    pub fn is_oversubscribed(&self) -> bool {
        self.0.pool.control.is_oversubscribed()
    }

    pub fn writer(&self) -> Writer {
        self.0.pool.writer()
    }

    fn settings(&self) -> &Connection {
        &self.0.dialer.settings
    }

    /// Whether JetStream is known to run on the one server that this process is connected to.
    fn is_single_server(&self) -> bool {
        let server = self.0.dialer.server();
        server.jetstream
            && server.cluster.is_none()
            && self.settings().api_prefix == Connection::DEFAULT_API_PREFIX
    }

    fn api_subject(&self, call: &str) -> String {
        format!("{}.{call}", self.settings().api_prefix)
    }
}
