//! Hosts behind proxies, their servers, and what can be done to them.

use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::host::{Config, Host};
use super::setup::{Faults, PARKED_STREAM, Pattern, Setup};
use super::sql;
use crate::support::*;

const ACK_WAIT: Duration = Duration::from_secs(2);
/// The least that a server allows.
const SHORT_WINDOW: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGTERM, and a new process.
    StopHost,
    PauseAndResume,
    ReloadInPlace,
    /// A reload that makes the pipeline drain and start again.
    ReloadStructure,
    KillHost,
    FreezeHost,
    RestartServer,
    KillServer,
    /// For longer than `ack_wait`. In a cluster, this is the loss of a node.
    KeepServerDown,
    DropConnections,
    StallConnections,
    HalfOpenConnections,
    PurgeInputs,
    ChangeLeaders,
    AddHost,
    /// SIGTERM, and no new process.
    RemoveHost,
    /// kill -9, and no new process.
    LoseHost,
    KillDatabase,
    /// Of all hosts, when a call has committed and neither its output nor its ack has got through.
    KillAfterCommit,
}

impl Fault {
    pub const CLEAN: &[Self] =
        &[Self::StopHost, Self::PauseAndResume, Self::ReloadInPlace, Self::ReloadStructure];
    /// Without the one that needs a cluster.
    pub const HARD: &[Self] = &[
        Self::KillHost,
        Self::FreezeHost,
        Self::RestartServer,
        Self::KillServer,
        Self::KeepServerDown,
        Self::DropConnections,
        Self::StallConnections,
        Self::HalfOpenConnections,
        Self::PurgeInputs,
    ];
    pub const KILLS: &[Self] = &[
        Self::KillHost,
        Self::KillServer,
        Self::KillDatabase,
        Self::KillAfterCommit,
        Self::FreezeHost,
    ];
    /// In any order, these leave at least one of three hosts, and end with three again.
    pub const TURNOVER: &[Self] = &[Self::AddHost, Self::AddHost, Self::RemoveHost, Self::LoseHost];
}

pub struct Site {
    /// Goes straight to the servers.
    pub nats: Client,
    /// The sequences that a purge removed, apart from those that were settled before it.
    purged: Vec<RangeInclusive<u64>>,
    /// How long the hosts may do nothing.
    pub patience: Duration,
    /// The streams that the pipeline has to itself.
    own_streams: Vec<&'static str>,
    hosts: Vec<Host>,
    /// One for each host, if they take webhooks.
    pub ingress_ports: Vec<Port>,
    /// Those of the proxies.
    urls: String,
    proxies: Vec<Proxy>,
    cluster: Cluster,
    /// Holds the round's cue in its call.
    gate: Option<tokio_postgres::Client>,
    database: Option<Postgres>,
}

