//! Fits streams to the limits of the account and the server. What the file leaves open gives way,
//! and what it states is met or refused.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::account::{Account, Quota, unless_denied};
use super::plan::Planned;
use super::stream::StreamSpec;
use super::{Visit, refusal};
use crate::broker::resources::{StreamConfig, duration, limit};
use crate::config::{Discard, Size, Storage};
use crate::model::{Blocker, BlockerKind, text};

/// A stream that must have a size gets one between this and its `default_bytes`.
const SMALLEST_SIZE: u64 = 64 << 10;

/// Keeps a later start from undoing what the account demanded of the first.
pub fn keep_what_was_fitted(spec: &mut StreamSpec, live: &StreamConfig, account: &Account) {
    if !spec.states("replicas") && account.tier(spec.config.num_replicas).is_none() {
        spec.config.num_replicas = live.num_replicas;
    }
    let tier = account.tier(live.num_replicas);
    if !spec.states("max_bytes") && tier.is_some_and(|tier| tier.limits.max_bytes_required) {
        spec.config.max_bytes = live.max_bytes;
    }
}

impl Visit<'_> {
    pub(super) async fn fit_streams(
        &self,
        plan: &mut [Planned],
        account: &Account,
    ) -> Result<(), Blocker> {
        let mut left: Vec<&mut Planned> =
            plan.iter_mut().filter(|it| it.is_creation() || it.is_update()).collect();
        left.iter_mut().for_each(|planned| self.fit_replicas(planned, account));
        left.retain(|planned| planned.refusal.is_none());
        while let Some(first) = left.first().map(|planned| planned.spec.config.clone()) {
            let is_alike = |it: &mut &mut Planned| account.shares_a_tier(&first, &it.spec.config);
            let mut tier: Vec<&mut Planned> = left.extract_if(.., is_alike).collect();
            count_streams(&mut tier, account);
            for storage in [Storage::File, Storage::Memory] {
                let alike = tier.iter_mut().map(|planned| &mut **planned);
                let alike =
                    alike.filter(|it| it.refusal.is_none() && it.spec.config.storage == storage);
                self.fit_sizes(&mut alike.collect::<Vec<_>>(), account).await?;
            }
        }
        let tried = plan.iter_mut().filter(|it| it.is_creation() || it.is_update());
        let tried = tried.filter(|_| self.config.provision).map(|it| self.fit_to_server(it));
        join_all(tried).await.into_iter().collect()
    }

    fn fit_replicas(&self, planned: &mut Planned, account: &Account) {
        let spec = &mut planned.spec;
        let wanted = spec.config.num_replicas;
        let is_single = self.broker.is_single_server();
        let counts: Vec<u64> = account.replica_counts().filter(|n| *n == 1 || !is_single).collect();
        if counts.contains(&wanted) {
            return;
        }
        let nearest = counts.iter().find(|count| **count > wanted).or(counts.last());
        if let Some(nearest) = nearest.filter(|_| !spec.states("replicas")) {
            spec.config.num_replicas = *nearest;
            return;
        }
        let place = if is_single && wanted > 1 { "on a single server" } else { "in this account" };
        let fix = match nearest {
            Some(count) => format!("set `replicas = {count}` under {}", spec.table),
            None => "give the account JetStream limits for one replica".into(),
        };
        let replicas = text::count(wanted, "replica");
        let problem = format!("{} cannot have {replicas} {place}; {fix}", spec.what);
        planned.refuse(problem);
    }

    /// For streams that draw on one quota. Those that need a size and have none share half of what
    /// the others leave, so that the account has room for more.
    async fn fit_sizes(
        &self,
        alike: &mut [&mut Planned],
        account: &Account,
    ) -> Result<(), Blocker> {
        let Some(first) = alike.first().map(|planned| planned.spec.config.clone()) else {
            return Ok(());
        };
        let Some((tier, quota)) = account.tier(first.num_replicas).zip(quota(&first, account))
        else {
            return Ok(());
        };
        let needs_size = |it: &Planned| {
            tier.limits.max_bytes_required && it.is_creation() && it.spec.config.max_bytes <= 0
        };
        let growth = |it: &Planned| match &it.live {
            Some(live) => account
                .reservation(&it.spec.config)
                .saturating_sub(account.reservation(&live.config)),
            None => account.reservation(&it.spec.config),
        };
        let stated = alike.iter().map(|it| growth(it)).fold(0, u64::saturating_add);
        let sizeless = || alike.iter().filter(|it| needs_size(it)).map(|it| &it.spec);
        let shares: u64 = sizeless().map(|spec| account.copies(&spec.config)).sum();
        // The server wants room for one byte even for a stream with no size.
        let has_unlimited = alike.iter().any(|it| it.is_creation() && growth(it) == 0);
        let least = stated.saturating_add((2 * shares * SMALLEST_SIZE).max(has_unlimited.into()));
        let largest_share = sizeless().map(StreamSpec::default_bytes).max().unwrap_or(0);
        let most = least.saturating_add(2 * shares * largest_share).min(i64::MAX as u64);

        let in_account = quota.total.map_or(most, |total| total.saturating_sub(quota.reserved));
        let mut room = most.min(in_account);
        if let Some(new) = alike.iter().find(|planned| planned.is_creation()) {
            room = self.room_on_server(&new.spec.config, room).await?;
        }
        if room < least {
            let owner = if room < in_account { "server" } else { "account" };
            let growing = alike.iter_mut().filter(|it| it.is_creation() || growth(it) > 0);
            let has_none = room == 0
                && (quota.total == Some(0)
                    || first.storage == Storage::Memory
                    || !account.has_files());
            refuse_for_room(&mut growing.collect::<Vec<_>>(), owner, room, least, has_none);
            return Ok(());
        }
        let unused = quota.total.map_or(room, |total| room.min(total.saturating_sub(quota.used)));
        let share = (unused.saturating_sub(stated) / (2 * shares).max(1)).max(SMALLEST_SIZE);
        for planned in alike {
            let spec = &planned.spec;
            if needs_size(planned) {
                let size =
                    share.min(spec.default_bytes()).min(quota.per_stream.unwrap_or(u64::MAX));
                give_size(planned, size);
            } else if let Some(most) = quota.per_stream
                && limit(spec.config.max_bytes).is_some_and(|size| size as u64 > most)
            {
                let (what, key, table) = (&spec.what, spec.size_key, &spec.table);
                planned.refuse(format!(
                    "{what} is larger than the account allows one stream to be; set `{key} = {most}` or less under {table}"
                ));
            }
        }
        Ok(())
    }

    async fn room_on_server(&self, stream: &StreamConfig, most: u64) -> Result<u64, Blocker> {
        if !self.config.provision {
            return Ok(most);
        }
        Ok(unless_denied(self.broker.room_for(stream, most).await)?.unwrap_or(most))
    }

    async fn fit_to_server(&self, planned: &mut Planned) -> Result<(), Blocker> {
        let verb = if planned.is_creation() { "CREATE" } else { "UPDATE" };
        loop {
            let spec = &mut planned.spec;
            let error = match self.broker.try_stream(verb, &spec.config).await {
                Ok(None) => return Ok(()),
                Ok(Some(error)) => error,
                Err(blocker) if blocker.kind == BlockerKind::Broker => return Err(blocker),
                Err(blocker) => {
                    planned.refusal = Some(blocker);
                    return Ok(());
                }
            };
            match error.window_limit().filter(|most| *most < spec.config.duplicate_window) {
                Some(most) if !spec.states("duplicate_window") => {
                    spec.config.duplicate_window = most
                }
                Some(most) => {
                    let (what, most) = (&spec.what, text::duration(duration(most)));
                    let problem = format!(
                        "{what} has a longer duplicate_window than the server allows; set `duplicate_window = \"{most}\"` or less under {}",
                        spec.table
                    );
                    planned.refuse(problem);
                    return Ok(());
                }
                None => {
                    let action = format!("{} {}", verb.to_lowercase(), spec.what);
                    planned.refusal = Some(refusal(&action, &error));
                    return Ok(());
                }
            }
        }
    }
}

