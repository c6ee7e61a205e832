//! Counts the handler's runs in the test's own process, which outlives hosts and servers.
//!
//! The proxies see each output that a host sends, before a stream drops it as a duplicate. A run
//! that may fail, and so have no output, reports itself over HTTP. That leaves one kind of run
//! unseen: a healthy one whose output never reached a proxy.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::extract::Path;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::inputs::{Inputs, Kind};
use crate::support::RUNTIME;

/// The output of the guest's `stamp` command.
pub struct Stamp {
    pub number: usize,
    pub sequence: u64,
    pub batch: usize,
    time: u64,
}

impl Stamp {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let mut words =
            str::from_utf8(payload.strip_prefix(b"ran ")?).ok()?.split_ascii_whitespace();
        Some(Self {
            number: words.next()?.parse().ok()?,
            sequence: words.next()?.parse().ok()?,
            batch: words.next()?.parse().ok()?,
            time: words.next()?.parse().ok()?,
        })
    }
}

/// The runs of one input.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runs {
    /// Those that sent an output.
    pub stamped: u32,
    /// Those that reported themselves, whatever came of them.
    pub told: u32,
}

impl Runs {
    pub fn total(self) -> u32 {
        self.stamped.max(self.told)
    }
}

struct Counts {
    runs: Vec<Runs>,
    /// The time in each input's first stamp. Few have more, so the others go in a set.
    first_stamps: Vec<u64>,
    later_stamps: HashSet<(usize, u64)>,
}

pub struct RunCounter {
    counts: Arc<Mutex<Counts>>,
    address: SocketAddr,
    /// The host and the number of each slow input whose call begins.
    slow_calls: mpsc::Receiver<(usize, usize)>,
    _serving: AbortOnDropHandle<()>,
}

impl RunCounter {
    pub fn start(inputs: Inputs) -> Self {
        let counts = Arc::new(Mutex::new(Counts {
            runs: vec![Runs::default(); inputs.count()],
            first_stamps: vec![0; inputs.count()],
            later_stamps: HashSet::new(),
        }));
        let ((slow, slow_calls), shared) = (mpsc::channel(), counts.clone());
        let hear = move |Path((host, number)): Path<(usize, usize)>| {
            shared.lock().runs[number].told += 1;
            if inputs.kind(number) == Kind::Slow {
                slow.send((host, number)).ok();
            }
            std::future::ready(())
        };
        let service = axum::Router::new().route("/{host}/{number}", axum::routing::post(hear));
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let serving = RUNTIME.spawn(async { axum::serve(listener, service).await.unwrap() });
        Self { counts, address, slow_calls, _serving: AbortOnDropHandle::new(serving) }
    }

    /// The lines of a pipeline's config that make this host's handler report here.
    pub fn settings(&self, host: usize) -> String {
        let origin = format!("http://{}", self.address);
        format!("allow.http = [\"{origin}\"]\nconfig.tell = \"{origin}/{host}\"")
    }

    /// For a proxy. A payload is a line of its own on the wire.
    pub fn tap(&self) -> impl Fn(&[u8]) + use<> {
        let counts = self.counts.clone();
        move |line| {
            let Some(Stamp { number, time, .. }) = Stamp::parse(line) else { return };
            let Counts { runs, first_stamps, later_stamps } = &mut *counts.lock();
            if runs[number].stamped == 0 {
                first_stamps[number] = time;
                runs[number].stamped = 1;
            } else if first_stamps[number] != time && later_stamps.insert((number, time)) {
                runs[number].stamped += 1;
            }
        }
    }

    /// Waits until a slow input from `first` on is in a call, and returns its host.
    pub fn wait_for_slow_call(&self, first: usize, patience: Duration) -> usize {
        loop {
            let (host, number) =
                self.slow_calls.recv_timeout(patience).expect("the hosts go on working");
            if number >= first {
                return host;
            }
        }
    }

    /// By the inputs' numbers.
    pub fn runs(&self) -> Vec<Runs> {
        self.counts.lock().runs.clone()
    }
}
