//! `caddis run`

use super::Context;
use crate::daemon::{Arrival, Daemon, Signals};

pub async fn run(context: &Context) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    let config = context.load()?;
    let arrival = Arrival::begin(&config, config.connection()?);
    tokio::select! {
        daemon = Daemon::load(config) => daemon?.run(arrival, &mut signals, || context.load(), |_| ()).await,
        () = signals.stop() => Ok(()),
    }
}
