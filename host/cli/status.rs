//! `caddis status`

use std::io::{self, IsTerminal as _};
use std::time::{Duration, Instant};

use super::{Context, output};
use crate::config::Config;
use crate::model::text::{self, Line};
use crate::ops::cron::{self, CronStatus};
use crate::ops::status::{PipelineStatus, Scope, measure, status};
use crate::ops::webhooks::{self, WebhookStatus};

const WATCH_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object for each pipeline
    #[arg(long)]
    json: bool,
    /// Keep updating, and show each pipeline's rate and how long its backlog will take
    #[arg(long)]
    watch: bool,
}

pub async fn run(context: &Context, args: Args) -> anyhow::Result<()> {
    if let Err(mistake) = context.load_for_visit().and_then(|config| config.require_work()) {
        show_hosts_that_refused(context, &args).await;
        return Err(mistake.into());
    }
    let (config, broker) = context.visit().await?;
    let mut before: Option<(Instant, Vec<PipelineStatus>)> = None;
    loop {
        let now = Instant::now();
        match tokio::try_join!(
            status(&config, &broker, Scope::File),
            cron::status(&config, &broker, Scope::File),
            webhooks::status(&config, &broker, Scope::File)
        ) {
            Err(blocker) if !args.watch => return Err(blocker.into()),
            Err(blocker) => {
                // The last table must not pass for the present.
                if !args.json {
                    clear_screen()?;
                }
                tracing::warn!("{blocker}");
            }
            Ok((mut statuses, crons, webhooks)) => {
                if let Some((then, earlier)) = &before {
                    measure(&mut statuses, earlier, now - *then);
                }
                if args.json {
                    statuses.iter().try_for_each(output::json)?;
                    crons.iter().try_for_each(output::json)?;
                    webhooks.iter().try_for_each(output::json)?;
                } else {
                    show(&statuses, args.watch)?;
                    show_crons(&crons, !statuses.is_empty())?;
                    show_webhooks(&webhooks, !statuses.is_empty() || !crons.is_empty())?;
                }
                before = Some((now, statuses));
            }
        }
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep_until((now + WATCH_EVERY).into()).await;
    }
}

/// A file with a mistake may be the very one that the hosts refused to reload.
async fn show_hosts_that_refused(context: &Context, args: &Args) -> Option<()> {
    let (config, broker) = context.visit_with(Config::salvage(context.path())?).await.ok()?;
    let statuses =
        status(&config, &broker, Scope::File).await.ok().filter(|found| !found.is_empty())?;
    if args.json { statuses.iter().try_for_each(output::json) } else { show(&statuses, false) }.ok()
}

fn show_crons(crons: &[CronStatus], follows_pipelines: bool) -> io::Result<()> {
    if crons.is_empty() {
        return Ok(());
    }
    if follows_pipelines {
        output::line("")?;
    }
    let rows = crons.iter().map(|it| {
        let [last, next] =
            [it.last_tick, it.next_tick].map(|it| it.map_or("-".into(), |it| it.to_string()));
        [
            it.cron.clone(),
            it.state.to_string(),
            it.schedule.clone(),
            last,
            next,
            it.hosts.len().to_string(),
        ]
    });
    output::table(&["CRON", "STATE", "SCHEDULE", "LAST TICK", "NEXT TICK", "HOSTS"], rows)?;
    let mut troubled = crons.iter().filter(|status| !status.detail.is_empty());
    troubled
        .try_for_each(|status| output::line(format!("\n{}: {}", status.cron, Line(&status.detail))))
}

fn show_webhooks(webhooks: &[WebhookStatus], follows_others: bool) -> io::Result<()> {
    if webhooks.is_empty() {
        return Ok(());
    }
    if follows_others {
        output::line("")?;
    }
    let rows = webhooks.iter().map(|it| {
        let counts = [it.stored, it.repeated, it.refused, it.hosts.len() as u64];
        let words = [it.webhook.clone(), it.state.to_string(), it.path.clone()];
        [&words[..], &counts.map(|count| count.to_string())].concat()
    });
    output::table(&["WEBHOOK", "STATE", "PATH", "STORED", "REPEATED", "REFUSED", "HOSTS"], rows)?;
    let mut troubled = webhooks.iter().filter(|status| !status.detail.is_empty());
    troubled.try_for_each(|it| output::line(format!("\n{}: {}", it.webhook, Line(&it.detail))))
}

