use caddis_sdk::{config, testing};

#[test]
fn a_default_covers_an_unset_value_but_not_a_bad_one() {
    assert_eq!(config::parse_or("limit", 5).unwrap(), 5);
    testing::config::set("limit", "7");
    assert_eq!(config::parse_or("limit", 5).unwrap(), 7);
    testing::config::set("limit", "seven");
    assert_eq!(config::parse_or("limit", 5).unwrap_err().code(), "config-invalid");
}

#[test]
fn a_missing_value_is_named() {
    let error = config::require("api_key").unwrap_err();
    assert_eq!(error.code(), "config-missing");
    assert!(error.to_string().contains("`api_key`"));
}

#[test]
fn fakes_belong_to_the_thread_until_reset() {
    testing::config::set("region", "eu");
    assert_eq!(std::thread::spawn(|| config::get("region")).join().unwrap(), None);
    testing::reset();
    assert_eq!(config::get("region"), None);
}
