use caddis_sdk::testing::{self, state, timers};

use super::*;

fn sale(at: u64, stored_at: u64) -> Message {
    Message::new("sales", format!(r#"{{"customer":"c","at":{at},"cents":5}}"#))
        .with_key("c")
        .with_stored_at(UNIX_EPOCH + Duration::from_secs(stored_at))
}

/// The outputs' payloads, or the failure's code.
fn run(message: Message) -> Vec<String> {
    match testing::deliver(handle, message) {
        Ok(outputs) => outputs.into_iter().flat_map(|it| String::from_utf8(it.payload)).collect(),
        Err(failure) => vec![failure.problem().code.clone()],
    }
}

fn remind() -> Vec<String> {
    timers::next_reminder().map(run).unwrap_or_default()
}

fn total(minute: u64, cents: u64) -> String {
    format!(r#"{{"customer":"c","minute":{minute},"cents":{cents}}}"#)
}

#[test]
fn a_days_backlog_keeps_two_minutes_and_one_timer() {
    let mut totals = Vec::new();
    for at in (0..86_400).step_by(20) {
        totals.extend(run(sale(at, at)));
        assert!(state::read::<Windows>("c").is_some_and(|windows| windows.totals.len() <= 2));
        assert_eq!(timers::pending().len(), 1);
    }
    totals.extend(remind());
    assert_eq!(totals, Vec::from_iter((0..1_440).map(|minute| total(minute * 60, 15))));
    assert_eq!(timers::pending(), []);
}

#[test]
fn a_replay_counts_only_while_its_minute_is_open() {
    run(sale(600, 600));
    run(sale(660, 665));
    assert!(run(sale(601, 601)).is_empty());
    assert_eq!(remind(), [total(600, 10)]);
    assert_eq!(run(sale(602, 602)), ["late"]);
    assert_eq!(remind(), [total(660, 5)]);
}

#[test]
fn a_longer_grace_reopens_nothing_and_still_closes() {
    run(sale(600, 600));
    run(sale(660, 660));
    assert_eq!(remind(), [total(600, 5)]);
    testing::config::set("grace_seconds", "300");
    assert_eq!(run(sale(659, 700)), ["late"]);
    assert!(remind().is_empty());
    assert_eq!(remind(), [total(660, 5)]);
}

#[test]
fn a_sale_from_the_future_closes_nothing() {
    run(sale(600, 600));
    assert_eq!(run(sale(u64::MAX, 601)), ["future"]);
    assert!(run(sale(602, 602)).is_empty());
    assert_eq!(remind(), [total(600, 10)]);
}
