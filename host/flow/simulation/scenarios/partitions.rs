//! Hosts that share partitions.

use super::*;
use crate::flow::ControlKey;
use crate::flow::simulation::agenda::Due;

pub(super) fn partitioned(seed: u64, hosts: usize, count: usize, settings: &str) -> World {
    let mut world = world(seed, hosts, &format!("{ORDERED}partitions = {count}\n{settings}"));
    world.longest_latency = Duration::from_millis(2);
    world
}

impl World {
    fn spread(&mut self, kind: Kind, count: usize) {
        for number in 0..count {
            let index = self.publish(kind, number as u16 % 256, 0, false);
            self.broker.account.items[index].bytes %= 200;
        }
    }

    /// Ends a host, with no other in its place.
    pub(super) fn end(&mut self, fault: Fault, index: usize) -> Outcome {
        let process = self.hosts[index].as_ref().unwrap().process;
        self.strike(fault);
        while let Some(host) = &self.hosts[index] {
            assert_eq!(host.process, process, "its successor started within one step");
            self.run_for(SECOND / 2_000)?;
        }
        self.agenda.retain(|_, due| !matches!(due, Due::Start(_)));
        Ok(())
    }
}

#[test]
fn a_leave_and_a_join_take_under_two_seconds_and_spend_no_attempt() -> Outcome {
    for seed in 0..6 {
        let mut world = partitioned(seed, 4, 16, "concurrency = 4\nretry.max_attempts = 1");
        world.run_until_shared(&[4; 4]);
        world.spread(Kind::Healthy, 600);
        world.run_for(SECOND / 2 + SECOND / 7 * seed as u32)?;
        let began = world.broker.now;
        world.end(Fault::Stop(1, Stop::Shutdown), 1)?;
        world.run_until_shared(&[5, 5, 6]);
        assert!(world.broker.now - began < SECOND * 3 / 2, "{:?}", world.broker.now - began);

        let before = world.shares();
        world.start_host(1);
        assert!(world.run_until_shared(&[4; 4]) < SECOND * 3 / 2);
        let mut kept = world.shares().into_iter().zip(before).filter(|(_, had)| !had.is_empty());
        assert!(kept.all(|(has, had)| has.iter().all(|it| had.contains(it))));
        world.drain()?;
        assert_eq!(world.calls(), [1; 600]);
        assert!(world.items().iter().all(|item| item.wasted == 0));
        assert!(world.items().iter().any(|item| item.deliveries > 2), "nothing was handed back");
    }
    Ok(())
}

#[test]
fn a_dead_hosts_partitions_move_when_its_lease_has_ended() -> Outcome {
    let mut world = partitioned(0, 3, 6, "ack_wait = '10s'");
    world.run_until_shared(&[2; 3]);
    world.end(Fault::Crash(2), 2)?;
    world.run_for(7 * SECOND)?;
    assert!(world.blocker().is_some_and(|(_, detail)| detail.contains("no host runs partitions")));
    assert!(world.run_until_shared(&[3, 3]) < 4 * SECOND);
    Ok(())
}

#[test]
fn a_hand_over_leaves_the_calls_of_other_partitions_alone() -> Outcome {
    let mut world = partitioned(0, 2, 2, "limits.timeout = '5m'\nconcurrency = 30");
    world.end(Fault::Stop(1, Stop::Shutdown), 1)?;
    world.run_until_shared(&[2]);
    // Longer than a drain waits.
    world.longest_call = 60 * SECOND;
    world.spread(Kind::Healthy, 30);
    world.run_for(SECOND)?;
    world.start_host(1);
    world.run_for(15 * SECOND)?;
    assert_eq!(world.shares(), [vec![0], vec![]], "a partition moved while its calls ran");
    world.longest_call = SECOND;
    world.run_until_shared(&[1, 1]);
    world.drain()?;
    let stays = |item: &&Item| world.broker.queue.homes[&item.key] == 0;
    assert!(world.items().iter().filter(stays).all(|item| item.calls.len() == 1));
    Ok(())
}

#[test]
fn a_host_that_cannot_run_calls_gives_its_partitions_up() -> Outcome {
    let mut world = partitioned(0, 2, 4, "");
    world.run_until_shared(&[2, 2]);
    world.strike(Fault::ShortOfMemory(0, true));
    world.spread(Kind::Healthy, 40);
    world.run_for(7 * SECOND)?;
    assert_eq!((world.calls(), world.shares()), (vec![1; 40], vec![vec![], vec![0, 1, 2, 3]]));
    world.strike(Fault::ShortOfMemory(0, false));
    world.run_until_shared(&[2, 2]);
    Ok(())
}

#[test]
fn spare_hosts_stand_by() -> Outcome {
    let mut world = partitioned(0, 4, 2, "");
    world.run_until_shared(&[1, 1]);
    world.run_for(SECOND)?;
    assert!(world.statuses().any(|status| status.state == State::Standby));
    assert_eq!(world.blocker(), None);
    Ok(())
}

#[test]
fn an_outage_is_probed_as_seldom_as_with_no_partitions() -> Outcome {
    let mut world = partitioned(0, 1, 64, "");
    world.strike(Fault::ServiceDown(true));
    world.spread(Kind::Healthy, 256);
    world.run_for(60 * SECOND)?;
    let calls: usize = world.calls().iter().sum();
    assert!(calls < 45, "{calls} calls");
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Unavailable);
    world.strike_and_run(Fault::ServiceDown(false), 17)?;
    assert!(world.items().iter().all(Item::has_outputs));
    Ok(())
}

#[test]
fn a_message_that_is_always_unavailable_is_blamed_by_another_partitions_success() -> Outcome {
    let mut world = partitioned(0, 1, 64, "retry.max_unavailable_attempts = 2");
    world.publish(Kind::Straggler(None), 0, 0, false);
    for _ in 0..8 {
        world.run_for(2 * SECOND)?;
        world.publish(Kind::Healthy, 1, 0, false);
    }
    assert_ne!(world.broker.queue.homes[&0], world.broker.queue.homes[&1]);
    assert_eq!(world.items()[0].letters.len(), 1);
    Ok(())
}

#[test]
fn a_record_that_cannot_be_read_is_left_alone() -> Outcome {
    let mut world = partitioned(0, 1, 2, "");
    world.broker.control.get_mut(&ControlKey::Partitions).unwrap().value =
        b"{\"version\":2}".into();
    world.run_for(40 * SECOND)?;
    assert_eq!((world.blocker().unwrap().0, world.shares()), (BlockerKind::Conflict, vec![vec![]]));
    world.broker.control.remove(&ControlKey::Partitions);
    world.run_until_shared(&[2]);
    Ok(())
}
