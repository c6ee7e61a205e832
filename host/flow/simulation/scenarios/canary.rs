//! Canaries under load, with the ruling that the hosts' reports lead to.

use super::*;
use crate::flow::simulation::agenda::Due;
use crate::flow::simulation::canary::Flaw;
use crate::flow::{Ruling, judge};

impl World {
    /// Sends 2,000 messages in ten seconds, of which every `poison_every`th is rejected by both.
    fn try_canary(&mut self, poison_every: usize) -> Result<Ruling, Violation> {
        for number in 1..=2_000 {
            let kind = if number % poison_every == 0 { Kind::Rejected } else { Kind::Healthy };
            self.publish(kind, (number % 499) as u16, 0, false);
            self.run_for(SECOND / 200)?;
            if let Some(ruling) = judge(&self.tally, false) {
                return Ok(ruling);
            }
        }
        self.run_for(20 * SECOND)?;
        Ok(judge(&self.tally, true).unwrap())
    }
}

#[test]
fn a_bad_canary_is_rolled_back_and_costs_no_message() -> Outcome {
    let flaws =
        [Flaw::Rejects, Flaw::Traps, Flaw::Spins, Flaw::IsUnavailable, Flaw::FailsOneIn(20)];
    let partitioned = format!("{ORDERED}partitions = 4");
    for (flaw, settings) in flaws.into_iter().zip(["", "batch.size = 5", ORDERED, &partitioned, ""])
    {
        let mut world = world(0, 3, &format!("retry.max_attempts = 1\n{settings}"));
        world.begin_canary(Some(flaw), 10);
        let ruling = world.try_canary(usize::MAX)?;
        assert!(
            matches!(&ruling, Ruling::RollBack(why) if why.contains("flawed")),
            "{flaw:?}: {ruling:?}"
        );
        world.drain()?;
        assert!(world.items().iter().all(|item| item.has_outputs() && item.letters.is_empty()));
    }
    Ok(())
}

#[test]
fn a_sound_canary_is_promoted_beside_poison_and_through_an_outage() -> Outcome {
    let mut world = world(0, 3, "");
    world.begin_canary(None, 10);
    world.schedule(2 * SECOND, Due::Fault(Fault::ServiceDown(true)));
    world.schedule(5 * SECOND, Due::Fault(Fault::ServiceDown(false)));
    assert_eq!(world.try_canary(20)?, Ruling::Promote);
    assert!(
        (150..250).contains(&world.tally.of_canary()) && world.tally.both_failed > 0,
        "{:?}",
        world.tally
    );
    world.drain()
}

#[test]
fn a_canary_that_ignores_an_outage_spends_no_attempt_of_the_live_version() -> Outcome {
    let mut world = world(0, 1, "retry.max_unavailable_attempts = 2");
    world.begin_canary(Some(Flaw::IgnoresErrors), 30);
    world.strike_and_run(Fault::ServiceDown(true), 0)?;
    world.try_canary(usize::MAX)?;
    world.drain()?;
    assert!(world.items().iter().all(|item| item.letters.is_empty()));
    Ok(())
}

#[test]
fn a_full_stream_is_not_held_against_a_canary() -> Outcome {
    let mut world = world(0, 3, "");
    world.begin_canary(None, 30);
    world.schedule(2 * SECOND, Due::Fault(Fault::Full(true)));
    world.schedule(5 * SECOND, Due::Fault(Fault::Full(false)));
    assert_eq!(world.try_canary(usize::MAX)?, Ruling::Promote);
    world.drain()
}

#[test]
fn a_canary_that_spins_leaves_the_live_version_most_workers() -> Outcome {
    let mut world = world(0, 1, "");
    world.longest_call = SECOND / 100;
    world.begin_canary(Some(Flaw::Spins), 50);
    world.send(Kind::Healthy, 500);
    world.run_for(2 * SECOND)?;
    assert_eq!(world.items().iter().filter(|item| !item.has_outputs()).count(), 4);
    world.drain()
}

#[test]
fn an_ordered_pipeline_gives_the_canary_whole_keys() -> Outcome {
    let mut world = world(0, 1, &format!("{ORDERED}concurrency = 200"));
    world.begin_canary(Some(Flaw::Rejects), 30);
    (0..400).for_each(|number| _ = world.publish(Kind::Healthy, number % 40, 0, false));
    world.run_for(20 * SECOND)?;
    let calls = world.calls();
    assert!((0..400).all(|number| calls[number] == calls[number % 40]), "{calls:?}");
    assert!((5..20).contains(&calls[..40].iter().filter(|count| **count == 2).count()));
    world.drain()
}
