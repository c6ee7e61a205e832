//! Plain data that every other module shares.

mod blocker;
mod capability;
pub mod clock;
mod delivery;
mod fence;
pub mod headers;
mod id;
mod message;
mod namespace;
mod outcome;
mod secret;
mod status;
pub mod subject;
pub mod text;
mod write;

pub use blocker::{Blocker, BlockerKind};
pub use capability::{
    CapabilityError, Http, HttpRequest, HttpResponse, KeyValue, KvEntry, KvExpect, Reach,
};
pub use delivery::{Amount, Delivery, Receipt, Settlement, Signal, Source, Ticket};
pub use fence::Fence;
pub use headers::Header;
pub use id::{Id, IdBuilder};
pub use message::{Flaw, Message, Output, PastFailure, Position, Replayed};
pub use namespace::Namespace;
pub use outcome::{Cause, Cost, Failure, HostFault, Outcome};
pub use secret::{Mask, Secret};
pub use status::{HostStatus, Measure, State, Usage};
pub use write::{Refusal, Route, SizeLimits, Stamp, StreamLimit, Write, WriteId};
