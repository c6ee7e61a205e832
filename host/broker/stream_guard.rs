//! Keeps handlers' requests out of streams, which would store them and confirm that as a reply.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{Broker, StreamInfo};
use crate::model::{Blocker, BlockerKind, NoReply, subject};

/// How long a stream that someone else has made may go unnoticed.
const LOOK_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A reload may have taken the grant away.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// `None` until the first look has ended.
type Latest = Option<Result<Arc<Streams>, Blocker>>;
type ByGrant = Mutex<HashMap<String, Watch>>;

/// A task for each grant in use looks at its streams, so no request's timeout cuts a look short.
pub struct StreamGuard {
    broker: Broker,
    runtime: Handle,
    watches: Arc<ByGrant>,
}

struct Watch {
    latest: watch::Receiver<Latest>,
    used_at: Instant,
}

/// Those that store some subject of a grant.
#[derive(Default)]
struct Streams {
    answering: Vec<StreamInfo>,
    /// By name, with why the settings cannot be read.
    unread: HashMap<String, Blocker>,
}

impl StreamInfo {
    /// Whether it would store a request on some subject of its own, and confirm that in place of a
    /// service. With `no_ack` it only listens in, which is how requests are recorded on purpose.
    pub fn answers_requests(&self) -> bool {
        !self.config.is_on("no_ack")
    }
}

impl StreamGuard {
    pub fn new(broker: Broker) -> Self {
        Self { broker, runtime: Handle::current(), watches: Arc::default() }
    }

    pub async fn admit(&self, grant: &str, asked: &str) -> Result<(), NoReply> {
        let outage = |blocker: Blocker| NoReply::Broker(blocker.detail);
        let mut latest = self.watch(grant);
        let found = latest.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        let found = found.ok_or_else(|| NoReply::Broker("the host is stopping".into()))?;
        let streams = found.map_err(outage)?;
        let stores = |it: &&StreamInfo| subject::any_covers(&it.config.subjects, asked);
        if let Some(stream) = streams.answering.iter().find(stores) {
            return Err(NoReply::Stream(stream.config.name.clone()));
        }
        if streams.unread.is_empty() {
            return Ok(());
        }
        // Only the broker knows the subjects of the others.
        for name in self.broker.stream_names(asked).await.map_err(outage)? {
            match streams.unread.get(&name) {
                // It may prove to have `no_ack`, so no attempt is spent.
                Some(why) if why.kind == BlockerKind::Broker => return Err(outage(why.clone())),
                Some(_) => return Err(NoReply::Stream(name)),
                None => {}
            }
        }
        Ok(())
    }

    fn watch(&self, grant: &str) -> watch::Receiver<Latest> {
        let (mut watches, used_at) = (self.watches.lock(), Instant::now());
        if let Some(known) = watches.get_mut(grant) {
            known.used_at = used_at;
            return known.latest.clone();
        }
        let (sender, latest) = watch::channel(None);
        watches.insert(grant.into(), Watch { latest: latest.clone(), used_at });
        let all = Arc::downgrade(&self.watches);
        self.runtime.spawn(keep_looking(self.broker.clone(), grant.into(), sender, all));
        latest
    }
}

async fn keep_looking(
    broker: Broker,
    grant: String,
    latest: watch::Sender<Latest>,
    watches: Weak<ByGrant>,
) {
    loop {
        let began = Instant::now();
        let found = look(&broker, &grant).await;
        let has_list = matches!(*latest.borrow(), Some(Ok(_)));
        let pause = match found {
            // Services go on while JetStream is down, and no stream is made meanwhile.
            Err(why) if has_list && why.kind == BlockerKind::Broker => LOOK_EVERY,
            found => {
                let pause = if found.is_ok() { LOOK_EVERY } else { RETRY_AFTER };
                latest.send_replace(Some(found));
                pause
            }
        };
        sleep_until(began + pause).await;
        let Some(watches) = watches.upgrade() else { return };
        let mut watches = watches.lock();
        if watches.get(&grant).is_none_or(|it| it.used_at.elapsed() > FORGET_AFTER) {
            watches.remove(&grant);
            return;
        }
    }
}

async fn look(broker: &Broker, grant: &str) -> Result<Arc<Streams>, Blocker> {
    let names = broker.stream_names(grant).await?;
    let answers = join_all(names.iter().map(|name| broker.stream(name))).await;
    let mut streams = Streams::default();
    for (name, answer) in names.into_iter().zip(answers) {
        match answer {
            Ok(found) => streams.answering.extend(found.filter(StreamInfo::answers_requests)),
            Err(why) => drop(streams.unread.insert(name, why)),
        }
    }
    Ok(Arc::new(streams))
}
