//! Says whether a canary fails more often than the live version does.
//!
//! If both are as good, failures fall on the canary in proportion to its share of the messages. The
//! evidence against it is the logarithm of how unlikely its part of them then is.

use crate::model::text;
use crate::stored::tally::Tally;

/// With fewer, a version that fails one message in twenty would often show nothing.
const MIN_MESSAGES: u64 = 100;
/// Hosts look again and again while it runs, so an early rollback takes far more evidence.
const EVIDENCE_MEANWHILE: f64 = 11.5;
const EVIDENCE_AT_THE_END: f64 = 4.0;
/// A canary whose calls take long has a tiny share, against which one failure would be proof.
const MIN_FAILURES_MEANWHILE: u64 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Ruling {
    Promote,
    RollBack(String),
}

fn evidence(tally: &Tally) -> f64 {
    let (canary, live) = (tally.of_canary() as f64, tally.of_live() as f64);
    // Beside a tiny share, no number of failures would be a surprise. So the live version is taken to
    // have had at least as many messages, and to have failed them as often as it did its own.
    let live_failed = tally.live_failed as f64 * (canary / live.max(1.0)).max(1.0);
    let live = live.max(canary).max(1.0);
    // What fails with both counts only as far as the live version meets the like in its own share.
    let both = (tally.both_failed as f64).min(canary * live_failed / live);
    let canary_failed = tally.canary_failed as f64 + both;
    let (share, all) = (canary / (canary + live), canary_failed + live_failed);
    let surprise =
        |seen: f64, expected: f64| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    match canary_failed > all * share {
        true => surprise(canary_failed, all * share) + surprise(live_failed, all * (1.0 - share)),
        false => 0.0,
    }
}

/// `None` while it is too early to say.
pub fn judge(tally: &Tally, is_over: bool) -> Option<Ruling> {
    let (evidence, messages) = (evidence(tally), tally.of_canary());
    let is_worse = match is_over {
        true => evidence >= EVIDENCE_AT_THE_END && tally.canary_failed > 1,
        false => evidence >= EVIDENCE_MEANWHILE && tally.canary_failed >= MIN_FAILURES_MEANWHILE,
    };
    if is_worse {
        let Tally { canary_failed, live_failed, example, .. } = tally;
        return Some(Ruling::RollBack(format!(
            "it failed {canary_failed} of {} by itself, and the live version {live_failed} of {}; the last was {example}",
            text::count(messages, "message"),
            tally.of_live(),
        )));
    }
    // Messages that fail with both show nothing of the canary.
    let shown = tally.canary_succeeded.saturating_add(tally.canary_failed);
    is_over.then(|| match shown >= MIN_MESSAGES {
        true => Ruling::Promote,
        false => Ruling::RollBack(format!(
            "only {} counted towards a ruling, which needs {MIN_MESSAGES}; give it a larger share or more time",
            text::count(shown, "message")
        )),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The shares of messages that fail: with the canary alone, with both, and by chance with either.
    struct Case {
        name: &'static str,
        bug: f64,
        poison: f64,
        chance: f64,
        messages: usize,
        /// The most wrong rulings that may be, in a thousand.
        most_wrong: u64,
    }

    const fn case(
        name: &'static str,
        [bug, poison, chance]: [f64; 3],
        messages: usize,
        most_wrong: u64,
    ) -> Case {
        Case { name, bug, poison, chance, messages, most_wrong }
    }

    const CASES: [Case; 7] = [
        case("sound", [0.0, 0.0, 0.0], 3_000, 0),
        case("sound, with 5% poison", [0.0, 0.05, 0.0], 3_000, 0),
        case("sound, both failing 5% by chance", [0.0, 0.0, 0.05], 3_000, 15),
        case("fails all", [1.0, 0.0, 0.0], 3_000, 0),
        case("fails 1 in 20", [0.05, 0.0, 0.0], 3_000, 0),
        case("fails 1 in 20, with few messages", [0.05, 0.0, 0.0], 1_200, 40),
        case("fails 1 in 20, beside 5% poison", [0.05, 0.05, 0.0], 15_000, 15),
    ];

    /// The canary has a tenth of the messages, and the hosts look after every fifty.
    fn run(case: &Case, seed: u64) -> Ruling {
        let (mut random, mut tally) = (fastrand::Rng::with_seed(seed), Tally::default());
        let mut happens = |share: f64| random.f64() < share;
        for number in 0..case.messages {
            let is_poison = happens(case.poison);
            let fails_live = is_poison || happens(case.chance);
            let fails_canary = is_poison || happens(case.chance) || happens(case.bug);
            *match (happens(0.1), fails_canary, fails_live) {
                (false, _, false) => &mut tally.live_succeeded,
                (false, _, true) => &mut tally.live_failed,
                (true, false, _) => &mut tally.canary_succeeded,
                (true, true, false) => &mut tally.canary_failed,
                (true, true, true) => &mut tally.both_failed,
            } += 1;
            if number % 50 == 0
                && let Some(ruling) = judge(&tally, false)
            {
                return ruling;
            }
        }
        judge(&tally, true).unwrap()
    }

    #[test]
    fn simulation_few_rulings_are_wrong() {
        let seeds = std::env::var("SIM_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
        for case in &CASES {
            let is_wrong = |seed: &u64| (run(case, *seed) == Ruling::Promote) == (case.bug > 0.0);
            let wrong = (0..seeds).filter(is_wrong).count() as u64;
            println!(
                "{}, {} messages: {wrong} of {seeds} rulings are wrong",
                case.name, case.messages
            );
            assert!(
                wrong <= (case.most_wrong * seeds).div_ceil(1_000) + seeds / 10_000,
                "{}",
                case.name
            );
        }
    }

    #[test]
    fn a_large_share_hides_no_failure() {
        for (canary_succeeded, canary_failed, live_succeeded) in [(0, 300, 3), (665, 35, 78)] {
            let tally =
                Tally { canary_succeeded, canary_failed, live_succeeded, ..Tally::default() };
            assert!(matches!(judge(&tally, false), Some(Ruling::RollBack(_))), "{tally:?}");
        }
    }

    #[test]
    fn what_fails_with_both_is_never_the_canarys_fault() {
        let poisoned_key = Tally {
            live_succeeded: 9_000,
            canary_succeeded: 200,
            both_failed: 800,
            ..Tally::default()
        };
        assert_eq!(judge(&poisoned_key, true), Some(Ruling::Promote));
        let outage = Tally { live_failed: 900, both_failed: 100, ..Tally::default() };
        assert_eq!(judge(&outage, false), None);
        assert!(
            matches!(judge(&outage, true), Some(Ruling::RollBack(why)) if why.contains("only 0"))
        );
        let alone = Tally { canary_succeeded: 380, canary_failed: 20, ..Tally::default() };
        assert!(
            matches!(judge(&alone, false), Some(Ruling::RollBack(why)) if why.contains("20 of 400"))
        );
    }
}
