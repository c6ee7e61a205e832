//! A host that hands its messages back on purpose repeats no finished work and spends no attempt.

use serde_json::Value;

use crate::support::*;

const ORDERED: &str = "order.key = \"subject\"";
const ACK_ALL: &str = "ack = \"all\"";
const THREE_QUICK_ATTEMPTS: &str =
    "retry = { max_attempts = 3, initial_delay = \"100ms\", factor = 1.0 }";

#[derive(Clone, Copy, Debug)]
enum Way {
    Pause,
    Restart,
    /// To a host that already runs.
    Handover,
    /// One that changes what the pipeline reads.
    Reload,
}

const WAYS: [Way; 4] = [Way::Pause, Way::Restart, Way::Handover, Way::Reload];

/// Pipeline `p`, and every host that has run it. The last one is alive.
struct Shifts {
    rig: Rig,
    settings: String,
    subjects: Vec<String>,
    hosts: Vec<Process>,
}

impl Shifts {
    fn start(settings: &[&str]) -> Self {
        let settings = settings.join("\n");
        let rig = Rig::new(&settings);
        Self { hosts: vec![rig.run()], rig, settings, subjects: vec!["in.p".into()] }
    }

    fn hand_back(&mut self, way: Way) {
        let (rig, host) = (&self.rig, self.hosts.last_mut().unwrap());
        match way {
            Way::Pause => {
                rig.pause("p");
                rig.wait_for_figure("p", "held", 0);
                rig.caddis("resume p").succeeded();
            }
            Way::Restart => {
                host.stop();
                self.hosts.push(rig.run());
            }
            Way::Handover => {
                let next = rig.run();
                host.stop();
                self.hosts.push(next);
            }
            Way::Reload => {
                self.subjects.push(format!("in.unused{}", self.subjects.len()));
                rig.reload_p(host, &format!("subjects = {:?}\n{}", self.subjects, self.settings));
                wait_up_to(PROMPTLY, "the consumer to change", || {
                    let filters = rig.nats.consumer("IN", "p")["config"]["filter_subjects"].take();
                    (filters.as_array()?.len() == self.subjects.len()).then_some(())
                });
            }
        }
    }

    /// Hands back twice, each time from a host that is calling the mock in vain.
    fn hand_back_twice_in_an_outage(&mut self, way: Way, mock: &Mock) {
        for _ in 0..2 {
            let calls = mock.calls();
            wait_until("a probe", || mock.calls() > calls);
            self.hand_back(way);
        }
    }

    fn runs(&self) -> usize {
        self.hosts.iter().map(|host| host.marks().len()).sum()
    }

    /// The attempts that each dead letter states, once the pipeline has nothing left.
    fn attempts_in_letters(&self, count: usize) -> Vec<Value> {
        self.rig.nats.wait_until_settled("IN", "p");
        self.rig.dead_letters(count).iter().map(|letter| letter["attempts"].clone()).collect()
    }
}

#[test]
fn under_ack_all_no_message_runs_again_after_a_hand_back_in_mid_flow() {
    side_by_side(WAYS, |way| {
        let mut shifts = Shifts::start(&[ACK_ALL, "rate_per_host = \"100/s\""]);
        // Calls are under way at the hand-back, and end just after it begins.
        shifts.rig.nats.publish_numbered("in.p", "mark; sleep 50", 300);
        wait_until("the flow", || shifts.runs() > 20);
        shifts.hand_back(way);
        shifts.rig.nats.wait_until_settled("IN", "p");
        assert_eq!(shifts.runs(), 300);
    });
}

