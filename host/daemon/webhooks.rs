//! Serves the file's webhooks, looks after their streams, and answers for them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::broker::provision::Pass;
use crate::ingress::{Server, Webhooks};
use crate::model::BlockerKind;
use crate::model::webhook::Report;
use crate::pipeline::{Roster, Services};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Starts before the broker is there, so that a sender is told to try again.
pub fn serve(roster: &watch::Receiver<Roster>) -> anyhow::Result<Option<Server>> {
    let config = roster.borrow().config.clone();
    let Some((settings, address)) = config.ingress.as_ref().zip(config.ingress_address()?) else {
        return Ok(None);
    };
    let start = |address| {
        let roster = roster.clone();
        Server::start(address, settings, move || {
            let roster = roster.borrow();
            (roster.webhooks.clone(), roster.services.as_ref().map(|it| it.broker.clone()))
        })
    };
    let started = match start(address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && config.stand_in_secret.is_some() => {
            tracing::warn!("{address} is taken, so the webhooks get another port");
            start(SocketAddr::new(address.ip(), 0))
        }
        started => started,
    };
    let (server, address) = started.with_context(|| {
        format!("cannot listen on {address}; choose another `listen` under [ingress]")
    })?;
    tracing::info!("serving webhooks on http://{address}");
    Ok(Some(server))
}

/// Under `caddis dev`, shows how to try each webhook that is new or changed.
pub fn show_samples(Roster { config, webhooks, .. }: &Roster, shown: &mut BTreeSet<String>) {
    let (Some(address), Some(_)) = (webhooks.traffic.address.get(), &config.stand_in_secret) else {
        return;
    };
    for hook in webhooks.iter() {
        if shown.insert(format!("{:?}", config.webhooks.get_key_value(&*hook.name))) {
            tracing::info!("to try webhook `{}`: {}", hook.name, hook.curl_line(*address));
        }
    }
}

/// Never returns while the host has an `[ingress]`.
pub async fn keep_tending(roster: watch::Receiver<Roster>) {
    let Some(first) = roster.borrow().services.clone() else { return };
    let (broker, namespace) = (first.broker.clone(), first.config.namespace.clone());
    drop(first);
    let reports = || {
        let webhooks = roster.borrow().webhooks.clone();
        let address = webhooks.traffic.address.get().map(ToString::to_string).unwrap_or_default();
        let each = webhooks.iter().map(|hook| {
            let (host, address) = (super::host_name(), address.clone());
            (hook.name.clone(), Report { host, address, ..hook.report(&broker) })
        });
        each.collect()
    };
    tokio::join!(broker.serve_webhook_status(&namespace, reports), keep_looking(roster.clone()));
}

async fn keep_looking(mut roster: watch::Receiver<Roster>) {
    loop {
        let Roster { webhooks, services, .. } = roster.borrow_and_update().clone();
        let Some(services) = services else { return };
        let looking = async {
            loop {
                sleep(look(&webhooks, &services).await).await;
            }
        };
        tokio::select! {
            () = looking => {}
            changed = roster.changed() => if changed.is_err() { return },
        }
    }
}

/// Returns how long to wait before the next look.
async fn look(webhooks: &Webhooks, services: &Services) -> Duration {
    let Services { broker, provisioner, config, .. } = services;
    let visit = provisioner.visit();
    let troubles = join_all(webhooks.iter().map(|it| it.look_at_stream(broker, &visit))).await;
    // No pipeline may be there to make again what has been deleted.
    if config.provision && troubles.contains(&Some(BlockerKind::Missing)) {
        provisioner.visit().prepare_all(Pass::Repair).await;
    }
    if troubles.iter().any(Option::is_some) { LOOK_AGAIN } else { LOOK_EVERY }
}
