//! What becomes of a failed message, and how long it waits.

use std::time::Duration;

use crate::config::Retry;
use crate::model::{Cause, Failure};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Retry(Duration),
    /// A dead letter, since that was its last attempt.
    OutOfAttempts,
    /// A dead letter, on any attempt.
    Final,
}

/// In what way a failure is a message's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// The handler failed on it.
    Own,
    /// It stays unavailable, while a call that began since its last has succeeded.
    Straggler,
    /// It was a straggler last time. No call has succeeded since, so this may now be a real outage.
    Unproven,
}

/// A delay that a handler asks for.
#[derive(Clone, Copy, Debug)]
pub struct Asked {
    delay: Duration,
    /// It is a service's `Retry-After`, which the SDKs pass on under a code such as `http-429`.
    is_relayed: bool,
}

impl Asked {
    pub fn of(failure: &Failure) -> Option<Self> {
        let status = failure.code.strip_prefix("http-");
        let is_relayed = status.is_some_and(|status| status.parse::<u16>().is_ok());
        Some(Self { delay: failure.retry_after?, is_relayed })
    }

    /// Whether it may be shorter than the backoff. A handler that keeps asking for no delay at all
    /// is a busy loop, and most likely relays `Retry-After: 0` under a code of its own.
    fn may_hurry(self, round: u32) -> bool {
        !self.is_relayed && (round <= 1 || !self.delay.is_zero())
    }
}

/// A pipeline's retry settings, with the randomness for their jitter.
pub struct Backoff {
    pub retry: Retry,
    random: fastrand::Rng,
}

impl Backoff {
    /// Probes must be frequent enough to notice a recovery, and never a busy loop.
    const PROBE_DELAYS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(15));

    pub fn new(retry: Retry, seed: u64) -> Self {
        Self { retry, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn verdict(&mut self, failure: &Failure, attempt: u32) -> Verdict {
        self.judge(failure, attempt, Blame::Own)
    }

    pub(super) fn judge(&mut self, failure: &Failure, attempt: u32, blame: Blame) -> Verdict {
        let is_final =
            matches!(failure.cause, Cause::Reject | Cause::Malformed | Cause::MaxDeliveries)
                || self.retry.skip_retries_on.contains(&failure.cause);
        match blame {
            Blame::Own if is_final => Verdict::Final,
            Blame::Own if attempt >= self.retry.max_attempts => Verdict::OutOfAttempts,
            Blame::Own => Verdict::Retry(self.delay(attempt, Asked::of(failure), Duration::MAX)),
            Blame::Straggler if attempt >= self.retry.max_unavailable_attempts => {
                Verdict::OutOfAttempts
            }
            // A short delay that the handler asks for must not use up a day's attempts in minutes.
            Blame::Straggler | Blame::Unproven => {
                let asked = failure.retry_after.unwrap_or_default().min(self.retry.max_delay.0);
                Verdict::Retry(asked.max(self.delay(attempt, None, Duration::MAX)))
            }
        }
    }

    /// The delay after this attempt, before jitter.
    pub(super) fn longest_delay(&self, attempt: u32) -> Duration {
        let Retry { initial_delay, factor, max_delay, .. } = self.retry;
        let growth = factor.powf(f64::from(attempt.saturating_sub(1))).min(f64::MAX);
        Duration::from_secs_f64(
            (initial_delay.0.as_secs_f64() * growth).min(max_delay.0.as_secs_f64()),
        )
    }

    /// The wait after `round` tries that spend no attempt.
    pub fn probe_delay(&mut self, round: u32, asked: Option<Asked>) -> Duration {
        let (shortest, longest) = Self::PROBE_DELAYS;
        self.delay(round, asked, longest).max(shortest)
    }

    fn delay(&mut self, round: u32, asked: Option<Asked>, cap: Duration) -> Duration {
        let wanted = asked.map_or(Duration::ZERO, |it| it.delay.min(self.retry.max_delay.0));
        if asked.is_some_and(|asked| asked.may_hurry(round)) {
            return wanted;
        }
        // Jitter comes after the cap, so that retries stay spread out there too.
        let jitter = 1.0 - self.retry.jitter * self.random.f64();
        self.longest_delay(round).min(cap).mul_f64(jitter).max(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Period;

    fn steady() -> Backoff {
        Backoff::new(Retry { jitter: 0.0, ..Retry::default() }, 1)
    }

    fn seconds(seconds: u64) -> Verdict {
        Verdict::Retry(Duration::from_secs(seconds))
    }

    #[test]
    fn follows_the_outcome_table() {
        let verdict = |cause, attempt| steady().verdict(&Failure::new(cause, "", ""), attempt);
        for cause in [Cause::Retry, Cause::Trap, Cause::Fuel, Cause::Memory, Cause::Timeout] {
            let verdicts = [1, 2, 3, 9, 10, 11].map(|attempt| verdict(cause, attempt));
            let dead = Verdict::OutOfAttempts;
            assert_eq!(verdicts, [seconds(1), seconds(2), seconds(4), seconds(256), dead, dead]);
        }
        for cause in [Cause::Reject, Cause::Output, Cause::Malformed] {
            assert_eq!(verdict(cause, 1), Verdict::Final);
        }
    }

    #[test]
    fn a_handler_may_set_the_delay_up_to_the_longest() {
        let asking =
            |asked| Failure { retry_after: Some(asked), ..Failure::new(Cause::Retry, "", "") };
        assert_eq!(steady().verdict(&asking(Duration::from_secs(5)), 1), seconds(5));
        assert_eq!(steady().verdict(&asking(Duration::MAX), 1), seconds(300));
        assert_eq!(steady().judge(&asking(Duration::ZERO), 3, Blame::Straggler), seconds(4));
        assert_eq!(steady().probe_delay(9, None), Duration::from_secs(15));
        let minute = Duration::from_secs(60);
        assert_eq!(steady().probe_delay(1, Asked::of(&asking(minute))), minute);
    }

    #[test]
    fn only_a_handlers_own_delay_may_be_shorter_than_the_backoff() {
        for (code, asked, delays) in [
            ("http-500", 0, [1, 2, 8]),
            ("http-500", 3, [3, 3, 8]),
            ("too-early", 1, [1, 1, 1]),
            ("http-unavailable", 1, [1, 1, 1]),
            ("too-early", 0, [0, 2, 8]),
        ] {
            let retry_after = Some(Duration::from_secs(asked));
            let failure = Failure { retry_after, ..Failure::new(Cause::Retry, code, "") };
            let verdicts = [1, 2, 4].map(|attempt| steady().verdict(&failure, attempt));
            assert_eq!(verdicts, delays.map(seconds), "{code} {asked}");
        }
    }

    #[test]
    fn delays_stay_spread_and_bounded_at_any_round() {
        let mut backoff = Backoff::new(Retry::default(), 7);
        let delays: Vec<f64> =
            (0..500).map(|_| backoff.delay(u32::MAX, None, Duration::MAX).as_secs_f64()).collect();
        assert!(delays.iter().all(|delay| (240.0..=300.0).contains(delay)));
        assert!(
            delays.iter().any(|delay| *delay < 250.0) && delays.iter().any(|delay| *delay > 290.0)
        );

        let at_once = Retry { initial_delay: Period::from_secs(0), ..Retry::default() };
        assert_eq!(Backoff::new(at_once, 7).delay(u32::MAX, None, Duration::MAX), Duration::ZERO);
    }
}
