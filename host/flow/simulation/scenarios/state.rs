//! State, with figures: how many commits it takes, and what a replay does.

use super::*;
use crate::flow::simulation::setting;
use crate::model::Source;

const STATEFUL: &str = "order.key = 'subject:2'\nstate = true\n";

impl World {
    fn replay(&mut self, index: usize) {
        let item = &mut self.broker.account.items[index];
        (item.is_replay, item.is_replayed) = (true, true);
        item.finished_by.clear();
        self.broker.append(Source::Replay, index);
    }
}

#[test]
fn a_busy_key_shares_its_commits_unless_its_handler_reaches_outside() -> Outcome {
    for (grants, commits) in [
        ("", 1..60),
        ("allow.http = ['http://a']", 250..251),
        ("allow.request = ['a']", 250..251),
        ("dedupe.key = 'id'", 250..251),
    ] {
        let mut world = world(0, 1, &format!("{STATEFUL}{grants}"));
        world.longest_call = SECOND / 10_000;
        (0..250).for_each(|twin| _ = world.publish(Kind::Silent, 0, twin, false));
        world.drain()?;
        assert_eq!(world.broker.stores.applied(0), Vec::from_iter(0..250));
        assert!(commits.contains(&world.broker.stores.commits), "{}", world.broker.stores.commits);
    }
    Ok(())
}

#[test]
fn a_dead_letter_is_applied_once_however_often_it_is_replayed() -> Outcome {
    let mut world = world(0, 2, STATEFUL);
    world.send(Kind::Rejected, 1);
    world.send(Kind::Healthy, 2);
    world.drain()?;
    world.broker.account.items[0].kind = Kind::Healthy;
    for _ in 0..2 {
        world.replay(0);
        world.send(Kind::Healthy, 1);
        world.drain()?;
    }
    assert_eq!(world.calls(), [2, 1, 1, 1, 1]);
    assert_eq!(world.items()[0].reports, [Ending::Handled, Ending::Skipped]);
    assert_eq!(world.broker.stores.applied(0).len(), 5);
    Ok(())
}

#[test]
fn a_replay_waits_for_a_commit_that_its_consumer_has_forgotten() -> Outcome {
    for (seed, more) in
        (0..20).zip(["", "per_key = { key = 'subject:2', rate = '20/s' }"].iter().cycle())
    {
        let settings = format!("{STATEFUL}max_ack_pending = 4\nack_wait = '2s'\n{more}");
        let mut world = world(seed, 2, &settings);
        world.run_for(2 * SECOND)?;
        world.publish(Kind::Straggler(None), 1, 0, false);
        (0..30).for_each(|_| _ = world.publish(Kind::Healthy, 2, 0, false));
        let first = world.publish(Kind::Healthy, 0, 0, false);
        let last = world.publish(Kind::Healthy, 0, 0, false);
        while world.items()[last].applied.is_none() {
            world.run_for(SECOND / 10_000)?;
        }
        world.strike(Fault::Crash(world.leader()));
        world.strike(Fault::RemakeConsumer);
        let replay = world.publish(Kind::Healthy, 0, 0, true);
        world.drain()?;
        assert_eq!(world.broker.stores.applied(0), [first, last, replay]);
    }
    Ok(())
}

#[test]
fn the_replay_of_a_refused_output_publishes_it_without_a_call() -> Outcome {
    let mut world = world(0, 1, &format!("{STATEFUL}retry.skip_retries_on = []"));
    world.send(Kind::Oversized, 1);
    world.send(Kind::Healthy, 1);
    world.drain()?;
    assert_eq!((world.items()[0].letters.len(), world.items()[0].has_outputs()), (1, false));
    world.broker.account.items[0].kind = Kind::Healthy;
    world.replay(0);
    world.drain()?;
    assert!(world.items()[0].has_outputs());
    assert_eq!((world.calls(), world.broker.stores.applied(0)), (vec![1, 1], vec![0, 1]));
    Ok(())
}

