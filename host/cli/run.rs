//! `caddis run`

use super::Context;
use crate::daemon::{Daemon, Signals};

pub async fn run(context: &Context) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    let config = context.load()?;
    let connection = config.connection()?;
    tokio::select! {
        daemon = Daemon::load(config) => daemon?.run(&connection, &mut signals, || context.load(), |_| ()).await,
        () = signals.stop() => Ok(()),
    }
}
