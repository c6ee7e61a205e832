use std::error::Error;
use std::time::Duration;

use anyhow::anyhow;
use caddis_sdk::http::{Request, Response};
use caddis_sdk::{Failure, testing};

#[test]
fn any_error_means_retry_with_its_whole_chain() {
    assert_eq!(Failure::from("no"), Failure::retry("no"));
    assert_eq!(Failure::from(String::from("no")), Failure::retry("no"));
    assert_eq!(Failure::from(std::io::Error::other("no")), Failure::retry("no"));
    assert_eq!(Failure::from(Box::<dyn Error>::from("no")), Failure::retry("no"));
    assert_eq!(Failure::from(anyhow!("c").context("b").context("a")), Failure::retry("a: b: c"));
}

#[test]
fn an_outage_survives_wrapping() {
    let outage = || {
        testing::http::respond(Response::new(503, "").with_header("Retry-After", "2"));
        Request::get("https://api.example.com").send().unwrap_err()
    };
    let expected = |context: &str| {
        Failure::unavailable(format!("{context}GET to api.example.com got status 503"))
            .code("http-503")
            .after(Duration::from_secs(2))
    };
    assert_eq!(Failure::from(outage()), expected(""));
    assert_eq!(Failure::from(Box::<dyn Error>::from(outage())), expected(""));
    assert_eq!(Failure::from_error(&*Box::<dyn Error + Send + Sync>::from(outage())), expected(""));
    assert_eq!(Failure::from(std::io::Error::other(outage())), expected(""));
    assert_eq!(Failure::from(anyhow!(outage())), expected(""));
    assert_eq!(Failure::from(anyhow!(outage()).context("charging")), expected("charging: "));
}

#[test]
fn each_outcome_reaches_the_host_as_itself() {
    use caddis_sdk::bindings::caddis::handler::types::Failure as HostFailure;

    assert!(matches!(Failure::retry("").into(), HostFailure::Retry(_)));
    assert!(matches!(Failure::unavailable("").into(), HostFailure::Unavailable(_)));
    assert!(matches!(Failure::reject("").into(), HostFailure::Reject(_)));
}

#[test]
fn a_conversion_that_hides_its_line_names_the_handlers() {
    use caddis_sdk::bindings::caddis::handler::types::Failure as HostFailure;

    let hidden = "x".parse::<u8>().map_err(Failure::from).unwrap_err();
    let (HostFailure::Retry(problem), line) = (hidden.into(), line!()) else { panic!() };
    let place = format!("(from the handler at {}:{line})", file!());
    assert_eq!(problem.reason, format!("invalid digit found in string {place}"));
}

#[test]
fn a_huge_delay_saturates() {
    assert_eq!(Failure::retry("").after(Duration::MAX).problem().retry_after_ms, Some(u64::MAX));
}
