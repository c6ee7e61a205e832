//! What operators ask and do, apart from how it is shown.

mod batches;
pub mod check;
pub mod cron;
pub mod databases;
pub mod dead_letters;
pub mod deploy;
mod drop;
pub mod export;
pub mod index;
pub mod keys;
pub mod partitions;
pub mod pause;
pub mod publish;
pub mod recent;
pub mod redrive;
pub mod registry;
pub mod replay;
mod request_grants;
pub mod rerun;
pub mod results;
pub mod status;
pub mod stores;
pub mod subscriptions;
mod throttle;
pub mod topology;
mod twins;
pub mod webhooks;