#[test]
fn an_output_that_is_refused_again_never_calls_the_handler() -> Outcome {
    let mut world = world(0, 1, &format!("{STATEFUL}retry.skip_retries_on = []"));
    world.send(Kind::Oversized, 1);
    world.send(Kind::Healthy, 1);
    world.drain()?;
    world.replay(0);
    world.drain()?;
    assert_eq!(world.calls(), [1, 1]);
    assert!(matches!(world.items()[0].reports[..], [Ending::DeadLetter(_)]));
    Ok(())
}

#[test]
fn a_message_without_the_key_is_a_dead_letter_only_with_state() -> Outcome {
    for (setting, calls) in [("state", 0), ("timers", 1)] {
        let mut world = world(0, 1, &format!("order.key = 'header:Absent'\n{setting} = true"));
        let index = world.publish(Kind::Keyless, 0, 0, false);
        world.drain()?;
        assert_eq!((world.calls()[index], world.items()[index].letters.len()), (calls, 1 - calls));
    }
    Ok(())
}

#[test]
fn a_full_store_is_a_blocker_and_spends_no_attempt() -> Outcome {
    let mut world = world(0, 1, STATEFUL);
    world.send(Kind::Silent, 3);
    world.strike_and_run(Fault::Full(true), 60)?;
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Full);
    world.drain()?;
    assert_eq!((world.calls(), world.broker.stores.applied(0)), (vec![1; 3], vec![0, 1, 2]));
    Ok(())
}

#[test]
fn large_outputs_do_not_stay_in_the_store() -> Outcome {
    let mut world = world(0, 1, STATEFUL);
    world.longest_call = SECOND / 10_000;
    world.send(Kind::Healthy, 60);
    world.drain()?;
    world.run_for(SECOND)?;
    let bytes: usize = world.broker.stores.records.values().map(|(_, payload)| payload.len()).sum();
    assert!(bytes < 17 << 10, "{bytes}");
    Ok(())
}

/// `make chaos` sets `SIM_MESSAGES` to a million, which are then spread over 10,000 keys.
#[test]
fn a_long_run_over_many_keys_leaves_every_total_exact() -> Outcome {
    let messages = setting("SIM_MESSAGES", 3_000) as usize;
    let keys = (messages / 100) as u16;
    let mut world = world(1, 3, &format!("{STATEFUL}ack_wait = '2s'\nmax_ack_pending = 100"));
    (world.longest_call, world.longest_latency) = (SECOND / 100, SECOND / 500);
    world.broker.account.duplicate_window = Duration::ZERO;
    let mut expected = vec![Vec::new(); keys.into()];
    for round in 0..messages / 500 {
        let mut rejected = Vec::new();
        for _ in 0..500 {
            let kinds = [Kind::Silent, Kind::Healthy];
            let kind = if world.random.u8(..100) == 0 { Kind::Rejected } else { kinds[round % 2] };
            let key = world.random.u16(..keys);
            let index = world.publish(kind, key, 0, false);
            expected[usize::from(key)].push(index);
            rejected.extend((kind == Kind::Rejected).then_some(index));
        }
        world.run_for(SECOND / 10)?;
        let leader = world
            .hosts
            .iter()
            .position(|it| it.as_ref().is_some_and(|it| it.status.state == State::Running));
        let host = leader.unwrap_or(0);
        let faults = [
            Fault::Crash(host),
            Fault::Freeze(host),
            Fault::CutOff(host),
            Fault::Stop(host, Stop::Shutdown),
        ];
        world.strike_and_run(faults[round % faults.len()], 3)?;
        world.settle_down()?;
        for index in rejected {
            world.broker.account.items[index].kind = Kind::Healthy;
            (0..2).for_each(|_| world.replay(index));
        }
        world.settle_down()?;
    }
    world.drain()?;
    for (key, expected) in (0..).zip(expected) {
        let mut applied = world.broker.stores.applied(key);
        applied.sort_unstable();
        assert_eq!(applied, expected, "key {key}");
    }
    println!("{messages} messages over {keys} keys, through {} faults", messages / 500);
    Ok(())
}