fn quota(stream: &StreamConfig, account: &Account) -> Option<Quota> {
    Some(account.tier(stream.num_replicas)?.quota(stream.storage))
}

/// Refuses all of them if not all fit, since those that did would take the room for nothing.
fn count_streams(alike: &mut [&mut Planned], account: &Account) {
    let Some(tier) = alike.first().and_then(|it| account.tier(it.spec.config.num_replicas)) else {
        return;
    };
    let new = alike.iter().filter(|planned| planned.is_creation());
    let names: Vec<&str> = new.map(|planned| &*planned.spec.config.name).collect();
    let needed = tier.streams + names.len();
    let Some(most) = limit(tier.limits.max_streams).filter(|most| *most < needed) else { return };
    let problem = format!(
        "the account allows {} and has {}, but this file needs {} more ({}); raise its max_streams to {needed}, \
         or delete other streams",
        text::count(most, "stream"),
        tier.streams,
        names.len(),
        names.join(", ")
    );
    alike.iter_mut().filter(|it| it.is_creation()).for_each(|it| it.refuse(problem.clone()));
}

/// Other storage is advised only where the broker `has_none` of this kind. One that is merely full must
/// not cost a stream its durability.
fn refuse_for_room(
    streams: &mut [&mut &mut Planned],
    owner: &str,
    room: u64,
    needed: u64,
    has_none: bool,
) {
    let Some(first) = streams.first().map(|planned| &planned.spec) else { return };
    let (kind, other) = match first.config.storage {
        Storage::File => ("file", "memory"),
        Storage::Memory => ("memory", "file"),
    };
    let mut fixes = vec![format!("raise the {owner}'s limit")];
    let specs = || streams.iter().map(|planned| &planned.spec);
    for key in ["max_bytes", "max_replay_bytes", "state.max_bytes", "timers.max_bytes"] {
        let sized = specs().filter(|spec| spec.size_key == key && spec.states("max_bytes"));
        let mut tables: Vec<&str> = sized.map(|spec| &*spec.table).collect();
        tables.dedup();
        if room > 0 && !tables.is_empty() {
            fixes.push(format!("lower `{key}` under {}", tables.join(" or ")));
        }
    }
    if has_none {
        let place = |spec: &StreamSpec| match spec.states("storage") {
            true => format!("under {}", spec.table),
            false => "at the top of the file".into(),
        };
        let places = Vec::from_iter(specs().map(place).collect::<BTreeSet<_>>()).join(" and ");
        let price = match first.config.storage {
            Storage::File => {
                ", if their messages and dead letters may be lost when the servers stop"
            }
            Storage::Memory => "",
        };
        fixes.push(format!("set `storage = \"{other}\"` {places}{price}"));
    }
    let names: Vec<&str> = specs().map(|spec| &*spec.config.name).collect();
    let need = if needed > 1 { Size(needed).to_string() } else { "some".into() };
    let problem = format!(
        "the {owner} has {} of {kind} storage left, and this file needs {need} for {}; {}",
        Size(room),
        names.join(", "),
        fixes.join(", or ")
    );
    streams.iter_mut().for_each(|planned| planned.refuse(problem.clone()));
}

/// A size that the user did not choose must not evict their messages.
fn give_size(planned: &mut Planned, bytes: u64) {
    let spec = &mut planned.spec;
    spec.config.max_bytes = bytes as i64;
    if !spec.states("discard") {
        spec.config.discard = Discard::New;
    }
    let when_full = match spec.config.discard {
        _ if spec.store.is_some() => "blocks its pipeline",
        Discard::New => "refuses new messages",
        Discard::Old => "evicts old messages",
    };
    let choice = match &*spec.table {
        "" => String::new(),
        table => format!("; for another size, set `{}` under {table}", spec.size_key),
    };
    planned.changes.push(format!(
        "the account requires max_bytes, so the stream gets {}, and when it is full it \
         {when_full}{choice}",
        Size(bytes)
    ));
}
