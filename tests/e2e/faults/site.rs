//! Two hosts behind proxies, their servers, and what can be done to them.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use super::LONGEST_PAUSE;
use crate::support::*;

const ACK_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillHost,
    FreezeHost,
    RestartServer,
    KillServer,
    /// For longer than `ack_wait`. In a cluster, this is the loss of a node.
    KeepServerDown,
    DropConnections,
    StallConnections,
    HalfOpenConnections,
    ChangeLeaders,
}

impl Fault {
    pub const FOR_A_CLUSTER: &[Self] = &[
        Self::ChangeLeaders,
        Self::KillHost,
        Self::FreezeHost,
        Self::RestartServer,
        Self::KillServer,
        Self::KeepServerDown,
        Self::DropConnections,
        Self::StallConnections,
        Self::HalfOpenConnections,
    ];
    pub const FOR_ONE_SERVER: &[Self] = Self::FOR_A_CLUSTER.split_at(1).1;
}

pub struct Site {
    /// Goes straight to the servers.
    pub nats: Client,
    hosts: [Process; 2],
    project: Project,
    proxies: Vec<Proxy>,
    cluster: Cluster,
}

impl Site {
    pub fn start(version: Version, nodes: usize, settings: &str) -> Self {
        let cluster = Cluster::start(version, nodes);
        let proxies: Vec<Proxy> =
            cluster.servers.iter().map(|server| Proxy::to(server.port.number)).collect();
        let config = format!(
            "streams.IN = {{ subjects = [\"in.>\"], replicas = {nodes} }}\nstreams.OUT = {{ subjects = [\"out.>\"], replicas = {nodes} }}\n{}",
            pipeline(
                "p",
                &format!(
                    "{settings}\nsubjects = []\nack_wait = \"{ACK_WAIT:?}\"\nretry = {{ max_attempts = 2, initial_delay = \"100ms\" }}"
                )
            )
        );
        let urls: Vec<&str> = proxies.iter().map(|proxy| &*proxy.url).collect();
        let project = Project::at(&urls.join(","), &config);
        Self {
            nats: Client::connect(&cluster.urls()),
            hosts: [project.run(), project.run()],
            project,
            proxies,
            cluster,
        }
    }

    /// The sleeps here are the faults' own lengths.
    pub fn strike(&mut self, fault: Fault, random: &mut fastrand::Rng) {
        let (host, node) = (random.usize(..self.hosts.len()), random.usize(..self.proxies.len()));
        let (brief, long) =
            (ACK_WAIT.mul_f64(random.f64() / 4.0), ACK_WAIT.mul_f64(1.1 + random.f64() / 2.0));
        let either = if random.bool() { brief } else { long };
        let server = &mut self.cluster.servers[node];
        match fault {
            Fault::KillHost => {
                assert!(self.hosts[host].is_running(), "a host ended by itself");
                self.hosts[host].kill();
                self.hosts[host] = self.project.spawn("run");
            }
            Fault::FreezeHost => {
                self.hosts[host].signal(Signal::STOP);
                sleep(long);
                self.hosts[host].signal(Signal::CONT);
            }
            Fault::RestartServer => {
                server.stop();
                server.resume();
            }
            Fault::KillServer | Fault::KeepServerDown => {
                server.kill();
                sleep(if matches!(fault, Fault::KillServer) { brief } else { long });
                server.resume();
            }
            Fault::DropConnections => self.proxies.iter().for_each(Proxy::drop_connections),
            Fault::HalfOpenConnections => self.proxies.iter().for_each(Proxy::half_open),
            Fault::StallConnections => {
                self.proxies.iter().for_each(|proxy| proxy.stall(true));
                sleep(either);
                self.proxies.iter().for_each(|proxy| proxy.stall(false));
            }
            Fault::ChangeLeaders => {
                for stream in ["OUT", "CADDIS_DLQ", "IN"] {
                    self.nats.try_api(&format!("STREAM.LEADER.STEPDOWN.{stream}"), Value::Null);
                }
                self.nats.try_api("CONSUMER.LEADER.STEPDOWN.IN.p", Value::Null);
            }
        }
    }

    /// Waits until nothing is left, and returns the number of deliveries.
    pub fn settle(&mut self) -> u64 {
        let deliveries = wait_up_to(LONGEST_PAUSE, "the hosts to settle everything", || {
            self.nats.deliveries_if_settled("IN", "p")
        });
        for host in &mut self.hosts {
            assert!(host.is_running(), "a host ended by itself");
            assert_lacks(host.log(), "a bug in the host");
        }
        deliveries
    }
}