#[test]
fn under_ack_all_what_finished_behind_a_waiting_retry_does_not_run_again() {
    side_by_side(WAYS, |way| {
        let mut mock = Mock::stopped();
        let mut shifts = Shifts::start(&[ACK_ALL, &mock.grant(), PATIENT_RETRIES]);
        shifts.rig.nats.publish("in.p", mock.retry_until_served());
        for finished in [10, 20] {
            shifts.rig.nats.publish("in.p", "mark; reject no");
            shifts.rig.nats.publish_numbered("in.p", "mark; echo", 9);
            shifts.rig.nats.wait_for_count("OUT", finished / 10 * 9);
            shifts.rig.nats.wait_for_count("CADDIS_DLQ", finished / 10);
            shifts.hand_back(way);
        }
        mock.serve(None);
        shifts.rig.nats.wait_until_settled("IN", "p");
        assert_eq!((shifts.runs(), mock.calls(), shifts.rig.nats.count("OUT")), (20, 1, 19));
    });
}

#[test]
fn a_message_that_waits_for_its_key_keeps_every_attempt() {
    side_by_side(WAYS, |way| {
        let mock = Mock::failing(503, None);
        let mut shifts = Shifts::start(&[ORDERED, &mock.grant(), THREE_QUICK_ATTEMPTS]);
        shifts.rig.nats.publish("in.p", mock.call());
        shifts.rig.nats.publish("in.p", "mark; retry");
        shifts.rig.wait_for_figure("p", "held", 2);
        shifts.hand_back_twice_in_an_outage(way, &mock);
        mock.recover();
        assert_eq!((shifts.attempts_in_letters(1), shifts.runs()), (vec![3.into()], 3));
    });
}

fn messages_in_an_outage_keep_every_attempt(kind: &str, ways: &[Way]) {
    side_by_side(ways.iter().copied(), |way| {
        let mock = Mock::failing(503, None);
        let mut shifts = Shifts::start(&[kind, &mock.grant(), THREE_QUICK_ATTEMPTS]);
        shifts.rig.nats.publish_numbered("in.p", &format!("{}; mark; retry", mock.call()), 10);
        shifts.hand_back_twice_in_an_outage(way, &mock);
        mock.recover();
        assert_eq!((shifts.attempts_in_letters(10), shifts.runs()), (vec![3.into(); 10], 30));
    });
}

#[test]
fn messages_held_in_an_outage_keep_every_attempt() {
    messages_in_an_outage_keep_every_attempt("", &WAYS);
}

#[test]
fn under_ack_all_messages_held_in_an_outage_keep_every_attempt() {
    messages_in_an_outage_keep_every_attempt(ACK_ALL, &[Way::Pause, Way::Handover]);
}

#[test]
fn a_message_that_waits_for_the_rate_keeps_every_attempt() {
    let mut shifts = Shifts::start(&["rate_per_host = \"1/5m\"", THREE_QUICK_ATTEMPTS]);
    shifts.rig.nats.publish("in.p", "ok");
    shifts.rig.nats.wait_until_settled("IN", "p");
    shifts.rig.nats.publish("in.p", "mark; retry");
    for _ in 0..2 {
        shifts.rig.wait_for_figure("p", "held", 1);
        shifts.hand_back(Way::Pause);
    }
    shifts.rig.write("config.toml", config_of_p(THREE_QUICK_ATTEMPTS));
    shifts.hand_back(Way::Restart);
    assert_eq!((shifts.attempts_in_letters(1), shifts.runs()), (vec![3.into()], 3));
}

#[test]
fn retries_made_in_memory_still_count_after_a_hand_back() {
    let cases = [(ORDERED, Way::Pause), (ORDERED, Way::Restart), (ACK_ALL, Way::Handover)];
    side_by_side(cases, |(kind, way)| {
        // The hand-back falls in the third delay, of three seconds.
        let retry =
            "retry = { max_attempts = 4, initial_delay = \"30ms\", factor = 10.0, jitter = 0.0 }";
        let mut shifts = Shifts::start(&[kind, retry]);
        shifts.rig.nats.publish("in.p", "mark; retry");
        wait_until("three runs", || shifts.runs() >= 3);
        shifts.hand_back(way);
        assert_eq!((shifts.attempts_in_letters(1), shifts.runs()), (vec![4.into()], 4));
    });
}
