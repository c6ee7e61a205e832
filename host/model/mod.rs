//! Plain data that every other module shares.

mod answer;
mod blocker;
mod capability;
mod changes;
pub mod clock;
pub mod concealed;
mod cron;
mod delivery;
mod fence;
pub mod headers;
mod id;
mod keys;
mod message;
mod namespace;
mod outcome;
pub mod output_id;
mod probe;
mod pull;
mod request;
mod seal;
mod secret;
mod snapshot;
mod sql;
mod status;
pub mod subject;
pub mod text;
pub mod webhook;
mod write;

pub use answer::{Answer, Keeper, Refusal, Scope, WriterEvent};
pub use blocker::{Blocker, BlockerKind};
pub use capability::{
    CapabilityError, Http, HttpRequest, HttpResponse, KeyValue, KvEntry, KvExpect, Reach, Room,
};
pub use changes::{Changes, KeyState, Timer, TimerName};
pub use cron::{CronReport, CronReports};
pub use delivery::{AckCommand, AckHandle, Amount, Delivery, MessageKey, Settlement, Source};
pub use fence::Fence;
pub use headers::Header;
pub use id::{Id, IdBuilder};
pub use keys::{Holdup, KeysStatus, PausedKeys, WaitingKey};
pub use message::{Flaw, Message, Output, PastFailure, Position, RERUN, Replayed};
pub use namespace::Namespace;
pub use outcome::{Cause, Cost, Failure, HostFault, Outcome, Outcomes};
pub use probe::{AckPrefix, Probe};
pub use pull::{LinkEvent, Pull, PullSlot, PullStatus};
pub use request::{NoReply, Requester, ServiceReply, ServiceRequest};
pub use seal::Seal;
pub use secret::{Mask, Secret};
pub use snapshot::{
    ConsumerName, ConsumerSnapshot, PartitionsSnapshot, Share, Snapshot, StreamSnapshot,
    Undelivered,
};
pub use sql::{Database, Databases, Handled, PoolStatus, Rows, SqlError, SqlValue, Transaction};
pub use status::{Failing, HostStatus, Measure, SharedConsumer, State, Usage};
pub use write::{Route, SizeLimits, Stamp, StreamLimit, Write, WriteId};
