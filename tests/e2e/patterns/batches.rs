use caddis::model::{Cause, Outcome};

use crate::support::*;

#[test]
fn full_batches_go_at_once_and_a_short_one_after_the_wait() {
    let rig = Rig::new("batch = { size = 10, wait = \"3s\" }");
    rig.run().stop();
    rig.nats.publish_numbered("in.p", "echo", 23);
    let _host = rig.run();
    let echoes = rig.nats.echoes(23);
    assert_eq!(
        echoes.iter().map(|echo| echo["batch"].as_u64().unwrap()).collect::<Vec<_>>(),
        [&[10; 20][..], &[3; 3]].concat()
    );
    assert!(echoes[22]["at"].as_f64().unwrap() - echoes[0]["at"].as_f64().unwrap() > 2.0);
}

#[test]
fn a_trap_costs_its_neighbours_no_attempt() {
    let rig = Rig::new("batch.size = 50\nretry = { max_attempts = 2, initial_delay = \"10ms\" }");
    rig.run().stop();
    let script = |number: usize| {
        ["panic now", "reject no"].get(number % 40).unwrap_or(&"echo").as_bytes().to_vec()
    };
    rig.nats.publish_all((0..200).map(|number| ("in.p".into(), script(number))));
    let _host = rig.run();
    assert_eq!(rig.nats.wait_until_settled("IN", "p"), 205);
    assert!(rig.nats.echoes(190).iter().all(|echo| echo["attempt"] == 1));
    assert_eq!(
        rig.dead_letters(10)
            .iter()
            .filter(|letter| letter["cause"] == "trap" && letter["attempts"] == 2)
            .count(),
        5
    );
}

#[test]
fn each_message_has_its_own_outcome_whatever_breaks_the_batch() {
    let mut sandbox = Sandbox::new("batch.size = 10\nlimits = { fuel = 1e8, memory = \"16MiB\" }");
    let scripts = [
        "echo",
        "spin",
        "retry",
        "no-result",
        "leak 10",
        "leak 10",
        "output denied",
        "unavailable",
    ];
    let outcomes = sandbox.run_batch(&scripts);
    let causes: Vec<_> = outcomes
        .iter()
        .map(
            |outcome| {
                if let Outcome::Failed(failure) = outcome { Some(failure.cause) } else { None }
            },
        )
        .collect();
    assert_eq!(
        causes,
        [
            None,
            Some(Cause::Fuel),
            Some(Cause::Retry),
            Some(Cause::Trap),
            None,
            None,
            Some(Cause::Output),
            None
        ]
    );
    assert!(outcomes[7].is_outage());
}

#[test]
fn a_handler_of_single_messages_is_refused_a_batch() {
    let project =
        Project::new(&pipeline("p", &format!("handler = {:?}\nbatch.size = 10", guest("price"))));
    project.caddis("check --offline").fails(2, &["takes one message at a time", "batch_handler"]);
}
