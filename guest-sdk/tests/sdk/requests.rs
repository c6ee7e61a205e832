use caddis_sdk::requests::{Reply, Request};
use caddis_sdk::{Failure, testing};

fn failure() -> Failure {
    Request::new("prices.get", "").send().unwrap_err().into()
}

#[test]
fn a_request_is_sent_as_built() {
    testing::requests::respond(Reply::new("tea").with_header("Unit", "kg"));
    let request = Request::json("prices.get", &[1]).unwrap().header("Shop", "7");
    let reply = request.send().unwrap();
    assert_eq!((reply.text().unwrap(), reply.header("unit")), ("tea", Some("kg")));
    assert_eq!(reply.json::<u8>().unwrap_err().code(), "request-invalid-reply");
    assert_eq!(request.payload, b"[1]");
    assert_eq!(testing::requests::sent(), [request]);
}

#[test]
fn a_services_error_is_never_taken_for_an_answer() {
    for code in [404, 404, 503] {
        testing::requests::respond(Reply::error(code, "no"));
    }
    let error = Request::new("prices.get", "").send().unwrap_err();
    assert_eq!(error.reply(), Some(&Reply::error(404, "no")));
    let retry = Failure::retry("request on prices.get: error 404: no").code("request-404");
    assert_eq!(failure(), retry);
    assert!(failure().is_unavailable());
}

#[test]
fn silence_is_an_outage_and_a_denial_is_not() {
    testing::requests::no_answer();
    testing::requests::deny();
    let (silence, denial) = (failure(), failure());
    assert!(silence.is_unavailable() && denial.is_retry());
    let codes = [&silence.problem().code, &denial.problem().code];
    assert_eq!(codes, ["request-unavailable", "request-denied"]);
}
