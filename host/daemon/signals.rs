//! The signals that a host listens to.

use std::io;
use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    /// For a command that lives in a terminal.
    pub hang_up_stops: bool,
    /// Is told of each SIGHUP, while [`Self::stop`] is waited on.
    pub reload: Arc<Notify>,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
            hang_up_stops: false,
            reload: Arc::default(),
        })
    }

    /// Waits for the next request to stop.
    pub async fn stop(&mut self) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hang_up.recv() => match self.hang_up_stops {
                    true => return,
                    false => self.reload.notify_one(),
                },
            }
        }
    }
}
