use std::time::{Duration, SystemTime, UNIX_EPOCH};

use caddis_sdk::testing::timers;
use caddis_sdk::{Failure, Message, Output, Timer};

fn at(millis: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(millis)
}

fn message(key: &str) -> Message {
    Message::new("orders", "").with_key(key)
}

#[test]
fn a_due_time_is_never_rounded_down() {
    timers::set_now(at(5_000));
    for timer in [
        Timer::after(Duration::from_nanos(1)),
        Timer::at(at(9)),
        Timer::at(UNIX_EPOCH - Duration::from_secs(1)),
    ] {
        message("a").schedule(timer, Output::new("later", "")).unwrap();
    }
    assert!(timers::pending().iter().map(|timer| timer.due).eq([0, 9, 5_001].map(at)));
    assert_eq!(timers::next_reminder(), None);
}

#[test]
fn a_name_is_replaced_and_cancelled_within_its_key() {
    for (key, due) in [("a", 1), ("b", 2), ("c", 3), ("a", 4)] {
        message(key).remind(Timer::at(at(due)).named("unpaid"), "").unwrap();
    }
    message("b").cancel_timer("unpaid").unwrap();
    let left: Vec<_> = timers::pending().into_iter().map(|timer| (timer.key, timer.due)).collect();
    assert_eq!(left, [("c".to_owned(), at(3)), ("a".to_owned(), at(4))]);
    assert_eq!(timers::cancelled(), ["unpaid"]);
}

#[test]
fn a_reminder_comes_back_under_its_key() {
    let first = message("é 100%+");
    first.set_state(&7).unwrap();
    first.remind(Timer::at(at(1_500)).named("ü\n"), "note").unwrap();
    let later = timers::next_reminder().unwrap();
    let reminder = later.reminder().unwrap();
    assert_eq!((&*reminder.key, reminder.name.as_deref()), ("é 100%+", Some("ü\n")));
    assert_eq!((reminder.due, later.text().unwrap()), (at(1_500), "note"));
    assert_eq!((later.state().unwrap(), timers::pending()), (Some(7), vec![]));
}

#[test]
fn headers_alone_make_no_reminder() {
    let mut message = timers::reminder("a", None, at(0), "");
    assert_eq!(message.reminder().unwrap().name, None);
    message.subject = "orders".into();
    assert_eq!(message.reminder(), None);
}

#[test]
fn errors_are_retries_with_a_code() {
    let too_late = message("a").remind(Timer::after(Duration::MAX), "").unwrap_err();
    timers::deny();
    let denied = message("a").cancel_timer("unpaid").unwrap_err();
    for (error, code) in [(too_late, "timers-invalid"), (denied, "timers-denied")] {
        let failure = Failure::from(error);
        assert!(failure.is_retry());
        assert_eq!(failure.problem().code, code);
    }
}
