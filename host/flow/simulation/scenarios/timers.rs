//! Timers: when they fire, what cancels them, and a full store.

use super::*;
use crate::flow::simulation::records::Use;

const REMINDING: &str = "order.key = 'subject:2'\nstate = true\ntimers = true\n";

impl World {
    fn send_using(&mut self, key: u16, each: Use) {
        let index = self.publish(Kind::Healthy, key, 0, false);
        self.broker.stores.script.insert(index, vec![each]);
    }

    fn alarms(&self) -> impl Iterator<Item = &Item> {
        self.items().iter().filter(|item| item.alarm.is_some())
    }
}

fn reminder(seconds: u32) -> Use {
    Use::Set { name: Some("unpaid"), is_reminder: true, after: seconds * SECOND }
}

#[test]
fn a_timer_is_on_time_though_the_brokers_clock_is_ahead() -> Outcome {
    let mut world = world(0, 2, REMINDING);
    world.broker.stores.skew = 5 * SECOND;
    world.send_using(0, reminder(10));
    world.send_using(1, Use::Set { name: None, is_reminder: false, after: 10 * SECOND });
    world.send_using(2, Use::Set { name: Some("a"), is_reminder: false, after: 10 * SECOND });
    world.drain()?;
    let late = |item: &Item| item.outputs[0].1 - item.alarm.as_ref().unwrap().due;
    let lateness = Vec::from_iter(world.alarms().map(late));
    assert!(lateness.len() == 3 && lateness.iter().all(|it| *it < SECOND / 2), "{lateness:?}");
    Ok(())
}

#[test]
fn a_payment_in_the_backlog_cancels_a_reminder_that_is_due() -> Outcome {
    [false, true].into_iter().try_for_each(cancels_from_the_backlog)
}

fn cancels_from_the_backlog(has_lagging_replica: bool) -> Outcome {
    let mut world = world(0, 1, &format!("{REMINDING}rate_per_host = '5/s'\nmax_ack_pending = 4"));
    world.broker.consumers[DURABLE].lags_from = has_lagging_replica.then_some(3);
    world.send_using(0, reminder(2));
    world.send_using(1, reminder(2));
    (0..50).for_each(|_| _ = world.publish(Kind::Healthy, 2, 0, false));
    world.send_using(0, Use::Cancel("unpaid"));
    world.run_for(5 * SECOND)?;
    world.broker.consumers[DURABLE].lags_from = None;
    world.drain()?;
    assert_eq!(Vec::from_iter(world.alarms().map(|it| (it.key, it.calls.len()))), [(0, 0), (1, 1)]);
    Ok(())
}

#[test]
fn a_timer_that_is_replaced_leaves_the_store() -> Outcome {
    let mut world = world(0, 1, REMINDING);
    (0..20).for_each(|_| world.send_using(0, reminder(100)));
    world.run_for(20 * SECOND)?;
    assert_eq!(world.broker.stores.waiting(), 1);
    world.drain()?;
    assert_eq!(world.alarms().map(|item| item.calls.len()).sum::<usize>(), 1);
    Ok(())
}

#[test]
fn a_full_store_blocks_and_empties_as_its_timers_fire() -> Outcome {
    let mut world = world(0, 3, "timers = true");
    world.broker.stores.max_timer_bytes = Some(100_000);
    world.run_for(15 * SECOND)?;
    (0..300).for_each(|_| {
        world.send_using(0, Use::Set { name: None, is_reminder: false, after: 60 * SECOND })
    });
    world.run_for(50 * SECOND)?;
    assert!(world.blocker().unwrap().1.contains("timers.max_bytes"));
    world.run_for(60 * SECOND)?;
    assert_eq!(world.blocker(), None);
    assert_eq!(world.alarms().filter(|item| item.has_outputs()).count(), 300);
    Ok(())
}
