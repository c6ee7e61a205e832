use caddis_sdk::testing::{self, state, timers};
use caddis_sdk::{Failure, Message, Result, Timer};

fn pay(message: Message) -> Result<()> {
    let mut balance: i64 = message.state()?.unwrap_or(0);
    balance += message.json::<i64>()?;
    message.set_state(&balance)?;
    message.remind(Timer::at(std::time::UNIX_EPOCH), "")?;
    if balance < 0 { Err(Failure::reject("overdrawn")) } else { Ok(()) }
}

fn payment(account: &str, cents: i64) -> Message {
    Message::new("payments", cents.to_string()).with_key(account)
}

#[test]
fn each_key_of_a_batch_has_its_own_value() {
    state::give("a", &100);
    let batch = [payment("a", 1), payment("b", 20), payment("a", 3), Message::new("payments", "7")];
    batch.into_iter().try_for_each(pay).unwrap();
    assert_eq!(["a", "b", "", "c"].map(state::read::<i64>), [Some(104), Some(20), Some(7), None]);
    testing::reset();
    assert_eq!((state::read_bytes("a"), timers::pending()), (None, vec![]));
}

#[test]
fn empty_bytes_are_a_value_and_a_cleared_one_is_none() {
    let message = payment("a", 0);
    message.set_state_bytes("").unwrap();
    assert_eq!(message.state_bytes().unwrap(), Some(vec![]));
    message.clear_state().unwrap();
    assert_eq!(message.state::<i64>().unwrap(), None);
}

#[test]
fn a_delivery_that_fails_changes_nothing() {
    testing::deliver(pay, payment("a", 5)).unwrap();
    assert!(testing::deliver(pay, payment("a", -9)).unwrap_err().is_reject());
    assert_eq!((state::read("a"), timers::pending().len()), (Some(5), 1));
}

#[test]
fn errors_are_retries_with_a_code() {
    state::give_bytes("a", "five");
    let unreadable = pay(payment("a", 1)).unwrap_err();
    assert!(unreadable.to_string().starts_with("the key's state: not the expected JSON"));
    state::deny();
    let denied = pay(payment("b", 1)).unwrap_err();
    for (failure, code) in [(unreadable, "state-invalid"), (denied, "state-denied")] {
        assert!(failure.is_retry());
        assert_eq!(failure.problem().code, code);
    }
}
