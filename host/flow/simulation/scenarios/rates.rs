//! A rate over all hosts.

use jiff::SignedDuration;

use super::*;

impl World {
    /// How many calls of messages start in that time, which then passes.
    fn starts_in(&mut self, span: Duration) -> Result<usize, Violation> {
        let before: usize = self.calls().iter().sum();
        self.run_for(span)?;
        Ok(self.calls().iter().sum::<usize>() - before)
    }

    #[track_caller]
    fn assert_starts(&mut self, expected: usize, span: Duration) -> Outcome {
        let count = self.starts_in(span)?;
        let (hosts, settings) = (self.hosts.len(), &self.settings.pipeline);
        let about = (settings.rate, settings.batch, settings.rate_per_host);
        assert!(count.abs_diff(expected) * 20 <= expected, "{count} on {hosts} hosts, {about:?}");
        Ok(())
    }
}

fn busy(hosts: usize, settings: &str, messages: usize) -> World {
    let mut world = world(hosts as u64, hosts, settings);
    (world.longest_call, world.longest_latency) = (SECOND / 1_000, SECOND / 500);
    world.send(Kind::Healthy, messages);
    world
}

#[test]
fn one_to_eight_hosts_keep_the_rate_and_use_it() -> Outcome {
    for hosts in [1, 2, 8] {
        for (settings, span, expected) in [
            ("rate = '100/s'", 6, 600),
            ("rate = '1000/s'", 2, 2_000),
            ("rate = '3/s'", 20, 60),
            ("rate = '5/10m'\nack_wait = '10m'", 1_200, 10),
            ("rate = '100/s'\nbatch = { size = 7, wait = '10ms' }", 6, 600),
            ("rate = '100/s'\nrate_per_host = '20/s'", 6, 120 * hosts.min(5)),
            ("rate = '100/s'\norder = 'strict'", 6, 600),
        ] {
            let mut world = busy(hosts, settings, 2 * expected + 400);
            world.run_for(SECOND * 3 / 2)?;
            world.assert_starts(expected, span * SECOND)?;
        }
    }
    Ok(())
}

#[test]
fn hosts_with_slow_calls_share_the_rate_that_none_could_use_alone() -> Outcome {
    let mut world = busy(8, "rate = '100/s'\nconcurrency = 10", 1_500);
    world.longest_call = SECOND;
    world.run_for(2 * SECOND)?;
    world.assert_starts(1_000, 10 * SECOND)
}

#[test]
fn the_rate_holds_as_hosts_come_and_go_and_waiting_spends_no_attempt() -> Outcome {
    let mut world = busy(4, "rate = '50/s'\nack_wait = '2s'", 900);
    world.run_for(SECOND)?;
    for host in 0..3 {
        world.strike(Fault::Stop(host, Stop::Shutdown));
        world.assert_starts(250, 5 * SECOND)?;
    }
    world.drain()?;
    assert!(world.calls().iter().all(|calls| *calls == 1));
    Ok(())
}

#[test]
fn an_idle_host_books_nothing_and_a_trickle_little() -> Outcome {
    let mut world = busy(3, "rate = '50000/s'", 0);
    world.run_for(10 * SECOND)?;
    assert_eq!(world.broker.meter.lookups, 0);
    for _ in 0..1_000 {
        world.send(Kind::Healthy, 1);
        world.run_for(SECOND / 500)?;
    }
    world.drain()?;
    let lookups = world.broker.meter.lookups;
    world.run_for(10 * SECOND)?;
    assert!(lookups < 200 && world.broker.meter.lookups == lookups, "{lookups}");
    Ok(())
}

#[test]
fn an_outage_stops_the_calls_and_saves_nothing_up() -> Outcome {
    let mut world = busy(3, "rate = '100/s'", 1_500);
    world.run_for(2 * SECOND)?;
    (0..3).for_each(|host| world.strike(Fault::CutOff(host)));
    world.run_for(SECOND)?;
    assert_eq!(world.starts_in(10 * SECOND)?, 0);
    assert_eq!(world.blocker().unwrap().0, BlockerKind::Broker);
    (0..3).for_each(|host| world.strike(Fault::Reconnect(host)));
    assert!(world.starts_in(2 * SECOND)? <= 200);
    world.drain()
}

#[test]
fn a_step_of_the_brokers_clock_neither_stalls_nor_frees_the_rate() -> Outcome {
    let mut world = busy(3, "rate = '100/s'", 2_400);
    world.run_for(SECOND)?;
    for hours in [-1, 1] {
        world.broker.meter.clock_step = SignedDuration::from_hours(hours);
        world.assert_starts(1_000, 10 * SECOND)?;
    }
    Ok(())
}

#[test]
fn a_reload_changes_the_rate_at_once() -> Outcome {
    let mut world = busy(2, "rate = '1/h'", 2_000);
    assert_eq!(world.starts_in(5 * SECOND)?, 1);
    for (rate, expected) in [("rate = '100/s'", 500), ("rate = '20/s'", 100)] {
        world.settings.pipeline.rate = world::parse(rate).unwrap().rate;
        world.broker.meter.busy_until = Duration::ZERO;
        world.reload(false);
        world.run_for(SECOND)?;
        world.assert_starts(expected, 5 * SECOND)?;
    }
    world.settings.pipeline.rate = None;
    world.reload(false);
    assert!(world.starts_in(SECOND)? > 500);
    Ok(())
}
