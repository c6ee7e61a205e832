//! Slows down guesses at the token.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// An address gets so many wrong guesses at once, and then one in each interval.
const BURST: u32 = 20;
pub const INTERVAL: Duration = Duration::from_secs(3);
/// Further addresses share one allowance.
const MAX_ADDRESSES: usize = 256;
const LOG_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Throttle(Mutex<Record>);

#[derive(Default)]
struct Record {
    /// When each address will have its whole allowance again.
    forgiven_at: HashMap<Option<IpAddr>, Instant>,
    logged_at: Option<Instant>,
}

pub struct Throttled;

/// One machine often has a whole IPv6 network.
fn network(peer: SocketAddr) -> IpAddr {
    match peer.ip().to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Throttle {
    /// `check` gives `None` for a wrong guess. It is not called for a peer that is throttled, or the
    /// answer would still tell the right guess from the others.
    pub fn guess<T>(
        &self,
        peer: SocketAddr,
        now: Instant,
        check: impl FnOnce() -> Option<T>,
    ) -> Result<Option<T>, Throttled> {
        let Record { forgiven_at, logged_at } = &mut *self.0.lock();
        forgiven_at.retain(|_, at| *at > now);
        let address = Some(network(peer)).filter(|address| {
            forgiven_at.len() < MAX_ADDRESSES || forgiven_at.contains_key(&Some(*address))
        });
        let next = forgiven_at.get(&address).copied().unwrap_or(now) + INTERVAL;
        if next > now + BURST * INTERVAL {
            return Err(Throttled);
        }
        let found = check();
        if found.is_none() {
            forgiven_at.insert(address, next);
            if logged_at.is_none_or(|at| now >= at + LOG_EVERY) {
                *logged_at = Some(now);
                tracing::warn!(%peer, "console: refused a wrong token");
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(throttle: &Throttle, peer: &str, now: Instant) -> usize {
        let wrong = |_: &u32| throttle.guess(peer.parse().unwrap(), now, || None::<()>).is_ok();
        (0..100).filter(wrong).count()
    }

    #[test]
    fn each_network_has_a_burst_and_then_a_pace() {
        let (throttle, now) = (Throttle::default(), Instant::now());
        assert_eq!(allowed(&throttle, "[2001:db8::1]:1", now), 20);
        assert_eq!(allowed(&throttle, "[2001:db8::2]:2", now), 0);
        assert_eq!(allowed(&throttle, "192.0.2.1:1", now), 20);
        assert_eq!(allowed(&throttle, "192.0.2.1:1", now + 2 * INTERVAL), 2);
    }

    #[test]
    fn many_addresses_take_bounded_memory_and_guesses() {
        let (throttle, now) = (Throttle::default(), Instant::now());
        let each = (0..300).map(|net| allowed(&throttle, &format!("[2001:db8:{net}::]:1"), now));
        assert_eq!(each.sum::<usize>(), 20 * (MAX_ADDRESSES + 1));
    }
}
