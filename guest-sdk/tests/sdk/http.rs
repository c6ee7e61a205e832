use std::time::{Duration, SystemTime};

use caddis_sdk::http::{Request, Response};
use caddis_sdk::{Error, Failure, Header, testing};

fn send() -> Result<Response, Error> {
    Request::get("https://user:secret@api.example.com/secret?key=secret").send()
}

#[test]
fn outage_statuses_are_unavailable_and_keep_their_response() {
    for status in [429, 502, 503, 504] {
        testing::http::respond(Response::new(status, "busy"));
        let error = send().unwrap_err();
        assert_eq!(error.response(), Some(&Response::new(status, "busy")));
        assert!(Failure::from(error).is_unavailable());
    }
}

#[test]
fn other_statuses_fail_only_on_request() {
    for status in [302, 404, 500] {
        testing::http::respond(Response::new(status, ""));
        let failure = Failure::from(send().unwrap().error_for_status().unwrap_err());
        assert!(failure.is_retry());
        assert_eq!(failure.problem().code, format!("http-{status}"));
    }
    assert!(Response::new(204, "").error_for_status().is_ok());
}

#[test]
fn silence_is_an_outage_and_a_denial_is_not() {
    testing::http::no_answer();
    testing::http::deny();
    let silence =
        Failure::unavailable("GET to api.example.com: no answer").code("http-unavailable");
    assert_eq!(Failure::from(send().unwrap_err()), silence);
    let denial =
        Failure::retry("GET to api.example.com: the origin is not allowed").code("http-denied");
    assert_eq!(Failure::from(send().unwrap_err()), denial);
}

#[test]
fn retry_after_takes_seconds_or_a_future_date() {
    let wait = |value: &str| Response::new(429, "").with_header("retry-after", value).retry_after();
    assert_eq!(wait(" 120 "), Some(Duration::from_secs(120)));
    let in_an_hour = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
    assert!((3500..=3600).contains(&wait(&in_an_hour).unwrap().as_secs()));
    for useless in ["Sun, 06 Nov 1994 08:49:37 GMT", "-1", "soon", ""] {
        assert_eq!(wait(useless), None);
    }
}

#[test]
fn a_request_is_sent_as_built() {
    testing::http::respond(Response::new(200, "ok"));
    let response =
        Request::post("https://api.example.com").bearer("t").json(&[1]).unwrap().send().unwrap();
    assert_eq!(response.text().unwrap(), "ok");
    assert!(Failure::from(response.json::<u8>().unwrap_err()).is_retry());
    let sent = &testing::http::requests()[0];
    assert_eq!((sent.method.as_str(), sent.body.as_slice()), ("POST", b"[1]".as_slice()));
    assert_eq!(
        sent.headers,
        [Header::new("Authorization", "Bearer t"), Header::new("Content-Type", "application/json")]
    );
}