fn clear_screen() -> io::Result<()> {
    output::line(if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" })
}

fn show(statuses: &[PipelineStatus], is_watching: bool) -> io::Result<()> {
    let known = |value: Option<String>| value.unwrap_or("-".into());
    let mut header = vec!["PIPELINE", "STATE", "BACKLOG", "UNACKED", "DEAD", "REPLAYING", "HOSTS"];
    type Figure = fn(&PipelineStatus) -> Option<u64>;
    let mut optional: Vec<(&str, Figure)> = vec![
        ("TIMERS", |it| it.stores.timers),
        ("KEYS", |it| it.stores.state_keys),
        ("PARKED", PipelineStatus::parked),
    ];
    optional.retain(|(_, figure)| statuses.iter().any(|status| figure(status).is_some()));
    header.extend(optional.iter().map(|(name, _)| name));
    type Digest = fn(&PipelineStatus) -> Option<&String>;
    let mut digests: Vec<(&str, Digest)> =
        vec![("LIVE", |it| it.live.as_ref()), ("CANARY", |it| it.canary.as_ref())];
    digests.retain(|(_, digest)| statuses.iter().any(|status| digest(status).is_some()));
    header.extend(digests.iter().map(|(name, _)| name));
    if is_watching {
        header.extend(["IN/S", "OUT/S", "DRAINS IN"]);
        clear_screen()?;
    }
    if statuses.is_empty() {
        return Ok(());
    }
    let rows = statuses.iter().map(|status| {
        let mut row = vec![status.pipeline.clone(), status.state.to_string()];
        let counts = [
            status.backlog,
            status.unacked,
            Some(status.dead),
            Some(status.replaying),
            Some(status.hosts.len() as u64),
        ];
        let counts = counts.into_iter().chain(optional.iter().map(|(_, figure)| figure(status)));
        row.extend(counts.map(|count| known(count.map(|count| count.to_string()))));
        row.extend(digests.iter().map(|(_, it)| known(it(status).map(|it| format!("{it:.12}")))));
        if is_watching {
            let pace = status.pace.as_ref();
            row.extend(
                [pace.map(|pace| pace.in_per_second), pace.map(|pace| pace.out_per_second)]
                    .map(|rate| known(rate.map(|rate| format!("{rate:.1}")))),
            );
            row.push(known(pace.and_then(|pace| {
                Some(text::duration(Duration::from_secs(pace.drain_seconds?)).to_string())
            })));
        }
        row
    });
    output::table(&header, rows)?;
    for status in statuses.iter().filter(|status| !status.detail.is_empty()) {
        output::line(format!("\n{}: {}", status.pipeline, Line(&status.detail)))?;
    }
    show_keys(statuses)?;
    show_databases(statuses)?;

    let hosts =
        statuses.iter().flat_map(|status| status.hosts.iter().map(move |host| (status, host)));
    let rows = hosts.map(|(status, host)| {
        let digest = host.handler_digest.as_deref().unwrap_or("-").chars().take(12).collect();
        let blocker =
            host.blocker.as_ref().map(|blocker| blocker.kind.to_string()).unwrap_or_default();
        [
            status.pipeline.clone(),
            host.host.clone(),
            host.state.to_string(),
            host.held.to_string(),
            digest,
            blocker,
        ]
    });
    let rows: Vec<_> = rows.collect();
    if !rows.is_empty() {
        output::line("")?;
        output::table(&["PIPELINE", "HOST", "STATE", "HELD", "HANDLER", "BLOCKER"], rows)?;
    }

    let rows = Vec::from_iter(statuses.iter().flat_map(|status| {
        status.partitions.iter().map(|it| {
            [
                status.pipeline.clone(),
                it.partition.to_string(),
                known(it.owner.clone()),
                it.lag.to_string(),
                it.unacked.to_string(),
            ]
        })
    }));
    if !rows.is_empty() {
        output::line("")?;
        output::table(&["PIPELINE", "PARTITION", "OWNER", "LAG", "UNACKED"], rows)?;
    }
    Ok(())
}

fn show_databases(statuses: &[PipelineStatus]) -> io::Result<()> {
    let mut rows = Vec::new();
    for PipelineStatus { pipeline, hosts, .. } in statuses {
        for host in hosts {
            rows.extend(host.databases.iter().map(|pool| {
                [
                    pipeline.clone(),
                    pool.database.clone(),
                    host.host.clone(),
                    format!("{}/{}", pool.in_use, pool.max_connections),
                    pool.committed.to_string(),
                    pool.rolled_back.to_string(),
                ]
            }));
        }
    }
    if rows.is_empty() {
        return Ok(());
    }
    output::line("")?;
    output::table(&["PIPELINE", "DATABASE", "HOST", "IN USE", "COMMITTED", "ROLLED BACK"], rows)
}

fn show_keys(statuses: &[PipelineStatus]) -> io::Result<()> {
    let mut rows = Vec::new();
    for (pipeline, keys) in statuses.iter().filter_map(|it| Some((&it.pipeline, it.keys.as_ref()?)))
    {
        if !keys.paused_keys.is_empty() {
            let quoted =
                Vec::from_iter(keys.paused_keys.iter().map(|key| format!("`{}`", Line(key))));
            output::line(format!("\n{pipeline}: paused keys: {}", quoted.join(", ")))?;
        }
        rows.extend(keys.waiting_keys.iter().map(|key| {
            let reason = key.reason.as_ref().map(|reason| format!(": {}", Line(reason)));
            [
                pipeline.clone(),
                Line(key.name()).to_string(),
                key.waiting.to_string(),
                key.parked.to_string(),
                format!("{}{}", key.why, reason.unwrap_or_default()),
            ]
        }));
    }
    if rows.is_empty() {
        return Ok(());
    }
    output::line("")?;
    output::table(&["PIPELINE", "KEY", "WAITING", "PARKED", "WHY"], rows)
}
