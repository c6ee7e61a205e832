//! What a running host says about its crons.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Blocker;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CronReport {
    pub host: String,
    /// As this host's file has it.
    pub schedule: String,
    pub blocker: Option<Blocker>,
    /// The rest is the cron's record as the host last saw it, for its metrics.
    #[serde(skip)]
    pub last_tick: Option<Timestamp>,
    #[serde(skip)]
    pub next_tick: Option<Timestamp>,
    #[serde(skip)]
    pub last_missed: Option<Timestamp>,
    #[serde(skip)]
    pub last_unconfirmed: Option<Timestamp>,
}

/// By the cron's name.
pub type CronReports = Arc<Mutex<BTreeMap<String, CronReport>>>;
