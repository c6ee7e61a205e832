//! Messages that share a dedupe key.

use super::*;

#[test]
fn a_twin_runs_unless_the_work_is_done() -> Outcome {
    for (first, runs) in [(Kind::Rejected, 1), (Kind::Poison, 1), (Kind::Flaky, 0)] {
        let mut world = world(0, 2, &format!("{DEDUPED}retry.max_attempts = 3"));
        world.longest_latency = Duration::ZERO;
        world.send(first, 1);
        world.send(Kind::Healthy, 1);
        world.drain()?;
        assert_eq!(world.calls()[1], runs, "{first:?}");
    }
    Ok(())
}

#[test]
fn a_twin_takes_over_from_a_holder_that_was_deleted() -> Outcome {
    let mut world = world(0, 2, &format!("{DEDUPED}{SLOW_RETRIES}"));
    world.send(Kind::Poison, 1);
    world.run_for(SECOND)?;
    world.send(Kind::Healthy, 1);
    world.run_for(20 * SECOND)?;
    assert_eq!(world.calls(), [1, 0]);
    world.broker.delete(1, Deletion::One);
    world.run_for(3 * SECOND)?;
    assert_eq!(world.calls(), [1, 1]);
    Ok(())
}