impl Site {
    /// `settings` gives each host more lines for its pipeline, and `tap` each proxy its tap.
    pub fn start<Tap: Fn(&[u8]) + Send + Sync + 'static>(
        setup: Setup,
        settings: impl Fn(usize) -> String,
        tap: impl Fn() -> Tap,
    ) -> Self {
        let cluster = Cluster::start(setup.version, setup.nodes);
        let proxy = |server: &Server| Proxy::tapped(server.port.number, tap());
        let proxies: Vec<Proxy> = cluster.servers.iter().map(proxy).collect();
        let urls = proxies.iter().map(|proxy| &*proxy.url).collect::<Vec<_>>().join(",");
        let database = setup.has_database().then(|| Postgres::start(""));
        database.iter().for_each(|database| _ = database.run(sql::CREATE));
        let has_short_window = setup.state().is_some() || setup.has_database();
        // A deadline that passes on a busy machine is a hard fault, so clean runs get long ones.
        let ack_wait = if setup.faults == Faults::Clean { 10 * ACK_WAIT } else { ACK_WAIT };
        let listening = if setup.pattern == Pattern::Posted { setup.hosts() } else { 0 };
        let ingress_ports = Vec::from_iter((0..listening).map(|_| Port::reserve()));
        let tables =
            |host: usize| ingress_ports.get(host).map(|it| super::posting::settings(it.number));
        let config = |host| Config {
            replicas: setup.nodes,
            ack_wait,
            drain_timeout: 2 * ack_wait,
            duplicate_window: if has_short_window { SHORT_WINDOW } else { Duration::from_mins(2) },
            settings: format!("{}\n{}", setup.pattern_setting(), settings(host)),
            tables: tables(host).or(database.as_ref().map(Postgres::table)).unwrap_or_default(),
            reuses_instances: false,
            has_filter: false,
        };
        // On 2.10 a write that met a leader change can be refused for a whole duplicate window,
        // and that of the dead letters is ten minutes.
        let minutes = if setup.version == Version::Oldest && setup.nodes > 1 { 11 } else { 3 };
        let hosts = (0..setup.hosts()).map(|host| Host::start(&urls, config(host)));
        let hosts = hosts.inspect(Host::wait_until_running).collect();
        Self {
            nats: Client::connect(&cluster.urls()),
            purged: Vec::new(),
            patience: Duration::from_mins(minutes),
            own_streams: setup.own_streams(),
            hosts,
            ingress_ports,
            urls,
            proxies,
            cluster,
            gate: None,
            database,
        }
    }

    /// A host that is still starting takes no orders.
    pub fn prepare_for(&mut self, fault: Fault) {
        if fault == Fault::KillAfterCommit {
            self.gate = Some(self.database().hold_lock(sql::GATE));
        }
        if Fault::CLEAN.contains(&fault) {
            self.hosts.iter().for_each(Host::wait_until_running);
        }
    }

    pub fn database(&self) -> &Postgres {
        self.database.as_ref().unwrap()
    }

    /// For commands, which go straight to the servers.
    pub fn operator(&self) -> Project {
        Project::at(&self.cluster.urls(), &self.hosts[0].config.text())
    }

    pub fn wait_for_host_that_logs(&self, text: &str) -> usize {
        wait_up_to(self.patience, &format!("a host to log {text:?}"), || {
            self.hosts.iter().position(|host| host.process.log().contains(text))
        })
    }

    /// `busy` is a host that is in a call. The sleeps here are the faults' own lengths.
    pub fn strike(&mut self, fault: Fault, busy: usize, random: &mut fastrand::Rng) {
        let (brief, long) =
            (ACK_WAIT.mul_f64(random.f64() / 4.0), ACK_WAIT.mul_f64(1.1 + random.f64() / 2.0));
        let either = if random.bool() { brief } else { long };
        let server = &mut self.cluster.servers[random.usize(..self.proxies.len())];
        let host = &mut self.hosts[busy];
        match fault {
            Fault::StopHost => host.restart(Process::stop),
            Fault::PauseAndResume => {
                // The command fails while a host or the broker is still getting over a fault.
                let order =
                    |command| wait_until(command, || host.project.caddis(command).code == 0);
                order("pause p");
                sleep(brief);
                order("resume p");
            }
            Fault::ReloadInPlace => self.reload(busy, |config| config.reuses_instances ^= true),
            Fault::ReloadStructure => self.reload(busy, |config| config.has_filter ^= true),
            Fault::KillHost => host.restart(Process::kill),
            Fault::FreezeHost => {
                host.process.signal(Signal::STOP);
                sleep(long);
                host.process.signal(Signal::CONT);
            }
            Fault::RestartServer => {
                server.stop();
                server.resume();
            }
            Fault::KillServer | Fault::KeepServerDown => {
                server.kill();
                sleep(if fault == Fault::KillServer { brief } else { long });
                server.resume();
            }
            Fault::DropConnections => self.proxies.iter().for_each(Proxy::drop_connections),
            Fault::HalfOpenConnections => self.proxies.iter().for_each(Proxy::half_open),
            Fault::StallConnections => {
                self.proxies.iter().for_each(|proxy| proxy.stall(true));
                sleep(either);
                self.proxies.iter().for_each(|proxy| proxy.stall(false));
            }
            Fault::PurgeInputs => self.purge(),
            Fault::KillDatabase => {
                let database = self.database.as_mut().unwrap();
                database.kill();
                sleep(either);
                database.resume();
            }
            Fault::KillAfterCommit => self.kill_after_commit(),
            Fault::ChangeLeaders => {
                for stream in ["OUT", "CADDIS_DLQ", "IN"].iter().chain(&self.own_streams) {
                    self.nats.try_api(&format!("STREAM.LEADER.STEPDOWN.{stream}"), Value::Null);
                }
                self.nats.try_api("CONSUMER.LEADER.STEPDOWN.IN.p", Value::Null);
            }
            Fault::AddHost => {
                let config = host.config.clone();
                self.hosts.push(Host::start(&self.urls, config));
            }
            Fault::RemoveHost => self.hosts.remove(busy).end(Process::stop),
            Fault::LoseHost => self.hosts.remove(busy).end(Process::kill),
        }
    }

    fn kill_after_commit(&mut self) {
        let is_at_gate =
            || self.database().count("pg_locks WHERE locktype = 'advisory' AND NOT granted") > 0;
        wait_until("a call to wait at the gate", is_at_gate);
        self.proxies.iter().for_each(|proxy| proxy.stall(true));
        let before = self.database().count("runs WHERE is_cue");
        self.gate = None;
        wait_until("its commit", || self.database().count("runs WHERE is_cue") > before);
        self.hosts.iter_mut().for_each(|host| host.restart(Process::kill));
        for proxy in &self.proxies {
            proxy.drop_connections();
            proxy.stall(false);
        }
    }

    fn reload(&mut self, first: usize, change: fn(&mut Config)) {
        let (before, rest) = self.hosts.split_at_mut(first);
        rest.iter_mut().chain(before).for_each(|host| host.reload(change));
    }

    /// Purges all that is stored by now. Naming the sequence leaves no doubt about what went.
    fn purge(&mut self) {
        let last = self.stream("IN")["state"]["last_seq"].as_u64().unwrap();
        let floor = self.consumer()["ack_floor"]["stream_seq"].as_u64().unwrap();
        self.nats.api("STREAM.PURGE.IN", json!({ "seq": last + 1 }));
        self.purged.push(floor + 1..=last);
    }

    pub fn is_purged(&self, sequence: u64) -> bool {
        self.purged.iter().any(|purged| purged.contains(&sequence))
    }

    /// Waits until nothing is left up to the `last` sequence, and returns the number of deliveries.
    pub fn settle(&mut self, last: u64) -> u64 {
        let deliveries = wait_up_to(self.patience, "the hosts to settle everything", || {
            let info = self.consumer();
            // A consumer on a replica that lags has nothing pending, and is not done.
            let has_reached_the_end =
                info["delivered"]["stream_seq"].as_u64() >= Some(last) || self.is_purged(last);
            let is_idle = info["num_pending"] == 0 && info["num_ack_pending"] == 0;
            info["delivered"]["consumer_seq"].as_u64().filter(|_| has_reached_the_end && is_idle)
        });
        // Their counts are read next, which takes a leader.
        for stream in ["OUT", "CADDIS_DLQ"] {
            self.stream(stream);
        }
        self.hosts.iter_mut().for_each(Host::assert_well);
        deliveries
    }

    /// A write that reached the broker after its host was deposed may stay behind.
    pub fn wait_until_unparked(&self) {
        wait_up_to(self.patience, "the parked messages to run", || {
            let status = self.hosts[0].project.status("p");
            let is_idle = |host: &Value| host["held"] == 0;
            let is_clear = |host: &Value| host["keys"]["parked"] == 0 || host["state"] == "standby";
            let hosts = status["hosts"].as_array()?;
            (status["state"] == "running" && hosts.iter().all(|it| is_idle(it) && is_clear(it)))
                .then_some(())
        });
        assert_ne!(self.stream(PARKED_STREAM)["state"]["last_seq"], 0, "nothing was parked");
    }

    pub fn stream(&self, name: &str) -> Value {
        self.ask_leader(&format!("STREAM.INFO.{name}"), Value::Null)
    }

    pub fn has_subjects(&self, name: &str, filter: &str) -> bool {
        let query = json!({ "subjects_filter": filter });
        !self.ask_leader(&format!("STREAM.INFO.{name}"), query)["state"]["subjects"].is_null()
    }

    fn consumer(&self) -> Value {
        self.ask_leader("CONSUMER.INFO.IN.p", Value::Null)
    }

    /// While there is no leader, a replica may answer with old figures, or with zeros.
    fn ask_leader(&self, call: &str, body: Value) -> Value {
        let is_alone = self.cluster.servers.len() == 1;
        wait_up_to(self.patience, call, || {
            let info = self.nats.try_api(call, body.clone());
            info.filter(|info| is_alone || info["cluster"]["leader"].is_string())
        })
    }
}
