//! Which servers to try, in what order, and what each must prove. No I/O.

use std::net::{IpAddr, SocketAddr};

use crate::config::Server;

const MAX_ANNOUNCED: usize = 32;

#[derive(Clone)]
pub struct Target {
    /// `host:port`
    pub address: String,
    /// The name that its certificate must have.
    pub name: String,
    pub is_configured: bool,
    /// It, or for an announced one any server, has been signed in to over TLS.
    pub demands_tls: bool,
}

struct Announced {
    address: String,
    /// It came over TLS. A greeting before the handshake could be anyone's.
    is_trusted: bool,
}

pub struct Addresses {
    configured: Vec<Target>,
    /// The next to try is first.
    announced: Vec<Announced>,
    /// Of the configured server that was signed in to last.
    configured_name: String,
    was_encrypted: bool,
    /// A target's address, and what it resolved to.
    pub last_good: Option<(String, SocketAddr)>,
}

fn unbracketed(host: &str) -> String {
    host.trim_matches(['[', ']']).to_owned()
}

impl Addresses {
    pub fn new(servers: &[Server]) -> Self {
        let target = |server: &Server| Target {
            address: format!("{}:{}", server.host, server.port),
            name: unbracketed(&server.host),
            is_configured: true,
            demands_tls: false,
        };
        Self {
            configured: servers.iter().map(target).collect(),
            announced: Vec::new(),
            configured_name: String::new(),
            was_encrypted: false,
            last_good: None,
        }
    }

    /// The last good one, the configured ones, and then those that the cluster has announced.
    pub fn targets(&self) -> Vec<Target> {
        let mut targets = self.configured.clone();
        fastrand::shuffle(&mut targets);
        for Announced { address, is_trusted } in &self.announced {
            if targets.iter().any(|known| known.address == *address) {
                continue;
            }
            // Servers announce bare addresses, while certificates hold the name that clients are given.
            let host = unbracketed(address.rsplit_once(':').map_or("", |(host, _)| host));
            let has_own_name = *is_trusted && host.parse::<IpAddr>().is_err();
            targets.push(Target {
                address: address.clone(),
                name: if has_own_name { host } else { self.configured_name.clone() },
                is_configured: false,
                demands_tls: self.was_encrypted,
            });
        }
        let last_good = self.last_good.as_ref().map(|(address, _)| address);
        targets.sort_by_key(|target| Some(&target.address) != last_good);
        targets
    }

    pub fn signed_in(&mut self, target: &Target, resolved: SocketAddr, is_encrypted: bool) {
        self.last_good = Some((target.address.clone(), resolved));
        self.was_encrypted |= is_encrypted;
        if let Some(known) = self.configured.iter_mut().find(|it| it.address == target.address) {
            known.demands_tls |= is_encrypted;
            self.configured_name = known.name.clone();
        }
    }

    pub fn failed(&mut self, target: &Target) {
        self.last_good.take_if(|(address, _)| *address == target.address);
        self.announced.sort_by_key(|it| it.address == target.address);
    }

    /// Takes the cluster's present addresses in place of the earlier ones.
    pub fn announce(&mut self, addresses: &[String], is_trusted: bool) {
        self.announced.retain(|known| addresses.contains(&known.address));
        self.announced.iter_mut().for_each(|known| known.is_trusted |= is_trusted);
        for address in addresses {
            let count = self.announced.len();
            if count < MAX_ANNOUNCED && self.announced.iter().all(|it| it.address != *address) {
                let new = Announced { address: address.clone(), is_trusted };
                self.announced.insert(fastrand::usize(..=count), new);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Connection;

    #[test]
    fn after_one_encrypted_sign_in_every_announced_server_must_encrypt() {
        for is_encrypted in [false, true] {
            let mut addresses = Addresses::new(&Connection::to("broker.test").unwrap().servers);
            let configured = addresses.targets().remove(0);
            addresses.signed_in(&configured, ([127, 0, 0, 1], 4222).into(), is_encrypted);
            addresses.announce(&["127.0.0.1:1".into()], false);
            let demands: Vec<_> = addresses.targets().iter().map(|it| it.demands_tls).collect();
            assert_eq!(demands, [is_encrypted; 2]);
        }
    }
}
