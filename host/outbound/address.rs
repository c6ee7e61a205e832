//! Which addresses a request may connect to.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use hyper_util::client::legacy::connect::dns::Name;
use ipnet::IpNet;
use tokio::sync::Semaphore;

use super::connection::AnyError;
use crate::model::Reach;

#[async_trait]
pub trait Resolver: Send + Sync {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
}

pub struct SystemResolver;

#[async_trait]
impl Resolver for SystemResolver {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a wildcard reaches only public addresses")]
pub struct NotPublic;

/// The client connects to exactly what this returns, so a name cannot change after its check.
#[derive(Clone)]
pub struct CheckedResolver {
    names: Arc<dyn Resolver>,
    reach: Reach,
    lookups: Arc<Semaphore>,
}

impl CheckedResolver {
    /// Each reach has its own, so that slow names under a wildcard cannot hold up exact origins.
    const LOOKUPS_AT_ONCE: usize = 16;

    pub fn new(names: Arc<dyn Resolver>, reach: Reach) -> Self {
        Self { names, reach, lookups: Arc::new(Semaphore::new(Self::LOOKUPS_AT_ONCE)) }
    }
}

impl tower::Service<Name> for CheckedResolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = AnyError;
    type Future = BoxFuture<'static, Result<Self::Response, AnyError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), AnyError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let (names, reach, lookups) = (self.names.clone(), self.reach, self.lookups.clone());
        Box::pin(async move {
            // A lookup cannot be cancelled, so it keeps its turn even when its request has gone.
            let turn = lookups.acquire_owned().await?;
            let (found, _turn) =
                tokio::spawn(async move { (names.resolve(name.as_str()).await, turn) }).await?;
            let mut addresses = found?;
            addresses.retain(|address| is_within(reach, *address));
            if addresses.is_empty() {
                return Err(NotPublic.into());
            }
            Ok(Vec::from_iter(addresses.into_iter().map(|it| SocketAddr::new(it, 0))).into_iter())
        })
    }
}

/// The special-purpose ranges of IPv4, and those inside the part of IPv6 that is routed globally.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
     192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 \
     224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split_whitespace()
        .filter_map(|range| range.parse().ok())
        .collect()
});

pub fn is_within(reach: Reach, address: IpAddr) -> bool {
    reach == Reach::Anywhere || is_public(address)
}

fn is_public(address: IpAddr) -> bool {
    let address = address.to_canonical();
    if let IpAddr::V6(v6) = address {
        match v6.segments() {
            // NAT64 carries an IPv4 address in its last 32 bits.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                return is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into());
            }
            [0x2000..=0x3fff, ..] => {}
            _ => return false,
        }
    }
    !NOT_PUBLIC.iter().any(|range| range.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_public_addresses_from_the_rest() {
        assert_eq!(NOT_PUBLIC.len(), 18, "a range does not parse");
        let inner = "0.0.0.0 127.9.9.9 10.1.1.1 172.31.0.1 192.168.0.1 169.254.0.7 100.64.0.1 \
                     255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 \
                     64:ff9b::10.0.0.1 2002:7f00:1::";
        for address in inner.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in
            ["172.32.0.1", "100.128.0.1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1", "2600::1"]
        {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
